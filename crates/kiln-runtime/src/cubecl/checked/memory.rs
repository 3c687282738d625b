//! The pass that tests each `slice[index]` against its slice, and against all that the slice was cut from.
//!
//! It runs before any of CubeCL's passes, while a slice is still a (list, offset, length) that can be traced to its
//! source. `get_unchecked` is left alone, and so are kiln's own operations, which answer for themselves.

use std::collections::HashMap;

use cubecl::{
    ir::{
        AddressSpace, Scope, SliceMetadata,
        attributes::{IndexAttr, ZeroAttr},
        dialect::{
            general::ReinterpretCastOp,
            math::IAddOp,
            matrix,
            memory::{CopyOp, DeclareVariableOp, IndexOp, LoadOp, StoreOp},
            vector::{CompositeConstructOp, CompositeExtractOp},
        },
        interfaces::TypedExt,
        prelude::{
            Context, OneResultInterface, Op, Operation, OperationPtrExt, Ptr, Typed, Value, const_operand,
        },
        types::{ArrayType, MatrixIdent, MatrixLayout, matrix::MatrixType},
    },
    prelude::*,
};

use super::{Argument, Violation, before, raise};

/// The most bytes in a kernel's local arrays, which on the CPU lie on a thread's stack, and in its shared memory.
const MAX_DECLARED_BYTES: usize = 1 << 20;

pub(super) fn check(
    body: &Scope,
    all: &[Ptr<Operation>],
    labels: HashMap<Value, Argument>,
) -> Result<(), String> {
    let ctx = body.ctx();
    let variables = all.iter().filter_map(|op| op.as_op::<DeclareVariableOp>(ctx));
    let arrays = variables.map(|variable| variable.get_result(ctx).unwrap_ptr(ctx));
    let arrays = arrays.filter(|ty| ty.deref(ctx).is::<ArrayType>());
    let declared = arrays.fold(0usize, |bytes, ty| bytes.saturating_add(ty.size(ctx)));
    if declared > MAX_DECLARED_BYTES {
        return Err(format!(
            "its arrays and shared memory take {declared} bytes, which is past the limit of \
             {MAX_DECLARED_BYTES}; use the plan's scratch memory"
        ));
    }
    let mut pass = Pass { body, labels, bounds: HashMap::new() };
    let indexings = all.iter().filter_map(|op| op.as_op::<IndexOp>(ctx));
    indexings.filter(|op| op.checked(ctx)).try_for_each(|op| pass.indexing(op))
}

struct Pass<'a> {
    body: &'a Scope,
    labels: HashMap<Value, Argument>,
    bounds: HashMap<Value, Bounds>,
}

/// The indices into its list that a slice may use.
#[derive(Clone, Copy)]
struct Bounds {
    start: NativeExpand<usize>,
    end: NativeExpand<usize>,
    violation: Violation,
}

const UNTRACED: &str =
    "a slice is chosen at run time, so its bounds cannot be checked; choose the index instead";

