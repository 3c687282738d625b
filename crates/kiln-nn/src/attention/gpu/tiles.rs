//! Attention on any GPU, for many queries.
//!
//! A cube takes 32 queries of one head, and walks the keys 16 at a time. Both matmuls go through
//! tiles in shared memory, 32 features at a time, so shared memory stays at 12 KB for any head size.
//! Between them, one unit for each query turns its scores into weights. The accumulators stay in registers.

use cubecl::prelude::*;
use kiln_launch::{
    Launch, Plan, Result, Tensor, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, TileMap, View,
    launch, tensor_map::Transfer,
};
use kiln_tile::{
    shared::{GRID_COLS, GRID_ROWS, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
    sum::{Carries, PLAIN_TERMS, Sum},
    team::Team,
    tile::Tile,
};

use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

const QUERIES: usize = 32;
const KEYS: usize = GRID_COLS;
const FEATURES: usize = 32;
const OWN_ROWS: usize = QUERIES / GRID_ROWS;
const OWN_COLS: usize = FEATURES / GRID_COLS;
/// The accumulators that a unit owns in each tile of the result.
const OWN: usize = OWN_ROWS * OWN_COLS;

pub(crate) fn plan(problem: &Problem, transfer: Transfer) -> Plan<Kernel> {
    let grid = cube_grid(problem.key_heads * problem.group * problem.queries.div_ceil(QUERIES));
    Plan { variant: Kernel::Tiles(transfer), grid, lanes: 1, scratch: 0 }
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    transfer: Transfer,
    out: &Tensor,
) -> Result<()> {
    let [q, k, v] =
        [(&op.q, [QUERIES, FEATURES]), (&op.k.transpose(2, 3)?, [FEATURES, KEYS]), (&op.v, [KEYS, FEATURES])]
            .map(|(tensor, sides)| {
                TensorMapBuilder::matrices(tensor, sides).padded().transfer(transfer).build(launch)
            });
    // SAFETY: `out` has the sizes in `problem`, and the kernel tests every query and feature against them.
    unsafe {
        launch!(
            launch,
            tiles_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(q?, k?),
            v?,
            launch.matrices(out),
            op.sizes(launch, problem)?,
            problem.value_dim.div_ceil(FEATURES).next_power_of_two(),
            problem.keys > PLAIN_TERMS,
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric>(
    inputs: &TensorMapInputs<E, E>,
    v: &TileMap<E>,
    out: &mut View<E>,
    sizes: &mut Sizes,
    #[comptime] value_tiles: usize,
    #[comptime] long: bool,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let (q, k, unit) = (&inputs.lhs, &inputs.rhs, UNIT_POS as usize);
    let mut queries = Tile::<E>::new(q, Team::Cube);
    let mut keys = Tile::<E>::new(k, Team::Cube);
    let mut values = Tile::<E>::new(v, Team::Cube);
    let mut weights = Tile::<f32>::blank(QUERIES, KEYS, Team::Cube);
    // What each query's accumulators are to be multiplied by.
    let mut factors = Shared::<[f32]>::new_slice(QUERIES);
    let blocks = sizes.queries.div_ceil(QUERIES);
    for task in range_stepped(CUBE_POS, sizes.key_heads * sizes.group * blocks, CUBE_COUNT) {
        let (head, top) = (task / blocks, task % blocks * QUERIES);
        let key_head = head / sizes.group;
        let rows = min(QUERIES, sizes.queries - top);
        let seen = sizes.seen_by(key_head, top + rows - 1);
        let position = top + min(unit, rows - 1);
        let visible = sizes.visible(key_head, position, head * sizes.queries + position);
        let mut row_max = f32::min_value();
        let mut denominator = Sum::<f32, Const<1>>::new(long);
        let mut acc = zeros(comptime!(value_tiles * OWN));
        let mut carries = Carries::<Const<1>>::new(comptime!(value_tiles * OWN), long);
        for first in range_stepped(sizes.first_by(key_head, top, KEYS), seen, KEYS) {
            let count = min(KEYS, seen - first);
            let mut scores = zeros(OWN_ROWS);
            for feature in range_stepped(0, q.cols(), FEATURES) {
                queries.fetch(q, q.matrix(head, top, feature));
                keys.fetch(k, k.matrix(key_head, feature, first));
                queries.land();
                keys.land();
                sync_cube();
                for at in 0..min(FEATURES, q.cols() - feature) {
                    multiply_add::<E, E>(&mut scores, 0usize, &queries, &keys, at, 1.0f32);
                }
                sync_cube();
            }
            #[unroll]
            for at in 0..OWN_ROWS {
                weights.set::<f32>(own_row(at), own_col(0usize), scores[at] * sizes.scale);
            }
            sync_cube();

            if unit < QUERIES {
                let unmasked = min(max(visible.seen, first) - first, KEYS);
                let old_max = row_max;
                for key in 0..unmasked {
                    let score = sizes.adjust(weights.get::<f32>(unit, key), &visible, first + key);
                    weights.set::<f32>(unit, key, score);
                    row_max = max(row_max, score);
                }
                let rescale_by = (old_max - row_max).exp();
                denominator.rescale(Vector::new(rescale_by));
                for key in 0..count {
                    let weight =
                        select(key < unmasked, (weights.get::<f32>(unit, key) - row_max).exp(), 0.0f32);
                    denominator.add(Vector::new(weight));
                    weights.set::<f32>(unit, key, sizes.keep(weight, &visible, first + key));
                }
                factors[unit] = rescale_by;
            }

            #[unroll]
            for tile in 0..value_tiles {
                values.load(v, v.matrix(key_head, first, tile * FEATURES));
                #[unroll]
                for at in 0..OWN {
                    let factor = factors[own_row(at / OWN_COLS)];
                    acc[tile * OWN + at] *= factor;
                    carries.rescale(tile * OWN + at, factor);
                }
                for key in 0..count {
                    multiply_add::<f32, E>(&mut acc, comptime!(tile * OWN), &weights, &values, key, 1.0f32);
                }
            }
            carries.count::<f32>(&mut acc, KEYS);
        }
        carries.finish::<f32>(&mut acc);

        let denominator = denominator.value().extract(0usize);
        sync_cube();
        if unit < rows {
            factors[unit] = sizes.normalizer(&visible, denominator);
            sizes.record(&visible, row_max, denominator);
        }
        sync_cube();
        #[unroll]
        for at in 0..OWN {
            let row = own_row(at / OWN_COLS);
            if row < rows {
                let to = out.start(head) + (top + row) * out.pitch;
                #[unroll]
                for tile in 0..value_tiles {
                    let col = tile * FEATURES + own_col(at % OWN_COLS);
                    if col < out.len {
                        out.set::<f32>(to, col, acc[tile * OWN + at] * factors[row]);
                    }
                }
            }
        }
        sync_cube();
    }
}
