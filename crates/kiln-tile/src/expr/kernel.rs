//! A formula inside a kernel.

use cubecl::{intrinsic, prelude::*};
use kiln_launch::{AnyView, AnyViewArg, DType, Result, Tensor};

use super::{
    Binary, Formula,
    formula::{Program, Step},
    math::{binary, unary},
    typing::{Class, Typing},
};
use crate::{
    elementary::{
        real::{Lanes, Width, bind_width},
        rounding::round_to,
    },
    math::counting,
    order::is_nan,
    random::{uniform, words},
};

// They stand for a formula's two types.
define_scalar!(Floating);
define_scalar!(Whole);

/// A [`Formula`] whose tensors are lists of rows of one shape.
#[derive(CubeType, CubeLaunch)]
pub struct Fused {
    inputs: Sequence<AnyView>,
    /// Two words for each constant.
    constants: Sequence<u32>,
    #[cube(comptime)]
    pub(super) program: Program,
    #[cube(comptime)]
    typing: Typing,
}

impl Formula {
    /// The launch argument, for a kernel that takes its results as `arithmetic`. `views` stand for its tensors. Only
    /// [`map`](super::map) reports an integer division by zero.
    pub fn fused(&self, views: Vec<AnyViewArg>, arithmetic: DType) -> FusedLaunch {
        let constants = self.words(arithmetic).into_iter().collect();
        FusedLaunch::new(
            views.into_iter().collect(),
            constants,
            self.program.clone(),
            self.typing(arithmetic),
        )
    }

    /// Two words for each constant.
    pub fn words(&self, arithmetic: DType) -> Vec<u32> {
        let (typing, mut bits) = (self.typing(arithmetic), vec![0; self.constants.len()]);
        for (at, step) in self.program.steps.iter().enumerate() {
            match *step {
                Step::Constant(index) => bits[index] = typing.bits(self.constants[index], at).unwrap_or(0),
                Step::Uniform(index) => bits[index] = self.seed(index),
                _ => {}
            }
        }
        bits.into_iter().flat_map(words).collect()
    }

    /// That for rows of `shape` in `f32`, with each tensor through `view`.
    pub fn epilogue(
        &self,
        shape: &[usize],
        view: impl Fn(Tensor) -> Result<AnyViewArg>,
    ) -> Result<FusedLaunch> {
        let views = self.tensors().iter().map(|tensor| view(tensor.broadcast_to(shape)?));
        Ok(self.fused(views.collect::<Result<_>>()?, DType::F32))
    }
}

/// The values of a formula's steps. Each is in one of the two lists, and has a zero in the other.
#[derive(CubeType)]
pub(super) struct Evaluated {
    floats: Sequence<Lanes<Floating>>,
    wholes: Sequence<Lanes<Whole>>,
    /// The lanes in which an integer is divided by zero.
    pub by_zero: Lanes<bool>,
    #[cube(comptime)]
    typing: Typing,
}

#[cube]
impl Evaluated {
    pub fn get<T: Numeric, N: Size>(&self, #[comptime] step: usize) -> Vector<T, N> {
        if comptime!(self.typing.is_whole(step)) {
            Vector::cast_from(self.wholes[step])
        } else {
            Vector::cast_from(self.floats[step])
        }
    }

    fn is_zero(&self, #[comptime] step: usize) -> Lanes<bool> {
        if comptime!(self.typing.is_whole(step)) {
            self.wholes[step].equal(&Vector::new(Whole::from_int(0)))
        } else {
            is_zero::<Floating, Width>(self.floats[step])
        }
    }

