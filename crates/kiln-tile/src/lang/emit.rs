//! Writing IR from ordinary Rust: indices, conditions, loops and branches.
//!
//! The lowerings decide much while a kernel expands, which `#[cube]` has no good words for. Here an [`Ix`] is a number
//! that may be known already, and all code goes to the scope of the innermost [`within`].

use std::{cell::Cell, ops, ptr};

use cubecl::{
    ir::{
        OpInserter, Scope,
        prelude::{Operation, Ptr, Value},
    },
    prelude::*,
};
use kiln_launch::settled;
use pliron::basic_block::BasicBlock;

use crate::cuda::{instruction, is_target};

thread_local! {
    static SCOPE: Cell<*const Scope> = const { Cell::new(ptr::null()) };
    /// Counts [`Place`]s and assignments, which orders them.
    static CLOCK: Cell<u64> = const { Cell::new(0) };
    /// The time of the place that code is being added to, if that is an earlier one.
    static REVISITED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Gives `key` a value until it is dropped, even by a panic.
struct Setting<T: Copy + 'static>(&'static std::thread::LocalKey<Cell<T>>, T);

impl<T: Copy> Drop for Setting<T> {
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// Calls `emit`, whose code goes to `scope`.
pub(super) fn within<T>(scope: &Scope, emit: impl FnOnce() -> T) -> T {
    let _outer = Setting(&SCOPE, SCOPE.replace(scope));
    emit()
}

/// The scope that code goes to. It must not be kept.
pub(super) fn scope<'a>() -> &'a Scope {
    // SAFETY: `within` holds the scope for as long as it is set.
    unsafe { SCOPE.get().as_ref() }.expect("code is emitted within a scope")
}

/// A time that is later than all so far.
pub(super) fn tick() -> u64 {
    CLOCK.set(CLOCK.get() + 1);
    CLOCK.get()
}

/// The time of the place that code goes to.
pub(super) fn now() -> u64 {
    REVISITED.get().unwrap_or(u64::MAX)
}

/// The IR block that code goes to.
pub(super) fn block() -> Ptr<BasicBlock> {
    scope().inserter().get_insertion_block(scope().ctx()).expect("a scope is in a block")
}

/// A point in the kernel, to which code can be added later.
#[derive(Clone, Copy)]
pub(super) struct Place {
    marker: Ptr<Operation>,
    pub block: Ptr<BasicBlock>,
    pub time: u64,
}

impl Place {
    pub fn here() -> Self {
        let marker = scope().const_usize(0).defining_op().expect("a constant is an operation");
        Self { marker, block: block(), time: REVISITED.get().unwrap_or_else(tick) }
    }

    /// Calls `emit`, whose code goes here, after any that was added before.
    pub fn revisit<T>(self, emit: impl FnOnce() -> T) -> T {
        let _outer = Setting(&REVISITED, REVISITED.replace(Some(self.time)));
        let mut inserter = OpInserter::new_before_operation(self.marker);
        within(&Scope::from_context_and_inserter(scope().ctx_mut(), &mut inserter), emit)
    }
}

/// A `usize` of the kernel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ix {
    Known(usize),
    Value(Value),
}

impl From<usize> for Ix {
    fn from(known: usize) -> Self {
        Self::Known(known)
    }
}

impl From<NativeExpand<usize>> for Ix {
    /// A variable is read now.
    fn from(value: NativeExpand<usize>) -> Self {
        value
            .expand
            .as_const()
            .map_or_else(|| Self::Value(value.read_value(scope())), |known| known.as_usize().into())
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $known:ident $expand:ident $neutral:pat),*) => {$(
        impl<R: Into<Ix>> ops::$trait<R> for Ix {
            type Output = Ix;

            fn $method(self, rhs: R) -> Ix {
                match (self, rhs.into()) {
                    (Ix::Known(a), Ix::Known(b)) => a.$known(b).into(),
                    (a, $neutral) => a,
                    (a, b) => a.expand().$expand(scope(), b.expand()).into(),
                }
            }
        }
    )*};
}
arithmetic!(
    Add add wrapping_add __expand_add_method Ix::Known(0),
    Sub sub wrapping_sub __expand_sub_method Ix::Known(0),
    Mul mul wrapping_mul __expand_mul_method Ix::Known(1),
    Div div wrapping_div __expand_div_method Ix::Known(1),
    Rem rem wrapping_rem __expand_rem_method Ix::Known(usize::MAX)
);

impl Ix {
    pub const ZERO: Self = Self::Known(0);

    pub fn expand(self) -> NativeExpand<usize> {
        match self {
            Self::Known(known) => known.into(),
            Self::Value(value) => value.into(),
        }
    }

    pub fn value(self) -> Value {
        self.expand().read_value(scope())
    }

    pub fn word(self) -> NativeExpand<u32> {
        u32::__expand_cast_from::<usize>(scope(), self.expand())
    }

    pub fn of_word(word: NativeExpand<u32>) -> Self {
        usize::__expand_cast_from::<u32>(scope(), word).into()
    }

    /// This unit's place in its cube.
    pub fn unit() -> Self {
        Self::of_word(UNIT_POS::expand(scope()))
    }

