//! Statements of CUDA C++, for the instructions that CubeCL lacks.
//!
//! Its own `gpu_asm!` has no operand that is both read and written, which `wgmma` needs. Without the
//! feature `cuda`, a kernel that holds one of these does not compile.

use cubecl::{
    intrinsic,
    ir::{
        interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
        prelude::{Context, Op, Operation, TypeHandle, Value, op_interface_impl, pliron_op},
    },
    prelude::*,
};
use kiln_launch::Gpu;
use pliron::{builtin::attributes::StringAttr, opts::dce::SideEffects};

/// The compute capability that brought `ldmatrix`.
pub const TURING: u32 = 75;

/// The one that brought `cp.async`, and `mma` with a K of 16.
pub const AMPERE: u32 = 80;

/// C++ text, in which `$0` and so on stand for the operands. It may touch any memory.
#[pliron_op(name = "kiln.cuda", format, attributes = (kiln_cuda_text: StringAttr), verifier = "succ")]
struct CudaOp;

#[op_interface_impl]
impl SideEffects for CudaOp {
    fn has_side_effects(&self, _: &Context) -> bool {
        true
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for CudaOp {
    fn memory_effects(&self, _: &Context) -> Vec<MemoryEffect> {
        vec![MemoryEffect::ReadAll, MemoryEffect::WriteAll]
    }
}

#[cfg(feature = "cuda")]
#[op_interface_impl]
impl cubecl_cpp::shared::OpToCPP<cubecl_cpp::target::Cuda> for CudaOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        use cubecl_cpp::shared::CppValue;

        let mut text =
            self.get_attr_kiln_cuda_text(ctx).map_or_else(String::new, |text| text.as_str().into());
        let operation = self.get_operation().deref(ctx);
        // From the last, since `$1` begins `$10`.
        for (index, operand) in operation.operands().enumerate().collect::<Vec<_>>().into_iter().rev() {
            text = text.replace(&format!("${index}"), operand.name(ctx).as_ref());
        }
        match operation.results().next() {
            Some(result) => format!("{} = {text};\n", result.fmt_left(ctx)),
            None => format!("{text};\n"),
        }
    }
}

fn new(scope: &Scope, text: String, operands: Vec<Value>, results: Vec<TypeHandle>) -> CudaOp {
    let op = CudaOp {
        op: Operation::new(scope.ctx_mut(), CudaOp::get_concrete_op_info(), results, operands, vec![], 0),
    };
    op.set_attr_kiln_cuda_text(scope.ctx_mut(), text.into());
    op
}

/// Adds the statement `text`.
pub(crate) fn statement(scope: &Scope, text: String, operands: Vec<Value>) {
    scope.register(&new(scope, text, operands, Vec::new()));
}

/// Adds the expression `text`.
pub(crate) fn expression<T: CubePrimitive>(
    scope: &Scope,
    text: &str,
    operands: Vec<Value>,
) -> NativeExpand<T> {
    let op = new(scope, text.into(), operands, vec![T::__expand_as_type(scope)]);
    scope.register(&op);
    let result = op.get_operation().deref(scope.ctx()).get_result(0);
    result.into()
}

/// The statement for the PTX `text`, with lists of operands that are written and read.
pub(crate) fn asm(text: &str, written: &[String], read: &[String]) -> String {
    format!(r#"asm volatile("{{ {text} }}" : {} : {} : "memory")"#, written.join(", "), read.join(", "))
}

/// The operands `range`, as 32-bit registers.
pub(crate) fn words(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|index| format!(r#""r"(${index})"#)).collect()
}

/// Runs the PTX `text`, in which `%0` and so on are `operands`.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
pub(crate) fn ptx(#[comptime] text: String, operands: Sequence<u32>) {
    intrinsic!(|scope| {
        let operands: Vec<_> = operands.iter_cloned().map(|operand| operand.read_value(scope)).collect();
        statement(scope, asm(&text, &[], &words(0..operands.len())), operands)
    })
}

/// Adds the PTX instruction `name`, whose result and `operands` are `f32`.
pub(crate) fn float_instruction<T: CubePrimitive>(
    scope: &Scope,
    name: &str,
    operands: Vec<Value>,
) -> NativeExpand<T> {
    let list = |item: fn(usize) -> String| (0..operands.len()).map(item).collect::<Vec<_>>().join(", ");
    let (places, read) = (list(|at| format!("%{}", at + 1)), list(|at| format!(r#""f"(${at})"#)));
    let text =
        format!(r#"[&] {{ float y; asm("{name}.f32 %0, {places};" : "=f"(y) : {read}); return y; }}()"#);
    expression(scope, &text, operands)
}

/// The compute capability that the kernel is for, if it is for CUDA.
pub(crate) fn capability(scope: &Scope) -> Option<u32> {
    let properties = scope.state().device_properties.clone().filter(|_| cfg!(feature = "cuda"))?;
    Gpu::capability_of(&properties.identity)
}

/// Whether the kernel is for CUDA.
pub(crate) fn is_target(scope: &Scope) -> bool {
    capability(scope).is_some()
}

/// Lets the kernel take as many registers as it needs. Otherwise ptxas may spill, to fit one more cube
/// on a multiprocessor. It does nothing on other backends.
#[cube]
pub fn take_all_registers() {
    intrinsic!(|scope| {
        if is_target(scope) {
            // CubeCL writes the kernel's attributes itself, with only the first bound.
            let text = "\n#undef __launch_bounds__\n#define __launch_bounds__(units) __attribute__((launch_bounds(units, 1)))\n";
            let kernel = scope.state().entry_func.get_operation();
            new(scope, text.into(), Vec::new(), Vec::new())
                .get_operation()
                .insert_before(scope.ctx(), kernel);
        }
    })
}

/// Runs PTX that has no operands.
#[cube]
pub(crate) fn instruction(#[comptime] text: &str) {
    ptx(comptime!(text.to_string()), Sequence::<u32>::new());
}

/// Where `values` start, among the addresses of shared memory.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
pub(crate) fn shared_address<T: CubePrimitive>(values: &[T]) -> u32 {
    intrinsic!(|scope| expression(
        scope,
        "(unsigned)__cvta_generic_to_shared($0)",
        vec![pointer(scope, values)]
    ))
}

/// A pointer to the first of `values`.
pub(crate) fn pointer<T: CubePrimitive>(scope: &Scope, values: &NativeExpand<[T]>) -> Value {
    // SAFETY: the pointer is into the scope's own arena.
    unsafe { *values.__expand_as_ptr_method(scope) }.value(scope)
}
