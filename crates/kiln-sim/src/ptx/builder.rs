//! Resolves names, lays out variables and inlines calls.

use std::collections::HashMap;

use super::{
    Gather, Instruction, Kernel, Kind, Operands, Preset, Register,
    kernel::quote,
    syntax::{Function, Module, Operand, Statement, Variable},
};
use crate::{
    Gpu,
    fault::{Result, ensure, fault},
    isa,
    machine::{CONSTANT_WINDOW, LOCAL_WINDOW, special_register},
};

/// The deepest nest of blocks and calls. Recursion goes past it.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy)]
enum Symbol {
    /// A register, or the register that holds a variable's address.
    Register(Register),
    /// The stem of numbered registers.
    Numbered,
    Label(usize),
}

pub(super) struct Builder<'a> {
    module: &'a Module<'a>,
    text: &'a str,
    pub kernel: Kernel,
    scopes: Vec<HashMap<&'a str, Symbol>>,
    constants: HashMap<u64, Register>,
    /// Where `ret` goes in an inlined function.
    return_label: Option<usize>,
    /// The registers of `wgmma`'s accumulators and A fragments.
    pub wgmma_registers: Vec<Register>,
}

impl<'a> Builder<'a> {
    pub fn build(module: &'a Module<'a>, text: &'a str) -> Result<Kernel> {
        let entries: Vec<_> = module.functions.iter().filter(|function| function.is_entry).collect();
        let [entry] = entries[..] else {
            return Err(fault!(Unknown, "the module has {} entry functions, not one", entries.len()));
        };
        let capability = module.target.trim_matches(|letter: char| !letter.is_ascii_digit()).parse();
        let kernel = Kernel {
            name: entry.name.into(),
            text: text.into(),
            capability: capability.map_err(|_| fault!(Unknown, "the target `{}`", module.target))?,
            dynamic_shared_align: 16,
            ..Kernel::default()
        };
        let (scopes, constants, wgmma_registers) = (vec![HashMap::new()], HashMap::new(), Vec::new());
        let mut builder =
            Self { module, text, kernel, scopes, constants, return_label: None, wgmma_registers };
        builder.read_directives(entry)?;
        module.variables.iter().for_each(|variable| builder.declare(variable, false));
        entry.parameters.iter().for_each(|parameter| builder.declare(parameter, true));
        builder.block(&entry.body)?;
        builder.emit(Kind::Exit, None, text.lines().count() as u32);
        builder.watch_wgmma_registers();
        Ok(builder.kernel)
    }

    fn read_directives(&mut self, entry: &Function) -> Result<()> {
        let (kernel, mut min_blocks) = (&mut self.kernel, None);
        for (directive, numbers) in &entry.directives {
            let product = Some(numbers.iter().product::<u32>().max(1));
            match *directive {
                ".maxntid" | ".reqntid" => kernel.max_threads = product,
                ".minnctapersm" => min_blocks = product,
                ".maxnreg" => kernel.register_count = product,
                ".reqnctapercluster" => {
                    kernel.cluster = Some([0, 1, 2].map(|axis| numbers.get(axis).copied().unwrap_or(1)));
                }
                ".explicitcluster" => {}
                other => return Err(fault!(Unknown, "the directive `{other}`")),
            }
        }
        let implied =
            kernel.max_threads.zip(min_blocks).map(|(threads, blocks)| Gpu::REGISTERS / threads / blocks);
        kernel.register_count = kernel.register_count.or(implied.map(|count| count.min(255) / 8 * 8));
        Ok(())
    }

    /// The parameters of calls lie in local memory.
    fn declare(&mut self, variable: &Variable<'a>, is_parameter: bool) {
        let (kernel, bytes) = (&mut self.kernel, variable.bytes.unwrap_or(0));
        let place = |end: &mut usize| {
            *end = end.next_multiple_of(variable.align) + bytes;
            *end - bytes
        };
        let preset = match variable.space {
            ".shared" if variable.bytes.is_none() => {
                kernel.dynamic_shared_align = kernel.dynamic_shared_align.max(variable.align);
                Preset::DynamicShared
            }
            ".shared" => Preset::Shared(place(&mut kernel.static_shared_bytes)),
            ".local" | ".param" if !is_parameter => {
                Preset::Constant(LOCAL_WINDOW + place(&mut kernel.local_bytes) as u64)
            }
            _ => {
                let start = place(&mut kernel.constants.len());
                kernel.constants.resize(start, 0);
                kernel.constants.extend(&variable.contents);
                kernel.constants.resize(start + bytes, 0);
                kernel.parameters.extend(is_parameter.then_some(start..start + bytes));
                Preset::Constant(CONSTANT_WINDOW + start as u64)
            }
        };
        let address = self.preset(preset);
        self.bind(variable.name, Symbol::Register(address));
    }

    fn bind(&mut self, name: &'a str, symbol: Symbol) {
        self.scopes.last_mut().expect("the module is a scope").insert(name, symbol);
    }

    pub fn fresh(&mut self) -> Register {
        self.kernel.registers += 1;
        Register(self.kernel.registers as u32 - 1)
    }

    fn preset(&mut self, preset: Preset) -> Register {
        let register = self.fresh();
        self.kernel.presets.push((register, preset));
        register
    }

    pub fn constant(&mut self, bits: u64) -> Register {
        let register =
            self.constants.get(&bits).copied().unwrap_or_else(|| self.preset(Preset::Constant(bits)));
        self.constants.insert(bits, register);
        register
    }

