//! What the operators' cases leave out about quantized weights: rounding, odd scales, and bad blocks.

use kiln::{
    DType, Session, f16,
    ops::{Embedding, Linear, Precision, Quantization::Q8_0, Weight},
};
use kiln_launch::{ByteDot, DeviceKind};

use crate::SESSIONS;

/// A row for each of `scales`, whose one block holds `numbers`.
fn weight(s: &Session, scales: &[f16], numbers: impl Fn(usize, usize) -> i8) -> Weight {
    let block = |(row, scale): (usize, &f16)| {
        scale.to_le_bytes().into_iter().chain((0..32).map(|at| numbers(row, at) as u8)).collect::<Vec<_>>()
    };
    let blocks: Vec<_> = scales.iter().enumerate().flat_map(block).collect();
    Weight::quantized(s.context(), &blocks, Q8_0, &[scales.len(), 32]).unwrap()
}

#[test]
fn activations_are_rounded_only_on_request_and_as_documented() {
    let wave = |at: usize| (at as f32).sin() * 10f32.powi(at as i32 / 32 * 9 - 27);
    let mut values: Vec<_> = (0..7 * 32).map(wave).collect();
    values[6 * 32 + 5] = f32::NAN;
    for s in SESSIONS.iter() {
        let identity = weight(s, &[f16::ONE; 32], |row, at| (row == at).into());
        let layer = Linear::new(&s.tensor(&values, [7, 32]).unwrap(), &identity);
        assert_eq!(s.run(&layer).unwrap().to_vec::<f32>().unwrap()[..6 * 32], values[..6 * 32]);
        let got = s.run(&layer.precision(Precision::Reduced)).unwrap().to_vec::<f32>().unwrap();
        let rounds = matches!(s.device().kind, DeviceKind::Cpu(cpu) if cpu.byte_dot != ByteDot::Widened);
        for (got, want) in got.chunks(32).zip(values.chunks(32)).take(6) {
            let largest = want.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let error = got.iter().zip(want).fold(0.0, |error, (got, want)| (got - want).abs().max(error));
            assert!(
                error <= 1.001 * largest / 254.0 && (error > 0.0) == rounds,
                "{s:?}: {error} of {largest}"
            );
        }
        assert!(got[6 * 32 + 5].is_nan());
    }
}

#[test]
fn every_scale_is_read_exactly_and_a_damaged_one_shows() {
    let scales: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    for s in SESSIONS.iter() {
        let index = s.tensor(&(0..1 << 16).collect::<Vec<i32>>(), [1 << 16]).unwrap();
        let rows = s.run(&Embedding::new(weight(s, &scales, |_, _| -3), &index, DType::F32)).unwrap();
        for (got, scale) in rows.slice(1, 7..8).unwrap().to_vec::<f32>().unwrap().into_iter().zip(&scales) {
            let is_right = if scale.is_finite() { got == -3.0 * scale.to_f32() } else { !got.is_finite() };
            assert!(is_right, "{s:?}: {got} for {scale}");
        }
    }
}

#[test]
fn blocks_that_do_not_fit_their_shape_are_refused() {
    let s = &SESSIONS[0];
    let refusal =
        |bytes, shape: &[usize]| Weight::quantized(s.context(), &vec![0; bytes], Q8_0, shape).unwrap_err();
    assert!(refusal(67, &[2, 32]).to_string().contains("takes 68 bytes of Q8_0 blocks, but 67"));
    assert!(refusal(68, &[2, 40]).to_string().contains("40 weights"));
    assert!(refusal(0, &[2, 0]).to_string().contains("0 weights"));
    assert!(refusal(34, &[32]).to_string().contains("[outputs, inputs]"));
    assert!(refusal(34, &[1 << 30, 1 << 30]).to_string().contains("limit"));
    let none = Linear::new(&s.tensor(&[1.0f32; 32], [1, 32]).unwrap(), weight(s, &[], |_, _| 0));
    assert_eq!(s.run(&none).unwrap().shape(), [1, 0]);
    assert!(
        Weight::upload(s.context(), vec![0; 7], DType::F16, &[2, 2])
            .unwrap_err()
            .to_string()
            .contains("8 bytes")
    );
    let past = Embedding::new(weight(s, &[f16::ONE], |_, _| 0), &s.tensor(&[0, 1], [2]).unwrap(), DType::F32);
    assert!(s.run(&past).unwrap().to_vec::<f32>().unwrap_err().to_string().contains("0..1"));
}