    pub fn lt(self, rhs: impl Into<Self>) -> Cond {
        match (self, rhs.into()) {
            (Self::Known(a), Self::Known(b)) => Cond::Known(a < b),
            (a, b) => Cond::Value(a.expand().__expand_lt_method(scope(), &b.expand())),
        }
    }

    pub fn le(self, rhs: impl Into<Self>) -> Cond {
        !rhs.into().lt(self)
    }

    pub fn is(self, rhs: impl Into<Self>) -> Cond {
        (self - rhs).is_zero()
    }

    pub fn is_zero(self) -> Cond {
        self.lt(1)
    }

    pub fn min(self, rhs: impl Into<Self>) -> Self {
        match rhs.into() {
            rhs if rhs == self => self,
            rhs => self.lt(rhs).select(self, rhs),
        }
    }

    pub fn max(self, rhs: impl Into<Self>) -> Self {
        let rhs = rhs.into();
        self.lt(rhs).select(rhs, self)
    }

    pub fn saturating_sub(self, rhs: impl Into<Self>) -> Self {
        match rhs.into() {
            Self::Known(0) => self,
            rhs => self.max(rhs) - rhs,
        }
    }

    pub fn div_ceil(self, rhs: impl Into<Self>) -> Self {
        let rhs = rhs.into();
        let whole = self / rhs;
        whole + (whole * rhs).lt(self).select(1, 0)
    }

    pub fn xor(self, rhs: Self) -> Self {
        match (self, rhs) {
            (Self::Known(a), Self::Known(b)) => (a ^ b).into(),
            (a, Self::Known(0)) => a,
            (a, b) => a.expand().__expand_bitxor_method(scope(), b.expand()).into(),
        }
    }
}

/// A `bool` of the kernel.
#[derive(Clone, Copy)]
pub(super) enum Cond {
    Known(bool),
    Value(NativeExpand<bool>),
}

impl ops::Not for Cond {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Known(holds) => Self::Known(!holds),
            Self::Value(holds) => Self::Value(holds.__expand_not_method(scope())),
        }
    }
}

impl ops::BitAnd for Cond {
    type Output = Self;

    fn bitand(self, rhs: Self) -> Self {
        match (self, rhs) {
            (Self::Known(true), other) | (other, Self::Known(true)) => other,
            (Self::Known(false), _) | (_, Self::Known(false)) => Self::Known(false),
            (Self::Value(a), Self::Value(b)) => Self::Value(a.__expand_and_method(scope(), b)),
        }
    }
}

impl Cond {
    pub fn expand(self) -> NativeExpand<bool> {
        match self {
            Self::Known(holds) => holds.into(),
            Self::Value(holds) => holds,
        }
    }

    pub fn select(self, then: impl Into<Ix>, otherwise: impl Into<Ix>) -> Ix {
        match (self, then.into(), otherwise.into()) {
            (Self::Known(true), chosen, _) | (Self::Known(false), _, chosen) => chosen,
            (Self::Value(holds), a, b) => {
                select::expand::<usize>(scope(), holds, a.expand(), b.expand()).into()
            }
        }
    }

    /// Emits a branch.
    pub fn then(self, emit: impl FnOnce()) {
        if_expand(scope(), self.expand(), |scope| within(scope, emit));
    }

    /// The same for one that is seldom taken. CUDA's compiler would otherwise run its body always, and select the results.
    pub fn seldom(self, emit: impl FnOnce()) {
        self.then(|| {
            is_target(scope()).then(|| instruction::expand(scope(), ""));
            emit();
        });
    }

    pub fn then_else(self, then: impl FnOnce(), otherwise: impl FnOnce()) {
        if_else_expand(scope(), self.expand(), |scope| within(scope, then))
            .or_else(scope(), |scope| within(scope, otherwise));
    }
}

/// Emits a loop over `start, start + step, ...` below `end`. Unless its bounds are known, a CPU's compiler is not shown the
/// step. Bodies are several registers wide already, and unrolling them would only add set-up and time to compile.
pub(super) fn stepped(start: impl Into<Ix>, end: impl Into<Ix>, step: impl Into<Ix>, emit: impl FnMut(Ix)) {
    match (start.into(), end.into(), step.into()) {
        (start @ Ix::Known(_), end @ Ix::Known(_), step) => unrollable(start, end, step, emit),
        (start, end, step) => unrollable(start, end, settled::expand(scope(), step.expand()), emit),
    }
}

/// The same loop, which the compiler may unroll.
pub(super) fn unrollable(
    start: impl Into<Ix>,
    end: impl Into<Ix>,
    step: impl Into<Ix>,
    mut emit: impl FnMut(Ix),
) {
    match (start.into(), end.into(), step.into()) {
        (Ix::Known(start), Ix::Known(end), Ix::Known(step)) if start < end && end - start <= step => {
            emit(start.into())
        }
        (start, end, step) => {
            let range = range_stepped::expand::<usize>(scope(), start.expand(), end.expand(), step.expand());
            for_expand(scope(), range, false, |scope, at| within(scope, || emit(at.into())));
        }
    }
}

/// Emits a loop over `0..count`.
pub(super) fn each(count: impl Into<Ix>, emit: impl FnMut(Ix)) {
    stepped(0, count, 1, emit);
}

/// Waits for all units of the cube, and shows each the writes of the others.
pub(super) fn sync() {
    sync_cube::expand(scope());
}
