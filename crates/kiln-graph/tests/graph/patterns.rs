//! What is fused and recognized, and what must not be.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use kiln::{
    DType::{self, BF16, Bool, F32, I8, I32},
    Result,
    ops::{
        Binary::{self, Add, Div, Mul, Pow, Sub},
        Reduction, Unary,
    },
};
use kiln_graph::{ConvOptions, Explanation, Graph, Slice, Value};

use crate::{SESSIONS, Sample};

/// Requires the graph that `build` makes to take just these `operators`.
#[track_caller]
fn takes<const N: usize>(operators: &[&str], build: impl Fn(&mut Sample) -> Result<[Value; N]>) {
    for session in SESSIONS.iter() {
        let mut sample = Sample::new(session);
        let outputs = build(&mut sample).unwrap();
        assert_eq!(sample.calls(&outputs), operators);
    }
}

/// Its result, and the powers on the way.
pub fn softmax(g: &mut Graph, x: Value, dim: usize) -> Result<[Value; 2]> {
    let greatest = g.reduce(Reduction::Max, x, &[dim])?;
    let powers = g.binary(Sub, x, greatest).and_then(|shifted| g.unary(Unary::Exp, shifted))?;
    let total = g.reduce(Reduction::Sum, powers, &[dim])?;
    Ok([g.binary(Div, powers, total)?, powers])
}

/// `x / sqrt(mean(x^2) + eps)` along `dim`, after its mean is taken away if it `is_centered`.
pub fn norm(g: &mut Graph, x: Value, dim: usize, is_centered: bool) -> Result<Value> {
    let x = if is_centered {
        g.reduce(Reduction::Mean, x, &[dim]).and_then(|mean| g.binary(Sub, x, mean))?
    } else {
        x
    };
    let square = g.binary(Mul, x, x).and_then(|squares| g.reduce(Reduction::Mean, squares, &[dim]))?;
    let root = g.binary_scalar(Add, square, 0.1).and_then(|sum| g.unary(Unary::Sqrt, sum))?;
    g.binary(Div, x, root)
}

pub fn gelu(g: &mut Graph, x: Value, divisor: f64) -> Result<Value> {
    let curve = g.binary_scalar(Div, x, divisor).and_then(|x| g.unary(Unary::Erf, x))?;
    let product = g.binary_scalar(Add, curve, 1.0).and_then(|gate| g.binary(Mul, x, gate))?;
    g.binary_scalar(Div, product, 2.0)
}

fn fill(g: &mut Graph, x: Value, mask: Value, value: f64) -> Result<Value> {
    g.scalar(value, g.dtype(x)).and_then(|value| g.select(mask, value, x))
}

#[test]
fn a_chain_folds_into_the_matmul_convolution_or_reduction_beside_it() {
    for dtype in [F32, BF16] {
        takes(&["matmul"], |s| {
            let [x, weight, bias, residual] =
                [&[6, 5][..], &[5, 8], &[8], &[3, 2, 8]].map(|shape| s.input(shape, dtype));
            let y = s.graph.matmul(x, weight).and_then(|y| s.graph.reshape(y, &[2, 3, 8]))?;
            let y = s.graph.binary(Add, y, bias).and_then(|y| s.graph.transpose(y, 0, 1))?;
            let y = s.graph.unary(Unary::Relu, y)?;
            s.graph.binary(Mul, y, bias).map(|y| [y, residual])
        });
    }
    takes(&["conv"], |s| {
        let [x, weight, bias, residual] =
            [&[2, 3, 5, 5][..], &[4, 3, 3, 3], &[4], &[2, 4, 3, 3]].map(|shape| s.input(shape, F32));
        let y = s.graph.conv(x, weight, Some(bias), ConvOptions::default())?;
        s.graph.binary(Add, y, residual).and_then(|y| s.graph.unary(Unary::Relu, y)).map(|y| [y])
    });
    takes(&["reduce"], |s| {
        let [a, b] = [[4, 9], [1, 9]].map(|shape| s.input(&shape, F32));
        let errors = s.graph.binary(Sub, a, b).and_then(|y| s.graph.unary(Unary::Abs, y))?;
        s.graph.reduce(Reduction::Mean, errors, &[1]).map(|y| [y])
    });
}

