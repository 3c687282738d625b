//! The right values for inputs that plain `f32` arithmetic gets wrong.

use kiln::{DType, Session, Tensor, ops::*};

use crate::SESSIONS;

fn vector(s: &Session, values: &[f32]) -> Tensor {
    s.tensor(values, [values.len()]).unwrap()
}

fn filled(s: &Session, value: f32, shape: &[usize]) -> Tensor {
    s.tensor(&vec![value; shape.iter().product()], shape).unwrap()
}

fn read(result: kiln::Result<Tensor>) -> Vec<f32> {
    result.unwrap().to_vec().unwrap()
}

/// The reduction of `values` along a row. Down a column it must be the same, within the manual's bound.
fn reduced(s: &Session, reduction: Reduction, values: &[f32]) -> [f32; 2] {
    let columns: Vec<_> = values.iter().flat_map(|&value| [value; 20]).collect();
    [vector(s, values), s.tensor(&columns, [values.len(), 20]).unwrap()]
        .map(|x| read(s.run(&Reduce::new(reduction, x, [0]).correction(0.0)))[0])
}

#[track_caller]
fn assert_near(s: &Session, got: &[f32], want: f64) {
    let wrong = got.iter().find(|&&got| (f64::from(got) / want - 1.0).abs() > 2e-5 || got.is_nan());
    assert!(!got.is_empty() && wrong.is_none(), "{wrong:?} on {}, expected {want}", s.backend());
}

#[test]
fn the_mean_of_equal_values_is_that_value() {
    for s in SESSIONS.iter() {
        for (value, count) in [(1.0, 100), (1e-35, 1000), (f32::MIN, 1000), (0.7, 100_003), (255.0, 49)] {
            assert_eq!(reduced(s, Reduction::Mean, &vec![value; count]), [value; 2], "{}", s.backend());
            assert_eq!(reduced(s, Reduction::Var, &vec![value; count]), [0.0; 2], "{}", s.backend());
        }
    }
}

#[test]
fn a_mean_neither_overflows_nor_leans_on_its_first_value() {
    for s in SESSIONS.iter() {
        assert_near(s, &reduced(s, Reduction::Mean, &[3e38, 2e38].repeat(500)), 2.5e38);
        assert_near(s, &reduced(s, Reduction::Mean, &[1e-35, 1.001e-35].repeat(500)), 1.0005e-35);
        assert_near(s, &reduced(s, Reduction::Mean, &[&[1e4][..], &[0.1; 99_999]].concat()), 0.199_999);
    }
}

#[test]
fn a_variance_is_right_far_from_zero_and_at_the_ends_of_the_range() {
    for s in SESSIONS.iter() {
        assert_eq!(reduced(s, Reduction::Var, &[1e6, 1e6 + 1.0].repeat(500)), [0.25; 2]);
        // The mean lies between two floats.
        assert_near(s, &reduced(s, Reduction::Var, &[1e7, 1e7 + 1.0, 1e7].repeat(333)), 2.0 / 9.0);
        assert_near(s, &reduced(s, Reduction::Var, &[1e19, -1e19].repeat(500)), 1e38);
        assert_eq!(reduced(s, Reduction::Var, &[f32::MAX, f32::MIN, f32::MIN]), [f32::INFINITY; 2]);
    }
}

#[test]
fn a_product_overflows_only_if_its_result_does() {
    for s in SESSIONS.iter() {
        for zero in [0, 4, 8] {
            let mut values = vec![1e10; 8];
            values.insert(zero, 0.0);
            assert_eq!(reduced(s, Reduction::Prod, &values), [0.0; 2]);
        }
        let there_and_back = [vec![2f32.powi(100); 3000], vec![-2f32.powi(-100); 3000], vec![3.0]].concat();
        assert_eq!(reduced(s, Reduction::Prod, &there_and_back), [3.0; 2]);
        assert_eq!(reduced(s, Reduction::Prod, &[-1e10; 9]), [f32::NEG_INFINITY; 2]);
        assert!(reduced(s, Reduction::Prod, &[0.0, f32::INFINITY]).iter().all(|product| product.is_nan()));
    }
}

#[test]
fn a_norm_overflows_only_if_its_result_does() {
    for s in SESSIONS.iter() {
        for size in [1e-30, 1e-13, 1.0, 4e12, 1e30] {
            let parts = [3.0 * size, 4.0 * size].map(|value| filled(s, value, &[100]));
            assert_near(s, &read(s.run(&GradNorm::new(&parts))), 50.0 * f64::from(size));
        }
    }
}

#[test]
fn equal_values_normalize_to_zero() {
    for s in SESSIONS.iter() {
        for (value, batch) in [(255.0, 1), (0.7, 16), (3e38, 1), (3e38, 16)] {
            let image = filled(s, value, &[batch, 3, 224 / batch, 224]);
            for result in [s.run(&GroupNorm::new(&image, 1, 1e-5)), s.run(&LayerNorm::new(&image, 1e-5))] {
                assert!(read(result).iter().all(|&result| result == 0.0), "{value} on {}", s.backend());
            }
        }
    }
}

