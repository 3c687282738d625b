//! A decoded kernel. Every operand is a register, and every instruction a closure over its operands.

use std::ops::Range;

use super::{builder::Builder, syntax::Module};
use crate::{
    fault::{Fault, Result},
    machine::{Place, Step},
};

/// A row of a warp's register file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Register(pub u32);

/// What a register holds when its thread starts.
#[derive(Clone, Copy)]
pub(crate) enum Preset {
    Constant(u64),
    /// The address of a static shared variable, from its offset.
    Shared(usize),
    DynamicShared,
    Special(fn(&Place, usize) -> u32, usize),
}

/// What became of an instruction.
pub(crate) enum Flow {
    Next,
    /// It did nothing, and is tried again after the next barrier of its cluster completes.
    Blocked,
}

pub(crate) type Action = Box<dyn Fn(&mut Step) -> Result<Flow> + Send + Sync>;

pub(crate) enum Kind {
    /// A jump to the label of this number.
    Branch(usize),
    Exit,
    Act(Action),
}

/// The lanes that must reach an instruction before any executes it.
#[derive(Clone, Copy, Default)]
pub(crate) enum Gather {
    #[default]
    None,
    /// All that have not exited.
    Warp,
    /// Those of them in this member mask.
    Mask(Register),
}

pub(crate) struct Instruction {
    pub kind: Kind,
    /// A predicate, and the value for which a lane executes it.
    pub guard: Option<(Register, bool)>,
    pub gather: Gather,
    pub reads: Vec<Register>,
    pub writes: Vec<Register>,
    /// Whether it only copies one register, which an assembler would coalesce.
    pub is_move: bool,
    /// Whether it uses a register that `wgmma` does, and is no `wgmma`.
    pub is_watched: bool,
    pub line: u32,
}

/// The entry function of a PTX module, ready to run.
#[derive(Default)]
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) text: String,
    pub(crate) capability: u32,
    pub(crate) instructions: Vec<Instruction>,
    /// The instruction after each label.
    pub(crate) labels: Vec<usize>,
    pub(crate) registers: usize,
    pub(crate) presets: Vec<(Register, Preset)>,
    /// The module's variables, and room for the parameters.
    pub(crate) constants: Vec<u8>,
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) local_bytes: usize,
    pub(crate) static_shared_bytes: usize,
    pub(crate) dynamic_shared_align: usize,
    pub(crate) max_threads: Option<u32>,
    /// The registers of each thread, if the kernel states or implies them.
    pub(crate) register_count: Option<u32>,
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) has_wgmma: bool,
    /// Whether it can tell which lanes run together.
    pub(crate) sees_convergence: bool,
}

impl Kernel {
    /// Decodes a module that has one entry function. An instruction that the simulator does not know is an error,
    /// even where no thread would reach it.
    pub fn parse(ptx: &str) -> std::result::Result<Self, Fault> {
        let decode = || Builder::build(&Module::parse(ptx)?, ptx);
        decode().map_err(|fault| *fault)
    }

    /// Instruction number `pc`, for a report.
    pub(crate) fn quote(&self, pc: usize) -> String {
        quote(&self.text, self.instructions[pc].line)
    }
}

pub(super) fn quote(text: &str, line: u32) -> String {
    let words = text.lines().nth(line as usize - 1).unwrap_or_default().split_whitespace();
    format!("line {line}, `{:.200}`", words.collect::<Vec<_>>().join(" "))
}
