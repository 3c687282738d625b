//! Formulas of an element's indices, which look tensors up at indices of their own making.
//!
//! Each step has a type. Indices, whole constants, integer tensors and truths are `i32`, and stay so under all that
//! integers have but `pow`. All else is `f32`.

use std::sync::Arc;

use cubecl::prelude::*;
use kiln_launch::{AnyView, BY_ZERO, Check, DType, Launch, MAX_NARROW, Result, Tensor};

use super::{
    Binary, Constant, Expr, Formula, Node,
    formula::{MAX_INDICES, Program, Step},
    function::Domain,
    kernel::is_zero,
    math::{binary, unary},
};

/// The number of an element's [coordinates](Expr::coordinate). The first four are its indices in a tensor that is broadcast.
pub const COORDINATES: usize = 5;

/// The bit of [`Expr::product`] in a set of coordinates.
const PRODUCT: u8 = 1 << COORDINATES;

/// What is known of a step when a kernel compiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    is_whole: bool,
    /// The set of coordinates that it depends on.
    depends: u8,
}

impl Expr {
    /// The same, with a lookup in place of each tensor that is broadcast. It must have passed [`Formula::check_indexed`].
    pub fn looked_up(&self, product: &Expr) -> Result<Self> {
        self.with_leaves(&mut Vec::new(), &|leaf| {
            Ok(match &*leaf.node {
                Node::Tensor(tensor) => {
                    let dims = (MAX_INDICES - tensor.rank()..).zip(tensor.shape());
                    Self::lookup(
                        tensor,
                        dims.map(|(dim, &len)| if len == 1 { 0.into() } else { Self::coordinate(dim) }),
                    )
                }
                Node::Product => product.clone(),
                _ => leaf.clone(),
            })
        })
    }
}

/// The elements from a tensor's first to its last.
fn span(tensor: &Tensor) -> usize {
    tensor.layout().span().len()
}

impl Formula {
    fn whole(&self, constant: usize) -> Option<i32> {
        if let Constant::Whole(value) = self.constants[constant] { value.try_into().ok() } else { None }
    }

    fn kinds(&self) -> Vec<Kind> {
        let mut kinds = Vec::<Kind>::new();
        for step in self.program.steps.iter() {
            let all = |steps: &[usize]| steps.iter().all(|&step| kinds[step].is_whole);
            let any = |steps: &[usize]| steps.iter().fold(0, |set, &step| set | kinds[step].depends);
            let is_whole = |tensor: usize| !self.tensors()[tensor].dtype().is_float();
            let (is_whole, depends) = match *step {
                Step::Tensor(at) => (is_whole(at), PRODUCT - 1),
                Step::Lookup(at, count, indices) => (is_whole(at), any(&indices[..count.min(MAX_INDICES)])),
                Step::Constant(index) => (self.whole(index).is_some(), 0),
                Step::Coordinate(number) => (true, 1 << number.min(COORDINATES)),
                Step::Product | Step::Position | Step::Uniform(_) | Step::RoundTo(..) => (false, PRODUCT),
                Step::Unary(function, x) => (function.domain() != Domain::Floats && all(&[x]), any(&[x])),
                Step::Binary(function, a, b) => (
                    function.is_comparison()
                        || function.domain() != Domain::Floats && function != Binary::Pow && all(&[a, b]),
                    any(&[a, b]),
                ),
                Step::Select(condition, a, b) => (all(&[a, b]), any(&[condition, a, b])),
            };
            kinds.push(Kind { is_whole, depends });
        }
        kinds
    }

    /// Whether its first result depends on [`Expr::coordinate`] of `number`.
    pub fn depends_on(&self, number: usize) -> bool {
        self.kinds()[self.program.roots[0]].depends >> number & 1 == 1
    }

