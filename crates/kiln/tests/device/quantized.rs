//! What the operators' cases leave out about quantized weights: rounding, odd scales, and bad blocks.

use kiln::{
    DType, Session, f16,
    ops::{
        Embedding, Linear, Precision,
        Quantization::{Q4_0, Q8_0},
        Weight,
    },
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
        let rounds = !matches!(s.device().kind, DeviceKind::Cpu(cpu) if cpu.byte_dot == ByteDot::Widened);
        for (got, want) in got.chunks(32).zip(values.chunks(32)).take(6) {
            let largest = want.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let error = got.iter().zip(want).fold(0.0, |error, (got, want)| (got - want).abs().max(error));
            assert!(
                error <= 1.001 * largest / 254.0 && (error > 0.0) == rounds,
                "{s:?}: {error} of {largest}"
            );
        }
        assert!(got[6 * 32 + 5].is_nan());
        let q4 =
            Weight::quantized(s.context(), &[[0, 0x3c].as_slice(), &[0x99; 16]].concat(), Q4_0, &[1, 32])
                .unwrap();
        let infinite = s.tensor(&[[f32::INFINITY].as_slice(), &[1.0; 31]].concat(), [1, 32]).unwrap();
        for weight in [q4, weight(s, &[f16::ONE], |_, _| 1)].iter().filter(|_| rounds) {
            let layer = Linear::new(&infinite, weight).precision(Precision::Reduced);
            assert!(s.run(&layer).unwrap().to_vec::<f32>().unwrap()[0].is_nan(), "{s:?}");
        }
    }
}

/// The operators' tests repeat the roundings on the host. This holds them to the manual's bound, against exact arithmetic.
#[test]
fn tensor_cores_round_each_term_within_the_stated_bound() {
    let (rows, outputs) = (40, 70);
    let wave = |len: usize, step: f64, size: f64| {
        (0..len).map(|at| (at as f64 * step).sin() * size).collect::<Vec<_>>()
    };
    let scales: Vec<_> = wave(outputs, 0.9, 0.01).into_iter().map(f16::from_f64).collect();
    let number = |row: usize, at: usize| (row * 37 + at * 101) as i8;
    for s in SESSIONS.iter() {
        for (dtype, rounding) in
            [(DType::F16, 2f64.powi(-11)), (DType::BF16, 2f64.powi(-8)), (DType::F32, 2e-6)]
        {
            // Their products are past the range of f16.
            let Ok(x) = s.context().tensor_from_f64(&wave(rows * 32, 0.7, 6e4), &[rows, 32], dtype) else {
                continue;
            };
            let norm = s.context().tensor_from_f64(&wave(32, 1.3, 9.0), &[32], dtype).unwrap();
            let layer = Linear::new(&x, weight(s, &scales, number)).rms_norm(&norm, 0.0);
            let (got, x, norm) =
                (s.run(&layer).unwrap().to_f64().unwrap(), x.to_f64().unwrap(), norm.to_f64().unwrap());
            for (at, got) in got.into_iter().enumerate() {
                let (row, output) = (&x[at / outputs * 32..][..32], at % outputs);
                let rms = (row.iter().map(|x| x * x).sum::<f64>() / 32.0).sqrt();
                let terms = (0..32)
                    .map(|k| row[k] / rms * norm[k] * scales[output].to_f64() * f64::from(number(output, k)));
                let (want, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
                assert!(
                    (got - want).abs() <= rounding * (2.0 * size + want.abs()),
                    "{s:?}, {dtype}: {got} for {want}"
                );
            }
        }
    }
}

#[test]
fn a_weight_past_the_range_of_f16_is_not_rounded_to_it() {
    for s in SESSIONS.iter() {
        let Ok(x) = s.tensor(&[f16::from_f32(2f32.powi(-14)); 40 * 32], [40, 32]) else { continue };
        let layer = Linear::new(&x, weight(s, &[f16::from_f32(1024.0); 9], |_, _| 100));
        for variant in s.variants(&layer).unwrap() {
            let got = s.context().run(&layer, None, Some(variant)).unwrap().to_f64().unwrap();
            assert_eq!(got, [200.0; 40 * 9], "{s:?}: {variant}");
        }
    }
}

#[test]
fn a_cast_weight_has_rounded_floats_and_its_own_blocks() {
    for (s, half) in SESSIONS.iter().flat_map(|s| [(s, DType::F16), (s, DType::BF16)]) {
        if s.context().device().storage_type(half).is_err() {
            continue;
        }
        let floats = s.tensor(&[1.0 + 2f32.powi(-12); 3 * 32], [3, 32]).unwrap();
        let x = s.tensor(&[1.0f32; 32], [1, 32]).unwrap();
        let all =
            [Weight::from(&floats), Weight::pack(&floats).unwrap(), weight(s, &[f16::ONE; 3], |_, _| 1)];
        for (weight, dtype) in all.into_iter().zip([Some(half), Some(half), None]) {
            let cast = weight.cast(half).unwrap();
            assert_eq!(
                (cast.dtype(), s.run(&Linear::new(&x, &cast)).unwrap().to_f64().unwrap()),
                (dtype, vec![32.0; 3])
            );
            assert!(weight.cast(DType::I32).unwrap_err().to_string().contains("cannot be i32"));
        }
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
