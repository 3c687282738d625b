//! Launches with their arguments packed, to be run on any buffers of the same sizes.
//!
//! Every launch is first made on a recording client, with placeholders for its buffers. That names its kernel before
//! it has any memory, and lets later calls of the same layout skip the packing.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cubecl::{
    CubeKernel,
    client::Client,
    ir::ElemType,
    prelude::{
        AddressType, CubeDim, ExecutionMode, KernelDefinition, KernelId, KernelLauncher, KernelMetadata,
        KernelSettings,
    },
    server::*,
};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::kernel::BufferIOAttr;

use super::{
    GRANULE, RecordedLaunch, RecordingClient,
    checked::{Argument, Checked, CheckedLaunch},
    guard::Guarded,
    stored_id,
};
use crate::{Error, Result, catch_panic};

const FOREIGN: &str = "a kernel takes only its operator's inputs, output and scratch";

thread_local! {
    /// While this thread packs a job: the placeholder of each of its buffers.
    static PLACEHOLDERS: RefCell<Vec<(BufferRef, Handle)>> = const { RefCell::new(Vec::new()) };

    /// What the arguments of the launch that it is packing have said.
    static NOTES: RefCell<Notes> = RefCell::default();

    static EXPANDED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Notes {
    checks_all: bool,
    names: Vec<String>,
    refusal: Option<String>,
}

/// Gives an argument that is being registered its name in errors, if the launch is checked.
pub fn name_argument(launcher: &KernelLauncher, name: &str) -> Option<Argument> {
    NOTES.with_borrow_mut(|notes| {
        (notes.checks_all || launcher.settings.execution_mode != ExecutionMode::Unchecked).then(|| {
            notes.names.push(name.into());
            Argument(notes.names.len() as u16 - 1)
        })
    })
}

/// Fails the job whose launch is being packed. `reason` follows the kernel's name.
pub fn refuse(reason: String) {
    NOTES.with_borrow_mut(|notes| _ = notes.refusal.get_or_insert(reason));
}

/// A buffer as a kernel argument knows it: its identity and its size. It keeps no memory alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferRef {
    id: u64,
    /// Its size.
    pub bytes: usize,
}

impl BufferRef {
    /// One that equals no other.
    pub fn new(bytes: usize) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { id: COUNT.fetch_add(1, Relaxed), bytes }
    }

    /// The size of its allocation, which is never empty, so that it can always be bound.
    pub(crate) fn padded_bytes(self) -> usize {
        self.bytes.max(1).next_multiple_of(GRANULE)
    }

    /// The handle that stands for it in the launch that is being packed.
    ///
    /// # Panics
    ///
    /// If it is not among that job's buffers. The job then fails.
    pub fn placeholder(self) -> Handle {
        let find = |all: &Vec<(Self, Handle)>| all.iter().find(|(other, _)| *other == self).cloned();
        PLACEHOLDERS.with_borrow(find).expect(FOREIGN).1
    }
}

/// A call of one of CubeCL's launch functions.
pub type KernelFn = Box<dyn FnOnce(&Client) + Send>;

/// A job's kernels, and all the buffers that they may use.
pub(crate) struct Unpacked {
    pub op: &'static str,
    pub kernels: Vec<KernelFn>,
    pub buffers: Vec<BufferRef>,
    /// How many of those, the last, are fault flags.
    pub flags: usize,
    /// Whether those that are launched unchecked get the checks too.
    pub checks_all: bool,
}

/// A job's launches. The checked ones share a fault flag, which comes after [`Unpacked::buffers`].
#[derive(Default)]
pub(crate) struct Launches {
    pub all: Vec<Packed>,
    pub checked: Vec<CheckedLaunch>,
}

/// One launch.
pub(crate) struct Packed {
    pub kernel: SharedKernel,
    pub count: CubeCount,
    pub arguments: KernelArguments,
    pub bindings: Vec<Binding>,
}

/// What one of a launch's resources is bound to.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    /// The first place of its buffer in [`Unpacked::buffers`].
    pub buffer: usize,
    #[cfg_attr(not(feature = "cpu"), expect(dead_code))]
    pub offset: u64,
    pub is_written: bool,
}

