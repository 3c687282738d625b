//! wgpu compiles Metal with fast math, which may assume that there is no NaN or infinity and reorder sums. Masks and
//! compensated sums need both, so each kernel turns it off.

use cubecl::{
    CubeKernel,
    client::Client,
    ir::prelude::{Context, Op, Operation, op_interface_impl, pliron_op},
    prelude::*,
};
use cubecl_cpp::{shared::OpToCPP, target::Metal};
use pliron::opts::dce::SideEffects;

/// `kernel`, with safe math if `client` compiles Metal's source.
pub(super) fn on_metal(client: &Client, kernel: Box<dyn CubeKernel>) -> Box<dyn CubeKernel> {
    if client.name() == "wgpu<msl>" { Box::new(SafeMath(kernel)) } else { kernel }
}

#[pliron_op(name = "kiln.safe_math", format, verifier = "succ")]
struct PragmaOp;

#[op_interface_impl]
impl SideEffects for PragmaOp {
    fn has_side_effects(&self, _: &Context) -> bool {
        true
    }
}

#[op_interface_impl]
impl OpToCPP<Metal> for PragmaOp {
    fn to_cpp(&self, _: &Context) -> String {
        "\n#pragma METAL fp math_mode(safe)\n".into()
    }
}

struct SafeMath(Box<dyn CubeKernel>);

impl KernelMetadata for SafeMath {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        let id = self.0.id();
        id.clone().info(("safe math", id))
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl CubeKernel for SafeMath {
    fn define(&self) -> KernelDefinition {
        let definition = self.0.define();
        let (kernel, ctx) = (definition.body.state().entry_func.get_operation(), definition.body.ctx_mut());
        Operation::new(ctx, PragmaOp::get_concrete_op_info(), vec![], vec![], vec![], 0)
            .insert_before(ctx, kernel);
        definition
    }
}
