//! The syntax tree of a module.

use super::{Type, tokens::Tokens};
use crate::fault::{Result, fault};

#[derive(Default)]
pub(super) struct Module<'a> {
    /// Such as `sm_90a`.
    pub target: &'a str,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

pub(super) struct Variable<'a> {
    /// Its directive, such as `.shared`.
    pub space: &'a str,
    pub name: &'a str,
    pub align: usize,
    /// Its size. Dynamic shared memory has none.
    pub bytes: Option<usize>,
    pub contents: Vec<u8>,
}

pub(super) struct Function<'a> {
    pub is_entry: bool,
    pub name: &'a str,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    /// Such as `.maxntid`, with their numbers.
    pub directives: Vec<(&'a str, Vec<u32>)>,
    pub body: Vec<Statement<'a>>,
}

pub(super) enum Statement<'a> {
    Block(Vec<Statement<'a>>),
    Label(&'a str),
    /// Registers. A name that is marked stands for all that add a number to it.
    Registers(Vec<(&'a str, bool)>),
    Variable(Variable<'a>),
    Instruction {
        guard: Option<Operand<'a>>,
        opcode: &'a str,
        operands: Vec<Operand<'a>>,
        line: u32,
    },
}

#[derive(Debug)]
pub(super) enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    Bits(u64),
    /// A float in decimal.
    Real(f64),
    /// `{a, b}`, `(a, b)` or `a|b`
    List(Vec<Operand<'a>>),
    /// `[base+offset]`, or `[base, {coordinates}]`
    Address {
        base: Box<Operand<'a>>,
        offset: u64,
        coordinates: Vec<Operand<'a>>,
    },
}

const SPACES: [&str; 5] = [".global", ".const", ".shared", ".local", ".param"];

impl<'a> Module<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (tokens, mut module) = (&mut Tokens::new(text), Self::default());
        while !tokens.peek().is_empty() {
            if SPACES.contains(&tokens.peek()) {
                module.variables.push(variable(tokens)?);
                tokens.expect(";")?;
                continue;
            }
            let line = tokens.line();
            match tokens.next()? {
                ".version" | ".address_size" => _ = tokens.next()?,
                ".target" => module.target = tokens.next()?,
                ".visible" | ".extern" | ".weak" => {}
                // Debug information.
                ".section" => while tokens.next()? != "}" {},
                kind @ (".entry" | ".func") => module.functions.extend(function(tokens, kind == ".entry")?),
                other => return Err(fault!(Unknown, "`{other}` in line {line}")),
            }
        }
        Ok(module)
    }
}

fn variable<'a>(tokens: &mut Tokens<'a>) -> Result<Variable<'a>> {
    let (space, mut align, mut size) = (tokens.next()?, None, 0);
    while let Some(word) = tokens.peek().strip_prefix('.') {
        match (word, Type::named(word)) {
            ("align" | "ptr" | "global", _) => {}
            (_, Some(ty)) => size = ty.bytes(),
            _ => return Err(tokens.unexpected()),
        }
        if tokens.next()? == ".align" {
            // After the type, it is the alignment of what a pointer points to.
            align = Some(tokens.number()? as usize).filter(|_| size == 0).or(align);
        }
    }
    let (name, mut count, mut contents) = (tokens.next()?, Some(1), Vec::new());
    if tokens.eat("[") {
        count = tokens.list("]", Tokens::number)?.pop();
    }
    if tokens.eat("=") {
        let values = if tokens.eat("{") { tokens.list("}", Tokens::number)? } else { vec![tokens.number()?] };
        contents = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect();
    }
    let bytes = count.map(|count| count as usize * size);
    Ok(Variable { space, name, align: align.unwrap_or(size).max(1), bytes, contents })
}

/// A function, unless it is only declared.
fn function<'a>(tokens: &mut Tokens<'a>, is_entry: bool) -> Result<Option<Function<'a>>> {
    let parameters =
        |tokens: &mut Tokens<'a>| if tokens.eat("(") { tokens.list(")", variable) } else { Ok(Vec::new()) };
    let (results, name, parameters) = (parameters(tokens)?, tokens.next()?, parameters(tokens)?);
    let mut directives = Vec::new();
    while tokens.peek().starts_with('.') {
        let (directive, mut numbers) = (tokens.next()?, Vec::new());
        while tokens.peek().starts_with(|first: char| first.is_ascii_digit()) {
            numbers.push(tokens.number()? as u32);
            tokens.eat(",");
        }
        directives.push((directive, numbers));
    }
    if tokens.eat(";") {
        return Ok(None);
    }
    tokens.expect("{")?;
    Ok(Some(Function { is_entry, name, results, parameters, directives, body: block(tokens)? }))
}

fn block<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Statement<'a>>> {
    let mut statements = Vec::new();
    while !tokens.eat("}") {
        let line = tokens.line();
        statements.push(if tokens.eat(";") {
            continue;
        } else if tokens.eat(".pragma") {
            tokens.list(";", Tokens::next)?;
            continue;
        } else if tokens.eat("{") {
            Statement::Block(block(tokens)?)
        } else if tokens.eat(".reg") {
            tokens.next()?;
            Statement::Registers(tokens.list(";", |tokens| {
                Ok((tokens.next()?, tokens.eat("<") && !tokens.list(">", Tokens::number)?.is_empty()))
            })?)
        } else if SPACES.contains(&tokens.peek()) {
            Statement::Variable(variable(tokens)?)
        } else {
            let guard = tokens.eat("@").then(|| operand(tokens)).transpose()?;
            match tokens.next()? {
                label if tokens.eat(":") => Statement::Label(label),
                opcode => {
                    Statement::Instruction { guard, opcode, operands: tokens.list(";", operand)?, line }
                }
            }
        });
    }
    Ok(statements)
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    let first = if tokens.eat("{") {
        Operand::List(tokens.list("}", operand)?)
    } else if tokens.eat("(") {
        Operand::List(tokens.list(")", operand)?)
    } else if tokens.eat("!") {
        Operand::Not(tokens.next()?)
    } else if tokens.eat("[") {
        let base = Box::new(operand(tokens)?);
        let offset = if tokens.eat("+") { tokens.number()? } else { 0 };
        let coordinates =
            if tokens.eat(",") && tokens.eat("{") { tokens.list("}", operand)? } else { Vec::new() };
        tokens.expect("]")?;
        Operand::Address { base, offset, coordinates }
    } else if tokens.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        let is_negative = tokens.eat("-");
        match tokens.peek().parse::<f64>().ok().filter(|_| tokens.peek().contains('.')) {
            Some(value) => tokens.next().map(|_| Operand::Real(if is_negative { -value } else { value }))?,
            None => tokens
                .number()
                .map(|bits| Operand::Bits(if is_negative { bits.wrapping_neg() } else { bits }))?,
        }
    } else {
        Operand::Name(tokens.next()?)
    };
    Ok(if tokens.eat("|") { Operand::List(vec![first, operand(tokens)?]) } else { first })
}
