//! A job's launches with their arguments packed, to be run again on any buffers of the same layouts.
//!
//! Packing arguments is about a third of what a launch costs. Handles and recordings do it once. On the CPU every
//! job is packed, which names its kernels before it has any memory.

use std::{
    cell::RefCell,
    convert::identity,
    sync::{Arc, Mutex, PoisonError},
};

use cubecl::{
    CubeKernel,
    client::Client,
    ir::ElemType,
    prelude::{KernelDefinition, KernelId, KernelMetadata},
    server::*,
};

use cubecl_common::device::ServiceId;
use cubecl_environment::stream::StreamId;

use crate::{
    Tap, Tapped,
    faults::{Meaning, SLOT_BYTES, Watch},
    job::{Effect, Kernel},
    runner::catch_launch,
    storage::{FOREIGN, Storage},
    stored_id,
};

thread_local! {
    /// While this thread packs or rehearses a job: the handle that poses as each of its buffers.
    static STAND_INS: RefCell<Vec<(*const Storage, Handle)>> = const { RefCell::new(Vec::new()) };
}

/// The handle that a launch must use in place of `storage`'s own, if it has a stand-in.
pub(crate) fn stand_in(storage: &Storage) -> Option<Handle> {
    STAND_INS.with_borrow(|all| {
        all.iter().find(|(real, _)| std::ptr::eq(*real, storage)).map(|(_, handle)| handle.clone())
    })
}

/// Calls `launch` with these stand-ins in force.
pub(crate) fn with_stand_ins(stand_ins: Vec<(*const Storage, Handle)>, launch: impl FnOnce()) {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            STAND_INS.take();
        }
    }
    let _reset = Reset;
    STAND_INS.set(stand_ins);
    launch();
}

/// The buffers of a job that is about to run.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    pub effect: &'a Effect,
    pub flags: &'a Arc<Storage>,
    /// The slot in `flags` of each of its watches.
    pub slots: &'a [usize],
}

/// A job's launches, and what the flags that they can raise mean.
pub(crate) struct Launches {
    pub all: Vec<Packed>,
    meanings: Vec<Meaning>,
}

impl Launches {
    /// The watches of a job that runs them.
    pub fn watches(&self) -> Vec<Watch> {
        self.meanings.iter().map(|&meaning| Watch::of_packed(meaning)).collect()
    }
}

/// One launch.
pub(crate) struct Packed {
    pub kernel: Shared,
    pub count: CubeCount,
    pub arguments: KernelArguments,
    /// For each resource, its place among the job's buffers, and then its watches.
    places: Vec<usize>,
    /// What ran it last, for as long as that stays loaded.
    #[cfg(feature = "cpu")]
    pub program: parking_lot::Mutex<std::sync::Weak<crate::cores::Program>>,
}

/// Packs `kernels` for the device of `client`. They may use only the buffers of `effect`, and the flags of
/// `watches`. If one panics, there is nothing to pack.
pub(crate) fn pack(
    client: &Client,
    effect: &Effect,
    watches: Vec<Watch>,
    kernels: Vec<Kernel>,
) -> Result<Arc<Launches>, String> {
    static TAPS: Mutex<Vec<(ServiceId, Tap, Naming)>> = Mutex::new(Vec::new());
    let mut taps = TAPS.lock().unwrap_or_else(PoisonError::into_inner);
    let index = taps.iter().position(|(device, ..)| *device == client.service_id()).unwrap_or_else(|| {
        let tap = Tap::new(client.properties().clone(), client.target_properties().clone());
        let name = if stored_id::is_needed(client) { stored_id::of } else { identity };
        taps.push((client.service_id(), tap, name));
        taps.len() - 1
    });
    let (_, tap, name) = &taps[index];
    pack_on(tap, Tap::take, *name, effect, watches, kernels)
}

/// What makes the ID that a kernel is launched under from its own.
type Naming = fn(KernelId) -> KernelId;

