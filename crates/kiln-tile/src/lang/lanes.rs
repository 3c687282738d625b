//! Vectors whose type and width are chosen while a kernel expands.

use std::f32::consts::LOG2_E;

use cubecl::{
    ir::{
        ElemType, FloatKind, IntKind, UIntKind,
        dialect::{
            general::ReinterpretCastOp,
            vector::{CompositeExtractOp, CompositeInsertOp},
        },
        prelude::{TypeHandle, Value},
    },
    prelude::*,
};
use kiln_launch::convert;

use super::{
    emit::{Cond, Ix, each, scope},
    memory::{Local, Memory},
};
use crate::{
    cuda::{AMPERE, capability, expression},
    expr::{Binary, Unary, math},
    hopper::{half_name, two_to_the},
    math::{Fold, counting, first_lanes, fold_lanes},
    order::{extreme, is_nan, winner},
    plane::shuffle_xor,
    sum::carry,
};

pub(super) const F32: ElemType = ElemType::Float(FloatKind::F32);
pub(super) const I32: ElemType = ElemType::Int(IntKind::I32);
pub(super) const U32: ElemType = ElemType::UInt(UIntKind::U32);

// Each of these is given its meaning anew before each use.
define_scalar!(T);
define_scalar!(U);
define_size!(N);

/// The IR's type for `width` lanes of `elem`. From now on `Vector<T, N>` is that.
pub(super) fn vector_type(elem: ElemType, width: usize) -> TypeHandle {
    scope().register_type::<T>(elem);
    scope().register_size::<N>(width);
    Vector::<T, N>::__expand_as_type(scope())
}

/// A vector of the kernel.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    pub value: Value,
    pub elem: ElemType,
    pub width: usize,
}

impl Lanes {
    /// It as a `Vector<T, N>`.
    fn typed(self) -> NativeExpand<Vector<T, N>> {
        vector_type(self.elem, self.width);
        self.value.into()
    }

    fn with(self, result: impl ReadValue) -> Self {
        Self { value: result.read_value(scope()), ..self }
    }

    pub fn scalar<S: Numeric>(value: NativeExpand<S>) -> Self {
        Self { value: value.read_value(scope()), elem: S::elem_type(scope()), width: 1 }
    }

    pub fn whole(number: i32, elem: ElemType, width: usize) -> Self {
        Self::scalar::<i32>(number.into()).convert(elem).splat(width)
    }

    pub fn zeros(elem: ElemType, width: usize) -> Self {
        vector_type(elem, width);
        Self { value: zeros::expand::<T, N>(scope()).read_value(scope()), elem, width }
    }

    /// What leaves a `fold` as it is.
    pub fn identity(fold: Fold, elem: ElemType, width: usize) -> Self {
        match fold {
            Fold::Sum => Self::zeros(elem, width),
            Fold::Product => Self::whole(1, elem, width),
            Fold::Max | Fold::Min => {
                vector_type(elem, 1);
                Self::scalar(extreme::expand::<T>(scope(), fold == Fold::Min)).splat(width)
            }
        }
    }

    /// `first, first + 1, ...` as `i32`.
    pub fn counting(first: Ix, width: usize) -> Self {
        vector_type(I32, width);
        let words = counting::expand::<N>(scope(), first.expand());
        Self {
            value: Vector::<i32, N>::__expand_cast_from(scope(), words).read_value(scope()),
            elem: I32,
            width,
        }
    }

    pub fn join(lanes: &[Self]) -> Self {
        let [first, ..] = *lanes else { unreachable!("a vector has a lane") };
        lanes.iter().enumerate().skip(1).fold(first.splat(lanes.len()), |vector, (at, lane)| {
            let op = CompositeInsertOp::new(scope().ctx_mut(), vector.value, lane.value, at);
            Self { value: scope().register_with_result(&op), ..vector }
        })
    }

    pub fn lane(self, at: usize) -> Self {
        if self.width == 1 {
            return self;
        }
        let op = CompositeExtractOp::new(scope().ctx_mut(), self.value, at);
        Self { value: scope().register_with_result(&op), width: 1, ..self }
    }

    pub fn part(self, first: usize, width: usize) -> Self {
        if width == self.width {
            return self;
        }
        Self::join(&(first..first + width).map(|at| self.lane(at)).collect::<Vec<_>>())
    }

