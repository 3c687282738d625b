//! The name under which a kernel's code is stored: a hash of all that the code depends on.

use std::{collections::HashMap, fmt::Write, hash::Hash, sync::LazyLock};

use cubecl::{
    ir::{
        attributes::{ComplexAttr, FloatAttr},
        settings::{Dim3, KernelSettings},
    },
    prelude::{KernelDefinition, KernelId},
};
use pliron::{
    attribute::AttributeDict,
    basic_block::BasicBlock,
    builtin::{attributes::ATTR_KEY_GIVEN_NAMES, op_interfaces::ATTR_KEY_SYM_NAME},
    context::{Context, Ptr},
    linked_list::ContainsLinkedList,
    op::Op,
    operation::Operation,
    printable::Printable,
    r#type::{TypeHandle, Typed},
    value::Value,
};

use super::{code::Options, single_cube::Cubes};
use crate::process::exit::CompilerUse;

pub(super) type Key = blake3::Hash;

/// What tells kernels apart within one process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    kernel: KernelId,
    cubes: Cubes,
}

impl Identity {
    pub fn of(kernel: &KernelId, Options { cubes, .. }: Options) -> Self {
        let cube_dim = if cubes == Cubes::OneOfAnySize { Dim3::new_single() } else { kernel.cube_dim };
        Self { kernel: kernel.clone().cube_dim(cube_dim), cubes }
    }
}

/// Whether `kernel` is from one of kiln's own crates.
pub(super) fn is_kilns(kernel: &KernelId) -> bool {
    let name = kernel.type_name().strip_prefix("kiln_").and_then(|name| name.split_once("::"));
    matches!(name, Some(("array" | "launch" | "linalg" | "nn" | "sparse" | "tile" | "tune", _)))
}

/// A second name for the key of one of kiln's own kernels, which holds for this build of the program alone. It spares
/// the expansion, which takes up to 20 ms. Others get none: their IR may depend on more than their IDs show.
pub(super) fn shortcut(kernel: &KernelId, options: Options, device: &str, _: &CompilerUse) -> Option<Key> {
    let (build, kernel) =
        (buildid::build_id().filter(|_| is_kilns(kernel))?, Identity::of(kernel, options).kernel);
    let all = format!("{build:?} {options:?} {device} {:x} {}", kernel.stable_hash(), kernel.stable_format());
    Some(blake3::keyed_hash(TOOLCHAIN.as_bytes(), all.as_bytes()))
}

/// The compiler above LLVM. kiln's manifests admit no other versions.
const COMPILER: &str = "cubecl 0.12.0-pre.1, pliron 0.20.0";

/// The dialects whose lowerings that compiler holds. kiln's own operation carries a hash of its lowering.
const KNOWN_DIALECTS: &[&str] = &[
    "atomic",
    "barrier",
    "branch",
    "builtin",
    "cf",
    "cmp",
    "composite",
    "cube",
    "kiln",
    "math",
    "memory",
    "pending",
    "plane",
    "polyfill",
    "scf",
    "sync",
    "vector",
];

/// The hash of the processor, the compiler, and kiln's way to call that. kiln's passes run before a kernel is hashed.
static TOOLCHAIN: LazyLock<Key> = LazyLock::new(|| {
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: each pointer is to a number that it may write.
    unsafe { llvm_sys::core::LLVMGetVersion(&mut major, &mut minor, &mut patch) };
    let (processor, features) = cubecl_llvm::host_cpu_target();
    let mut features: Vec<_> = features.split(',').collect();
    features.sort_unstable();
    let (arch, os) = (std::env::consts::ARCH, std::env::consts::OS);
    let sources = [include_str!("code.rs"), include_str!("key.rs")];
    let all =
        format!("{COMPILER} llvm {major}.{minor}.{patch} {arch} {os} {processor} {features:?} {sources:?}");
    blake3::hash(all.as_bytes())
});

/// The key of `definition`'s code. Names of kernels and variables, and places in the source, do not count.
///
/// An operation of another crate's is lowered by code that no one here can hash, so its kernel belongs to this build
/// of the program, and has no key if that has no build ID.
pub(super) fn of(definition: &KernelDefinition, options: Options, _: &CompilerUse) -> Option<Key> {
    let KernelDefinition { body, info, settings } = definition;
    let KernelSettings { cube_dim, address_type, cluster_dim, execution_mode, kernel_name: _, debug_info: _ } =
        settings;
    let mut text = Text {
        ctx: body.ctx(),
        entry: body.state().entry_func.get_operation(),
        text: format!(
            "{options:?} {info:?} {cube_dim:?} {address_type:?} {cluster_dim:?} {execution_mode:?}"
        ),
        values: Numbering::default(),
        blocks: Numbering::default(),
        types: Numbering::default(),
        is_foreign: false,
    };
    text.operation(body.state().module.get_operation());
    let mut hasher = blake3::Hasher::new_keyed(TOOLCHAIN.as_bytes());
    if text.is_foreign {
        hasher.update(buildid::build_id()?);
    }
    Some(hasher.update(text.text.as_bytes()).finalize())
}

