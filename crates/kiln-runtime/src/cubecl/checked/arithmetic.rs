//! The pass for arithmetic that traps, or whose result a compiler may take to be anything. Such a value could pass a
//! bounds check and then be another in the access.

use cubecl::{
    ir::{
        Scope,
        attributes::IndexAttr,
        dialect::{
            bitwise::{ShiftLeftOp, ShiftRightOp},
            general::CastOp,
            math::{SDivOp, SModFloorOp, SRemOp, UDivOp, URemOp},
            vector::{VectorExtractDynamicOp, VectorInsertDynamicOp},
        },
        interfaces::TypedExt,
        prelude::{Operation, OperationPtrExt, Ptr, Value, const_operand},
    },
    prelude::*,
};

use super::{Violation, before, verify};

define_scalar!(Operand);
define_size!(Lanes);

pub(super) fn check(body: &Scope, all: &[Ptr<Operation>]) {
    let ctx = body.ctx();
    let is_cpu =
        body.state().device_properties.as_ref().is_some_and(|own| own.hardware.num_cpu_cores.is_some());
    for &op in all {
        let replace = |at: usize, make: &dyn Fn(&Scope, Value) -> Value| {
            let (old, scope) = (op.operand(ctx, at), body);
            scope.register_value_type::<Operand, Lanes>(old);
            let new = before(body, op, |scope| make(scope, old));
            Operation::replace_operand(op, body.ctx(), at, new);
        };
        let is_signed = op.is_op::<SDivOp>(ctx) || op.is_op::<SRemOp>(ctx) || op.is_op::<SModFloorOp>(ctx);
        let is_by = |safe: std::ops::Range<usize>| {
            const_operand::<IndexAttr>(ctx, op, 1).is_some_and(|constant| safe.contains(&constant.0))
        };
        if is_signed || (op.is_op::<UDivOp>(ctx) || op.is_op::<URemOp>(ctx)) && !is_by(1..1 << 31) {
            let lhs = op.operand(ctx, 0);
            replace(1, &|scope, rhs| match is_index(scope, rhs) {
                true => {
                    divisor::expand::<usize, Lanes>(scope, lhs.into(), rhs.into(), false).read_value(scope)
                }
                false => divisor::expand::<Operand, Lanes>(scope, lhs.into(), rhs.into(), is_signed)
                    .read_value(scope),
            });
        } else if op.is_op::<ShiftLeftOp>(ctx) || op.is_op::<ShiftRightOp>(ctx) {
            replace(1, &|scope, by| match is_index(scope, by) {
                true => shift::expand::<usize, Lanes>(scope, by.into()).read_value(scope),
                false => shift::expand::<Operand, Lanes>(scope, by.into()).read_value(scope),
            });
        } else if op.is_op::<VectorExtractDynamicOp>(ctx) || op.is_op::<VectorInsertDynamicOp>(ctx) {
            let (lanes, last) = (op.operand(ctx, 0).vector_size(ctx), op.operands(ctx).len() - 1);
            replace(last, &|scope, at| lane::expand(scope, at.into(), lanes).read_value(scope));
        } else if is_cpu && op.is_op::<CastOp>(ctx) {
            // A GPU saturates by itself.
            let (from, to) = (op.operand(ctx, 0).scalar_ty(ctx), op.result(ctx).scalar_ty(ctx));
            if from.is_float(ctx) && (to.is_int(ctx) || to.is_index(ctx)) {
                let is_signed = to.is_signed_int(ctx);
                let bound = 2f64.powi(to.size_bits(ctx) as i32 - i32::from(is_signed));
                let least = if is_signed { -bound } else { 0.0 };
                replace(0, &|scope, x| match from.is_float64(ctx) {
                    true => within::expand::<Operand, f64, Lanes>(
                        scope,
                        x.into(),
                        least.into(),
                        bound.next_down().into(),
                    )
                    .read_value(scope),
                    false => {
                        let (least, most) = (least as f32, (bound as f32).next_down());
                        within::expand::<Operand, f32, Lanes>(scope, x.into(), least.into(), most.into())
                            .read_value(scope)
                    }
                });
            }
        }
    }
}

fn is_index(scope: &Scope, value: Value) -> bool {
    value.scalar_ty(scope.ctx()).is_index(scope.ctx())
}

/// `rhs`, with 1 in each lane that `lhs` cannot be divided by.
#[cube]
fn divisor<T: Int, N: Size>(
    lhs: Vector<T, N>,
    rhs: Vector<T, N>,
    #[comptime] is_signed: bool,
) -> Vector<T, N> {
    let one = Vector::new(T::from_int(1));
    let mut safe = select_many(rhs.equal(&Vector::new(T::from_int(0))), one, rhs);
    if comptime!(is_signed) {
        let negated = select_many(lhs.equal(&Vector::new(T::min_value())), one, rhs);
        safe = select_many(rhs.equal(&Vector::new(T::from_int(-1))), negated, safe);
    }
    let mut holds = true;
    #[unroll]
    for lane in 0..N::value() {
        holds = holds && safe.extract(lane) == rhs.extract(lane);
    }
    verify(holds, comptime!(Violation::Division));
    safe
}

/// `by`, modulo the width of its type, as in Rust's `wrapping_shl`.
#[cube]
fn shift<T: Int, N: Size>(by: Vector<T, N>) -> Vector<T, N> {
    let bits = T::size_bits();
    by & Vector::new(T::from_int(comptime!(bits as i64 - 1)))
}

#[cube]
fn lane(at: usize, #[comptime] lanes: usize) -> usize {
    select(verify(at < lanes, comptime!(Violation::OutsideVector)), at, 0usize)
}

/// `x` as `F`, clamped. NaN gives `least`.
#[cube]
fn within<T: Float, F: Float, N: Size>(x: Vector<T, N>, least: F, most: F) -> Vector<F, N> {
    let (x, least, most) = (Vector::<F, N>::cast_from(x), Vector::new(least), Vector::new(most));
    select_many(x.greater_than(&least), select_many(x.less_than(&most), x, most), least)
}
