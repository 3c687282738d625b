//! An instruction while it is decoded. Each modifier and operand must be taken, or the instruction is unknown.

use super::{Action, Gather, Instruction, Kind, Register, builder::Builder, syntax::Operand};
use crate::{
    fault::{Fault, Result, ensure, fault},
    isa::Format,
};

/// The type of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    /// An integer, untyped bits, or with one bit a predicate.
    Integer {
        bits: u32,
        is_signed: bool,
    },
    Float(Format),
    /// Two halves in 32 bits.
    Pair(Format),
}

impl Type {
    pub const PREDICATE: Self = Self::unsigned(1);
    pub const U32: Self = Self::unsigned(32);
    pub const U64: Self = Self::unsigned(64);

    const fn unsigned(bits: u32) -> Self {
        Self::Integer { bits, is_signed: false }
    }

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::PREDICATE,
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::BF16),
            "tf32" => Self::Float(Format::TF32),
            "f32" => Self::Float(Format::F32),
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Pair(Format::F16),
            "bf16x2" => Self::Pair(Format::BF16),
            _ => {
                let bits = name
                    .strip_prefix(['b', 'u', 's'])?
                    .parse()
                    .ok()
                    .filter(|bits| [8, 16, 32, 64].contains(bits))?;
                Self::Integer { bits, is_signed: name.starts_with('s') }
            }
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Float(format) => format.bits(),
            Self::Pair(_) => 32,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    /// The bits of a register that this type takes.
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Integer { is_signed: true, .. })
    }

    /// Cuts a register to this type, and extends it to 64 bits. The upper bits of a narrower register mean nothing.
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy + use<> {
        let (mask, sign) = (self.mask(), u64::from(self.is_signed()) << (self.bits() - 1));
        move |bits| ((bits & mask) ^ sign).wrapping_sub(sign)
    }

    /// The integer in a register.
    pub fn integer(self, bits: u64) -> i128 {
        let extended = self.extender()(bits);
        if self.is_signed() { (extended as i64).into() } else { extended.into() }
    }

    /// `value`, saturated to this integer type.
    pub fn saturate(self, value: i128) -> u64 {
        let least = if self.is_signed() { -1 << (self.bits() - 1) } else { 0 };
        value.clamp(least, least + (1 << self.bits()) - 1) as u64
    }
}

/// `[base+offset]`
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub base: Register,
    pub offset: u64,
}

pub(crate) struct Operands<'b, 'a> {
    builder: &'b mut Builder<'a>,
    /// The opcode up to its first modifier.
    pub name: &'a str,
    modifiers: Vec<&'a str>,
    rest: &'a [Operand<'a>],
    reads: Vec<Register>,
    writes: Vec<Register>,
    pub gather: Gather,
    pub is_move: bool,
    /// A step that comes first, and is not repeated while the instruction is blocked.
    pub prelude: Option<Action>,
}

