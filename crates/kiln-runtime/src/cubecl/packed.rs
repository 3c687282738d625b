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

use super::{GRANULE, RecordedLaunch, RecordingClient, guard::Guarded, stored_id};
use crate::catch_panic;

const FOREIGN: &str = "a kernel takes only its operator's inputs, output and scratch";

thread_local! {
    /// While this thread packs a job: the placeholder of each of its buffers.
    static PLACEHOLDERS: RefCell<Vec<(BufferRef, Handle)>> = const { RefCell::new(Vec::new()) };

    static EXPANDED: Cell<bool> = const { Cell::new(false) };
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
    pub kernels: Vec<KernelFn>,
    pub buffers: Vec<BufferRef>,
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
    pub(super) fn pack(
        self,
        recorder: &RecordingClient,
        needs_stored_id: bool,
    ) -> Result<Vec<Packed>, String> {
        let (service, stream) = (recorder.client().service_id(), StreamId::current());
        let placeholder =
            |buffer: BufferRef| (buffer, Handle::new(service, stream, buffer.padded_bytes() as u64));
        PLACEHOLDERS.set(self.buffers.into_iter().map(placeholder).collect());
        let outcome = catch_panic(|| self.kernels.into_iter().for_each(|kernel| kernel(recorder.client())));
        let (placeholders, launches) = (PLACEHOLDERS.take(), recorder.take_at_once());
        outcome.inspect_err(|_| discard_scalars())?;

        let packed = launches.into_iter().map(|RecordedLaunch { kernel, count, arguments }| {
            let binding = |(resource, io): (&KernelResource, &BufferIOAttr)| {
                let (KernelResource::Buffer(bound)
                | KernelResource::TensorMap(TensorMapBinding { binding: bound, .. })) = resource;
                let is_it = |(_, handle): &(_, Handle)| handle.memory.descriptor().id == bound.memory.id();
                let buffer = placeholders.iter().position(is_it)?;
                Some(Binding {
                    buffer,
                    offset: bound.offset_start.unwrap_or(0),
                    is_written: io.is_writable(),
                })
            };
            let bindings = arguments.resources.iter().zip(&arguments.declared_io).map(binding);
            let id = if needs_stored_id { stored_id::of(kernel.id()) } else { kernel.id() };
            let (bindings, kernel) = (bindings.collect::<Option<_>>()?, SharedKernel(Arc::new((id, kernel))));
            Some(Packed { kernel, count, arguments, bindings })
        });
        packed.collect::<Option<_>>().ok_or_else(|| FOREIGN.into())
    }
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
