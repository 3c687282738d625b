//! Loops whose turns follow each other, such as the K loop of a matmul.
//!
//! Once such a loop's body is expanded, it is known which loads can run ahead and which variables are only sums. Their
//! code is then added before the loop, at the top of its body and after it.

use std::{cell::RefCell, ptr, rc::Rc};

use cubecl::{ir::Scope, prelude::*, unexpanded};

use super::{
    cut::Sums,
    emit::{Ix, Place, stepped, within},
    extent::{Extent, ExtentExpand},
    kernel::Kernel,
    lanes::{F32, Lanes},
    node::Node,
    variable::Variable,
};
use crate::expr::Binary;

/// The [`Extent`]s of a cut's `depth` that cover a range, from [`Cut::steps`](super::Cut::steps).
///
/// On a GPU, a load that is written in the loop's own body runs `stages - 1` steps ahead, if its other extent and its matrix
/// are from outside the loop. A sum that the loop only adds to and scales is compensated if it is long.
pub struct Steps(());

/// [`Steps`] while a kernel expands.
#[derive(Clone, Copy)]
pub struct StepsExpand {
    /// The index at which step 0 starts, and the number of the first step that is taken.
    pub(super) origin: Ix,
    pub(super) first: Ix,
    pub(super) end: Ix,
    pub(super) depth: usize,
    pub(super) matrices: Option<Ix>,
}

opaque_type!([] Steps => StepsExpand);

impl IntoMut for StepsExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl Iterator for Steps {
    type Item = Extent;

    fn next(&mut self) -> Option<Extent> {
        unexpanded!()
    }
}

#[allow(unused_variables, reason = "only the expansions run")]
impl Steps {
    /// Leaves out the steps that end at or before `index`.
    pub fn from_index(self, index: usize) -> Self {
        unexpanded!()
    }

    /// Starts the first step at `index` exactly, so that no index before it is touched. As with [`Extent::shifted`], a load whose
    /// contiguous dimension takes these steps is then slower.
    pub fn starting_at(self, index: usize) -> Self {
        unexpanded!()
    }

    /// Takes the steps once for each of `matrices`, such as the taps of a convolution. A load with a step's extent adds the number
    /// of that turn to its matrix. Unlike an outer loop, this lets loads run ahead from one matrix into the next.
    pub fn through(self, matrices: usize) -> Self {
        unexpanded!()
    }
}

impl StepsExpand {
    /// The steps in one matrix.
    fn in_matrix(self) -> Ix {
        self.end.saturating_sub(self.origin).div_ceil(self.depth).saturating_sub(self.first)
    }

    /// The extent of step `number`, counted from the first. Past the last it is empty.
    fn step(self, number: Ix) -> ExtentExpand {
        let Self { origin, first, end, depth, matrices } = self;
        let grain = if let Ix::Known(origin) = origin { 1 << (origin | depth).trailing_zeros() } else { 1 };
        let (matrix, own, end) = matrices.map_or((Ix::ZERO, number, end), |matrices| {
            let each = self.in_matrix().max(1);
            let matrix = number / each;
            (matrix, number - matrix * each, matrix.lt(matrices).select(end, 0))
        });
        ExtentExpand { matrix, ..ExtentExpand::within(origin + (own + first) * depth, depth, end, grain) }
    }
}

#[doc(hidden)]
impl StepsExpand {
    pub fn __expand_through_method(self, scope: &Scope, matrices: NativeExpand<usize>) -> Self {
        within(scope, || Self { matrices: Some(matrices.into()), ..self })
    }

    pub fn __expand_from_index_method(self, scope: &Scope, index: NativeExpand<usize>) -> Self {
        within(scope, || Self {
            first: self.first.max(Ix::from(index).saturating_sub(self.origin) / self.depth),
            ..self
        })
    }

    pub fn __expand_starting_at_method(self, scope: &Scope, index: NativeExpand<usize>) -> Self {
        within(scope, || Self { origin: index.into(), first: Ix::ZERO, ..self })
    }
}

