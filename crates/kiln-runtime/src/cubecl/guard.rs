//! A pass that lets any kernel be skipped by a flag on the device.

use cubecl::{
    CubeKernel,
    frontend::slice::from_raw_parts,
    ir::{OpInserter, Scope, dialect::branch::ReturnOp},
    prelude::*,
};

use super::checked::append_buffer;

/// A kernel with one more buffer, after all its own. It returns at once unless the first word of that is zero.
pub(super) struct Guarded<K>(pub K);

impl<K: CubeKernel> KernelMetadata for Guarded<K> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        let id = self.0.id();
        id.clone().info(("guarded", id))
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl<K: CubeKernel> CubeKernel for Guarded<K> {
    fn define(&self) -> KernelDefinition {
        let definition = self.0.define();
        let (body, ctx) = (&definition.body, definition.body.ctx_mut());
        let buffer = append_buffer(body);
        let block = body.state().entry_func.get_entry_block(ctx);
        let mut start = OpInserter::new_at_block_start(block);
        let start = Scope::from_context_and_inserter(ctx, &mut start);
        let flag =
            from_raw_parts::<u32>(&start, buffer, 0usize.into_expand(&start), 1usize.into_expand(&start));
        if_expand(&start, is_raised::expand(&start, &flag), |then| {
            then.register(&ReturnOp::new(then.ctx_mut()))
        });
        definition
    }
}

#[cube]
fn is_raised(flag: &[u32]) -> bool {
    // SAFETY: a flag has one word.
    unsafe { *flag.get_unchecked(0usize) != 0 }
}
