//! A kernel as machine code for this processor, from CubeCL's own compiler.

use std::{ffi::c_void, mem::ManuallyDrop, sync::atomic::AtomicU32};

use cubecl::{
    ir::settings::{DebugInfo, Dim3},
    prelude::KernelDefinition,
};
use cubecl_llvm::{
    KernelRequirements, PlironCompiler, PlironData, PlironEngine, PlironOptions, SharedData, SharedMemories,
    SharedMemoryBlock,
};
use cubecl_runtime::{compiler::Compiler, config::compilation::F16Evaluation};
use serde::{Deserialize, Serialize};

use super::{linker::Linked, pool::Pool};
use crate::exit::LlvmUse;

/// What a loaded kernel holds beside its object code, at most: the rest of its pages, and its records.
const LINKER_BYTES: usize = 32 << 10;
/// The same if it is still in the engine that compiled it.
const COMPILER_BYTES: usize = 1 << 20;

/// All that decides a kernel's code, beside its definition, the processor and the compiler.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    /// Its buffers start at multiples of this many bytes.
    pub alignment: u32,
    pub f16_evaluation: F16Evaluation,
    /// Whether it goes through the pass [`single_cube`](super::single_cube).
    pub single_cube: bool,
}

/// A compiled kernel, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Object {
    pub symbol: String,
    /// Whether it has barriers, so that each unit needs a thread.
    pub parallel: bool,
    /// Where its shared memories start among its buffers, and the size and alignment of each.
    pub shared_base: usize,
    pub shared: Vec<(usize, usize)>,
    /// An object file.
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

/// A kernel that can run.
pub(super) struct Code {
    place: Place,
    needs: KernelRequirements,
    /// An upper estimate of the memory that it holds.
    pub bytes: usize,
}

enum Place {
    Linked(Linked),
    /// The engine that compiled it.
    Compiler(ManuallyDrop<PlironEngine>),
}

/// How `PlironEngine::run_kernel` calls a kernel: with its buffers, the numbers of cubes, the unit's position, the
/// counters of its barrier, and its scalars.
type Entry =
    unsafe extern "C" fn(*const *mut c_void, u32, u32, u32, u32, u32, u32, *const AtomicU32, *const u64);

fn compile(definition: KernelDefinition, options: Options, _: &LlvmUse) -> Result<PlironEngine, String> {
    let options = PlironOptions {
        cpu_buffer_alignment: Some(options.alignment),
        f16_evaluation: options.f16_evaluation,
        keep_object: true,
        ..Default::default()
    };
    Ok(PlironCompiler::default()
        .compile(definition, &options)
        .map_err(|error| error.to_string())?
        .expect_jit())
}

impl Object {
    /// Compiles `definition`. Line tables, which a cargo profile with `debug` asks for, are left out.
    pub fn compile(
        mut definition: KernelDefinition,
        options: Options,
        llvm: &LlvmUse,
    ) -> Result<Self, String> {
        definition.settings.debug_info = DebugInfo::None;
        let symbol = definition.settings.kernel_name.clone();
        let engine = compile(definition, options, llvm)?;
        let KernelRequirements { needs_parallelism, shared_memories } = engine.requirements();
        Ok(Self {
            symbol,
            parallel: *needs_parallelism,
            shared_base: shared_memories.base,
            shared: shared_memories.blocks.iter().map(|block| (block.size, block.align)).collect(),
            bytes: engine.take_object_bytes().ok_or("the compiler kept no object code")?.to_vec(),
        })
    }

    pub fn load(&self, llvm: &LlvmUse) -> Result<Code, String> {
        let blocks = self.shared.iter().map(|&(size, align)| SharedMemoryBlock { size, align }).collect();
        let shared_memories = SharedMemories { base: self.shared_base, blocks };
        Ok(Code {
            place: Place::Linked(Linked::new(&self.bytes, &self.symbol, llvm)?),
            needs: KernelRequirements { needs_parallelism: self.parallel, shared_memories },
            bytes: LINKER_BYTES + self.bytes.len(),
        })
    }
}

impl Code {
    /// Compiles `definition` with its debug data, and keeps it known to profilers and debuggers.
    pub fn for_debugging(
        definition: KernelDefinition,
        options: Options,
        llvm: &LlvmUse,
    ) -> Result<Self, String> {
        let engine = ManuallyDrop::new(compile(definition, options, llvm)?);
        Ok(Self {
            needs: engine.requirements().clone(),
            place: Place::Compiler(engine),
            bytes: COMPILER_BYTES,
        })
    }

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
        dim: Dim3,
        mut buffers: Vec<*mut c_void>,
        scalars: Vec<u64>,
    ) -> Result<(), String> {
        let (needs, units) = (&self.needs, dim.num_elems());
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
        let (x, y) = (dim.x, dim.y);
        let task = |share: usize| {
            let mut data = data.clone();
            for unit in (share as u32..units).step_by(shares) {
                data.set_unit_pos([unit % x, unit / x % y, unit / x / y]);
                // SAFETY: `data` holds the caller's arguments, and shared memories that outlive the launch.
                unsafe { self.run_unit(&mut data) };
            }
        };
        let outcome = pool.run(shares, needs.needs_parallelism, &task);
        outcome.map_err(|error| format!("cannot start {shares} threads: {error}"))
    }

    /// # Safety
    ///
    /// `data` must hold the arguments of a launch of this kernel.
    unsafe fn run_unit(&self, data: &mut PlironData) {
        let linked = match &self.place {
            Place::Linked(linked) => linked,
            Place::Compiler(engine) => return engine.run_kernel(data),
        };
        let SharedData { buffer_ptrs, metadata, sync_cube_state, .. } = &*data.shared;
        let [cubes_x, cubes_y, cubes_z, x, y, z] = data.builtins;
        // SAFETY: the cache's key names the compiler, so the code has this signature.
        unsafe {
            let entry = std::mem::transmute::<*const c_void, Entry>(linked.entry);
            entry(
                buffer_ptrs.as_ptr(),
                cubes_x,
                cubes_y,
                cubes_z,
                x,
                y,
                z,
                sync_cube_state.as_ptr(),
                metadata.as_ptr(),
            );
        }
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Place::Compiler(engine) = &mut self.place
            && let Some(_llvm) = LlvmUse::begin()
        {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(engine) };
        }
    }
}