/// What the body of a loop does with a variable.
#[derive(Clone, Copy)]
pub(super) enum Use {
    /// It adds a product.
    Product,
    /// It adds or subtracts anything else.
    Term,
    /// It multiplies or divides, at this place.
    Factor(Binary, &'static Node, Place),
    Other,
}

/// A loop that is being expanded.
pub(super) struct Loop {
    range: StepsExpand,
    pub before: Place,
    pub top: Place,
    /// The number of the step at hand, from 0, and its extent.
    pub number: Ix,
    pub extent: ExtentExpand,
    uses: RefCell<Vec<(&'static Variable, Use)>>,
    /// What the lowering keeps of it.
    pub pipeline: RefCell<Option<Rc<dyn std::any::Any>>>,
    /// What to emit after it.
    pub epilogues: RefCell<Vec<Epilogue>>,
}

pub(super) type Epilogue = Box<dyn FnOnce(&Loop)>;

impl Loop {
    /// The extent of step `number`.
    pub fn step(&self, number: Ix) -> ExtentExpand {
        self.range.step(number)
    }

    pub fn note(&self, variable: &'static Variable, used: Use) {
        self.uses.borrow_mut().push((variable, used));
    }

    fn uses_of(&self, variable: &Variable) -> Vec<Use> {
        let all = self.uses.borrow();
        all.iter().filter(|(other, _)| ptr::eq(*other, variable)).map(|&(_, used)| used).collect()
    }

    /// Whether `variable` is from outside, and only has products added to it.
    pub fn only_accumulates(&self, variable: &Variable) -> bool {
        variable.place.time < self.before.time
            && self.uses_of(variable).iter().all(|used| matches!(used, Use::Product))
    }

    /// Gives a high part to each long sum that the loop adds to.
    fn compensate(&self) {
        let (kernel, mut seen) = (Kernel::get(), Vec::<&Variable>::new());
        let (lowering, period) = (&kernel.lowering, kernel.lowering.carry_period(self.range.depth));
        for &(variable, _) in self.uses.borrow().clone().iter() {
            let (low, uses) = (variable.storage, self.uses_of(variable));
            let needed = if variable.is_on_tensor_cores.get() { Sums::LongOnTensorCores } else { Sums::Long };
            let is_sum = uses.iter().all(|used| !matches!(used, Use::Other))
                && uses.iter().any(|used| matches!(used, Use::Product | Use::Term));
            let is_new = !seen.iter().any(|other| ptr::eq(*other, variable));
            seen.push(variable);
            if !(is_new
                && is_sum
                && low.elem == F32
                && kernel.sums >= needed
                && variable.place.time < self.before.time)
            {
                continue;
            }
            let high = self.before.revisit(|| {
                let high = lowering.allocate(low.shape, F32);
                lowering.sweep(low.shape, &mut |point| {
                    lowering.write(high, point, Lanes::zeros(F32, point.width))
                });
                high
            });
            let carry = |is_last: bool| {
                lowering.sweep(low.shape, &mut |point| {
                    let (sum, rest) = lowering.read(high, point).carry(lowering.read(low, point));
                    lowering.write(high, point, sum);
                    lowering.write(low, point, if is_last { sum } else { rest });
                });
            };
            self.top.revisit(|| ((self.number + 1) % period).is_zero().then(|| carry(false)));
            for used in uses {
                if let Use::Factor(function, factor, place) = used {
                    place
                        .revisit(|| Node::binary(function, [Node::stored(high), factor], F32).write_to(high));
                }
            }
            carry(true);
        }
    }
}

impl Iterable for StepsExpand {
    type Item = ExtentExpand;

    fn expand(self, scope: &Scope, body: &mut dyn FnMut(&Scope, ExtentExpand)) {
        within(scope, || {
            let (kernel, count) = (Kernel::get(), self.in_matrix() * self.matrices.unwrap_or(Ix::Known(1)));
            let (before, mut expanded) = (Place::here(), None);
            // The bound is hidden, so that even one step has a body of its own.
            stepped(0, Ix::Value(count.value()), 1, |number| {
                let (extent, top) = (self.step(number), Place::here());
                let (uses, pipeline, epilogues) = Default::default();
                let own = Loop { range: self, before, top, number, extent, uses, pipeline, epilogues };
                kernel.loops.borrow_mut().push(Rc::new(own));
                body(super::emit::scope(), extent);
                expanded = kernel.loops.borrow_mut().pop();
            });
            let own = expanded.expect("a loop's body is expanded");
            own.epilogues.take().into_iter().for_each(|emit| emit(&own));
            own.compensate();
        });
    }

    fn expand_unroll(self, scope: &Scope, body: &mut dyn FnMut(&Scope, ExtentExpand)) {
        self.expand(scope, body);
    }
}