    /// Checks it as an [`Indexed`] formula over `shape`.
    pub fn check_indexed(&self, check: Check, shape: [usize; MAX_INDICES]) -> Result<()> {
        self.check_size(check)?;
        self.check_leaves(check, true, false)?;
        let (kinds, inputs) = (self.kinds(), self.inputs().collect::<Vec<_>>());
        for &(name, tensor) in &inputs {
            check.dtype(
                name,
                tensor,
                &[DType::FLOATS, &[DType::I32, DType::I8, DType::U8, DType::Bool]].concat(),
            )?;
            check.limit(tensor.rank(), MAX_INDICES, || format!("the rank of `{name}`"))?;
            check.limit(span(tensor).max(tensor.numel()), MAX_NARROW, || format!("the size of `{name}`"))?;
        }
        self.program.steps.iter().try_for_each(|step| match *step {
            Step::Tensor(at) => check.broadcast(inputs[at].0, inputs[at].1, &shape).map(drop),
            Step::Coordinate(number) => check.limit(number, COORDINATES - 1, || "a coordinate's number".into()),
            Step::RoundTo(..) => check.argument(false, || "its expressions take no `round_to`".into()),
            Step::Lookup(at, count, indices) => {
                let (name, tensor) = inputs[at];
                check.shape(count == tensor.rank() && (tensor.numel() > 0 || shape.contains(&0)), || {
                    format!("`{name}` has shape {:?}, but is looked up with {count} indices", tensor.shape())
                })?;
                check.argument(indices[..count].iter().all(|&index| kinds[index].is_whole), || {
                    format!("an index of `{name}` is a float; build it from indices, integers and integer tensors, with no `/`")
                })
            }
            _ => step.check_operands(check, step.operands().all(|operand| kinds[operand].is_whole)),
        })
    }

    /// Two words for each constant: its bits, and whether it is whole.
    pub fn indexed_words(&self) -> impl Iterator<Item = u32> {
        (0..self.constants.len()).flat_map(|index| match self.whole(index) {
            Some(whole) => [whole.cast_unsigned(), 1],
            None => [(self.constants[index].value() as f32).to_bits(), 0],
        })
    }

    /// The launch argument. It must have no tensor but in [lookups](Expr::looked_up).
    pub fn indexed(&self, launch: &Launch) -> Result<IndexedLaunch> {
        let table = |tensor: &Tensor| {
            let (layout, words) =
                (tensor.layout(), |all: &[usize]| all.iter().map(|&word| word as u32).collect());
            let flat = tensor.as_strided([span(tensor)], [1], layout.offset())?;
            Ok(TableLaunch::new(
                launch.any_rows_of(&flat, 1)?.scalar(),
                words(tensor.shape()),
                words(layout.strides()),
            ))
        };
        Ok(IndexedLaunch::new(
            self.tensors().iter().map(table).collect::<Result<_>>()?,
            self.indexed_words().step_by(2).map(u32::cast_signed).collect(),
            self.program.clone(),
            self.kinds().into(),
        ))
    }

    /// What gives its results on the host, for an element's coordinates and its [`Expr::product`]. A lookup out of range is NaN.
    pub fn indexed_reference(&self) -> Result<impl Fn([i64; COORDINATES], f64) -> Vec<f64> + use<>> {
        let tables = self.tensors().iter().map(Tensor::to_f64).collect::<Result<Vec<_>>>()?;
        let formula = self.clone();
        Ok(move |coordinates: [i64; COORDINATES], product: f64| {
            let mut values = Vec::<f64>::new();
            for step in formula.program.steps.iter() {
                values.push(match *step {
                    Step::Lookup(at, _, indices) => {
                        let place = formula.tensors()[at].shape().iter().zip(indices).try_fold(
                            0,
                            |place, (&len, index)| {
                                (0.0..len as f64)
                                    .contains(&values[index])
                                    .then(|| place * len + values[index] as usize)
                            },
                        );
                        place.map_or(f64::NAN, |place| tables[at][place])
                    }
                    Step::Constant(index) => formula.constants[index].value(),
                    Step::Coordinate(number) => coordinates[number] as f64,
                    Step::Product => product,
                    Step::Unary(function, x) => function.reference(values[x]),
                    Step::Binary(function, a, b) => function.reference(values[a], values[b]),
                    Step::Select(condition, a, b) => values[if values[condition] != 0.0 { a } else { b }],
                    Step::Tensor(_) | Step::Position | Step::Uniform(_) | Step::RoundTo(..) => f64::NAN,
                });
            }
            formula.program.roots.iter().map(|&root| values[root]).collect()
        })
    }
}