#[test]
fn a_product_that_is_returned_or_meets_its_own_transpose_is_stored() {
    for is_returned in [true, false] {
        takes(&["matmul", "map"], |s| {
            let x = s.input(&[5, 5], F32);
            let product = s.graph.matmul(x, x)?;
            let other = if is_returned { x } else { s.graph.transpose(product, 0, 1)? };
            Ok([s.graph.binary(Sub, product, other)?, if is_returned { product } else { x }])
        });
    }
}

#[test]
fn a_chain_past_the_limits_of_an_expression_is_split() {
    for session in SESSIONS.iter() {
        let mut s = Sample::new(session);
        let mut sum = s.input(&[7], F32);
        for _ in 0..40 {
            let term = s.input(&[7], F32);
            sum = s.graph.binary(Add, sum, term).unwrap();
        }
        let sum = (0..5000).fold(sum, |sum, _| s.graph.unary(Unary::Neg, sum).unwrap());
        assert!(s.calls(&[sum]).len() < 100);
    }
}

#[test]
fn a_chain_with_exponentially_many_views_is_split() {
    let mut s = Sample::new(&SESSIONS[0]);
    let first = s.input(&[4, 4], F32);
    let last = (0..40).try_fold(first, |x, _| {
        s.graph.transpose(x, 0, 1).and_then(|other| s.graph.binary(Binary::Maximum, x, other))
    });
    assert!(s.calls(&[last.unwrap()]).len() < 40);
}

#[test]
fn integers_keep_their_type_beside_floats() -> Result<()> {
    for session in SESSIONS.iter() {
        let mut s = Sample::new(session);
        let (x, bytes) =
            (s.given(session.tensor(&[1.0f32, -1.0], [2])?), s.given(session.tensor(&[100i8, 100], [2])?));
        let (mask, g) = (s.given(session.tensor(&[true, false], [2])?), &mut s.graph);
        let (odd, zero, three, one) =
            (g.scalar(16_777_217, I32)?, g.scalar(0, I32)?, g.scalar(3, F32)?, g.scalar(1, F32)?);
        let chosen =
            g.binary_scalar(Binary::Gt, x, 0.0).and_then(|is_positive| g.select(is_positive, odd, zero))?;
        let large = g.select(mask, three, one).and_then(|factor| g.binary_scalar(Mul, factor, 1e9))?;
        let outputs = [chosen, g.cast(large, I32)?, g.reduce(Reduction::Sum, bytes, &[0])?];
        let results = s.graph.plan(&outputs)?.run(&s.inputs)?;
        assert_eq!(
            [results[0].to_vec::<i32>()?, results[1].to_vec()?],
            [[16_777_217, 0], [i32::MAX, 1_000_000_000]]
        );
        assert_eq!((results[2].dtype(), results[2].to_f64()?), (I8, vec![-56.0]));
    }
    Ok(())
}

#[test]
fn softmax_is_recognized_unless_a_piece_is_needed() {
    for dim in [0, 1] {
        takes(&["softmax"], |s| {
            let x = s.input(&[4, 9], F32);
            softmax(&mut s.graph, x, dim).map(|[y, _]| [y])
        });
    }
    takes(&["reduce", "map", "reduce", "map"], |s| {
        let x = s.input(&[4, 9], F32);
        softmax(&mut s.graph, x, 1)
    });
    takes(&["softmax"], |s| {
        let (x, g) = (s.input(&[4, 9], BF16), &mut s.graph);
        let x = g.cast(x, F32)?;
        let shifted = g.reduce(Reduction::Max, x, &[1]).and_then(|greatest| g.binary(Sub, x, greatest))?;
        let total = g.unary(Unary::Exp, shifted).and_then(|powers| g.reduce(Reduction::Sum, powers, &[1]))?;
        let y = g.unary(Unary::Log, total).and_then(|log| g.binary(Sub, shifted, log))?;
        g.cast(y, BF16).map(|y| [y])
    });
}