    /// Adds the next step, in the type that it has.
    fn push<T: Numeric>(&mut self, value: Lanes<T>) {
        let at = self.floats.len();
        let class = comptime!(self.typing.classes[at]);
        let (mut float, mut whole) = (Vector::new(Floating::from_int(0)), Vector::new(Whole::from_int(0)));
        match class {
            Class::Float => float = Vector::cast_from(value),
            Class::Signed => whole = Vector::cast_from(value),
            Class::Unsigned(most) => {
                let most = Vector::new(Whole::from_int(comptime!(i64::from(most))));
                whole = binary::<Whole, Width>(Vector::cast_from(value), most, Binary::BitwiseAnd);
            }
        }
        self.floats.push(float);
        self.wholes.push(whole);
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
fn bind_types(#[comptime] typing: Typing) {
    intrinsic!(|scope| {
        scope.register_type::<Floating>(typing.floats.elem());
        scope.register_type::<Whole>(typing.wholes.elem());
    })
}

#[cube]
impl Fused {
    /// Where row number `row` starts in each tensor.
    pub fn starts(&self, row: usize) -> Sequence<usize> {
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for at in 0..self.inputs.len() {
            starts.push(self.inputs[at].start(row));
        }
        starts
    }

    /// Its first result from `col` on, in the row of `starts`. Lanes past the row's end mean nothing.
    pub fn value<T: Numeric, N: Size>(
        &self,
        starts: &Sequence<usize>,
        col: usize,
        product: Vector<T, N>,
    ) -> Vector<T, N> {
        let values = self.evaluate::<T, N>(starts, col, 0usize, product);
        values.get::<T, N>(comptime!(self.program.roots[0]))
    }

    /// All its results, if it has no product.
    pub fn results<T: Numeric, N: Size>(
        &self,
        starts: &Sequence<usize>,
        col: usize,
    ) -> Sequence<Vector<T, N>> {
        let values = self.evaluate::<T, N>(starts, col, 0usize, Vector::new(T::from_int(0)));
        let mut results = Sequence::<Vector<T, N>>::new();
        #[unroll]
        for at in 0..comptime!(self.program.roots.len()) {
            results.push(values.get::<T, N>(comptime!(self.program.roots[at])));
        }
        results
    }

    /// `position` is that of the first lane.
    pub(super) fn evaluate<T: Numeric, N: Size>(
        &self,
        starts: &Sequence<usize>,
        col: usize,
        position: usize,
        product: Vector<T, N>,
    ) -> Evaluated {
        bind_types(comptime!(self.typing.clone()));
        bind_width::<N>();
        self.steps(starts, col, position, Vector::cast_from(product))
    }

    fn steps(
        &self,
        starts: &Sequence<usize>,
        col: usize,
        position: usize,
        product: Lanes<Floating>,
    ) -> Evaluated {
        let mut values = Evaluated {
            floats: Sequence::new(),
            wholes: Sequence::new(),
            by_zero: Vector::new(false),
            typing: comptime!(self.typing.clone()),
        };
        #[unroll]
        for at in 0..comptime!(self.program.steps.len()) {
            let step = comptime!(self.program.steps[at]);
            if comptime!(self.typing.takes_wholes(step, at)) {
                let value = self.step::<Whole>(step, &values, starts, col, position, product);
                values.push::<Whole>(value);
                if comptime!(step.divisor().is_some()) {
                    values.by_zero = values.by_zero.or(values.is_zero(comptime!(step.divisor().unwrap())));
                }
            } else {
                let value = self.step::<Floating>(step, &values, starts, col, position, product);
                values.push::<Floating>(value);
            }
        }
        values
    }

    fn step<T: Numeric>(
        &self,
        #[comptime] step: Step,
        values: &Evaluated,
        starts: &Sequence<usize>,
        col: usize,
        position: usize,
        product: Lanes<Floating>,
    ) -> Lanes<T> {
        match step {
            Step::Tensor(input) => self.inputs[input].load::<T, Width>(starts[input], col),
            Step::Constant(index) => Vector::new(self.constant::<T>(index)),
            // `Formula::check` refuses the last two.
            Step::Product | Step::Coordinate(_) | Step::Lookup(..) => Vector::cast_from(product),
            Step::Position => {
                Lanes::<T>::cast_from(counting::<Width>(0usize)) + Vector::new(T::cast_from(position))
            }
            Step::Uniform(index) => Vector::cast_from(self.random::<Width>(index, position)),
            Step::Unary(function, x) => unary::<T, Width>(values.get::<T, Width>(x), function),
            Step::RoundTo(dtype, x) => Vector::cast_from(round_to(values.get::<f32, Width>(x), dtype)),
            Step::Binary(function, a, b) => {
                binary::<T, Width>(values.get::<T, Width>(a), values.get::<T, Width>(b), function)
            }
            Step::Select(condition, a, b) => {
                select_many(values.is_zero(condition), values.get::<T, Width>(b), values.get::<T, Width>(a))
            }
        }
    }

    fn constant<T: Numeric>(&self, #[comptime] index: usize) -> T {
        let (low, size) = (self.constants[comptime!(2 * index)], T::size());
        if comptime!(size == 8) {
            T::reinterpret(
                u64::cast_from(self.constants[comptime!(2 * index + 1)]) << 32u64 | u64::cast_from(low),
            )
        } else {
            T::reinterpret(low)
        }
    }

    fn random<N: Size>(&self, #[comptime] index: usize, position: usize) -> Vector<f32, N> {
        // `usize` may have only 32 bits.
        let (low, high) = (counting::<N>(position), (position / 65_536 / 65_536) as u32);
        let high = select_many(
            low.less_than(&Vector::new(position as u32)),
            Vector::new(high + 1),
            Vector::new(high),
        );
        uniform::<N>(
            self.constants[comptime!(2 * index)],
            self.constants[comptime!(2 * index + 1)],
            low,
            high,
        )
    }
}

/// Which lanes are false as conditions. NaN is true.
#[cube]
pub(super) fn is_zero<T: Numeric, N: Size>(value: Vector<T, N>) -> Vector<bool, N> {
    select_many(is_nan::<T, N>(value), Vector::new(T::from_int(1)), value).equal(&Vector::new(T::from_int(0)))
}