fn index_step(indices: [usize; MAX_INDICES], dim: usize) -> usize {
    indices[dim]
}

/// A tensor of any layout, as one row.
#[derive(CubeType, CubeLaunch)]
pub struct Table {
    values: AnyView,
    lens: Sequence<u32>,
    strides: Sequence<u32>,
}

/// A [`Formula`] of coordinates and lookups, inside a kernel.
#[derive(CubeType, CubeLaunch)]
pub struct Indexed {
    tables: Sequence<Table>,
    constants: Sequence<i32>,
    #[cube(comptime)]
    program: Program,
    #[cube(comptime)]
    kinds: Arc<[Kind]>,
}

/// The values of a formula's steps.
#[derive(CubeType)]
pub struct Values<N: Size> {
    bits: Sequence<Vector<i32, N>>,
    /// One more than the number of a tensor that the value was looked up outside of, or than [`BY_ZERO`], or else zero.
    strays: Sequence<Vector<u32, N>>,
    /// The set of coordinates that were not given. Steps that depend on those have no values yet.
    #[cube(comptime)]
    lacks: u8,
}

#[cube]
impl<N: Size> Values<N> {
    /// No values.
    pub fn none() -> Values<N> {
        Values::<N> { bits: Sequence::new(), strays: Sequence::new(), lacks: comptime!(u8::MAX) }
    }
}

#[cube]
impl Indexed {
    /// Evaluates the steps that `known` has not, but for those that depend on the set of coordinates `later`; then the product
    /// is not used either. Only the set `varying` differs among the lanes.
    pub fn evaluate<N: Size>(
        &self,
        known: &Values<N>,
        coordinates: &Sequence<Vector<i32, N>>,
        product: Vector<f32, N>,
        #[comptime] varying: u8,
        #[comptime] later: u8,
    ) -> Values<N> {
        let lacks = comptime!(if later == 0 { 0 } else { later | PRODUCT });
        let mut values = Values::<N> { bits: Sequence::new(), strays: Sequence::new(), lacks };
        let zeros = Vector::<u32, N>::new(0u32);
        #[unroll]
        for at in 0..comptime!(self.program.steps.len()) {
            let depends = comptime!(self.kinds[at].depends);
            if comptime!(known.lacks != u8::MAX && depends & known.lacks == 0) {
                values.bits.push(known.bits[at]);
                values.strays.push(known.strays[at]);
            } else if comptime!(depends & lacks != 0) {
                values.bits.push(Vector::new(0i32));
                values.strays.push(zeros);
            } else {
                let is_uniform = comptime!(depends & (varying | PRODUCT) == 0);
                let (bits, strays) = self.step::<N>(&values, coordinates, product, at, is_uniform);
                values.bits.push(bits);
                values.strays.push(strays);
            }
        }
        values
    }

    /// Result number `root`.
    pub fn result<N: Size>(&self, values: &Values<N>, #[comptime] root: usize) -> Vector<f32, N> {
        self.float::<N>(values, comptime!(self.program.roots[root]))
    }

    /// The same, where it is a whole number.
    pub fn whole_result<N: Size>(&self, values: &Values<N>, #[comptime] root: usize) -> Vector<i32, N> {
        values.bits[comptime!(self.program.roots[root])]
    }

    /// One more than the number of a tensor that the first result was looked up outside of, or else zero. The side that a
    /// `select` does not take does not count.
    pub fn strays<N: Size>(&self, values: &Values<N>) -> Vector<u32, N> {
        values.strays[comptime!(self.program.roots[0])]
    }

