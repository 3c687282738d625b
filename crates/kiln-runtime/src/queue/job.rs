//! One operator call, as the queue holds it.

use std::sync::{Arc, OnceLock};

use crate::{
    Error, Lock, Result,
    buffer::{Access, Buffer},
    cpu::Programs,
    cubecl::{
        BufferRef, KernelFn, Launches, Packed, Packers, Unpacked,
        checked::{self, CheckedLaunch},
    },
};

/// The most fault flags that one job can have. One is kept for its checked launches.
pub const MAX_FLAGS: usize = 16;

/// The size of a fault flag, of which only the first word counts. Any device can bind a buffer at a multiple of this.
pub const FLAG_BYTES: usize = 256;

/// The least work that a problem takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Floating-point operations; a multiply-add counts as two.
    pub flops: usize,
    /// Bytes read and written, each counted once.
    pub bytes: usize,
}

/// An autotuner's name for a class of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProblemId(pub u64);

/// What an observer is told of a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallInfo {
    /// The variant that it runs.
    pub variant: &'static str,
    /// Its work.
    pub cost: Cost,
    /// Whether that is the real work, and not just the most.
    pub exact: bool,
    /// Its class, if an autotuner picked the variant.
    pub problem: Option<ProblemId>,
}

/// What an expression raises if it divides an integer by zero.
pub const BY_ZERO: usize = 255;

/// What it means if a kernel raises a fault flag. The flag then holds a position plus one, or a checked launch's code.
#[derive(Clone, PartialEq)]
#[allow(missing_docs, reason = "the fields are those of the errors")]
pub enum Fault {
    Index {
        op: &'static str,
        argument: &'static str,
        bound: usize,
    },
    Pivot {
        op: &'static str,
    },
    /// A lookup outside a tensor of an expression, whose number the flag has, or else [`BY_ZERO`].
    Expression {
        op: &'static str,
    },
    Checked {
        op: &'static str,
        launches: Arc<[CheckedLaunch]>,
    },
}

impl Fault {
    /// The error, if a flag that holds `word` is raised.
    pub(super) fn error(&self, word: u32) -> Option<Error> {
        let position = word.checked_sub(1)? as usize;
        Some(match *self {
            Self::Index { op, argument, bound } => Error::IndexOutOfRange { op, argument, position, bound },
            Self::Pivot { op } => Error::ZeroPivot { op, row: position },
            Self::Expression { op } if position == BY_ZERO => Error::DivisionByZero { op },
            Self::Expression { op } => Error::Argument {
                op,
                reason: format!(
                    "an expression looks up `x{position}` outside its shape; clamp the indices, or guard it with `select`"
                ),
            },
            Self::Checked { op, ref launches } => checked::describe(op, launches, word),
        })
    }
}

/// The kernels of a call, and what they need beside its tensors. All calls of the same layout can share them.
///
/// Their bindings count through a job's inputs, its outputs, the scratch buffers and the fault flags.
pub struct Kernels {
    pub(super) scratch: Vec<BufferRef>,
    unpacked: Lock<Option<(Unpacked, Vec<Fault>)>>,
    /// The launches, and what each of their flags means.
    packed: OnceLock<Result<(Vec<Packed>, Vec<Fault>)>>,
    #[cfg_attr(not(feature = "cpu"), expect(dead_code))]
    pub(super) programs: Lock<crate::cpu::WeakPrograms>,
}

