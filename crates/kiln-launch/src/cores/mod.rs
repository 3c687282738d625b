//! Launches on CubeCL's CPU runtime, without its queue.
//!
//! That queue has a worker for each core, and a further thread feeds it, so one of them is always kept waiting.
//! Here the device's thread is itself the first worker, and a launch is a call that forks and joins. The buffers
//! and the compiler are CubeCL's.

mod code;
mod disk;
mod key;
mod linker;
mod loader;
mod memory;
mod pool;
mod program;
mod single_cube;

use std::{
    any::TypeId,
    convert::identity,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use code::Options;
use cubecl::{
    client::Client,
    cpu::compute::server::CpuServer,
    server::{CubeCount, KernelArguments},
};
use cubecl_runtime::config::compilation::F16Evaluation;
use loader::Loader;
use memory::{ALIGNMENT, Arena, Memory};
use pool::Pool;
pub(crate) use program::Program;

use crate::{
    Tap,
    fingerprint::f16_evaluation,
    job::{Job, Kernels, Loading},
    meter::Launched,
    packed::{Buffers, Packed, binding, pack_on},
    storage::Storage,
};

/// The processor, as a place to run kernels. All but [`of`](Self::of) is for the device's thread.
pub(crate) struct Cores {
    /// It shares the device's thread, so a launch on it is a plain call.
    tap: Tap,
    count: usize,
    f16_evaluation: F16Evaluation,
    loader: Loader,
    pool: Mutex<Pool>,
    arena: Mutex<Arena>,
}

impl Cores {
    /// The processor, if that is the device of `client`.
    pub fn of(client: &Client) -> Option<&'static Self> {
        static CORES: OnceLock<Cores> = OnceLock::new();
        let open = || {
            let properties = client.properties();
            Self {
                tap: Tap::beside(client),
                count: properties.hardware.num_cpu_cores.map_or(1, |cores| cores as usize),
                f16_evaluation: f16_evaluation(properties).unwrap_or_default(),
                loader: Loader::new(properties),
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

    /// Packs the kernels of `job`, and starts to load or compile those that are new.
    pub fn load(&'static self, job: &mut Job) {
        job.pack_in_place(|effect, watches, kernels| {
            pack_on(&self.tap, Tap::take_at_once, identity, effect, watches, kernels)
        });
        if let Kernels::Packed(launches) = &job.kernels {
            let programs = launches.all.iter().map(|packed| self.program(packed)).collect();
            job.kernels = Kernels::Loading(Loading { launches: launches.clone(), programs });
        }
    }

    fn program(&'static self, packed: &Packed) -> Arc<Program> {
        let mut known = packed.program.lock();
        known.upgrade().unwrap_or_else(|| {
            let (alignment, single_cube) = (alignment(&packed.arguments), is_single_cube(packed));
            let options = Options { alignment, f16_evaluation: self.f16_evaluation, single_cube };
            let program = Program::of(&packed.kernel, options, &self.loader, self.count);
            *known = Arc::downgrade(&program);
            program
        })
    }

    /// Runs the kernels of a job, whose inputs and outputs are allocated.
    pub fn launch(
        &self,
        client: &Client,
        Loading { launches, programs }: &Loading,
        buffers: Buffers,
        launched: &mut Launched,
    ) -> Result<(), String> {
        let (scratch, mut arena) =
            (&buffers.effect.scratch, self.arena.lock().unwrap_or_else(PoisonError::into_inner));
        let memory = Memory { client, scratch, room: arena.room(scratch) };
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        for (packed, program) in launches.all.iter().zip(programs) {
            let CubeCount::Static(x, y, z) = packed.count else {
                return Err("a kernel's cubes must be counted on the host".into());
            };
            let dim = packed.kernel.key().cube_dim;
            let cubes = if program.single_cube { single_cube::cubes(dim.x) } else { [x, y, z] };
            let places = packed.places(buffers).map(|(storage, offset)| memory.address(storage, offset));
            let (addresses, code) = (places.collect::<Result<_, _>>()?, program.code()?);
            launched.add(program.take_compile());
            // Uploads, and the kernels of a framework around kiln, are in CubeCL's queue.
            client.flush().map_err(|error| error.to_string())?;
            // SAFETY: the addresses are those of the arguments, in order, and their storages outlive this call. That
            // queue is empty, and only this thread can feed it.
            unsafe {
                code.run(&mut pool, self.count, cubes, dim, addresses, packed.arguments.info.data.clone())?
            };
        }
        Ok(())
    }
}

fn is_single_cube(packed: &Packed) -> bool {
    matches!(packed.count, CubeCount::Static(1, 1, 1)) && key::is_kilns(packed.kernel.key())
}

/// The greatest alignment that all the buffers of a launch have.
fn alignment(arguments: &KernelArguments) -> u32 {
    let offsets = arguments.resources.iter().filter_map(|resource| binding(resource).offset_start);
    1 << offsets.fold(ALIGNMENT as u64, |bits, offset| bits | offset).trailing_zeros()
}