    /// What gives a lane by its number. That is known, unless the vector is wider than a GPU's.
    pub fn spilled(self) -> impl Fn(Ix) -> Self {
        let cells = (self.width > UNROLLED_LANES).then(|| Memory::local(self.elem, 1, self.width));
        cells.inspect(|cells| cells.store(0, self));
        move |at| match (cells, at) {
            (Some(cells), _) => cells.load(at, 1),
            (None, Ix::Known(at)) => self.lane(at),
            (None, Ix::Value(_)) => unreachable!("a narrow vector's lanes are unrolled"),
        }
    }

    /// A vector of one lane, repeated. Any other has `width` already.
    pub fn splat(self, width: usize) -> Self {
        if self.width == width {
            return self;
        }
        vector_type(self.elem, width);
        Self { width, ..self.with(Vector::<T, N>::__expand_new(scope(), self.value.into())) }
    }

    pub fn convert(self, elem: ElemType) -> Self {
        if elem == self.elem {
            return self;
        }
        scope().register_type::<U>(elem);
        Self { elem, ..self.with(convert::expand::<T, U, N>(scope(), self.typed())) }
    }

    /// Its two `f32` as the half type `elem`, in the halves of a word.
    pub fn packed(self, elem: ElemType) -> Self {
        let value = if capability(scope()) >= Some(AMPERE) {
            let text = format!(
                r#"[&] {{ unsigned y; asm("cvt.rn.{}x2.f32 %0, %2, %1;" : "=r"(y) : "f"($0), "f"($1)); return y; }}()"#,
                half_name(elem)
            );
            expression::<u32>(scope(), &text, vec![self.lane(0).value, self.lane(1).value])
                .read_value(scope())
        } else {
            let pair = self.convert(elem).value;
            scope().register_with_result(&ReinterpretCastOp::new(
                scope().ctx_mut(),
                vector_type(U32, 1),
                pair,
            ))
        };
        Self { value, elem: U32, width: 1 }
    }

    /// The same bits, as another type of the same size.
    pub fn reinterpret(self, elem: ElemType) -> Self {
        if elem == self.elem {
            return self;
        }
        let op = ReinterpretCastOp::new(scope().ctx_mut(), vector_type(elem, self.width), self.value);
        Self { value: scope().register_with_result(&op), elem, ..self }
    }

    pub fn unary(self, function: Unary) -> Self {
        self.with(math::unary::expand::<T, N>(scope(), self.typed(), function))
    }

    /// `exp` by the device's own instruction.
    pub fn native_exp(self) -> Self {
        self.with(native_exp::expand::<N>(scope(), self.typed().expand.into()))
    }

    /// `exp` by CUDA's approximate `2^x`.
    pub fn approximate_exp(self) -> Self {
        let power = |lane: Self| {
            let exponent = lane.binary(Binary::Mul, Self::scalar::<f32>(LOG2_E.into()));
            Self::scalar(two_to_the::expand(scope(), exponent.value.into()))
        };
        Self::join(&(0..self.width).map(|at| power(self.lane(at))).collect::<Vec<_>>())
    }

    /// `exp` for a CPU's core.
    pub fn flushing_exp(self) -> Self {
        self.with(crate::math::flushing_exp::expand::<N>(scope(), self.typed().expand.into()))
    }

    /// A comparison gives 1 or 0.
    pub fn binary(self, function: Binary, rhs: Self) -> Self {
        self.with(math::binary::expand::<T, N>(scope(), self.typed(), rhs.typed(), function))
    }

    /// NaN wins a maximum or a minimum.
    pub fn combine(self, fold: Fold, rhs: Self) -> Self {
        match fold {
            Fold::Sum => self.binary(Binary::Add, rhs),
            Fold::Product => self.binary(Binary::Mul, rhs),
            _ => self.with(winner::expand::<T, N>(scope(), self.typed(), rhs.typed(), fold == Fold::Max)),
        }
    }

    /// Combines its lanes.
    pub fn fold(self, fold: Fold) -> Self {
        if self.width > UNROLLED_LANES {
            // Halves that are taken through memory compile faster than those that are taken lane by lane.
            let (cells, half) = (Memory::local(self.elem, 1, self.width), self.width / 2);
            cells.store(0, self);
            return cells.load(0, half).combine(fold, cells.load(half, half)).fold(fold);
        }
        Self { width: 1, ..self.with(folded::expand::<T, N>(scope(), self.typed(), fold)) }
    }

