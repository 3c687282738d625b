//! Attention's expressions, against the same attention with a dense mask that the host has made.

use kiln::{
    DType, Session, Tensor,
    ops::{Attention, Expr, Map},
};

use crate::SESSIONS;

const HEADS: usize = 4;
const KEYS: usize = 160;
const DIM: usize = 32;
const HIDDEN: f32 = f32::NEG_INFINITY;

pub fn waves(s: &Session, shape: &[usize], step: f32) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|at| (at as f32 * step).sin()).collect();
    s.tensor(&values, shape).unwrap()
}

fn attention(s: &Session, queries: usize) -> Attention {
    let [k, v] = [1.3, 2.9].map(|step| waves(s, &[1, 2, KEYS, DIM], step));
    Attention::new(&waves(s, &[1, HEADS, queries, DIM], 0.7), &k, &v)
}

/// `bias` takes a head, a query's position and a key.
fn dense(s: &Session, queries: usize, bias: impl Fn(usize, usize, usize) -> f32) -> Attention {
    let of = |at: usize| bias(at / KEYS / queries, at / KEYS % queries + KEYS - queries, at % KEYS);
    let values: Vec<_> = (0..HEADS * queries * KEYS).map(of).collect();
    attention(s, queries).mask(&s.tensor(&values, [HEADS, queries, KEYS]).unwrap())
}

#[track_caller]
pub fn assert_near(got: &Tensor, wanted: &Tensor) {
    let [got, wanted] = [got, wanted].map(|tensor| tensor.to_f64().unwrap());
    let worst = got.iter().zip(&wanted).find(|(got, wanted)| (*got - *wanted).abs() >= 2e-5 || got.is_nan());
    assert_eq!((got.len(), worst), (wanted.len(), None));
}

#[test]
fn alibi_a_relative_bias_documents_and_a_prefix_match_their_dense_masks_forward_and_backward() {
    for (s, queries) in SESSIONS.iter().flat_map(|s| [(s, 1), (s, KEYS)]) {
        let slope = |head: usize| 0.5f32.powi(head as i32 + 1);
        let slopes = s.tensor(&[0, 1, 2, 3].map(slope), [HEADS]).unwrap();
        let table = waves(s, &[HEADS, 17], 0.4);
        let biases = table.to_vec::<f32>().unwrap();
        // Neighbouring numbers this large are equal as floats.
        let document = |at: usize| i32::MAX - (at / 50) as i32;
        let documents = s.tensor(&(0..KEYS).map(document).collect::<Vec<_>>(), [KEYS]).unwrap();
        let base = || attention(s, queries);
        let pairs = [
            (
                base()
                    .causal(true)
                    .score_mod(|score, at| score + Expr::lookup(&slopes, [at.head]) * (at.key - at.position)),
                dense(
                    s,
                    queries,
                    |head, own, key| if key > own { HIDDEN } else { slope(head) * (key as f32 - own as f32) },
                ),
            ),
            (
                base().score_mod(|score, at| {
                    score
                        + Expr::lookup(
                            &table,
                            [at.head, &((at.key - at.position).maximum(-8).minimum(8) + 8)],
                        )
                }),
                dense(s, queries, |head, own, key| biases[head * 17 + (key + 8).saturating_sub(own).min(16)]),
            ),
            (
                base().mask_mod(|at| {
                    Expr::lookup(&documents, [at.position]).eq(Expr::lookup(&documents, [at.key]))
                }),
                dense(s, queries, |_, own, key| if document(own) == document(key) { 0.0 } else { HIDDEN }),
            ),
            (
                base()
                    .mask_mod(|at| at.key.lt(40).maximum(at.key.le(at.position)))
                    .mask_mod(|at| at.key.ne(3)),
                dense(
                    s,
                    queries,
                    |_, own, key| if (key < 40 || key <= own) && key != 3 { 0.0 } else { HIDDEN },
                ),
            ),
        ];
        for (op, same) in pairs {
            assert_near(&s.run(&op).unwrap(), &s.run(&same).unwrap());
            if queries == KEYS {
                let grad = waves(s, &[1, HEADS, queries, DIM], 0.11);
                let [got, wanted] = [op, same].map(|op| s.run_all(&op.backward(&grad), &[]).unwrap());
                got.iter().zip(wanted.iter()).for_each(|((_, got), (_, wanted))| assert_near(got, wanted));
            }
        }
    }
}

#[test]
fn the_gradients_of_a_table_and_of_the_queries_match_central_differences() {
    let s = SESSIONS.last().unwrap();
    let (q, table, grad) =
        (waves(s, &[1, 2, 5, 8], 0.7), waves(s, &[2, 3], 0.9), waves(s, &[1, 2, 5, 8], 0.3));
    let op = |q: &Tensor, table: &Tensor| {
        Attention::new(q, &waves(s, &[1, 2, 7, 8], 1.3), &waves(s, &[1, 2, 7, 8], 2.9)).score_mod(
            |score, at| {
                let own = Expr::lookup(table, [at.head, &(at.key - at.query).abs().minimum(2)]);
                (&score * &own).tanh() / (&score * &score + 1.0)
                    + score.maximum(&own)
                    + (own.abs() + 1.0).pow(&score)
            },
        )
    };
    let loss = |q: &Tensor, table: &Tensor| -> f64 {
        let out = s.run(&op(q, table)).unwrap().to_f64().unwrap();
        out.iter().zip(grad.to_f64().unwrap()).map(|(out, grad)| out * grad).sum()
    };
    let grads = s.run_all(&op(&q, &table).backward(&grad).learning(&table), &[]).unwrap();
    for (own, got) in [(&q, grads.first()), (&table, grads.get("grad_0").unwrap())] {
        for (at, got) in got.to_f64().unwrap().into_iter().enumerate().take(6) {
            let [above, below] = [1e-3, -1e-3].map(|step| {
                let mut values = own.to_vec::<f32>().unwrap();
                values[at] += step;
                let moved = s.tensor(&values, own.shape()).unwrap();
                if own.rank() == 4 { loss(&moved, &table) } else { loss(&q, &moved) }
            });
            assert!((got - (above - below) / 2e-3).abs() < 2e-3, "element {at}: {got}, {above}, {below}");
        }
    }
}