impl<'b, 'a> Operands<'b, 'a> {
    pub(super) fn new(builder: &'b mut Builder<'a>, opcode: &'a str, rest: &'a [Operand<'a>]) -> Self {
        let mut modifiers: Vec<_> = opcode.split('.').collect();
        let (name, reads, writes) = (modifiers.remove(0), Vec::new(), Vec::new());
        Self {
            builder,
            name,
            modifiers,
            rest,
            reads,
            writes,
            gather: Gather::None,
            is_move: false,
            prelude: None,
        }
    }

    pub(super) fn finish(
        self,
        action: Action,
        guard: Option<(Register, bool)>,
        line: u32,
    ) -> Result<Vec<Instruction>> {
        ensure!(self.modifiers.is_empty(), Unknown, "the modifier .{}", self.modifiers[0]);
        ensure!(self.rest.is_empty(), Unknown, "the operand {:?}", self.rest[0]);
        let instruction = |action| Instruction {
            kind: Kind::Act(action),
            guard,
            gather: self.gather,
            reads: self.reads.clone(),
            writes: self.writes.clone(),
            is_move: self.is_move,
            is_watched: false,
            line,
        };
        Ok(self.prelude.into_iter().chain([action]).map(instruction).collect())
    }

    pub fn unknown(&self) -> Box<Fault> {
        fault!(Unknown, "this form of `{}`", self.name)
    }

    /// Refuses the instruction on a target below this compute capability.
    pub fn needs(&self, capability: u32) -> Result<()> {
        let target = self.builder.kernel.capability;
        ensure!(target >= capability, Unknown, "sm_{target} lacks this `{}` of sm_{capability}", self.name);
        Ok(())
    }

    pub fn kernel(&mut self) -> &mut super::Kernel {
        &mut self.builder.kernel
    }

    /// Takes the first modifier of which `read` makes something.
    pub fn find<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, found) =
            self.modifiers.iter().enumerate().find_map(|(at, modifier)| Some((at, read(modifier)?)))?;
        self.modifiers.remove(at);
        Some(found)
    }

    pub fn one_of(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.find(|modifier| choices.contains(&modifier).then_some(modifier))
    }

    pub fn has(&mut self, modifier: &str) -> bool {
        self.one_of(&[modifier]).is_some()
    }

    /// Takes modifiers that change nothing here.
    pub fn ignore(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|modifier| !modifiers.contains(modifier));
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.find(Type::named).ok_or_else(|| self.unknown())
    }

    /// The last type among the modifiers, which stays there.
    pub fn last_type(&self) -> Option<Type> {
        self.modifiers.iter().rev().find_map(|modifier| Type::named(modifier))
    }

    /// The number of operands that are left.
    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    /// Whether the next operand is a list.
    pub fn is_list(&self) -> bool {
        matches!(self.rest.first(), Some(Operand::List(_)))
    }

    /// Takes the next operand if it is one of these names.
    pub fn named(&mut self, names: &[&str]) -> bool {
        matches!(self.rest, [Operand::Name(name), ..] if names.contains(name)) && self.next().is_ok()
    }

    fn next(&mut self) -> Result<&'a Operand<'a>> {
        self.rest.split_off_first().ok_or_else(|| fault!(Unknown, "too few operands"))
    }

    fn register(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        match (operand, ty) {
            (Operand::Name(name), _) => self.builder.register(name),
            (&Operand::Bits(bits), _) => Ok(self.builder.constant(bits)),
            (&Operand::Real(value), Type::Float(format)) => Ok(self.builder.constant(format.nearest(value))),
            _ => Err(fault!(Unknown, "the operand {operand:?}")),
        }
    }

    fn registers(&mut self, ty: Type) -> Result<Vec<Register>> {
        match self.next()? {
            Operand::List(items) => items.iter().map(|item| self.register(item, ty)).collect(),
            single => Ok(vec![self.register(single, ty)?]),
        }
    }

    /// The next operand, which is read: one register or a vector of them.
    pub fn sources(&mut self, ty: Type) -> Result<Vec<Register>> {
        self.registers(ty).inspect(|registers| self.reads.extend(registers))
    }

    /// The same for one that is written.
    pub fn destinations(&mut self) -> Result<Vec<Register>> {
        self.registers(Type::U64).inspect(|registers| self.writes.extend(registers))
    }

    /// The same for one that `wgmma` tracks itself.
    pub fn wgmma_fragment(&mut self) -> Result<Vec<Register>> {
        self.registers(Type::U32).inspect(|registers| self.builder.wgmma_registers.extend(registers))
    }

    pub fn source(&mut self, ty: Type) -> Result<Register> {
        let [register] = self.sources(ty)?[..] else { return Err(self.unknown()) };
        Ok(register)
    }

    /// The next operand, or `default` if there is none.
    pub fn source_or(&mut self, default: u64) -> Result<Register> {
        if self.rest.is_empty() { Ok(self.builder.constant(default)) } else { self.source(Type::U32) }
    }

    pub fn destination(&mut self) -> Result<Register> {
        let [register] = self.destinations()?[..] else { return Err(self.unknown()) };
        Ok(register)
    }

    /// `d|p`. Without `p`, a register that nothing reads stands in.
    pub fn destination_pair(&mut self) -> Result<[Register; 2]> {
        match self.destinations()?[..] {
            [first] => Ok([first, self.builder.register("_")?]),
            [first, second] => Ok([first, second]),
            _ => Err(self.unknown()),
        }
    }

    /// The register that stands for the carry flag.
    pub fn carry(&mut self) -> Result<Register> {
        self.builder.register("%carry")
    }

    /// A predicate, and whether it is negated.
    pub fn predicate(&mut self) -> Result<(Register, bool)> {
        match self.rest {
            [Operand::Not(name), ..] => self.next().and_then(|_| Ok((self.builder.register(name)?, true))),
            _ => Ok((self.source(Type::PREDICATE)?, false)),
        }
    }

    pub fn immediate(&mut self) -> Result<i64> {
        match self.next()? {
            &Operand::Bits(bits) => Ok(bits as i64),
            _ => Err(self.unknown()),
        }
    }

    /// An address, with the coordinates that follow a tensor map's.
    pub fn tensor_address(&mut self) -> Result<(Address, Vec<Register>)> {
        let Operand::Address { base, offset, coordinates } = self.next()? else { return Err(self.unknown()) };
        let coordinates =
            coordinates.iter().map(|item| self.register(item, Type::U32)).collect::<Result<_>>()?;
        Ok((Address { base: self.register(base, Type::U64)?, offset: *offset }, coordinates))
    }

    pub fn address(&mut self) -> Result<Address> {
        let (address, coordinates) = self.tensor_address()?;
        if coordinates.is_empty() { Ok(address) } else { Err(self.unknown()) }
    }
}
