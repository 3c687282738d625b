//! Launches on CubeCL's CPU runtime, without its queue.
//!
//! That queue has a worker for each core, and a further thread feeds it, so one of them is always kept waiting.
//! Here the device's thread is itself the first worker, and a launch is a call that forks and joins. The buffers
//! and the compiler are CubeCL's.

mod memory;
mod pool;
mod program;

use std::{
    any::TypeId,
    collections::HashSet,
    ffi::c_void,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cubecl::{
    CubeKernel,
    client::Client,
    cpu::compute::server::CpuServer,
    server::{CubeCount, KernelArguments},
};
use cubecl_runtime::config::compilation::F16Evaluation;
use memory::{ALIGNMENT, Arena, Memory};
use pool::Pool;
pub(crate) use program::Program;

use crate::{
    Tap, Tapped,
    job::{Kernel, Kernels},
    meter::Launched,
    packed::{Buffers, Packed, binding, posing_as},
    storage::Storage,
};

/// The processor, as a place to run kernels. All but [`of`](Self::of) is for the device's thread.
pub(crate) struct Cores {
    /// It shares the device's thread, so a launch on it is a plain call.
    tap: Tap,
    count: usize,
    f16_evaluation: F16Evaluation,
    pool: Mutex<Pool>,
    arena: Mutex<Arena>,
}

impl Cores {
    /// The processor, if that is the device of `client`.
    pub fn of(client: &Client) -> Option<&'static Self> {
        static CORES: OnceLock<Cores> = OnceLock::new();
        let open = || {
            let properties = client.properties();
            // The runtime tells its choice only there.
            let is_chosen = |mode: &_| properties.identity.fingerprint.ends_with(&format!("f16-{mode}"));
            let modes = [F16Evaluation::PerOperation, F16Evaluation::Accumulators];
            Self {
                tap: Tap::beside(client),
                count: properties.hardware.num_cpu_cores.map_or(1, |cores| cores as usize),
                f16_evaluation: modes.into_iter().find(is_chosen).unwrap_or_default(),
                pool: Mutex::default(),
                arena: Mutex::default(),
            }
        };
        (client.service_id().service == TypeId::of::<CpuServer>()).then(|| CORES.get_or_init(open))
    }

    /// Where `storage` lies, for as long as it lives.
    pub fn address(&self, client: &Client, storage: &Storage) -> Result<usize, String> {
        Memory { client, scratch: &[], room: None }.pin(storage)
    }

    /// Runs the kernels of a job, whose inputs and outputs are allocated.
    pub fn launch(
        &self,
        client: &Client,
        kernels: Kernels,
        buffers: Buffers,
        launched: &mut Launched,
    ) -> Result<(), String> {
        let (scratch, mut arena) =
            (&buffers.effect.scratch, self.arena.lock().unwrap_or_else(PoisonError::into_inner));
        let memory = Memory { client, scratch, room: arena.room(scratch) };
        match kernels {
            Kernels::Fresh(kernels) => {
                // Launch functions want handles, even for what lies in the arena.
                let owner = if memory.room.is_some() { self.tap.client() } else { client };
                scratch.iter().for_each(|buffer| _ = buffer.allocate(owner));
                kernels
                    .into_iter()
                    .try_for_each(|kernel| launched.count(|| self.launch_fresh(kernel, buffers, &memory)))
            }
            Kernels::Packed(launches) => launches.all.iter().try_for_each(|packed| {
                let places = packed.places(buffers).map(|(storage, offset)| memory.address(storage, offset));
                let (addresses, Packed { kernel, count, arguments, .. }) =
                    (places.collect::<Result<_, _>>()?, packed);
                launched.count(|| self.run(client, program(packed), kernel, count, arguments, addresses))
            }),
        }
    }

    fn launch_fresh(&self, kernel: Kernel, buffers: Buffers, memory: &Memory) -> Result<(), String> {
        // A launch function that panicked may have left some.
        self.tap.take_at_once();
        posing_as(self.tap.client().service_id(), || kernel(self.tap.client()));
        self.tap.take_at_once().into_iter().try_for_each(|Tapped { kernel, count, arguments }| {
            let find = |resource| {
                let (binding, id) = (binding(resource), binding(resource).memory.id());
                let storage = buffers.all().find(|storage| storage.id() == Some(id));
                let storage =
                    storage.ok_or("a kernel takes only its operator's inputs, output and scratch")?;
                memory.address(storage, binding.offset_start.unwrap_or(0))
            };
            let addresses = arguments.resources.iter().map(find).collect::<Result<_, _>>()?;
            let program = Program::of(&*kernel, alignment(&arguments));
            self.run(memory.client, &program, &*kernel, &count, &arguments, addresses)
        })
    }

    /// Compiles those of `launches` that are new, on all cores at once.
    pub fn compile<'a>(&self, launches: impl Iterator<Item = &'a Packed>) {
        let mut seen = HashSet::new();
        let new = launches.filter(|packed| !program(packed).is_compiled());
        let new: Vec<_> = new.filter(|packed| seen.insert(Arc::as_ptr(program(packed)))).collect();
        if new.len() < 2 {
            return;
        }
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(packed) = new.get(next.fetch_add(1, Relaxed)) {
                // The launch reports a failure.
                let _ =
                    program(packed).code(&packed.kernel, alignment(&packed.arguments), self.f16_evaluation);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..self.count.min(new.len()) {
                // With fewer threads it only takes longer.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }

    fn run(
        &self,
        client: &Client,
        program: &Program,
        kernel: &dyn CubeKernel,
        count: &CubeCount,
        arguments: &KernelArguments,
        addresses: Vec<*mut c_void>,
    ) -> Result<(), String> {
        let &CubeCount::Static(x, y, z) = count else {
            return Err("a kernel's cubes must be counted on the host".into());
        };
        let code = program.code(kernel, alignment(arguments), self.f16_evaluation)?;
        // Uploads, and the kernels of a framework around kiln, are in CubeCL's queue.
        client.flush().map_err(|error| error.to_string())?;
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the addresses are those of the arguments, in order, and their storages outlive this call. That
        // queue is empty, and only this thread can feed it.
        unsafe { code.run(&mut pool, self.count, [x, y, z], addresses, arguments.info.data.clone()) }
    }
}

fn program(packed: &Packed) -> &Arc<Program> {
    packed.program.get_or_init(|| Program::of(&packed.kernel, alignment(&packed.arguments)))
}

/// The greatest alignment that all the buffers of a launch have.
fn alignment(arguments: &KernelArguments) -> u32 {
    let offsets = arguments.resources.iter().filter_map(|resource| binding(resource).offset_start);
    1 << offsets.fold(ALIGNMENT as u64, |bits, offset| bits | offset).trailing_zeros()
}