#[test]
fn norms_are_recognized_with_their_weight_and_bias() {
    let affine = |dim: usize, is_centered: bool, weight: &'static [usize]| {
        move |s: &mut Sample| {
            let [x, weight, bias] = [&[9, 9][..], weight, &[9]].map(|shape| s.input(shape, F32));
            let y = norm(&mut s.graph, x, dim, is_centered).and_then(|y| s.graph.binary(Mul, weight, y))?;
            s.graph.binary(Add, y, bias).map(|y| [y])
        }
    };
    takes(&["layer_norm"], affine(1, true, &[9]));
    takes(&["rms_norm", "map"], affine(1, false, &[1, 9]));
    takes(&["layer_norm", "map"], affine(1, true, &[9, 1]));
    takes(&["reduce", "map"], affine(0, false, &[9]));
    // Hugging Face's.
    takes(&["rms_norm"], |s| {
        let ([x, weight], g) = ([&[3, 9][..], &[9]].map(|shape| s.input(shape, BF16)), &mut s.graph);
        let x = g.cast(x, F32)?;
        let square =
            g.binary_scalar(Pow, x, 2.0).and_then(|squares| g.reduce(Reduction::Mean, squares, &[1]))?;
        let factor = g.binary_scalar(Add, square, 1e-6).and_then(|sum| g.unary(Unary::Rsqrt, sum))?;
        let y = g.binary(Mul, x, factor).and_then(|y| g.cast(y, BF16))?;
        g.binary(Mul, weight, y).map(|y| [y])
    });
    // PyTorch's.
    takes(&["layer_norm"], |s| {
        let (x, g) = (s.input(&[3, 9], F32), &mut s.graph);
        let centered = g.reduce(Reduction::Mean, x, &[1]).and_then(|mean| g.binary(Sub, x, mean))?;
        let sum =
            g.reduce(Reduction::Var, x, &[1]).and_then(|variance| g.binary_scalar(Add, variance, 1e-5))?;
        g.unary(Unary::Rsqrt, sum).and_then(|factor| g.binary(Mul, centered, factor)).map(|y| [y])
    });
}

#[test]
fn gelu_is_recognized_only_with_its_own_constants() {
    let by_tanh = |g: &mut Graph, x: Value, cubic: f64| {
        let cube = g.binary_scalar(Pow, x, 3.0).and_then(|cube| g.binary_scalar(Mul, cube, cubic))?;
        let inner = g.binary(Add, x, cube).and_then(|sum| g.binary_scalar(Mul, sum, FRAC_2_PI.sqrt()))?;
        let gate = g.unary(Unary::Tanh, inner).and_then(|curve| g.binary_scalar(Add, curve, 1.0))?;
        g.binary_scalar(Mul, x, 0.5).and_then(|half| g.binary(Mul, half, gate))
    };
    for session in SESSIONS.iter() {
        for (is_tanh, constant, is_gelu) in
            [(false, SQRT_2, true), (false, 1.4, false), (true, 0.044715, true), (true, 0.045, false)]
        {
            let mut s = Sample::new(session);
            let x = s.given(session.tensor(&[-7.0f32, -1.0, 0.5, 3.0], [4]).unwrap());
            let y =
                if is_tanh { by_tanh(&mut s.graph, x, constant) } else { gelu(&mut s.graph, x, constant) }
                    .unwrap();
            // The pieces cancel to zero in the tail, and kiln's form does not.
            let tail = s.graph.clone().plan(&[y]).unwrap().run(&s.inputs).unwrap()[0].to_f64().unwrap()[0];
            assert_eq!(tail < 0.0, is_gelu, "{constant}");
            assert_eq!(s.calls(&[y]), ["map"]);
        }
    }
}

