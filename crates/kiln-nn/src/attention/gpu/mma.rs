//! Flash attention on any tensor cores.
//!
//! Each plane takes one fragment's height of queries, and the cube streams keys and values through double
//! tiles. Scores leave the tensor cores through a staging tile, where a few units for each query turn them into
//! weights of the inputs' type. The accumulators stay in fragments. Rescaling those takes a trip through the staging
//! tile, so a query's running max is raised only when a score passes it by [`HEADROOM`].

use cubecl::{cmma::Matrix, prelude::*};
use kiln_launch::{
    Device, Fragment, Gpu, Grid, Launch, MmaInput, Plan, Result, Tensor, TensorMapBuilder, TensorMapInputs,
    TensorMapInputsLaunch, TileMap, View, launch, tensor_map::Transfer,
};
use kiln_tile::{
    math::{Fold, across, minus_infinity, opaque},
    mma::{self, StagingTile, staging_bytes},
    plane,
    spread::cube_grid,
    team::Team,
    tile::Tile,
};
use serde::{Deserialize, Serialize};

use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

/// Weights stay below `exp` of this, well inside f16's range.
const HEADROOM: f32 = 5.0;

/// The longest head whose accumulators fit the registers.
const MAX_DIM: usize = 128;

/// The sizes of a cube's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    fragment: Fragment,
    plane: usize,
    planes: usize,
    keys: usize,
    /// The features of a head, with zeros after them.
    dim: usize,
}

impl Blocks {
    /// The largest that fit the device.
    pub(crate) fn of(problem: &Problem, device: &Device, gpu: Gpu) -> Option<Self> {
        let (fragment, plane) = (gpu.fragment(MmaInput::exact(problem.output.dtype)?)?, gpu.plane?);
        let Fragment { side, k_len, .. } = fragment;
        let dim = problem.dim.max(problem.value_dim).next_power_of_two().max(64);
        let fits = |&Self { planes, keys, .. }: &Self| {
            let padded = |rows: usize, cols: usize| 2 * (rows * cols + 8 * rows.max(cols)) + 128;
            let tiles = padded(planes * side, dim) + 4 * padded(keys, dim) + padded(planes * side, keys);
            let whole = keys.is_multiple_of(k_len) && keys.is_multiple_of(plane / side);
            whole
                && tiles + staging_bytes(planes, keys / side, side) <= device.shared_bytes
                && planes * plane <= gpu.max_units
        };
        let sizes = [(8, 4), (8, 2), (4, 2), (4, 1), (2, 1)];
        let usable = dim <= MAX_DIM
            && plane.is_multiple_of(side)
            && side.is_multiple_of(8)
            && side.is_multiple_of(plane / side);
        let blocks = sizes.map(|(planes, across)| Self { fragment, plane, planes, keys: across * side, dim });
        blocks.into_iter().filter(|_| usable).find(fits)
    }
}