#[test]
fn norms_are_right_far_from_zero_and_at_the_ends_of_the_range() {
    for s in SESSIONS.iter() {
        for (pair, batch) in [[1e7f32, 1e7 + 1.0], [-3e37, 3e37], [-1e-30, 1e-30]]
            .into_iter()
            .flat_map(|pair| [(pair, 1), (pair, 16)])
        {
            let x = s.tensor(&pair.repeat(batch * 512), [batch, 2, 512]).unwrap();
            let mut results = vec![s.run(&GroupNorm::new(&x, 1, 0.0)), s.run(&LayerNorm::new(&x, 0.0))];
            results.extend((pair[0] < 0.0).then(|| s.run(&RmsNorm::new(&x, 0.0))));
            for result in results {
                let signed: Vec<_> = read(result).chunks(2).flat_map(|pair| [-pair[0], pair[1]]).collect();
                assert_near(s, &signed, 1.0);
            }
        }
    }
}

#[test]
fn long_rows_keep_the_stated_accuracy() {
    for s in SESSIONS.iter() {
        assert_near(s, &read(s.run(&RmsNorm::new(&filled(s, 0.7, &[1 << 24]), 0.0))), 1.0);
        assert_near(
            s,
            &read(s.run(&Pool::new(Pooling::Mean, &filled(s, 0.7, &[1, 1, 1024, 1024]), [1024; 2]))),
            0.7,
        );
        for lead in [12.0, 17.0, 30.0] {
            let logits = vector(s, &[&[lead][..], &[0.0; 151_935]].concat());
            let (target, others) = (s.tensor(&[0i32], []).unwrap(), 151_935.0 * f64::from(-lead).exp());
            let loss = CrossEntropy::new(&logits, &target);
            assert_near(s, &read(s.run(&loss)), others.ln_1p());
            assert_near(s, &read(s.run(&Softmax::new(&logits, 0).log()))[..1], -others.ln_1p());
            assert_near(s, &read(s.run(&loss.backward(&filled(s, 1.0, &[]))))[..1], -others / (1.0 + others));
        }
    }
}

#[test]
fn an_average_pool_of_equal_whole_numbers_is_exact_and_neither_overflows_nor_underflows() {
    for s in SESSIONS.iter() {
        let pooled = |value, side| {
            read(s.run(&Pool::new(Pooling::Mean, &filled(s, value, &[1, 2, side, side]), [side; 2])))
        };
        for side in [3, 7, 10] {
            assert_eq!([pooled(1.0, side), pooled(255.0, side)], [[1.0; 2], [255.0; 2]], "{}", s.backend());
            assert_near(s, &pooled(f32::MAX, side), f32::MAX.into());
            assert_near(s, &pooled(2e-38, side), 2e-38f32.into());
        }
    }
}

#[test]
fn running_sums_of_probabilities_never_fall_and_stay_level_over_zeros() {
    let weight = |at: usize| {
        if at.is_multiple_of(7) { 0.0 } else { (-((at * at % 1009) as f32) / 40.0).exp() / 4000.0 }
    };
    for s in SESSIONS.iter() {
        for (len, lines) in [(128_256, 1), (1 << 21, 1), (40_000, 5)] {
            let x: Vec<_> = (0..len * lines).map(weight).collect();
            let sums = read(s.run(&Cumsum::new(&s.tensor(&x, [len, lines]).unwrap(), 0)));
            let is_wrong =
                |&at: &usize| sums[at] < sums[at - lines] || x[at] == 0.0 && sums[at] != sums[at - lines];
            assert_eq!((lines..x.len()).find(is_wrong), None, "{}", s.backend());
            assert_near(
                s,
                &sums[x.len() - lines..][..1],
                x.iter().step_by(lines).map(|&x| f64::from(x)).sum(),
            );
        }
    }
}

#[test]
fn a_constant_is_compared_in_the_type_of_the_tensor_but_multiplies_in_f32() {
    for s in SESSIONS.iter() {
        for &dtype in DType::FLOATS {
            let stored = s.run(&Map::new(0.1).shape([1]).dtype(dtype)).unwrap();
            let (x, tenth) = (Expr::from(&stored), Expr::from(0.1));
            let holds = |test: Expr| s.eval(test).unwrap().to_vec::<bool>().unwrap()[0];
            assert!(
                [x.eq(0.1), x.le(0.1), tenth.ge(&x), (-&x).abs().eq(0.1), x.maximum(0.0).eq(0.1)].map(holds)
                    == [true; 5]
            );
            assert!([x.gt(0.1), x.lt(0.1), x.ne(0.1), x.ge(1e30)].map(holds) == [false; 4]);
            let product = read(s.run(&Map::new(x.eq(&tenth) * &x * &tenth).dtype(DType::F32)));
            assert_eq!(product, [stored.to_f64().unwrap()[0] as f32 * 0.1]);
        }
    }
}

#[test]
fn the_slopes_of_activations_are_right_for_huge_arguments() {
    for s in SESSIONS.iter() {
        let (x, grad) = (vector(s, &[-3e38, -1e20, 1e20, 3e38]), filled(s, 1.0, &[4]));
        for function in [Unary::Silu, Unary::Gelu, Unary::GeluTanh] {
            assert_eq!(
                read(s.run(&UnaryBackward::new(function, &x, &grad))),
                [0.0, 0.0, 1.0, 1.0],
                "{function:?}"
            );
        }
        for function in [Unary::Tanh, Unary::Sigmoid, Unary::Erf] {
            assert_eq!(read(s.run(&UnaryBackward::new(function, &x, &grad))), [0.0; 4], "{function:?}");
        }
    }
}