#[test]
fn rope_is_recognized_in_each_spelling() {
    let sides = |s: &mut Sample, step: usize| {
        let x = s.input(&[2, 3, 5, 8], F32);
        let [a, b] = [0, if step == 1 { 4 } else { 1 }]
            .map(|start| s.graph.narrow(x, 3, Slice { start, len: 4, step }).unwrap());
        [x, a, b]
    };
    let sum = |g: &mut Graph, function: Binary, [a, b, c, d]: [Value; 4]| {
        let (first, second) = (g.binary(Mul, a, b)?, g.binary(Mul, c, d)?);
        g.binary(function, first, second)
    };
    for (step, is_rotation) in [(1, true), (2, true), (1, false)] {
        takes(if is_rotation { &["rope"] } else { &["map", "map"] }, |s| {
            let ([_, a, b], [cos, sin], g) =
                (sides(s, step), [0; 2].map(|_| s.input(&[5, 4], F32)), &mut s.graph);
            let turned = [
                sum(g, Sub, [a, cos, b, sin])?,
                sum(g, Add, [if is_rotation { sin } else { cos }, a, b, cos])?,
            ];
            let stacked = turned.map(|side| g.reshape(side, &[2, 3, 5, 4, 1]).unwrap());
            if step == 1 { g.concat(&turned, 3) } else { g.concat(&stacked, 4) }.map(|y| [y])
        });
    }
    // Halves that end up interleaved are no RoPE of kiln's.
    for session in SESSIONS.iter() {
        let mut s = Sample::new(session);
        let ([_, a, b], [cos, sin], g) =
            (sides(&mut s, 1), [0; 2].map(|_| s.input(&[5, 4], F32)), &mut s.graph);
        let turned = [sum(g, Sub, [a, cos, b, sin]), sum(g, Add, [a, sin, b, cos])];
        let stacked = turned.map(|side| g.reshape(side.unwrap(), &[2, 3, 20, 1]).unwrap());
        let y = g.concat(&stacked, 3).unwrap();
        assert!(!s.calls(&[y]).contains(&"rope"));
    }
    for are_doubled in [true, false] {
        takes(if are_doubled { &["rope"] } else { &["map", "map"] }, |s| {
            let [x, a, b] = sides(s, 1);
            let [cos, sin] = [0; 2].map(|_| {
                let table = s.input(&[5, if are_doubled { 4 } else { 8 }], F32);
                if are_doubled { s.graph.concat(&[table; 2], 1).unwrap() } else { table }
            });
            let swapped =
                s.graph.unary(Unary::Neg, b).and_then(|negated| s.graph.concat(&[negated, a], 3))?;
            sum(&mut s.graph, Add, [x, cos, swapped, sin]).map(|y| [y])
        });
    }
    takes(&["map", "map"], |s| {
        let [x, signs, table] = [[6, 5, 4, 2], [1, 1, 2, 4], [1, 5, 8, 2]].map(|shape| s.input(&shape, F32));
        let mixed = s.graph.matmul(x, signs).and_then(|mixed| s.graph.reshape(mixed, &[6, 5, 8, 2]))?;
        s.graph
            .binary(Mul, mixed, table)
            .and_then(|terms| s.graph.reduce(Reduction::Sum, terms, &[3]))
            .map(|y| [y])
    });
}

/// How a graph treats its scores.
#[derive(Clone, Copy, Default)]
struct Scores {
    bias: Option<f64>,
    fill: Option<f64>,
    zeroes: bool,
    /// Whether its matmuls have one batch dimension, as PyTorch's do.
    is_flat: bool,
}