/// With no scores but the biases, and one value, the gradient is that of one query times their number.
#[test]
fn the_gradient_of_a_table_adds_up_over_many_bands() {
    for s in SESSIONS.iter() {
        let constant =
            |value: f32, shape: [usize; 4]| s.tensor(&vec![value; shape.iter().product()], shape).unwrap();
        let (table, v) =
            (s.tensor(&[0.0f32; 2], [2]).unwrap(), s.tensor(&[1.0f32, 0.0], [1, 1, 2, 1]).unwrap());
        let op = Attention::new(&constant(0.0, [1, 1, 6000, 1]), &constant(0.0, [1, 1, 2, 1]), &v)
            .score_mod(|score, at| score + Expr::lookup(&table, [at.key]));
        let grads = s.run_all(&op.backward(&constant(1.0, [1, 1, 6000, 1])).learning(&table), &[]).unwrap();
        assert_eq!(grads.get("grad_0").unwrap().to_vec::<f32>().unwrap(), [1500.0, -1500.0]);
    }
}

/// Zero times NaN is NaN, so the result is finite only if no kernel has touched these values.
#[test]
fn blocks_that_are_wholly_hidden_are_skipped() {
    for (s, queries) in SESSIONS.iter().flat_map(|s| [(s, 1), (s, 70)]) {
        let values: Vec<_> =
            (0..1024 * DIM).map(|at| if (256..768).contains(&(at / DIM)) { f32::NAN } else { 2.0 }).collect();
        let (k, v) = (waves(s, &[1, 1, 1024, DIM], 1.3), s.tensor(&values, [1, 1, 1024, DIM]).unwrap());
        let base = || Attention::new(&waves(s, &[1, 1, queries, DIM], 0.7), &k, &v);
        let mask =
            s.tensor(&(0..1024).map(|key| !(100..900).contains(&key)).collect::<Vec<_>>(), [1024]).unwrap();
        for op in [base().mask(&mask), base().mask_mod(|at| at.key.lt(100).maximum(at.key.ge(900)))] {
            assert_near(
                &s.run(&op).unwrap(),
                &s.tensor(&vec![2.0f32; queries * DIM], [queries * DIM]).unwrap(),
            );
        }
    }
}

#[test]
fn a_bad_expression_is_an_error_that_names_its_cause() {
    for s in SESSIONS.iter() {
        let (table, wide) = (waves(s, &[KEYS - 1], 0.4), s.empty([KEYS], DType::I32).unwrap());
        let error =
            |op: Attention| s.run(&op).and_then(|out| out.to_f64()).err().map(|error| error.to_string());
        let strays =
            |queries| attention(s, queries).score_mod(|score, at| score + Expr::lookup(&table, [at.key]));
        for (op, words) in [
            (strays(1), "looks up `x0` outside its shape"),
            (strays(KEYS), "looks up `x0` outside its shape"),
            (
                attention(s, KEYS).mask_mod(|at| Expr::lookup(&table, [at.key - 1]).gt(9.0)),
                "outside its shape",
            ),
            (attention(s, 1).mask_mod(|at| Expr::lookup(&wide, [at.key / 2])), "an index of `x0` is a float"),
            (attention(s, 1).mask_mod(|at| Expr::lookup(&wide, [at.key, at.key])), "with 2 indices"),
            (attention(s, 1).score_mod(|score, _| score + &table), "`x0`"),
        ] {
            let error = error(op).unwrap_or_default();
            assert!(error.contains(words), "{words}: {error}");
        }
        assert_eq!(error(strays(KEYS).mask_mod(|at| at.key.lt(KEYS as i32 - 1))), None);
        let refusal = s.run(&Map::new(Expr::lookup(&table, [0]))).unwrap_err().to_string();
        assert!(refusal.contains("only attention's expressions"), "{refusal}");
    }
}

/// The gradient of each score is 8e-9 in the first case, and 1.2e7 in the second.
#[test]
fn the_gradient_in_f16_holds_when_that_of_the_scores_is_out_of_range() {
    for s in SESSIONS.iter().filter(|s| s.device().storage_type(DType::F16).is_ok()) {
        for (keys, grad, value, key) in [(10_000, 1e-3, 1e-2, 3e3), (2, 3e4, 1e2, 1e-3)] {
            let signs = |size: f64| {
                (0..keys * 8).map(|at| if at / 8 % 2 == 0 { size } else { -size }).collect::<Vec<_>>()
            };
            let of = |values: &[f64]| {
                s.context().tensor_from_f64(values, &[1, 1, values.len() / 8, 8], DType::F16).unwrap()
            };
            let (k, v, grad) = (of(&signs(key)), of(&signs(value)), of(&[grad; 8]));
            let got =
                s.run(&Attention::new(&of(&[0.0; 8]), &k, &v).backward(&grad)).unwrap().to_f64().unwrap();
            let want = 8f64.sqrt() * [k, v, grad].map(|all| all.to_f64().unwrap()[0]).iter().product::<f64>();
            assert!(
                got.iter().all(|got| (got / want - 1.0).abs() <= 2f64.powi(-10)),
                "{s:?}: {got:?} for {want}"
            );
        }
    }
}