impl Kernels {
    /// `kernels`, which use only the `tensors` of their job, in its order, and `scratch` and `flags`. With `checks_all`, even
    /// those that are launched unchecked are checked.
    pub fn new<'a>(
        op: &'static str,
        checks_all: bool,
        kernels: Vec<KernelFn>,
        tensors: impl Iterator<Item = &'a Access>,
        scratch: Vec<BufferRef>,
        flags: &[(BufferRef, Fault)],
    ) -> Arc<Self> {
        let buffers = tensors.map(|access| access.buffer.reference).chain(scratch.iter().copied());
        let buffers = buffers.chain(flags.iter().map(|&(flag, _)| flag)).collect();
        let faults = flags.iter().map(|(_, fault)| fault.clone()).collect();
        Arc::new(Self {
            scratch,
            unpacked: Lock::new(Some((
                Unpacked { op, kernels, buffers, flags: flags.len(), checks_all },
                faults,
            ))),
            packed: OnceLock::new(),
            programs: Lock::default(),
        })
    }

    /// The size of all their scratch buffers.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(|buffer| buffer.bytes).sum()
    }

    /// Packs those of `all` that are not packed yet. The caller holds their queue's lock.
    pub(super) fn pack<'a>(all: impl Iterator<Item = &'a Self>, packers: &Packers) {
        let new = all.filter(|kernels| kernels.packed.get().is_none());
        let take = |kernels: &'a Self| {
            let (unpacked, faults) = kernels.unpacked.lock().take()?;
            Some(((kernels, unpacked.op, faults), unpacked))
        };
        let (new, unpacked): (Vec<_>, Vec<_>) = new.filter_map(take).unzip();
        if new.is_empty() {
            return;
        }
        let failed = |reason: String| new.iter().map(|(_, op, _)| Err(Error::device(op, &reason))).collect();
        let outcomes = packers.pack(unpacked).unwrap_or_else(failed);
        for ((kernels, op, mut faults), outcome) in new.into_iter().zip(outcomes) {
            let complete = |Launches { all, checked }| {
                faults.extend((!checked.is_empty()).then(|| Fault::Checked { op, launches: checked.into() }));
                (all, faults)
            };
            kernels.packed.get_or_init(|| outcome.map(complete));
        }
    }

    fn packed(&self) -> &Result<(Vec<Packed>, Vec<Fault>)> {
        self.packed.get().expect("a job is packed before it runs")
    }

    pub(super) fn launches(&self) -> Result<&[Packed]> {
        self.packed().as_ref().map(|(launches, _)| &launches[..]).map_err(Error::clone)
    }

    pub(super) fn faults(&self) -> &[Fault] {
        self.packed().as_ref().map_or(&[], |(_, faults)| faults)
    }
}

/// One operator call.
#[derive(Clone)]
pub struct Job {
    /// The operator's name.
    pub op: &'static str,
    /// What an observer is told.
    pub info: CallInfo,
    /// What it reads.
    pub inputs: Vec<Access>,
    /// What it writes. It sets all of each, unless that is an input too.
    pub outputs: Vec<Access>,
    /// Its kernels.
    pub kernels: Arc<Kernels>,
    /// The variants of the operators that it is made of, where those had several.
    pub choices: Vec<&'static str>,
    /// On the CPU, the code of each launch, once that is loaded or on its way.
    pub(super) programs: Programs,
}

impl Job {
    /// A job that is ready to be queued.
    pub fn new(
        op: &'static str,
        info: CallInfo,
        inputs: Vec<Access>,
        outputs: Vec<Access>,
        kernels: Arc<Kernels>,
    ) -> Self {
        Self { op, info, inputs, outputs, kernels, choices: Vec::new(), programs: Programs::default() }
    }

    /// The buffers of its inputs and outputs, in the order of its bindings.
    pub(super) fn buffers(&self) -> impl Iterator<Item = &Arc<Buffer>> {
        self.inputs.iter().chain(&self.outputs).map(|access| &access.buffer)
    }

    /// The first of its launches that may write an output which `matters`.
    pub(super) fn first_write(
        &self,
        launches: &[Packed],
        matters: impl Fn(&Access) -> bool,
    ) -> Option<usize> {
        let is_it = |buffer: &Arc<Buffer>| {
            self.outputs.iter().any(|output| matters(output) && Arc::ptr_eq(&output.buffer, buffer))
        };
        launches.iter().position(|launch| {
            let mut written = launch.bindings.iter().filter(|binding| binding.is_written);
            written.any(|binding| self.buffers().nth(binding.buffer).is_some_and(is_it))
        })
    }
}