pub(crate) fn plan(problem: &Problem, blocks: Blocks, transfer: Transfer) -> Plan<Kernel> {
    let tasks =
        problem.key_heads * problem.group * problem.queries.div_ceil(blocks.planes * blocks.fragment.side);
    let grid = Grid { units: blocks.planes * blocks.plane, ..cube_grid(tasks) };
    let lanes = blocks.fragment.side * blocks.fragment.side / blocks.plane;
    Plan {
        variant: Kernel::Mma(blocks, transfer),
        grid,
        lanes: if lanes < 4 { lanes } else { 4 },
        scratch: 0,
    }
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    blocks: Blocks,
    transfer: Transfer,
    out: &Tensor,
) -> Result<()> {
    let Blocks { fragment, planes, keys, dim, .. } = blocks;
    let [q, k, v] =
        [(&op.q, [planes * fragment.side, dim]), (&op.k.transpose(2, 3)?, [dim, keys]), (&op.v, [keys, dim])]
            .map(|(tensor, sides)| {
                TensorMapBuilder::matrices(tensor, sides).padded().transfer(transfer).build(launch)
            });
    // SAFETY: `out` has the sizes in `problem`, and the kernel tests every query and feature against them.
    unsafe {
        launch!(
            launch,
            mma_kernel::launch_unchecked,
            launch.lanes(),
            TensorMapInputsLaunch::new(q?, k?),
            v?,
            launch.matrices(out),
            op.sizes(launch, problem)?,
            blocks,
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn mma_kernel<E: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, E>,
    v: &TileMap<E>,
    out: &mut View<E>,
    sizes: &mut Sizes,
    #[comptime] blocks: Blocks,
    #[define(E)] _elem: ElemType,
) {
    mma::take_all_registers();
    sizes.verify();
    let (q, k) = (&inputs.lhs, &inputs.rhs);
    let (fragment, side, count) = comptime!((blocks.fragment, blocks.fragment.side, blocks.keys));
    let (height, key_fragments, value_fragments) =
        comptime!((blocks.planes * side, count / side, blocks.dim / side));
    let mut queries = Tile::<E>::new(q, Team::Cube);
    let mut keys = Tile::<E>::double(k, Team::Cube);
    let mut values = Tile::<E>::double(v, Team::Cube);
    let mut weights = Tile::<E>::blank(height, count, Team::Cube);
    let mut staging_tile = StagingTile::<f32>::new(comptime!(blocks.planes), key_fragments, side);
    // The neighbours that share a query each take a stretch of its scores, and of each fragment of its accumulators.
    let sharers = comptime!(blocks.plane / side);
    let (own_keys, own_cols) = comptime!((count / sharers, side / sharers));
    let (row, share) = (UNIT_POS_PLANE as usize / sharers, UNIT_POS_PLANE as usize % sharers);
    let plane_top = PLANE_POS as usize * side;
    let (heads, stacked) = (sizes.key_heads * sizes.group, sizes.queries.div_ceil(height));
    for task in range_stepped(CUBE_POS, heads * stacked, CUBE_COUNT) {
        // The last queries see the most keys, so they go first.
        let (head, top) = (task % heads, (stacked - 1 - task / heads) * height);
        let (key_head, query) = (head / sizes.group, top + plane_top + row);
        let seen = sizes.seen_by(key_head, min(top + height, sizes.queries) - 1);
        let (begin, position) = (sizes.first_by(key_head, top, count), min(query, sizes.queries - 1));
        let visible = sizes.visible(key_head, position, head * sizes.queries + position);
        let mut row_max = f32::min_value();
        let mut denominator = 0.0f32;
        let mut acc = mma::zeros::<f32>(value_fragments, fragment);
        queries.load(q, q.matrix(head, top, 0usize));
        if seen > begin {
            keys.fetch(k, k.matrix(key_head, 0usize, begin));
            values.fetch(v, v.matrix(key_head, begin, 0usize));
        }
        for first in range_stepped(begin, seen, count) {
            keys.land();
            values.land();
            sync_cube();
            if first + count < seen {
                keys.fetch(k, k.matrix(key_head, 0usize, first + count));
                values.fetch(v, v.matrix(key_head, first + count, 0usize));
            } else if sizes.is_ragged() {
                // Past a sequence's length a cache holds anything, and zero times NaN is NaN.
                values.clear_from(seen - first);
            }

            let scores = mma::zeros::<f32>(key_fragments, fragment);
            for feature in range_stepped(0, q.cols(), comptime!(fragment.k_len)) {
                let lhs = mma::lhs::<E, E>(&queries, plane_top, feature, fragment);
                #[unroll]
                for at in 0..key_fragments {
                    mma::multiply_add::<E, f32>(
                        &scores[at],
                        &lhs,
                        &mma::rhs::<E, E>(&keys, feature, at * side, fragment),
                    );
                }
            }
            #[unroll]
            for at in 0..key_fragments {
                staging_tile.put(at, &scores[at]);
            }
            mma::sync();

            let mut own = Array::<f32>::new(own_keys);
            let mut highest = row_max;
            #[unroll]
            for at in 0..own_keys {
                let key = share * own_keys + at;
                let score = staging_tile.get::<Const<1>>(row, key).extract(0usize) * sizes.scale;
                own[at] = select(
                    first + key < visible.seen,
                    sizes.adjust(score, &visible, first + key),
                    minus_infinity(),
                );
                highest = max(highest, own[at]);
            }
            highest = across(highest, sharers, Fold::Max);
            if plane::any(highest > row_max + HEADROOM) {
                if first > begin {
                    let rescale_by = (row_max - highest).exp();
                    denominator *= rescale_by;
                    rescale(&mut staging_tile, &mut acc, row, share * own_cols, rescale_by, own_cols);
                }
                row_max = highest;
            }
            let mut block_denominator = 0.0f32;
            #[unroll]
            for at in 0..own_keys {
                let weight = (own[at] - row_max).exp();
                block_denominator += weight;
                let key = share * own_keys + at;
                weights.set::<f32>(plane_top + row, key, sizes.keep(weight, &visible, first + key));
            }
            denominator += block_denominator;
            mma::sync();

            for key in range_stepped(0, min(count, seen - first), comptime!(fragment.k_len)) {
                let lhs = mma::lhs::<E, E>(&weights, plane_top, key, fragment);
                #[unroll]
                for at in 0..value_fragments {
                    mma::multiply_add::<E, f32>(
                        &acc[at],
                        &lhs,
                        &mma::rhs::<E, E>(&values, key, at * side, fragment),
                    );
                }
            }
        }

        denominator = across(denominator, sharers, Fold::Sum);
        let factor = Vector::new(sizes.normalizer(&visible, denominator));
        if share == 0 && query < sizes.queries {
            sizes.record(&visible, row_max, denominator);
        }
        for index in 0..out.len.div_ceil(side) {
            show(&mut staging_tile, &acc, index);
            for col in range_stepped(share * own_cols, share * own_cols + own_cols, N::value()) {
                if query < sizes.queries && index * side + col < out.len {
                    out.store::<f32, N>(
                        out.start(head) + query * out.pitch,
                        index * side + col,
                        staging_tile.get::<N>(row, col) * factor,
                    );
                }
            }
        }
    }
}

/// Puts fragment number `index` of `acc` on the staging tile. Fragments have no run-time index.
#[cube]
fn show(staging_tile: &mut StagingTile<f32>, acc: &Sequence<Matrix<f32>>, index: usize) {
    mma::sync();
    #[unroll]
    for at in 0..acc.len() {
        if index == at {
            staging_tile.put(0usize, &acc[at]);
        }
    }
    mma::sync();
}

/// Multiplies each row of `acc` by the `rescale_by` of its units, each of which takes `cols` columns from `col` on.
#[cube]
fn rescale(
    staging_tile: &mut StagingTile<f32>,
    acc: &mut Sequence<Matrix<f32>>,
    row: usize,
    col: usize,
    rescale_by: f32,
    #[comptime] cols: usize,
) {
    for index in 0..opaque(acc.len()) {
        show(staging_tile, &*acc, index);
        #[unroll]
        for at in 0..cols {
            let sum = staging_tile.get::<Const<1>>(row, col + at).extract(0usize);
            staging_tile.set(row, col + at, sum * rescale_by);
        }
        mma::sync();
        #[unroll]
        for at in 0..acc.len() {
            if index == at {
                staging_tile.take(0usize, acc.index_mut(at));
            }
        }
    }
}