impl Pass<'_> {
    fn indexing(&mut self, op: IndexOp) -> Result<(), String> {
        let (body, ctx) = (self.body, self.body.ctx());
        let (list, index, pointer) = (op.base(ctx), op.index(ctx), op.get_result(ctx));
        let Bounds { start, end, violation } = self.bounds(slice_of(ctx, list).ok_or(UNTRACED)?)?;
        op.get_operation().deref_mut(ctx).attributes.0.retain(|key, _| !key.as_ref().ends_with("checked"));
        let known = |bound: NativeExpand<usize>| bound.expand.as_const().map(|value| value.as_usize());
        if let (Some(index), Some(start), Some(end)) = (constant(ctx, index), known(start), known(end))
            && (start..end).contains(&index)
        {
            return Ok(());
        }
        // The address is valid even where it is not used, since lavapipe may load from it with no unit active.
        let inside = before(body, op.get_operation(), |scope| {
            let inside = is_inside::expand(scope, index.into(), start, end);
            let safe = select::expand::<usize>(scope, inside, index.into(), 0usize.into());
            Operation::replace_operand(op.get_operation(), scope.ctx(), 1, safe.read_value(scope));
            inside
        });
        for user in pointer.uses(ctx).into_iter().map(|used| used.user_op()) {
            let id = Operation::get_opid(user, ctx);
            let is_plain = user.is_op::<LoadOp>(ctx) || user.is_op::<StoreOp>(ctx);
            let extent = match id.dialect.as_ref() {
                "kiln" => continue,
                dialect if is_plain || dialect == "atomic" => None,
                _ => Some(before(body, user, |scope| extent(scope, user, pointer)).ok_or_else(|| {
                    format!("`{id}` cannot be checked; it needs `launch_unchecked`, or kiln's tiles")
                })?),
            };
            let holds = extent.map_or(inside, |extent| {
                before(body, user, |scope| fits::expand(scope, inside, index.into(), extent, end))
            });
            guard(body, user, holds, violation);
        }
        Ok(())
    }

    fn bounds(&mut self, slice: Value) -> Result<Bounds, String> {
        if let Some(&known) = self.bounds.get(&slice) {
            return Ok(known);
        }
        let (body, ctx) = (self.body, self.body.ctx());
        let made = slice.defining_op().filter(|op| op.is_op::<CompositeConstructOp>(ctx)).ok_or(UNTRACED)?;
        let [list, offset, len] = [0, 1, 2].map(|at| made.operand(ctx, at));
        let cast = list.defining_op().filter(|op| op.is_op::<ReinterpretCastOp>(ctx));
        let source = cast.map_or(list, |cast| cast.operand(ctx, 0));
        let outer = slice_of(ctx, source).map(|outer| self.bounds(outer)).transpose()?;
        let mut bounds = before(body, made, |scope| {
            let value = |value| constant(ctx, value).map_or(NativeExpand::<usize>::from(value), Into::into);
            let end = match (constant(ctx, offset), constant(ctx, len)) {
                (Some(offset), Some(len)) => offset.wrapping_add(len).into(),
                _ => value(offset).__expand_add_method(scope, value(len)),
            };
            let Some(outer) = outer else {
                return Bounds { start: value(offset), end, violation: unnamed(ctx, list) };
            };
            let sizes = [source, list].map(|list| list.element_ty(ctx).size(ctx));
            let (start, end) =
                narrowed::expand(scope, value(offset), end, outer.start, outer.end, sizes[0], sizes[1]);
            Bounds { start, end, violation: outer.violation }
        });
        if let Some(&argument) = self.labels.get(&slice) {
            bounds.violation = Violation::Outside(argument);
        }
        self.bounds.insert(slice, bounds);
        Ok(bounds)
    }
}

/// The slice that `list` was taken from.
fn slice_of(ctx: &Context, list: Value) -> Option<Value> {
    let extract = list.defining_op()?.as_op::<CompositeExtractOp>(ctx)?;
    (extract.index(ctx).0 == SliceMetadata::LIST).then(|| extract.composite(ctx))
}

/// The value of an index, if it is plainly constant. An unrolled loop over registers then takes no checks.
fn constant(ctx: &Context, value: Value) -> Option<usize> {
    let op = value.defining_op()?;
    if let Some(extract) = op.as_op::<CompositeExtractOp>(ctx) {
        let made = extract.composite(ctx).defining_op().filter(|op| op.is_op::<CompositeConstructOp>(ctx))?;
        constant(ctx, made.operand(ctx, extract.index(ctx).0))
    } else if op.is_op::<IAddOp>(ctx) {
        constant(ctx, op.operand(ctx, 0))?.checked_add(constant(ctx, op.operand(ctx, 1))?)
    } else {
        let used = value.uses(ctx).into_iter().next()?;
        const_operand::<IndexAttr>(ctx, used.user_op(), used.find_index(ctx)).map(|index| index.0)
    }
}

fn unnamed(ctx: &Context, list: Value) -> Violation {
    let variable = list.defining_op().and_then(|op| op.as_op::<DeclareVariableOp>(ctx));
    match variable.map(|variable| variable.addr_space(ctx).0) {
        Some(AddressSpace::Shared) => Violation::OutsideShared,
        Some(_) => Violation::OutsideArray,
        None => Violation::OutsideBuffer,
    }
}

