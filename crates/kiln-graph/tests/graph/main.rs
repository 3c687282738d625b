//! Graphs on every backend, against the same operators unfused.

mod inputs;
mod patterns;
mod random;

use std::sync::LazyLock;

use kiln::{Backend, DType, Session, Tensor};
use kiln_graph::{Explanation, Graph, Value};

static SESSIONS: LazyLock<Vec<Session>> = LazyLock::new(|| {
    let backends = Backend::ALL.iter().map(|&backend| (backend.name(), Session::open(backend)));
    kiln_check::present(backends).into_iter().map(|(_, session)| session).collect()
});

/// Multiples of 1/64 between -2 and 2. An integer gets four times that, and a bool the sign.
fn values(session: &Session, shape: &[usize], dtype: DType, seed: usize) -> Tensor {
    let value = |at: usize| match ((at * at * 31 + at * 7 + seed * 101) % 257) as f64 / 64.0 - 2.0 {
        value if dtype.is_float() => value,
        value if dtype == DType::Bool => f64::from(value > 0.0),
        value => dtype.wrap((4.0 * value) as i64) as f64,
    };
    session
        .tensor_from_f64(&(0..shape.iter().product()).map(value).collect::<Vec<_>>(), shape, dtype)
        .unwrap()
}

/// Requires the operators' stated accuracy, and so many further `roundings` to the result's type.
fn assert_close(got: &Tensor, want: &Tensor, roundings: f64, what: &str) {
    assert_eq!((got.shape(), got.dtype()), (want.shape(), want.dtype()), "{what}");
    let unit = match want.dtype() {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        _ => 0.0,
    };
    let (got, want) = (got.to_f64().unwrap(), want.to_f64().unwrap());
    let mean = want.iter().filter(|value| value.is_finite()).map(|value| value.abs()).sum::<f64>()
        / want.len() as f64;
    for (at, (got, want)) in got.into_iter().zip(want).enumerate() {
        let allowed = (2e-5 + roundings * unit) * (want.abs() + mean.max(0.1));
        let agrees =
            got == want || got.is_nan() && want.is_nan() || (got - want).abs() <= allowed && want.is_finite();
        assert!(agrees, "{what}: element {at} is {got}, but must be {want}");
    }
}

/// A graph, and tensors for its inputs.
struct Sample<'a> {
    session: &'a Session,
    graph: Graph,
    inputs: Vec<Tensor>,
}

impl<'a> Sample<'a> {
    fn new(session: &'a Session) -> Self {
        Self { session, graph: Graph::new(session), inputs: Vec::new() }
    }

    fn given(&mut self, tensor: Tensor) -> Value {
        self.inputs.push(tensor.clone());
        self.graph.input(tensor.shape(), tensor.dtype()).unwrap()
    }

    fn input(&mut self, shape: &[usize], dtype: DType) -> Value {
        self.given(values(self.session, shape, dtype, self.inputs.len()))
    }

    /// The operators that `outputs` take when fused, whose values must be those of the unfused graph. That one rounds each of
    /// its pieces.
    fn calls(self, outputs: &[Value]) -> Vec<&'static str> {
        let (mut explanation, mut pieces) = (Explanation::default(), Explanation::default());
        let fused =
            self.graph.clone().plan(outputs).unwrap().run_explained(&self.inputs, &mut explanation).unwrap();
        let unfused =
            self.graph.plan_unfused(outputs).unwrap().run_explained(&self.inputs, &mut pieces).unwrap();
        let roundings = pieces.calls().iter().map(|call| call.count).sum::<usize>() as f64;
        for (got, want) in fused.iter().zip(&unfused) {
            assert_close(got, want, roundings, &format!("on {}\n{explanation}", self.session.backend()));
        }
        explanation.calls().iter().flat_map(|call| vec![call.operator; call.count]).collect()
    }
}
