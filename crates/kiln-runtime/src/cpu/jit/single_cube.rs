//! A pass for kiln's own CPU kernels, which run as one cube whose units never meet.
//!
//! CubeCL compiles a kernel for one size of cube, inside three loops over the cubes. Here the size becomes an argument,
//! so that small and large calls share their code. And the kernel returns after the first cube, so that LLVM drops the
//! loops before it optimizes the nest, which saves a fifth of its time. The argument that counted cubes along y is then
//! free, and holds the number of units.

use cubecl::{
    ir::{
        Builtin, OpInserter, Scope,
        attributes::{EntrypointAbiAttr, EntrypointInterface},
        dialect::{
            branch::ReturnOp,
            general::{BuiltinAttr, ReadBuiltinOp},
        },
        prelude::{Op, visit_all_ops_of_type},
        settings::Dim3,
    },
    prelude::*,
};
use cubecl_llvm::{cpu::synchronization::uses_cube_barrier, shared::shared_memory::declares_shared_memory};
use pliron::builtin::op_interfaces::OneResultInterface;

/// The counts of cubes to run the rewritten kernel with.
pub(super) fn cubes(units: u32) -> [u32; 3] {
    [1, units, 1]
}

pub(super) fn rewrite(definition: &mut KernelDefinition) -> Result<(), String> {
    let (scope, ctx) = (&definition.body, definition.body.ctx_mut());
    let (entry, root) = (scope.state().entry_func, scope.state().module.get_operation());
    if uses_cube_barrier(ctx, root) || declares_shared_memory(ctx, root) {
        return Err("on the CPU, kiln's own kernels have no barrier and no shared memory".into());
    }
    let (block, mut reads) = (entry.get_entry_block(ctx), Vec::new());
    visit_all_ops_of_type::<ReadBuiltinOp, _>(ctx, &mut reads, root, |_, reads, read| reads.push(read));
    let one =
        Scope::from_context_and_inserter(ctx, &mut OpInserter::new_at_block_start(block)).const_usize(1);
    for read in reads {
        let builtin = read.builtin(ctx).0;
        match builtin {
            Builtin::CubeDim | Builtin::CubeDimX => read.set_builtin(ctx, BuiltinAttr(Builtin::CubeCountY)),
            Builtin::CubeCountY => read.set_builtin(ctx, BuiltinAttr(Builtin::CubeCountZ)),
            Builtin::CubeCount => read.get_result(ctx).replace_all_uses_with(ctx, &one),
            _ => {}
        }
    }

    let terminator = block.deref(ctx).get_terminator(ctx);
    let mut end = terminator.map_or(OpInserter::new_at_block_end(block), OpInserter::new_before_operation);
    let end = Scope::from_context_and_inserter(ctx, &mut end);
    // Only a branch can return from within a loop.
    if_expand(&end, is_first_cube::expand(&end), |then| then.register(&ReturnOp::new(then.ctx_mut())));

    entry.set_entrypoint_abi(ctx, EntrypointAbiAttr::new(Dim3::new_single(), None));
    definition.settings.cube_dim = Dim3::new_single();
    Ok(())
}

#[cube]
fn is_first_cube() -> bool {
    CUBE_POS_Z == 0
}
