//! The plans and the packed launches of recent calls, so that a repeated call only checks its arguments.
//!
//! Each thread has a cache of its own. So it needs no lock, and an operator's problem need not be `Send`.

use std::{
    any::{Any, TypeId},
    cell::{OnceCell, RefCell},
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher},
    rc::Rc,
    sync::Arc,
};

use foldhash::fast::FixedState;
use kiln_runtime::{Job, Kernels};

use super::{Operands, Want};
use crate::{Context, DType, Layout, Op, Plan, Result};

/// The most layouts in a cache. Past that it starts again.
const MAX_LAYOUTS: usize = 2048;

/// The most problems for one layout, which differ in options such as a scale. Past that the oldest goes.
const MAX_PROBLEMS: usize = 8;

/// The [`Entry`]s whose layouts have one hash, the newest first.
type Entries = Vec<Rc<dyn Any>>;

thread_local! {
    static CACHE: RefCell<HashMap<u64, Entries, FixedState>> = RefCell::default();
}

/// All about a call's tensors that its launches can depend on.
pub(super) struct Signature(Vec<Place>);

struct Place {
    name: &'static str,
    dtype: DType,
    layout: Layout,
    buffer_bytes: usize,
    /// The first of the call's tensors that has the same buffer.
    sharer: Option<usize>,
}

impl Signature {
    pub fn of(operands: &Operands) -> Self {
        let place = |(name, tensor): (_, &crate::Tensor)| Place {
            name,
            dtype: tensor.dtype,
            layout: tensor.layout,
            buffer_bytes: tensor.buffer.bytes(),
            sharer: sharer(operands, tensor),
        };
        Self(operands.all().map(place).collect())
    }

    pub fn fits(&self, operands: &Operands) -> bool {
        self.0.len() == operands.inputs.len() + operands.outs.0.len()
            && operands.all().zip(&self.0).all(|((name, tensor), place)| {
                (name, tensor.dtype, tensor.buffer.bytes()) == (place.name, place.dtype, place.buffer_bytes)
                    && tensor.layout == place.layout
                    && sharer(operands, tensor) == place.sharer
            })
    }
}

fn sharer(operands: &Operands, tensor: &crate::Tensor) -> Option<usize> {
    operands.all().position(|(_, other)| Arc::ptr_eq(&other.buffer, &tensor.buffer))
}

struct Entry<O: Op> {
    group: u64,
    signature: Signature,
    problem: O::Problem,
    plans: Vec<Plan<O::Variant>>,
    /// Those of each plan that has run.
    kernels: Vec<OnceCell<Arc<Kernels>>>,
}

/// Whether a call can be cached. The problem of a sparse one holds its frozen indices, which must not stay alive.
pub(super) fn takes<O: Op>(operands: &Operands) -> bool {
    O::FULLY_DESCRIBED
        && !operands.outs.hold_nothing()
        && operands.inputs.iter().all(|(_, input)| !input.is_frozen())
}

/// The job of a call that the cache [takes].
pub(super) fn job<O: Op>(
    context: &Context,
    op: &O,
    problem: O::Problem,
    operands: &Operands,
    want: Want,
) -> Result<Job> {
    let entry = entry::<O>(context, problem, operands);
    let (at, info) = context.choose(op, &entry.problem, &entry.plans, operands, want)?;
    if let Some(kernels) = entry.kernels[at].get() {
        return Ok(operands.job(O::NAME, info, kernels));
    }
    let job = context.job(op, &entry.problem, &entry.plans[at], info, operands)?;
    if operands.can_share(&job) {
        entry.kernels[at].get_or_init(|| job.kernels.clone());
    }
    Ok(job)
}

fn entry<O: Op>(context: &Context, problem: O::Problem, operands: &Operands) -> Rc<Entry<O>> {
    let (group, mut hasher) = (context.group_id(), FixedState::default().build_hasher());
    (group, TypeId::of::<O>()).hash(&mut hasher);
    for (_, tensor) in operands.all() {
        let layout = &tensor.layout;
        (tensor.dtype, layout.shape(), layout.strides(), layout.offset()).hash(&mut hasher);
    }
    let key = hasher.finish();
    let is_it = |entry: &Rc<Entry<O>>| {
        entry.group == group && entry.problem == problem && entry.signature.fits(operands)
    };
    // A thread that is ending may have no cache any more.
    let known = CACHE.try_with(|cache| {
        cache.borrow().get(&key)?.iter().filter_map(|entry| entry.clone().downcast().ok()).find(is_it)
    });
    known.ok().flatten().unwrap_or_else(|| {
        let plans = O::plans(&problem, context.device());
        let (signature, kernels) = (Signature::of(operands), vec![OnceCell::new(); plans.len()]);
        let entry = Rc::new(Entry { group, signature, problem, plans, kernels });
        let _ = CACHE.try_with(|cache| {
            let mut cache = cache.borrow_mut();
            if cache.len() >= MAX_LAYOUTS {
                cache.clear();
            }
            let entries = cache.entry(key).or_default();
            entries.truncate(MAX_PROBLEMS - 1);
            entries.insert(0, entry.clone());
        });
        entry
    })
}
