//! Tensors past 2^31 elements work, or are refused.

use kiln::{DType, Error, f16, ops::Add};
use kiln_launch::{Addressing, Context};

use crate::{SESSIONS, say};

#[test]
fn elements_past_32_bits_are_reached() {
    let (rows, pitch) = (3, (1 << 31) + 64);
    for s in SESSIONS.iter() {
        // Only the pages that are touched take memory.
        let len = (rows - 1) * pitch + 2;
        if s.device().max_buffer_bytes < len * size_of::<f16>() {
            assert!(matches!(s.empty([len], DType::F16), Err(Error::TooLarge { .. })));
            say(&format!("\nNOT RUN on {}: it holds no buffer of 2^32 elements", s.backend()));
            continue;
        }
        let flat = s.empty([len], DType::F16).unwrap();
        let spread = flat.as_strided([rows, 2], [pitch, 1], 0).unwrap();
        let small = s.tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(f16::from_f32), [rows, 2]).unwrap();
        s.copy_into(&small, &spread).unwrap();
        assert_eq!(flat.slice(0, len - 2..len).unwrap().to_f64().unwrap(), [5.0, 6.0]);

        let gram = s.matmul(&spread.transpose(0, 1).unwrap(), &spread).unwrap();
        assert_eq!(gram.to_f64().unwrap(), [35.0, 44.0, 44.0, 56.0]);
        let select = |index| s.index_select(&flat, 0, &index).unwrap().to_f64();
        assert_eq!(select(s.tensor(&[len as i64 - 1, pitch as i64], [2]).unwrap()).unwrap(), [6.0, 3.0]);
        assert_eq!(select(s.tensor(&[1i32], [1]).unwrap()).unwrap(), [2.0]);
        assert!(matches!(select(s.tensor(&[-1i32], [1]).unwrap()), Err(Error::IndexOutOfRange { .. })));
        assert!(matches!(s.argmax(&flat, 0), Err(Error::TooLarge { op: "argmax", .. })));
    }
}

#[test]
fn a_device_with_32_bit_addresses_refuses_them() {
    let mut device = SESSIONS[0].device().clone();
    (device.addressing, device.max_buffer_bytes) = (Addressing::Narrow, usize::MAX);
    let context = Context::new(SESSIONS[0].context().client(), device);
    let huge = context.tensor(&[1.0f32], &[1]).unwrap().broadcast_to([1 << 31]).unwrap();
    let message = context.run(&Add::new(&huge, &huge), None, None).unwrap_err().to_string();
    assert!(message.contains("2147483648") && message.contains("no 64-bit addresses"), "{message}");
}
