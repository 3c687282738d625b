//! A pass for CPU kernels that run as one cube whose units never meet.
//!
//! CubeCL compiles a kernel for one size of cube, inside three loops over the cubes. Here the kernel returns after the first
//! cube, so that LLVM drops the loops before it optimizes the nest, which saves a fifth of its time or more. In kiln's own
//! kernels the size also becomes an argument, so that small and large calls share their code: the argument that counted
//! cubes along y is free, and holds the number of units.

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

/// The launches that a kernel is compiled for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Cubes {
    /// Any number of cubes of one size.
    #[default]
    Many,
    /// One cube of one size.
    One,
    /// One cube of any size.
    OneOfAnySize,
}

impl Cubes {
    /// The counts to run the compiled kernel with, for a launch of `counts` cubes of `units`.
    pub fn counts(self, counts: [u32; 3], units: u32) -> [u32; 3] {
        if self == Self::OneOfAnySize { [1, units, 1] } else { counts }
    }

    pub fn rewrite(self, definition: &mut KernelDefinition) -> Result<(), String> {
        let (ctx, root) = (definition.body.ctx_mut(), definition.body.state().module.get_operation());
        let units_meet = uses_cube_barrier(ctx, root) || declares_shared_memory(ctx, root);
        match (self, units_meet) {
            (Self::Many, _) | (Self::One, true) => {}
            (Self::One, false) => return_after_first_cube(&definition.body),
            (Self::OneOfAnySize, false) => {
                take_size_as_argument(definition);
                return_after_first_cube(&definition.body);
            }
            (Self::OneOfAnySize, true) => {
                return Err("on the CPU, kiln's own kernels have no barrier and no shared memory".into());
            }
        }
        Ok(())
    }
}

fn take_size_as_argument(definition: &mut KernelDefinition) {
    let (scope, ctx) = (&definition.body, definition.body.ctx_mut());
    let (entry, root) = (scope.state().entry_func, scope.state().module.get_operation());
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
    entry.set_entrypoint_abi(ctx, EntrypointAbiAttr::new(Dim3::new_single(), None));
    definition.settings.cube_dim = Dim3::new_single();
}

fn return_after_first_cube(scope: &Scope) {
    let ctx = scope.ctx_mut();
    let block = scope.state().entry_func.get_entry_block(ctx);
    let terminator = block.deref(ctx).get_terminator(ctx);
    let mut end = terminator.map_or(OpInserter::new_at_block_end(block), OpInserter::new_before_operation);
    let end = Scope::from_context_and_inserter(ctx, &mut end);
    // Only a branch can return from within a loop.
    if_expand(&end, is_first_cube::expand(&end), |then| then.register(&ReturnOp::new(then.ctx_mut())));
}

#[cube]
fn is_first_cube() -> bool {
    CUBE_POS_Z == 0
}
