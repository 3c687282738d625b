//! A kernel as machine code for this processor, from CubeCL's own compiler.

use std::{
    collections::HashMap,
    ffi::c_void,
    sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError},
};

use cubecl::{CubeDim, CubeKernel, prelude::KernelId};
use cubecl_llvm::{PlironCompiler, PlironData, PlironEngine, PlironOptions};
use cubecl_runtime::{compiler::Compiler, config::compilation::F16Evaluation};

use super::pool::Pool;
use crate::catch_panic;

/// A kernel that is compiled when it is first needed, or else the reason why it cannot be.
#[derive(Default)]
pub(crate) struct Program(OnceLock<Result<Code, String>>);

pub(super) struct Code {
    engine: PlironEngine,
    dim: CubeDim,
}

impl Program {
    /// The one program of `kernel`, for buffers that start at multiples of `alignment` bytes.
    pub(super) fn of(kernel: &dyn CubeKernel, alignment: u32) -> Arc<Self> {
        type Programs = HashMap<(KernelId, u32), Arc<Program>>;
        static PROGRAMS: LazyLock<Mutex<Programs>> = LazyLock::new(Mutex::default);
        let key = (kernel.id(), alignment);
        PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone()
    }

    pub(super) fn is_compiled(&self) -> bool {
        self.0.get().is_some()
    }

    /// Its code. The first two arguments are those of [`of`](Self::of).
    pub(super) fn code(
        &self,
        kernel: &dyn CubeKernel,
        alignment: u32,
        f16_evaluation: F16Evaluation,
    ) -> Result<&Code, String> {
        let compile = || {
            let definition = kernel.define();
            let dim = definition.settings.cube_dim.into();
            let options =
                PlironOptions { cpu_buffer_alignment: Some(alignment), f16_evaluation, ..Default::default() };
            let artifact = PlironCompiler::default().compile(definition, &options);
            Ok(Code { engine: artifact.map_err(|error| error.to_string())?.expect_jit(), dim })
        };
        self.0.get_or_init(|| catch_panic(compile).flatten()).as_ref().map_err(String::clone)
    }
}

impl Code {
    /// Runs every unit, on as many threads as there are `cores`, or on one each if they have barriers.
    ///
    /// # Safety
    ///
    /// `buffers` and `scalars` must be the arguments of a launch of this kernel, and nothing else may touch
    /// the buffers meanwhile.
    pub unsafe fn run(
        &self,
        pool: &mut Pool,
        cores: usize,
        cubes: [u32; 3],
        mut buffers: Vec<*mut c_void>,
        scalars: Vec<u64>,
    ) -> Result<(), String> {
        let (needs, units) = (self.engine.requirements(), self.dim.num_elems());
        let blocks = &needs.shared_memories.blocks;
        let mut shared: Vec<Vec<u8>> = blocks.iter().map(|block| vec![0; block.size + block.align]).collect();
        if !blocks.is_empty() {
            buffers.resize(needs.shared_memories.base, std::ptr::null_mut());
            for (memory, block) in shared.iter_mut().zip(blocks) {
                let start = memory.as_mut_ptr();
                buffers.push(start.wrapping_add(start.align_offset(block.align)).cast());
            }
        }
        let data = PlironData::new(buffers, scalars, cubes, Vec::new());
        let shares = if needs.needs_parallelism { units as usize } else { cores.min(units as usize) };
        let (x, y) = (self.dim.x, self.dim.y);
        let task = |share: usize| {
            let mut data = data.clone();
            for unit in (share as u32..units).step_by(shares) {
                data.set_unit_pos([unit % x, unit / x % y, unit / x / y]);
                self.engine.run_kernel(&mut data);
            }
        };
        let outcome = pool.run(shares, needs.needs_parallelism, &task);
        outcome.map_err(|error| format!("cannot start {shares} threads: {error}"))
    }
}