impl Unpacked {
    /// Packs the kernels, on the thread of `recorder`. A panic in one is the error.
    pub(super) fn pack(self, recorder: &RecordingClient, needs_stored_id: bool) -> Result<Launches> {
        let Self { op, kernels, buffers, flags, checks_all } = self;
        let (service, stream) = (recorder.client().service_id(), StreamId::current());
        let handle = |buffer: BufferRef| Handle::new(service, stream, buffer.padded_bytes() as u64);
        PLACEHOLDERS.set(buffers.iter().map(|&buffer| (buffer, handle(buffer))).collect());
        let mut launches = Launches::default();
        let outcome = kernels.into_iter().try_for_each(|kernel| {
            NOTES.set(Notes { checks_all, ..Notes::default() });
            let outcome = catch_panic(|| kernel(recorder.client())).inspect_err(|_| discard_scalars());
            let (Notes { names, refusal, .. }, recorded) = (NOTES.take(), recorder.take_at_once());
            outcome.map_err(|reason| Error::device(op, reason))?;
            for RecordedLaunch { mut kernel, count, mut arguments } in recorded {
                if let Some(reason) = refusal {
                    return Err(Error::Kernel { op, kernel: CheckedLaunch::name_of(&kernel.id()), reason });
                }
                let mut bindings = bindings(&arguments).ok_or_else(|| Error::device(op, FOREIGN))?;
                if checks_all || kernel.id().mode != ExecutionMode::Unchecked {
                    launches.checked.push(CheckedLaunch::new(&kernel.id(), names.clone()));
                    kernel = Box::new(Checked(kernel));
                    arguments.resources.push(KernelResource::Buffer(handle(BufferRef::new(0)).binding()));
                    arguments.declared_io.push(BufferIOAttr::ReadWrite);
                    bindings.push(Binding { buffer: buffers.len(), offset: 0, is_written: true });
                }
                // CubeCL counts all that a kernel declares it writes as lost if that does not compile, and the flags of
                // all jobs are one buffer.
                for (io, binding) in arguments.declared_io.iter_mut().zip(&bindings) {
                    if binding.buffer >= buffers.len() - flags {
                        *io = BufferIOAttr::ReadOnly;
                    }
                }
                let id = if needs_stored_id { stored_id::of(kernel.id()) } else { kernel.id() };
                let kernel = SharedKernel(Arc::new((id, kernel)));
                launches.all.push(Packed { kernel, count, arguments, bindings });
            }
            Ok(())
        });
        PLACEHOLDERS.take();
        outcome.map(|()| launches)
    }
}

/// The buffers of the launch that was just recorded, if all are its job's.
fn bindings(arguments: &KernelArguments) -> Option<Vec<Binding>> {
    let binding = |(resource, io): (&KernelResource, &BufferIOAttr)| {
        let (KernelResource::Buffer(bound)
        | KernelResource::TensorMap(TensorMapBinding { binding: bound, .. })) = resource;
        let is_it = |(_, handle): &(_, Handle)| handle.memory.descriptor().id == bound.memory.id();
        let buffer = PLACEHOLDERS.with_borrow(|all| all.iter().position(is_it))?;
        Some(Binding { buffer, offset: bound.offset_start.unwrap_or(0), is_written: io.is_writable() })
    };
    arguments.resources.iter().zip(&arguments.declared_io).map(binding).collect()
}

/// CubeCL gathers scalars in a thread-local, where those of a launch that panicked would be taken for the next one's.
fn discard_scalars() {
    let settings = KernelSettings::new(*CubeDim::new_single(), ExecutionMode::Checked, AddressType::U32);
    KernelLauncher::new(settings).discard();
}

impl Packed {
    /// Launches it through CubeCL, on the handles of its job's buffers. With a `guard`, it does nothing unless the
    /// first word of that is zero.
    pub fn launch(&self, client: &Client, buffers: &[Handle], guard: Option<&Handle>) {
        let KernelArguments { resources, declared_io, info } = &self.arguments;
        let (mut resources, mut declared_io) = (resources.clone(), declared_io.clone());
        for (resource, binding) in resources.iter_mut().zip(&self.bindings) {
            let (KernelResource::Buffer(bound)
            | KernelResource::TensorMap(TensorMapBinding { binding: bound, .. })) = resource;
            let handle = buffers[binding.buffer].clone();
            *bound = bound.offset_start.into_iter().fold(handle, Handle::offset_start).binding();
        }
        let kernel: Box<dyn CubeKernel> = match guard {
            Some(guard) => {
                resources.push(KernelResource::Buffer(guard.clone().binding()));
                declared_io.push(BufferIOAttr::ReadOnly);
                Box::new(Guarded(self.kernel.clone()))
            }
            None => Box::new(self.kernel.clone()),
        };
        #[cfg(any(feature = "metal", target_vendor = "apple"))]
        let kernel = super::safe_math::on_metal(client, kernel);
        let kernel = super::signs::on_vulkan(client, kernel);
        let info = MetadataBindingInfo::new(info.data.clone(), info.dynamic_metadata_offset);
        client.launch(kernel, self.count.clone(), KernelArguments { resources, declared_io, info });
    }
}

/// Notes that a kernel's arguments are being declared, which a GPU's thread does only to compile it.
pub fn note_compile() {
    EXPANDED.set(true);
}

/// Whether `launch`, on a GPU's own thread, compiled its kernel.
pub(crate) fn compiles(launch: impl FnOnce()) -> bool {
    EXPANDED.set(false);
    launch();
    EXPANDED.get()
}

/// A kernel that is launched many times. It shares the compiled code of every other with its ID.
#[derive(Clone)]
pub(crate) struct SharedKernel(Arc<(KernelId, Box<dyn CubeKernel>)>);

impl SharedKernel {
    pub fn key(&self) -> &KernelId {
        &self.0.0
    }
}

impl KernelMetadata for SharedKernel {
    fn name(&self) -> &'static str {
        self.0.1.name()
    }

    fn id(&self) -> KernelId {
        self.key().clone()
    }

    fn address_type(&self) -> ElemType {
        self.0.1.address_type()
    }
}

impl CubeKernel for SharedKernel {
    fn define(&self) -> KernelDefinition {
        self.0.1.define()
    }
}
