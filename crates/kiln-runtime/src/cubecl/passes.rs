//! What the passes over an expanded kernel share.

use cubecl::ir::{
    OpInserter, Scope,
    prelude::{Operation, Ptr},
};

/// Calls `insert` with a scope whose code goes just before `op`.
pub(super) fn before<T>(body: &Scope, op: Ptr<Operation>, insert: impl FnOnce(&Scope) -> T) -> T {
    let mut inserter = OpInserter::new_before_operation(op);
    insert(&Scope::from_context_and_inserter(body.ctx_mut(), &mut inserter))
}

/// Every operation of the kernel, in order.
pub(super) fn operations(body: &Scope) -> Vec<Ptr<Operation>> {
    fn collect(body: &Scope, op: Ptr<Operation>, all: &mut Vec<Ptr<Operation>>) {
        use cubecl::ir::dialect::OperationExt;

        all.push(op);
        op.deref(body.ctx()).immediately_nested_ops(body.ctx()).for_each(|inner| collect(body, inner, all));
    }
    let mut all = Vec::new();
    collect(body, cubecl::ir::prelude::Op::get_operation(&body.state().module), &mut all);
    all
}
