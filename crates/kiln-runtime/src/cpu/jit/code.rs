//! A kernel as machine code for this processor, from CubeCL's own compiler.

use std::{
    borrow::Cow,
    ffi::c_void,
    mem::ManuallyDrop,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed},
};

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

use super::{linker::Linked, single_cube::Cubes};
use crate::{cpu::pool, process::exit::CompilerUse};

/// What a loaded kernel holds beside its object code, at most: the rest of its pages, and its records.
const LINKER_BYTES: usize = 32 << 10;
/// The same if it is still in the engine that compiled it.
const COMPILER_BYTES: usize = 1 << 20;

/// All that decides a kernel's code, beside its definition, the processor and the compiler.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub f16_evaluation: F16Evaluation,
    pub cubes: Cubes,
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

fn compile(definition: KernelDefinition, options: Options, _: &CompilerUse) -> Result<PlironEngine, String> {
    let options = PlironOptions {
        // Borrowed memory can start anywhere, and an unaligned load of aligned data costs nothing.
        cpu_buffer_alignment: Some(1),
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
        llvm: &CompilerUse,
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

    pub fn load(&self, llvm: &CompilerUse) -> Result<Code, String> {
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
        llvm: &CompilerUse,
    ) -> Result<Self, String> {
        let engine = ManuallyDrop::new(compile(definition, options, llvm)?);
        Ok(Self {
            needs: engine.requirements().clone(),
            place: Place::Compiler(engine),
            bytes: COMPILER_BYTES,
        })
    }

    /// Runs every unit, on up to `threads` threads, or on one each if they have barriers.
    ///
    /// # Safety
    ///
    /// `buffers` and `scalars` must be the arguments of a launch of this kernel, and nothing else may touch
    /// the buffers meanwhile.
    pub unsafe fn run(
        &self,
        threads: usize,
        cubes: [u32; 3],
        dim: Dim3,
        buffers: &[*mut c_void],
        scalars: &[u64],
    ) -> Result<(), String> {
        let KernelRequirements { needs_parallelism, shared_memories } = &self.needs;
        let blocks = &shared_memories.blocks;
        let mut shared: Vec<Vec<u8>> = blocks.iter().map(|block| vec![0; block.size + block.align]).collect();
        let mut buffers = Cow::Borrowed(buffers);
        if !blocks.is_empty() {
            buffers.to_mut().resize(shared_memories.base, std::ptr::null_mut());
            for (memory, block) in shared.iter_mut().zip(blocks) {
                let start = memory.as_mut_ptr();
                buffers.to_mut().push(start.wrapping_add(start.align_offset(block.align)).cast());
            }
        }
        let (units, [x, y, z]) = (dim.num_elems() as usize, cubes);
        let position =
            |unit: usize| [unit as u32 % dim.x, unit as u32 / dim.x % dim.y, unit as u32 / dim.x / dim.y];
        let run = |task: &(dyn Fn(usize) + Sync)| pool::run(units, threads, *needs_parallelism, task);
        let outcome = match &self.place {
            Place::Linked(linked) => {
                // SAFETY: the cache's key names the compiler, so the code has this signature.
                let entry = unsafe { std::mem::transmute::<*const c_void, Entry>(linked.entry) };
                let barrier = SharedData::default().sync_cube_state;
                let buffers = AtomicPtr::new(buffers.as_ptr().cast_mut());
                run(&|unit| {
                    let ([at_x, at_y, at_z], buffers) = (position(unit), buffers.load(Relaxed));
                    // SAFETY: these are the caller's arguments, and shared memories that outlive the launch.
                    unsafe { entry(buffers, x, y, z, at_x, at_y, at_z, barrier.as_ptr(), scalars.as_ptr()) }
                })
            }
            Place::Compiler(engine) => {
                let data = PlironData::new(buffers.to_vec(), scalars.to_vec(), cubes, Vec::new());
                run(&|unit| {
                    let mut data = data.clone();
                    data.set_unit_pos(position(unit));
                    engine.run_kernel(&mut data);
                })
            }
        };
        outcome.map_err(|error| format!("cannot start {units} threads: {error}"))
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Place::Compiler(engine) = &mut self.place
            && let Some(_llvm) = CompilerUse::begin()
        {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(engine) };
        }
    }
}