    fn float<N: Size>(&self, values: &Values<N>, #[comptime] at: usize) -> Vector<f32, N> {
        if comptime!(self.kinds[at].is_whole) {
            Vector::cast_from(values.bits[at])
        } else {
            Vector::reinterpret(values.bits[at])
        }
    }

    fn step<N: Size>(
        &self,
        values: &Values<N>,
        coordinates: &Sequence<Vector<i32, N>>,
        product: Vector<f32, N>,
        #[comptime] at: usize,
        #[comptime] is_uniform: bool,
    ) -> (Vector<i32, N>, Vector<u32, N>) {
        let (step, is_whole) = comptime!((self.program.steps[at], self.kinds[at].is_whole));
        let mut bits = Vector::<i32, N>::new(0i32);
        let mut strays = Vector::<u32, N>::new(0u32);
        match step {
            Step::Constant(index) => bits = Vector::new(self.constants[index]),
            Step::Coordinate(number) => bits = coordinates[number],
            Step::Unary(function, x) => {
                strays = values.strays[x];
                bits = if is_whole {
                    unary::<i32, N>(values.bits[x], function)
                } else {
                    Vector::reinterpret(unary::<f32, N>(self.float::<N>(values, x), function))
                };
            }
            Step::Binary(function, a, b) => {
                strays = max(values.strays[a], values.strays[b]);
                if comptime!(is_whole && self.kinds[a].is_whole && self.kinds[b].is_whole) {
                    bits = binary::<i32, N>(values.bits[a], values.bits[b], function);
                    if comptime!(function.is_division()) {
                        let by_zero = Vector::new(comptime!(BY_ZERO as u32 + 1).runtime());
                        strays = select_many(values.bits[b].equal(&Vector::new(0i32)), by_zero, strays);
                    }
                } else {
                    let result =
                        binary::<f32, N>(self.float::<N>(values, a), self.float::<N>(values, b), function);
                    bits = if is_whole { Vector::cast_from(result) } else { Vector::reinterpret(result) };
                }
            }
            Step::Select(condition, a, b) => {
                let fails = is_zero::<f32, N>(self.float::<N>(values, condition));
                strays =
                    max(values.strays[condition], select_many(fails, values.strays[b], values.strays[a]));
                bits = if is_whole {
                    select_many(fails, values.bits[b], values.bits[a])
                } else {
                    Vector::reinterpret(select_many(
                        fails,
                        self.float::<N>(values, b),
                        self.float::<N>(values, a),
                    ))
                };
            }
            Step::Lookup(tensor, count, indices) => {
                let (table, zeros) = (&self.tables[tensor], Vector::<u32, N>::new(0u32));
                let mut places = zeros;
                #[unroll]
                for dim in 0..count {
                    let own = comptime!(index_step(indices, dim));
                    let index = Vector::<u32, N>::reinterpret(values.bits[own]);
                    let inside = index.less_than(&Vector::new(table.lens[dim]));
                    places += select_many(inside, index, zeros) * Vector::new(table.strides[dim]);
                    let stray = Vector::new(comptime!(tensor as u32 + 1).runtime());
                    strays = max(strays, select_many(inside, values.strays[own], stray));
                }
                if is_uniform {
                    bits = Vector::new(table.read(places.extract(0usize), is_whole));
                } else {
                    #[unroll]
                    for lane in 0..N::value() {
                        bits.insert(lane, table.read(places.extract(lane), is_whole));
                    }
                }
            }
            _ => bits = Vector::reinterpret(product),
        }
        (bits, strays)
    }
}

#[cube]
impl Table {
    fn read(&self, place: u32, #[comptime] is_whole: bool) -> i32 {
        let row = self.values.start(0usize);
        if is_whole {
            self.values.get::<i32>(row, place as usize)
        } else {
            i32::reinterpret(self.values.get::<f32>(row, place as usize))
        }
    }
}