    /// `self * factor + term`.
    pub fn fma(self, factor: Self, term: Self) -> Self {
        match self.elem {
            F32 => {
                self.with(fma::expand::<Vector<T, N>>(scope(), self.typed(), factor.typed(), term.typed()))
            }
            _ => self.binary(Binary::Mul, factor).binary(Binary::Add, term),
        }
    }

    /// See [`carry()`].
    pub fn carry(self, low: Self) -> (Self, Self) {
        let (high, low) = carry::expand::<T, N>(scope(), self.typed(), low.typed());
        (self.with(high), self.with(low))
    }

    /// `then` in the lanes where this, which is of `i32`, is not zero.
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        then.with(chosen::expand::<T, N>(scope(), self.value.into(), then.typed(), otherwise.typed()))
    }

    /// `self` if `holds`.
    pub fn or(self, holds: Cond, otherwise: Self) -> Self {
        self.with(select::expand::<Vector<T, N>>(scope(), holds.expand(), self.typed(), otherwise.typed()))
    }

    /// It, with `fill` in the lanes from number `count` on.
    pub fn first(self, count: Ix, fill: Self) -> Self {
        match count {
            Ix::Known(count) if count >= self.width => self,
            _ if self.width == 1 => self.or(!count.is_zero(), fill),
            _ => self.with(first_lanes::expand::<T, N>(
                scope(),
                self.typed(),
                count.expand(),
                fill.value.into(),
            )),
        }
    }

    /// That of the unit whose place in the plane is this one's, exclusive-or `mask`. It has one lane.
    pub fn shuffle_xor(self, mask: usize) -> Self {
        self.with(shuffle_xor::expand::<T>(scope(), self.typed().expand.into(), mask as u32))
    }
}

#[cube]
fn zeros<S: Numeric, M: Size>() -> Vector<S, M> {
    Vector::new(S::from_int(0))
}

#[cube]
fn native_exp<M: Size>(x: Vector<f32, M>) -> Vector<f32, M> {
    x.exp()
}

#[cube]
fn chosen<S: Numeric, M: Size>(
    mask: Vector<i32, M>,
    then: Vector<S, M>,
    otherwise: Vector<S, M>,
) -> Vector<S, M> {
    select_many(mask.equal(&Vector::new(0i32)), otherwise, then)
}

#[cube]
fn folded<S: Numeric, M: Size>(values: Vector<S, M>, #[comptime] fold: Fold) -> S {
    let mut result = fold_lanes::<S, M>(values, fold);
    let elem = elem_type_of::<S>();
    if comptime!(elem == F32 && matches!(fold, Fold::Max | Fold::Min)) {
        // A device's own maximum may drop NaN.
        let nans = select_many(is_nan::<S, M>(values), values, Vector::new(S::from_int(0)));
        result += fold_lanes::<S, M>(nans, comptime!(Fold::Sum));
    }
    result
}

/// The widest vector whose lanes are visited without a loop. A GPU's must stay in registers.
const UNROLLED_LANES: usize = 8;

/// A vector whose first `count` lanes come from `lane`. The others are zero.
pub(super) fn gather(elem: ElemType, width: usize, count: Ix, mut lane: impl FnMut(Ix) -> Lanes) -> Lanes {
    if width <= UNROLLED_LANES {
        let own = |at: usize| {
            let value = Local::new(Lanes::zeros(elem, 1));
            Ix::from(at).lt(count).then(|| value.set(lane(at.into())));
            value.get()
        };
        return Lanes::join(&(0..width).map(own).collect::<Vec<_>>());
    }
    let cells = Memory::local(elem, 1, width);
    cells.store(0, Lanes::zeros(elem, width));
    each(count.min(width), |at| cells.store(at, lane(at)));
    cells.load(0, width)
}

/// Gives `visit` each of the first `count` of `lanes`, with its number.
pub(super) fn scatter(lanes: Lanes, count: Ix, mut visit: impl FnMut(Ix, Lanes)) {
    let lane = lanes.spilled();
    match lanes.width {
        ..=UNROLLED_LANES => {
            (0..lanes.width).map(Ix::from).for_each(|at| at.lt(count).then(|| visit(at, lane(at))))
        }
        width => each(count.min(width), |at| visit(at, lane(at))),
    }
}