/// Numbers things in the order in which they are met.
struct Numbering<T>(HashMap<T, usize>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Eq + Hash> Numbering<T> {
    fn of(&mut self, item: T) -> usize {
        let next = self.0.len();
        *self.0.entry(item).or_insert(next)
    }
}

/// A module, spelled out in full. The IR's own printer leaves out what an operation's format does not name.
struct Text<'a> {
    ctx: &'a Context,
    entry: Ptr<Operation>,
    text: String,
    values: Numbering<Value>,
    blocks: Numbering<Ptr<BasicBlock>>,
    types: Numbering<TypeHandle>,
    is_foreign: bool,
}

macro_rules! put {
    ($self:ident, $($format:tt)*) => {
        write!($self.text, $($format)*).expect("the IR prints into a string")
    };
}

impl Text<'_> {
    fn operation(&mut self, pointer: Ptr<Operation>) {
        let (id, op) = (Operation::get_opid(pointer, self.ctx), pointer.deref(self.ctx));
        self.is_foreign |= !KNOWN_DIALECTS.contains(&id.dialect.as_ref());
        put!(self, "\n{id}");
        op.results().for_each(|result| self.definition(result));
        op.operands().for_each(|operand| put!(self, " %{}", self.values.of(operand)));
        op.successors().for_each(|block| put!(self, " ^{}", self.blocks.of(block)));
        self.attributes(&op.attributes, pointer == self.entry);
        for region in op.regions() {
            put!(self, "{{");
            region.deref(self.ctx).iter(self.ctx).for_each(|block| self.block(block));
            put!(self, "}}");
        }
    }

    fn block(&mut self, pointer: Ptr<BasicBlock>) {
        let block = pointer.deref(self.ctx);
        put!(self, "\n^{}", self.blocks.of(pointer));
        block.arguments().for_each(|argument| self.definition(argument));
        self.attributes(&block.attributes, false);
        block.iter(self.ctx).for_each(|op| self.operation(op));
    }

    fn definition(&mut self, value: Value) {
        let (ty, known) = (value.get_type(self.ctx), self.types.0.len());
        let number = self.types.of(ty);
        put!(self, " {}:{number}", self.values.of(value));
        if number == known {
            put!(self, "={}", ty.disp(self.ctx));
        }
    }

    fn attributes(&mut self, attributes: &AttributeDict, is_entry: bool) {
        let is_name = |key| key == &ATTR_KEY_GIVEN_NAMES || is_entry && key == &ATTR_KEY_SYM_NAME;
        let mut counted: Vec<_> = attributes.0.iter().filter(|(key, _)| !is_name(*key)).collect();
        counted.sort_unstable_by_key(|(key, _)| *key);
        for (key, attribute) in counted {
            put!(self, " {key}={}", attribute.disp(self.ctx));
            // In print, all NaNs are alike.
            if let Some(float) = attribute.downcast_ref::<FloatAttr>() {
                put!(self, "#{:x}", float.val.to_bits());
            } else if let Some(complex) = attribute.downcast_ref::<ComplexAttr>() {
                put!(self, "#{:x},{:x}", complex.re.to_bits(), complex.im.to_bits());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::COMPILER;

    #[test]
    fn the_key_names_the_compiler_that_is_linked() {
        let lock = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../Cargo.lock")).unwrap();
        let field = |package: &str, at| package.split('"').nth(at).unwrap().to_string();
        let mut versions: Vec<_> = (lock.split("[[package]]").skip(1))
            .map(|package| (field(package, 1), field(package, 3)))
            .filter(|(name, _)| !["cubecl-hip-sys", "pliron-spirv"].contains(&&**name))
            .map(|(name, version)| format!("{} {version}", name.split('-').next().unwrap()))
            .filter(|family| family.starts_with("cubecl ") || family.starts_with("pliron "))
            .collect();
        versions.dedup();
        assert_eq!(versions.join(", "), COMPILER);
    }
}
