//! The rows of the sparse operators and of CG.

mod matrices;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kiln::{
    Case, DType, Op, Session, Tensor,
    ops::{Expr, Map, Sddmm, Spmm, TriangularSolve},
    sparse::{Csr, Method, Preconditioner, Solver},
};
use kiln_launch::{Cost, DeviceKind, Operator};
pub use matrices::Kind;
use serde_json::json;

use crate::{
    operators,
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

/// The entries of each matrix.
const ENTRIES: usize = 10_000_000;

/// The columns of a dense operand.
const WIDTH: usize = 64;

const TOLERANCE: f64 = 1e-6;

/// What is done with a matrix.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Vector,
    Matrix,
    Transposed,
    Sampled,
    Triangular,
    Cg,
}

impl Work {
    /// The rows of a kind of matrix.
    pub fn on(kind: Kind) -> impl Iterator<Item = Self> {
        let more: &[_] = match kind {
            Kind::Stencil => &[Self::Triangular],
            Kind::PowerLaw => &[Self::Transposed, Self::Sampled],
            Kind::Uniform => &[],
        };
        [Self::Vector, Self::Matrix, Self::Cg].into_iter().chain(more.iter().copied())
    }

    pub fn label(self, kind: Kind) -> Label {
        let (op, options) = match self {
            Self::Vector => (Spmm::NAME, "columns=1".into()),
            Self::Matrix => (Spmm::NAME, format!("columns={WIDTH}")),
            Self::Transposed => (Spmm::NAME, "columns=1 transpose=true".into()),
            Self::Sampled => (Sddmm::NAME, format!("k={WIDTH}")),
            Self::Triangular => (TriangularSolve::NAME, "upper=false".into()),
            Self::Cg => ("cg", format!("jacobi={}", kind != Kind::Stencil)),
        };
        let dtype = if self == Self::Cg { DType::F64 } else { DType::F32 };
        Label { op, problem: format!("sparse={} {options}", kind.name()), dtype }
    }
}

/// Checks and times `works` on one matrix. On a GPU an operator gets a row for each variant.
pub fn measure(
    session: &Session,
    kind: Kind,
    works: &[Work],
    peers: &Peers,
    record: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<()> {
    let a = kind.matrix(ENTRIES).upload(session.context(), DType::F32)?.to_csr()?.coalesce()?;
    let (pattern, side) = (a.pattern(), a.shape()[0]);
    let random = |seed, shape: &[usize]| session.run(&Map::new(Expr::uniform(seed) - 0.5).shape(shape));
    let tensors = |others: Vec<(&str, Tensor)>| -> BTreeMap<_, _> {
        let own = [("row_ptr", pattern.row_ptr().clone()), ("col_idx", pattern.col_idx().clone())];
        own.into_iter().chain(others).map(|(name, tensor)| (name.to_string(), tensor)).collect()
    };
    for &work in works {
        let (label, values) = (work.label(kind), ("values", a.values().clone()));
        // The case only carries the attributes, and the type.
        let case = Case::new().random("values", DType::F32, []);
        let (operator, case, inputs) = match work {
            Work::Vector | Work::Matrix | Work::Transposed => {
                let x = random(1, &[side, WIDTH][..if work == Work::Matrix { 2 } else { 1 }])?;
                let case = case.attr("cols", side).attr("transpose", work == Work::Transposed);
                (Operator::of::<Spmm>(), case, vec![values, ("x", x)])
            }
            Work::Sampled => {
                let (a, b) = (random(1, &[side, WIDTH])?, random(2, &[side, WIDTH])?.transpose(0, 1)?);
                (Operator::of::<Sddmm>(), case, vec![("a", a), ("b", b)])
            }
            Work::Triangular => (
                Operator::of::<TriangularSolve>(),
                case.attr("upper", false),
                vec![values, ("b", random(1, &[side])?)],
            ),
            Work::Cg if session.device().storage_type(DType::F64).is_err() => {
                eprintln!("NOT RUN: {label}: the device has no f64");
                continue;
            }
            Work::Cg => {
                let (values, b) =
                    (session.cast(a.values(), DType::F64)?, session.cast(&random(1, &[side])?, DType::F64)?);
                let (a, inputs) = (Csr::on(pattern, &values)?, tensors(vec![("values", values), ("b", b)]));
                record(cg(session, kind, &a, inputs, peers).with_context(|| label)?)?;
                continue;
            }
        };
        let inputs = tensors(inputs);
        let variants = operator.call(inputs.clone(), case.attrs.clone())?.variants(session.device());
        let is_cpu = matches!(session.device().kind, DeviceKind::Cpu(_));
        for variant in variants.into_iter().take(if is_cpu { 1 } else { usize::MAX }) {
            let row = operators::measure_on(session, &operator, &case, inputs.clone(), variant, peers);
            let mut row = row.with_context(|| label.clone())?;
            row.label = label.clone();
            record(row)?;
        }
    }
    Ok(())
}

fn cg(
    session: &Session,
    kind: Kind,
    a: &Csr,
    inputs: BTreeMap<String, Tensor>,
    peers: &Peers,
) -> Result<Row> {
    let (label, b, jacobi) = (Work::Cg.label(kind), inputs["b"].clone(), kind != Kind::Stencil);
    let preconditioner = if jacobi { Preconditioner::Jacobi } else { Preconditioner::None };
    let solver = Solver::new(a, Method::Cg, preconditioner)?.tolerance(TOLERANCE);
    let solution = solver.solve(&b)?;
    let product = Spmm::new(a, &solution.x);
    let (problem, want) = (product.problem()?, b.to_f64()?);
    let errors = product.reference(&problem)?.into_iter().zip(&want).map(|(got, want)| (got - want).powi(2));
    let residual = (errors.sum::<f64>() / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
    ensure!(residual <= TOLERANCE, "the result is wrong: its residual is {residual:e}");

    let attrs = json!({ "tolerance": TOLERANCE, "jacobi": jacobi });
    let rivals = peers.enter(&Task { op: label.op, attrs, inputs, expected: solution.x })?;
    let theirs = peers.ask("iterations", json!({}))?;
    // Beside its product, a step reads and writes three vectors and reads a fourth.
    let (step, steps) = (Spmm::cost(&problem), solution.iterations);
    let cost =
        Cost { flops: steps * (step.flops + 10 * b.numel()), bytes: steps * (step.bytes + 7 * b.bytes()) };
    let ours = timing::local(|| Ok(solver.solve(&b).map(drop)?), || Ok(session.sync()?));
    let mut row = Row::measure(label, session, "default", cost, ours, rivals)?;
    row.iterations = [("kiln", steps)].into_iter().chain(theirs.map(|count| ("scipy", count))).collect();
    Ok(row)
}
