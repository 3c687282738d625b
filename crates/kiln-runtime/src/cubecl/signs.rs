//! The compilers for the CPU and for Vulkan may convert or shift an integer as if it had the other sign. These passes give
//! casts and shifts a form in which they do not.

use cubecl::{
    CubeKernel,
    client::Client,
    ir::{
        Scope,
        dialect::{bitwise::BitwiseNotOp, general::CastOp},
        interfaces::TypedExt,
        prelude::{Operation, OperationPtrExt, Ptr, TypeHandle, Value},
    },
    prelude::*,
};

use super::passes::{before, operations};

define_scalar!(Operand);
define_size!(Lanes);

/// LLVM's integers have no sign, so CubeCL takes it from a value's earlier types, and a value shares those with its casts
/// of the same width. Such a cast becomes a bitcast, which makes a new value. For `>>`, CubeCL finds no sign in a vector's type.
#[cfg(feature = "cpu")]
pub(crate) fn for_llvm(body: &Scope) {
    use cubecl::ir::{
        dialect::{bitwise::ShiftRightOp, general::ReinterpretCastOp},
        prelude::Typed,
    };

    let ctx = body.ctx();
    // On the CPU an index has 64 bits, whatever the kernel's address type.
    let bits = |scalar: TypeHandle| if scalar.is_index(ctx) { 64 } else { scalar.size_bits(ctx) };
    for (op, [from, to]) in integer_casts(body) {
        let changes_sign = is_integer(body, to) && from.is_signed_int(ctx) != to.is_signed_int(ctx);
        if changes_sign && bits(from) == bits(to) {
            let result = op.result(ctx).get_type(ctx);
            replace_operand(body, op, |scope, old| {
                scope.register_with_result(&ReinterpretCastOp::new(scope.ctx_mut(), result, old))
            });
        }
    }
    for op in operations(body).into_iter().filter(|op| op.is_op::<ShiftRightOp>(ctx)) {
        let (value, by) = (op.operand(ctx, 0), op.operand(ctx, 1));
        if value.scalar_ty(ctx).is_signed_int(ctx) && !value.is_signed_int(ctx) {
            body.register_value_type::<Operand, Lanes>(value);
            let shifted = before(body, op, |scope| {
                shift_in_sign::expand::<Operand, Lanes>(scope, value.into(), by.into()).read_value(scope)
            });
            op.result(ctx).replace_all_uses_with(ctx, &shifted);
        }
    }
}

/// The same holds for SPIR-V, where a bitcast makes no new value, and a scalar argument has no earlier type. So the operand
/// of a conversion is inverted twice.
fn for_spirv(body: &Scope) {
    let ctx = body.ctx();
    let inverted = |scope: &Scope, old| scope.register_with_result(&BitwiseNotOp::new(scope.ctx_mut(), old));
    for (op, [from, to]) in integer_casts(body) {
        if to.is_float(ctx) || is_integer(body, to) && from.size_bits(ctx) < to.size_bits(ctx) {
            replace_operand(body, op, |scope, old| inverted(scope, inverted(scope, old)));
        }
    }
}

/// naga, which compiles WGSL, widens by the sign of the new type. So the operand is widened first, and keeps its sign.
fn for_naga(body: &Scope) {
    let ctx = body.ctx();
    for (op, [from, to]) in integer_casts(body) {
        let changes_sign = is_integer(body, to) && from.is_signed_int(ctx) != to.is_signed_int(ctx);
        if changes_sign && from.size_bits(ctx) < to.size_bits(ctx) {
            body.register_value_type::<Operand, Lanes>(op.operand(ctx, 0));
            replace_operand(body, op, |scope, old| match from.is_signed_int(ctx) {
                true => widen::expand::<Operand, i64, Lanes>(scope, old.into()).read_value(scope),
                false => widen::expand::<Operand, u64, Lanes>(scope, old.into()).read_value(scope),
            });
        }
    }
}

fn is_integer(body: &Scope, scalar: TypeHandle) -> bool {
    scalar.is_int(body.ctx()) || scalar.is_index(body.ctx())
}

/// Each cast of an integer, with the scalar types of its operand and its result.
fn integer_casts(body: &Scope) -> Vec<(Ptr<Operation>, [TypeHandle; 2])> {
    let ctx = body.ctx();
    let casts = operations(body).into_iter().filter(|op| op.is_op::<CastOp>(ctx));
    casts
        .map(|op| (op, [op.operand(ctx, 0), op.result(ctx)].map(|value| value.scalar_ty(ctx))))
        .filter(|&(_, [from, _])| is_integer(body, from))
        .collect()
}

fn replace_operand(body: &Scope, op: Ptr<Operation>, make: impl FnOnce(&Scope, Value) -> Value) {
    let old = op.operand(body.ctx(), 0);
    let new = before(body, op, |scope| make(scope, old));
    Operation::replace_operand(op, body.ctx(), 0, new);
}

/// `kernel`, with the pass that `client` needs, if any.
pub(super) fn on_vulkan(client: &Client, kernel: Box<dyn CubeKernel>) -> Box<dyn CubeKernel> {
    match client.name() {
        "wgpu<spirv>" => Box::new(KeptSigns(kernel, for_spirv)),
        "wgpu<wgsl-vulkan>" => Box::new(KeptSigns(kernel, for_naga)),
        _ => kernel,
    }
}

struct KeptSigns(Box<dyn CubeKernel>, fn(&Scope));

impl KernelMetadata for KeptSigns {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        let id = self.0.id();
        id.clone().info(("kept signs", id))
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl CubeKernel for KeptSigns {
    fn define(&self) -> KernelDefinition {
        let definition = self.0.define();
        self.1(&definition.body);
        definition
    }
}

/// WGSL's integers have 32 or 64 bits.
#[cube]
fn widen<T: Int, Wide: Int, N: Size>(value: Vector<T, N>) -> Vector<Wide, N> {
    Vector::<Wide, N>::cast_from(value)
}

/// An arithmetic shift, from a `>>` that shifts in zeros. For a constant `by`, LLVM makes one instruction of it.
#[cfg(feature = "cpu")]
#[cube]
fn shift_in_sign<T: Int, N: Size>(value: Vector<T, N>, by: Vector<T, N>) -> Vector<T, N> {
    let bits = T::size_bits();
    let sign_bit = Vector::new(T::from_int(1)) << (Vector::new(T::from_int(comptime!(bits as i64 - 1))) - by);
    ((value >> by) ^ sign_bit) - sign_bit
}