/// The number of elements from `pointer` on that `user` reaches, if it is an operation that takes several.
fn extent(scope: &Scope, user: Ptr<Operation>, pointer: Value) -> Option<NativeExpand<usize>> {
    let ctx = scope.ctx();
    if let Some(copy) = user.as_op::<CopyOp>(ctx) {
        return Some(copy.len(ctx).0.into());
    }
    let layout = match (user.as_op::<matrix::LoadOp>(ctx), user.as_op::<matrix::StoreOp>(ctx)) {
        (Some(load), _) => load.layout(ctx).0,
        (_, store) => store?.layout(ctx).0,
    };
    let fragment = user.operand(ctx, 0).unwrap_ptr(ctx);
    let (ident, shape) = fragment.deref(ctx).downcast_ref::<MatrixType>().map(|ty| (ty.ident, ty.shape))?;
    let (rows, cols) = match ident {
        MatrixIdent::A => (shape.m, shape.k),
        MatrixIdent::B => (shape.k, shape.n),
        MatrixIdent::Accumulator => (shape.m, shape.n),
    };
    let (lines, width) = if layout == MatrixLayout::ColMajor { (cols, rows) } else { (rows, cols) };
    let lanes = pointer.unwrap_ptr(ctx).vector_size(ctx);
    Some(fragment_extent::expand(scope, user.operand(ctx, 2).into(), lines, width, lanes))
}

/// Runs `op` only if `holds`. Otherwise it reports `violation`, and the result is zero.
fn guard(body: &Scope, op: Ptr<Operation>, holds: NativeExpand<bool>, violation: Violation) {
    let ctx = body.ctx();
    let place =
        before(body, op, |scope| scope.const_usize(0)).defining_op().expect("a constant is an operation");
    op.unlink(ctx);
    before(body, place, |scope| {
        let result = op.opt_result(ctx).map(|result| {
            let ty = result.get_type(ctx);
            (result, scope.create_local_mut(ty, Some(ZeroAttr::new(ty).into())), result.uses(ctx))
        });
        let run = |scope: &Scope| {
            scope.register(&*op.dyn_op(ctx));
            if let Some(&(result, variable, _)) = result.as_ref() {
                scope.register(&StoreOp::new(scope.ctx_mut(), variable, result));
            }
        };
        if_else_expand(scope, holds, run).or_else(scope, |scope| raise(scope, violation));
        if let Some((result, variable, uses)) = result {
            let value = scope.register_with_result(&LoadOp::new(scope.ctx_mut(), variable));
            uses.into_iter().for_each(|used| result.replace_use_with(ctx, used, &value));
        }
    });
}

#[cube]
fn is_inside(index: usize, start: usize, end: usize) -> bool {
    index >= start && index < end
}

#[cube]
fn fits(inside: bool, index: usize, extent: usize, end: usize) -> bool {
    inside && extent <= end - index
}

/// The part of `start..end` that lies in the outer bounds, which count elements of another size.
#[cube]
fn narrowed(
    start: usize,
    end: usize,
    outer_start: usize,
    outer_end: usize,
    #[comptime] outer_size: usize,
    #[comptime] size: usize,
) -> (usize, usize) {
    let (finer, coarser) = comptime!(((outer_size / size).max(1), (size / outer_size).max(1)));
    let least = min(outer_start, outer_end) * finer;
    (max(start, least.div_ceil(coarser)), min(end, outer_end * finer / coarser))
}

/// A stride that could overflow gives more than any list has.
#[cube]
fn fragment_extent(
    stride: u32,
    #[comptime] lines: usize,
    #[comptime] width: usize,
    #[comptime] lanes: usize,
) -> usize {
    let extent = (stride as usize * comptime!(lines - 1) + width).div_ceil(lanes);
    select(stride < comptime!((i32::MAX as usize / lines) as u32), extent, <usize as Numeric>::max_value())
}
