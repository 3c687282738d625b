//! The manual's code blocks, compiled. Each page is listed here with the variables that its blocks take for granted.

#![allow(unused, clippy::all, reason = "a block shows how to get a value, and does nothing with it")]

use std::{fs::File, sync::Arc};

use cubecl::{client::Client, prelude::*, server::Handle};
use kiln::{
    Backend, Case, DType, DynOp, Grid, Layout, Session, Tensor, json,
    ops::*,
    sparse::{Csr, Method, Preconditioner, Solver, Triangle},
    tune::{Cache, Timing, Workload},
};
use kiln_launch::{Launch, Lend, TensorMapBuilder, TileMap, launch};
use kiln_multi::{Communicator, Cost, DeviceGroup, Graph, ReduceOp, Task};
use kiln_tile::{team::Team, tile::Tile};

/// `page!(name(variables): tensors)`. There is always a `session`.
macro_rules! page {
    ($(#[$condition:meta])? $name:ident($($variable:ident: $kind:ty),*): $session:ident $(, $tensor:ident)*) => {
        fn $name($session: Session, $($tensor: Tensor,)* $($variable: $kind),*) -> anyhow::Result<()> {
            $(#[$condition])?
            {
                include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
            }
            Ok(())
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/items.rs"));

page!(compiling(model: kiln_encoder::Model): session);
page!(errors(): session, x, bad_labels, total);
page!(frameworks(client: Client, handle: Handle, shape: [usize; 2], strides: [usize; 2], broadcast: fn(&(dyn Fn() + Sync))): session, x, weight);
page!(graphs(): session, x, weight);
page!(kernels_by_hand(launch: &mut Launch): session, a);
page!(launching(inputs: Vec<Vec<f32>>): session, a, b, c, d, out, x, y, sum, weight);
page!(lending(grid: Grid): session);
page!(#[cfg(feature = "mpi")] multi(group: DeviceGroup, cost: Cost, gradients: Vec<Tensor>): session, a, gradient);
page!(operators(seed: u64, tokens: usize): session, a, b, x, weight, bias, scale, shift, goal, grad, q, k, v, slopes, table, documents,
    router_logits, gate_and_up, down, hidden, head, labels);
page!(quantization(blocks: Vec<u8>, outputs: usize, inputs: usize): session, x, norm);
page!(#[cfg(feature = "burn")] readme(): session);
page!(sparse(a: Csr, cols: usize): session, row_ptr, col_idx, values, new_values, x, b);
page!(tensors(): session);
page!(tuning(run_the_model: fn() -> kiln::Result<()>): session);

#[cfg(feature = "burn")]
mod with_burn {
    use burn::{
        nn::RmsNorm,
        tensor::{DType, Device, Tensor},
    };
    use kiln::Session;
    use kiln_burn::*;

    page!(burn(x: Tensor<3>, norm: RmsNorm, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, cos: Tensor<2>, sin: Tensor<2>,
        device: Device, blocks: Vec<u8>, tokens: [Tensor<3>; 3], values: Tensor<1>, features: Tensor<2>): session);
}

mod index {
    use super::*;

    /// That page is in `with_burn`.
    fn burn() {}

    include!(concat!(env!("OUT_DIR"), "/index.rs"));
}