    pub fn register(&mut self, name: &'a str) -> Result<Register> {
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let declares = |scope: &HashMap<_, _>| {
            matches!(scope.get(name), Some(Symbol::Register(_)))
                || matches!(scope.get(stem), Some(Symbol::Numbered))
        };
        let depth = self.scopes.iter().rposition(declares);
        let register = match (depth.map(|depth| self.scopes[depth].get(name)), special_register(name)) {
            (Some(Some(&Symbol::Register(register))), _) => return Ok(register),
            (Some(_), _) => self.fresh(),
            (None, Some(special)) => self.preset(special),
            (None, None) if name == "_" || name == "%carry" => self.fresh(),
            (None, None) => return Err(fault!(Unknown, "the name `{name}`")),
        };
        self.scopes[depth.unwrap_or(0)].insert(name, Symbol::Register(register));
        Ok(register)
    }

    fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    fn label(&self, name: &str) -> Result<usize> {
        match self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            Some(&Symbol::Label(label)) => Ok(label),
            _ => Err(fault!(Unknown, "the label `{name}`")),
        }
    }

    fn block(&mut self, statements: &'a [Statement<'a>]) -> Result<()> {
        ensure!(self.scopes.len() < MAX_DEPTH, Unknown, "calls that nest more than {MAX_DEPTH} deep");
        self.scopes.push(HashMap::new());
        for statement in statements {
            if let Statement::Label(name) = statement {
                let label = self.new_label();
                self.bind(name, Symbol::Label(label));
            }
        }
        for statement in statements {
            match statement {
                Statement::Block(inner) => self.block(inner)?,
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.kernel.labels[label] = self.kernel.instructions.len();
                }
                Statement::Registers(names) => {
                    for &(name, is_numbered) in names {
                        let symbol =
                            if is_numbered { Symbol::Numbered } else { Symbol::Register(self.fresh()) };
                        self.bind(name, symbol);
                    }
                }
                Statement::Variable(variable) => self.declare(variable, false),
                Statement::Instruction { guard, opcode, operands, line } => {
                    self.instruction(guard.as_ref(), opcode, operands, *line).map_err(|mut fault| {
                        fault.reason += &format!(" in {}", quote(self.text, *line));
                        fault
                    })?;
                }
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn instruction(
        &mut self,
        guard: Option<&Operand<'a>>,
        opcode: &'a str,
        operands: &'a [Operand<'a>],
        line: u32,
    ) -> Result<()> {
        let guard = match guard {
            None => None,
            Some(Operand::Name(name)) => Some((self.register(name)?, true)),
            Some(Operand::Not(name)) => Some((self.register(name)?, false)),
            Some(other) => return Err(fault!(Unknown, "the guard {other:?}")),
        };
        match (opcode.trim_end_matches(".uni"), operands) {
            ("bra", [Operand::Name(label)]) => self.emit(Kind::Branch(self.label(label)?), guard, line),
            ("ret", []) => self.emit(self.return_label.map_or(Kind::Exit, Kind::Branch), guard, line),
            ("exit", []) => self.emit(Kind::Exit, guard, line),
            ("call", _) if guard.is_none() => self.inline(operands)?,
            _ => {
                let mut decoded = Operands::new(self, opcode, operands);
                let action = isa::decode(&mut decoded)?;
                let instructions = decoded.finish(action, guard, line)?;
                self.kernel.instructions.extend(instructions);
            }
        }
        Ok(())
    }

    fn emit(&mut self, kind: Kind, guard: Option<(Register, bool)>, line: u32) {
        let (gather, reads, writes) = (Gather::None, Vec::new(), Vec::new());
        let instruction =
            Instruction { kind, guard, gather, reads, writes, is_move: false, is_watched: false, line };
        self.kernel.instructions.push(instruction);
    }

    fn inline(&mut self, operands: &'a [Operand<'a>]) -> Result<()> {
        let (results, name, arguments) = match operands {
            [Operand::List(results), Operand::Name(name), Operand::List(arguments)] => {
                (&results[..], name, arguments)
            }
            [Operand::Name(name), Operand::List(arguments)] => (&[][..], name, arguments),
            _ => return Err(fault!(Unknown, "this form of call")),
        };
        let function = self.module.functions.iter().find(|function| function.name == *name);
        let function = function.ok_or_else(|| fault!(Unknown, "the external function `{name}`"))?;
        let mut scope = HashMap::new();
        for (formal, actual) in
            function.results.iter().zip(results).chain(function.parameters.iter().zip(arguments))
        {
            let Operand::Name(actual) = actual else {
                return Err(fault!(Unknown, "the argument {actual:?}"));
            };
            scope.insert(formal.name, Symbol::Register(self.register(actual)?));
        }
        let end = self.new_label();
        let outer = self.return_label.replace(end);
        self.scopes.push(scope);
        self.block(&function.body)?;
        self.scopes.pop();
        (self.kernel.labels[end], self.return_label) = (self.kernel.instructions.len(), outer);
        Ok(())
    }

    /// Marks the instructions that use `wgmma`'s registers, or copies of them.
    fn watch_wgmma_registers(&mut self) {
        let (instructions, mut is_watched) =
            (&mut self.kernel.instructions, vec![false; self.kernel.registers]);
        let mut found = std::mem::take(&mut self.wgmma_registers);
        self.kernel.has_wgmma = !found.is_empty();
        while !found.is_empty() {
            found.drain(..).for_each(|register| is_watched[register.0 as usize] = true);
            for copy in instructions.iter().filter(|instruction| instruction.is_move) {
                let pair = [copy.reads[0], copy.writes[0]];
                if is_watched[pair[0].0 as usize] != is_watched[pair[1].0 as usize] {
                    found.extend(pair);
                }
            }
        }
        for instruction in instructions {
            let mut used = instruction.reads.iter().chain(&instruction.writes);
            instruction.is_watched = used.any(|register| is_watched[register.0 as usize]);
        }
    }
}
