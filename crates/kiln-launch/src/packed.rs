//! A job's launches with their arguments packed, to be run again on any buffers of the same layouts.
//!
//! Packing arguments is about a third of what a launch costs. Handles and recordings do it once.

use std::{
    cell::RefCell,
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

use crate::{
    Tap, Tapped,
    job::{Effect, Kernel},
    runner::catch_launch,
    storage::Storage,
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

/// One launch.
pub(crate) struct Packed {
    kernel: Shared,
    count: CubeCount,
    arguments: KernelArguments,
    /// For each resource, its place among the job's buffers.
    places: Vec<usize>,
}

/// Packs `kernels` for the device of `client`. They may use only the buffers of `effect`, so none may
/// report faults. If one panics, there is nothing to pack.
pub(crate) fn pack(client: &Client, effect: &Effect, kernels: Vec<Kernel>) -> Option<Arc<[Packed]>> {
    static TAPS: Mutex<Vec<(ServiceId, Tap)>> = Mutex::new(Vec::new());
    let mut taps = TAPS.lock().unwrap_or_else(PoisonError::into_inner);
    let index = taps.iter().position(|(device, _)| *device == client.service_id()).unwrap_or_else(|| {
        taps.push((
            client.service_id(),
            Tap::new(client.properties().clone(), client.target_properties().clone()),
        ));
        taps.len() - 1
    });
    let tap = &taps[index].1;

    let pose = |storage: &Arc<Storage>| (Arc::as_ptr(storage), tap.client().empty(storage.padded_bytes()));
    let stand_ins: Vec<_> = effect.buffers().map(pose).collect();
    let launch = || kernels.into_iter().for_each(|kernel| kernel(tap.client()));
    let outcome = catch_launch(|| with_stand_ins(stand_ins.clone(), launch));
    let launches = tap.take();
    outcome.ok()?;

    let ids: Vec<_> = stand_ins.into_iter().map(|(_, handle)| handle.binding().memory.id()).collect();
    let packed = launches.into_iter().map(|Tapped { kernel, count, mut arguments }| {
        let place = |resource| {
            let id = binding(resource).memory.id();
            ids.iter().position(|other| *other == id)
        };
        let places = arguments.resources.iter_mut().map(place).collect::<Option<_>>()?;
        Some(Packed { kernel: Shared(Arc::new((kernel.id(), kernel))), count, arguments, places })
    });
    packed.collect()
}

impl Packed {
    /// Launches it on the buffers of `effect`, which are allocated.
    pub fn launch(&self, client: &Client, effect: &Effect) {
        let KernelArguments { resources, declared_io, info } = &self.arguments;
        let mut resources = resources.clone();
        for (resource, &place) in resources.iter_mut().zip(&self.places) {
            let storage = effect.buffers().nth(place).expect("a job has the buffers that it was packed with");
            let (stand_in, real) = (binding(resource), storage.bound().binding());
            let offset = stand_in.offset_start;
            *stand_in = real;
            if let Some(offset) = offset {
                *stand_in.offset_start.get_or_insert(0) += offset;
            }
        }
        let info = MetadataBindingInfo::new(info.data.clone(), info.dynamic_metadata_offset);
        let arguments = KernelArguments { resources, declared_io: declared_io.clone(), info };
        client.launch(Box::new(self.kernel.clone()), self.count.clone(), arguments);
    }
}

fn binding(resource: &mut KernelResource) -> &mut BufferBinding {
    match resource {
        KernelResource::Buffer(binding) | KernelResource::TensorMap(TensorMapBinding { binding, .. }) => {
            binding
        }
    }
}

/// A kernel that is launched many times. It keeps the id of the original, and so shares its compiled code.
#[derive(Clone)]
struct Shared(Arc<(KernelId, Box<dyn CubeKernel>)>);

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