/// Attention with grouped heads, whose mask hides all from the third query. It gives the weights too.
fn attention(s: &mut Sample, dtype: DType, scores: Scores) -> Result<[Value; 2]> {
    let q = s.input(&[2, 4, 3, 8], dtype);
    let [k, v] = [0; 2].map(|_| {
        let shared = s.input(&[2, 2, 1, 5, 8], dtype);
        s.graph
            .broadcast(shared, &[2, 2, 2, 5, 8])
            .and_then(|all| s.graph.reshape(all, &[2, 4, 5, 8]))
            .unwrap()
    });
    let hidden: Vec<_> = (0..15).map(|at| at >= 10 || at % 3 == 1).collect();
    let mask = s.given(s.session.tensor(&hidden, [1, 1, 3, 5])?);
    let added: Vec<_> =
        hidden.iter().map(|&hidden| if hidden { scores.bias.unwrap_or(0.0) } else { 0.25 }).collect();
    let (bias, g) = (s.given(s.session.tensor_from_f64(&added, &[3, 5], dtype)?), &mut s.graph);
    let product = |g: &mut Graph, operands: [Value; 2]| {
        let flat = |x: Value| g.reshape(x, &[&[8], &g.shape(x)[2..]].concat()).unwrap();
        let [a, b] = if scores.is_flat { operands.map(flat) } else { operands };
        g.matmul(a, b).and_then(|y| g.reshape(y, &[&[2, 4], &g.shape(y)[g.shape(y).len() - 2..]].concat()))
    };
    let keys = g.transpose(k, 2, 3)?;
    let mut x = product(g, [q, keys]).and_then(|x| g.binary_scalar(Div, x, 4.0))?;
    x = if scores.bias.is_some() { g.binary(Add, x, bias)? } else { x };
    x = scores.fill.map_or(Ok(x), |value| fill(g, x, mask, value))?;
    x = if scores.zeroes {
        g.reduce(Reduction::Min, mask, &[3]).and_then(|rows| fill(g, x, rows, 0.0))?
    } else {
        x
    };
    let [weights, _] = softmax(g, x, 3)?;
    let weights = if scores.zeroes { fill(g, weights, mask, 0.0)? } else { weights };
    let out = product(g, [weights, v]).and_then(|out| g.transpose(out, 1, 2))?;
    Ok([g.reshape(out, &[2, 3, 32])?, weights])
}

#[test]
fn attention_is_recognized_and_a_hidden_row_keeps_its_meaning() {
    let (plain, hidden, least) = (Scores::default(), Some(f64::NEG_INFINITY), Some(f32::MIN.into()));
    let cases: [(&[&str], Scores); 8] = [
        (&["attention"], plain),
        (&["attention"], Scores { is_flat: true, ..plain }),
        (&["map", "attention"], Scores { fill: hidden, zeroes: true, ..plain }),
        (&["map", "attention", "map"], Scores { fill: hidden, ..plain }),
        (&["map", "attention"], Scores { fill: least, is_flat: true, ..plain }),
        (&["attention", "map"], Scores { bias: hidden, ..plain }),
        (&["attention", "map"], Scores { bias: least, ..plain }),
        (&["map", "attention", "map"], Scores { bias: Some(-1.0), fill: Some(-1e4), ..plain }),
    ];
    for (operators, scores) in cases {
        takes(operators, |s| attention(s, F32, scores).map(|[out, _]| [out]));
    }
    takes(cases[2].0, |s| attention(s, BF16, cases[2].1).map(|[out, _]| [out]));
    takes(&["copy", "copy", "matmul", "softmax", "matmul"], |s| attention(s, F32, plain));
}

#[test]
fn an_explanation_names_the_pieces_and_what_was_left() {
    let (mut s, mut explanation) = (Sample::new(&SESSIONS[0]), Explanation::default());
    let [x, truths] = [F32, Bool].map(|dtype| s.input(&[2, 3], dtype));
    explanation.leave("aten.exp", s.graph.unary(Unary::Exp, truths).unwrap_err());
    let [y, _] = softmax(&mut s.graph, x, 1).unwrap();
    let plan = s.graph.plan(&[y]).unwrap();
    (0..2).for_each(|_| drop(plan.run_explained(&s.inputs, &mut explanation).unwrap()));
    let told = "    2 x softmax: amax sub exp sum div\n    1 x aten.exp is left to the framework: exp: it takes no bool\n";
    assert_eq!(explanation.to_string(), told);
}