/// [`pack`] on `tap`, whose launches `take` gives.
pub(crate) fn pack_on(
    tap: &Tap,
    take: fn(&Tap) -> Vec<Tapped>,
    name: Naming,
    effect: &Effect,
    watches: Vec<Watch>,
    kernels: Vec<Kernel>,
) -> Result<Arc<Launches>, String> {
    let (service, stream) = (tap.client().service_id(), StreamId::current());
    let pose = |storage: &Arc<Storage>| {
        (Arc::as_ptr(storage), Handle::new(service, stream, storage.padded_bytes() as u64))
    };
    let flags: Vec<_> = watches.iter().map(|_| Storage::new(SLOT_BYTES)).collect();
    let meanings = watches.into_iter().zip(&flags).map(|(watch, flag)| watch.assign(flag, 0)).collect();
    let stand_ins: Vec<_> = effect.buffers().chain(&flags).map(pose).collect();
    let ids: Vec<_> = stand_ins.iter().map(|(_, handle)| handle.memory.descriptor().id).collect();
    let launch = || kernels.into_iter().for_each(|kernel| kernel(tap.client()));
    let outcome = catch_launch(|| with_stand_ins(stand_ins, launch));
    let launches = take(tap);
    outcome?;

    let packed = launches.into_iter().map(|Tapped { kernel, count, arguments }| {
        let place = |resource| {
            let id = binding(resource).memory.id();
            ids.iter().position(|other| *other == id)
        };
        Some(Packed {
            places: arguments.resources.iter().map(place).collect::<Option<_>>()?,
            kernel: Shared(Arc::new((name(kernel.id()), kernel))),
            count,
            arguments,
            #[cfg(feature = "cpu")]
            program: Default::default(),
        })
    });
    Ok(Arc::new(Launches { all: packed.collect::<Option<_>>().ok_or(FOREIGN)?, meanings }))
}

impl Packed {
    /// The storage of each resource, and the byte where it starts.
    pub fn places<'a>(&'a self, buffers: Buffers<'a>) -> impl Iterator<Item = (&'a Storage, u64)> {
        self.arguments.resources.iter().zip(&self.places).map(move |(resource, &place)| {
            match buffers.effect.buffers().nth(place) {
                Some(storage) => (&**storage, binding(resource).offset_start.unwrap_or(0)),
                None => {
                    let slot = buffers.slots[place - buffers.effect.buffers().count()];
                    (&**buffers.flags, (slot * SLOT_BYTES) as u64)
                }
            }
        })
    }

    /// Launches it on `buffers`, which are allocated.
    pub fn launch(&self, client: &Client, buffers: Buffers) {
        let KernelArguments { resources, declared_io, info } = &self.arguments;
        let mut resources = resources.clone();
        for (resource, (storage, offset)) in resources.iter_mut().zip(self.places(buffers)) {
            let (KernelResource::Buffer(binding)
            | KernelResource::TensorMap(TensorMapBinding { binding, .. })) = resource;
            let has_offset = offset > 0 || binding.offset_start.is_some();
            *binding = storage.bound().binding();
            if has_offset {
                *binding.offset_start.get_or_insert(0) += offset;
            }
        }
        let info = MetadataBindingInfo::new(info.data.clone(), info.dynamic_metadata_offset);
        let arguments = KernelArguments { resources, declared_io: declared_io.clone(), info };
        client.launch(Box::new(self.kernel.clone()), self.count.clone(), arguments);
    }
}

pub(crate) fn binding(resource: &KernelResource) -> &BufferBinding {
    let (KernelResource::Buffer(binding) | KernelResource::TensorMap(TensorMapBinding { binding, .. })) =
        resource;
    binding
}

/// A kernel that is launched many times. It shares the compiled code of every other with its ID.
#[derive(Clone)]
pub(crate) struct Shared(Arc<(KernelId, Box<dyn CubeKernel>)>);

impl Shared {
    #[cfg(feature = "cpu")]
    pub fn key(&self) -> &KernelId {
        &self.0.0
    }
}

impl KernelMetadata for Shared {
    fn name(&self) -> &'static str {
        self.0.1.name()
    }

    fn id(&self) -> KernelId {
        self.0.0.clone()
    }

    fn address_type(&self) -> ElemType {
        self.0.1.address_type()
    }
}

impl CubeKernel for Shared {
    fn define(&self) -> KernelDefinition {
        self.0.1.define()
    }
}
