//! Attention on any GPU, a few queries at a time: the shape of decoding.
//!
//! A cube takes up to four rows of one key head, which are the lanes of its vectors. So the heads of a group share each load of a
//! key or a value, and every such load has up to 16 bytes. In a block of keys, four units multiply each key, one unit makes its weights,
//! and then each unit adds up one vector of features of some of the values.
//!
//! Where rows are too few to fill the GPU, their keys are split among cubes, and a second kernel joins the results.

use cubecl::prelude::*;
use kiln_launch::{Device, Gpu, Launch, Plan, PlaneSize, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{Fold, minus_infinity},
    registers::zeros,
    spread::{CUBE_UNITS, cube_grid},
    sum::{Sum, carry},
    team::{self, Team},
};

use crate::attention::{
    Attention, Kernel, MAX_HEAD_DIM, Problem,
    mask::{Sizes, VisibleKeys},
};

/// The keys in a block, which are the fewest in a KV split, and the most splits.
const KEYS: usize = CUBE_UNITS;
const MAX_SPLITS: usize = 128;

/// The units that multiply a key, and the loads that each unit has in flight.
const SHARERS: usize = 4;

/// The distance between the lists of partial sums in shared memory, which puts them into different banks.
const PITCH: usize = CUBE_UNITS + 2;

/// The rows that a cube takes, and the number of such bands.
fn bands(problem: &Problem) -> (usize, usize) {
    let height = problem.rows().next_power_of_two().min(4);
    (height, problem.key_heads * problem.rows().div_ceil(height))
}

pub(crate) fn plans(problem: &Problem, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
    let (rows, (_, bands)) = (problem.key_heads * problem.rows(), bands(problem));
    let plan = |splits: usize| Plan {
        variant: Kernel::StepCubes { splits },
        grid: cube_grid(bands * splits),
        lanes: device.lanes_of(problem.output.dtype),
        scratch: if splits > 1 { rows * splits * (problem.value_dim + 2) } else { 0 },
    };
    let keys = problem.keys.min(problem.options.window.unwrap_or(usize::MAX));
    let splits = (4 * gpu.multiprocessors / bands.max(1)).min(keys / KEYS).min(MAX_SPLITS);
    (splits > 1).then_some(splits).into_iter().chain([1]).map(plan).collect()
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    splits: usize,
    out: &Tensor,
) -> Result<()> {
    let rows = problem.key_heads * problem.rows();
    let partial =
        (splits > 1).then(|| launch.scratch_tensor(&[rows, splits, problem.value_dim + 2])).transpose()?;
    let first_out = partial.as_ref().unwrap_or(out);
    let sizes = op.sizes(launch, problem)?;
    let hides = sizes.hides;
    // SAFETY: the views have the sizes in `problem`, and the kernels test every key and feature
    // against them.
    unsafe {
        launch!(
            launch,
            step_cubes_kernel::launch_unchecked,
            launch.lanes(),
            bands(problem).0,
            launch.rows(&op.q).scalar(),
            launch.matrices(&op.k),
            launch.matrices(&op.v),
            launch.rows_mut(first_out)?.scalar(),
            sizes,
            splits,
            problem.value_dim.div_ceil(launch.lanes()).next_power_of_two(),
            partial.is_some(),
            launch.device().plane(),
            [launch.elem(out)?, launch.elem(first_out)?],
        );
        if let Some(partial) = &partial {
            launch.regrid(cube_grid(rows))?;
            let mut sizes = op.sizes_with(launch, problem, None, None)?;
            sizes.hides = hides;
            let (partial, result) = (launch.matrices(partial).scalar(), launch.rows_mut(out)?.scalar());
            launch!(launch, join_kernel::launch_unchecked, partial, result, sizes, splits, launch.elem(out)?);
        }
    }
    Ok(())
}

/// The keys of a block.
#[derive(CubeType)]
struct KeyBlock {
    head: usize,
    first: usize,
    /// There is at least one.
    count: usize,
}

#[cube]
impl KeyBlock {
    /// Where its key or value number `key` starts, or else its last.
    fn row<E: Numeric>(&self, sizes: &Sizes, view: &View<E>, key: usize) -> usize {
        sizes.key_row::<E>(
            view,
            sizes.top::<E>(view, self.head),
            self.head,
            self.first + min(key, self.count - 1),
        )
    }

    /// The products of key number `UNIT_POS` with `queries`, whose features are in the order of [`feature_place`].
    fn products<E: Numeric, N: Size, R: Size>(
        &self,
        sizes: &Sizes,
        k: &View<E>,
        queries: &Shared<[Vector<f32, R>]>,
        partial: &mut Shared<[Vector<f32, R>]>,
    ) -> Vector<f32, R> {
        let (unit, lanes) = (UNIT_POS as usize, N::value());
        let (mut starts, mut sums) = (Sequence::<usize>::new(), zeros::<R>(SHARERS));
        #[unroll]
        for turn in 0..SHARERS {
            starts.push(self.row::<E>(sizes, k, unit / SHARERS + turn * KEYS / SHARERS));
        }
        for col in range_stepped(unit % SHARERS * lanes, k.len, SHARERS * lanes) {
            #[unroll]
            for turn in 0..SHARERS {
                let key = k.load::<N>(starts[turn], col);
                #[unroll]
                for lane in 0..lanes {
                    sums[turn] = fma(
                        queries[feature_place(col / lanes, lane, lanes)],
                        Vector::new(key.extract(lane)),
                        sums[turn],
                    );
                }
            }
        }
        #[unroll]
        for turn in 0..SHARERS {
            partial[unit % SHARERS * PITCH + unit / SHARERS + turn * KEYS / SHARERS] = sums[turn];
        }
        sync_cube();
        (partial[unit] + partial[PITCH + unit]) + (partial[2 * PITCH + unit] + partial[3 * PITCH + unit])
    }

    /// Adds this unit's vector of its values, times their `weights`, to `acc`. A value has `across` units.
    fn add_values<E: Numeric, N: Size, R: Size>(
        &self,
        sizes: &Sizes,
        v: &View<E>,
        weights: &Shared<[Vector<f32, R>]>,
        across: usize,
        acc: &mut Array<Vector<f32, R>>,
    ) {
        let (col, apart) = (UNIT_POS as usize % across * N::value(), CUBE_UNITS / across);
        for first in range_stepped(
            UNIT_POS as usize / across,
            select(col < v.len, self.count, 0usize),
            SHARERS * apart,
        ) {
            #[unroll]
            for turn in 0..SHARERS {
                let key = first + turn * apart;
                let values = v.load::<N>(self.row::<E>(sizes, v, key), col);
                let own = select(key < self.count, weights[key % KEYS], Vector::new(0.0f32));
                #[unroll]
                for lane in 0..N::value() {
                    acc[lane] = fma(own, Vector::new(values.extract(lane)), acc[lane]);
                }
            }
        }
    }
}

/// Where a lane of a vector of features lies in shared memory. The units of a key then read neighbouring places.
#[cube]
fn feature_place(vector: usize, lane: usize, #[comptime] lanes: usize) -> usize {
    lane * comptime!(MAX_HEAD_DIM / lanes) + vector
}

/// If `split`, a row of `out` is one KV split's accumulators, then its running max and its denominator.
#[cube(launch_unchecked, address_type = "dynamic")]
fn step_cubes_kernel<E: Numeric, O: Numeric, N: Size, R: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut ViewMut<O>,
    sizes: &mut Sizes,
    splits: usize,
    across: usize,
    #[comptime] split: bool,
    #[comptime] plane: Option<PlaneSize>,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    sizes.verify();
    let (unit, lanes, height) = (UNIT_POS as usize, N::value(), R::value());
    let mut queries = Shared::<[Vector<f32, R>]>::new_slice(MAX_HEAD_DIM);
    let mut partial = Shared::<[Vector<f32, R>]>::new_slice(SHARERS * PITCH);
    let mut weights = Shared::<[Vector<f32, R>]>::new_slice(KEYS);
    let bands = sizes.rows.div_ceil(height);
    for task in range_stepped(CUBE_POS, sizes.key_heads * splits * bands, CUBE_COUNT) {
        // Neighbouring cubes read the same keys. If the rows run out, the last one repeats.
        let (head, kv_split, top) = (task / bands / splits, task / bands % splits, task % bands * height);
        let (bottom, mut rows) = (min(top + height, sizes.rows) - 1, Sequence::<VisibleKeys>::new());
        #[unroll]
        for row in 0..height {
            rows.push(sizes.row_visible(head, min(top + row, bottom)));
        }
        for col in range_stepped(unit, q.len.div_ceil(lanes) * lanes, CUBE_UNITS) {
            let mut features = Vector::<f32, R>::new(0.0f32);
            if col < q.len {
                #[unroll]
                for row in 0..height {
                    features.insert(row, q.get::<f32>(q.start(rows[row].query), col));
                }
            }
            queries[feature_place(col / lanes, col % lanes, lanes)] = features;
        }
        sync_cube();

        let (start, all) = (rows[0usize].first, rows[comptime!(height - 1)].seen);
        let each = (max(all, start) - start).div_ceil(splits * KEYS) * KEYS;
        let end = min(all, start + kv_split * each + each);
        let mut row_max = Vector::<f32, R>::min_value();
        let mut own_denominator = Sum::<f32, R>::new(true);
        let (mut highs, mut lows) = (zeros::<R>(lanes), zeros::<R>(lanes));
        for first in range_stepped(start + kv_split * each, end, KEYS) {
            let block = KeyBlock { head, first, count: min(KEYS, end - first) };
            if sizes.is_live(head, top / sizes.group, bottom / sizes.group, first, first + block.count) {
                let products = block.products::<E, N, R>(&*sizes, k, &queries, &mut partial);
                let mut scores = Vector::<f32, R>::new(minus_infinity());
                #[unroll]
                for row in 0..height {
                    if first + unit < min(end, rows[row].seen) {
                        scores.insert(
                            row,
                            sizes.adjust(products.extract(row) * sizes.scale, &rows[row], first + unit),
                        );
                    }
                }
                // The barriers in this reduction also keep the last block's weights until all are read.
                let new_max = team::reduce_each::<f32, R>(max(scores, row_max), Fold::Max, Team::Cube, plane);
                let (rescale_by, mut own) = ((row_max - new_max).exp(), (scores - new_max).exp());
                row_max = new_max;
                own_denominator.rescale(rescale_by);
                own_denominator.add(own);
                #[unroll]
                for row in 0..height {
                    own.insert(row, sizes.keep(own.extract(row), &rows[row], first + unit));
                }
                weights[unit] = own;
                sync_cube();
                #[unroll]
                for lane in 0..lanes {
                    let (high, low) = carry::<f32, R>(highs[lane] * rescale_by, lows[lane] * rescale_by);
                    highs[lane] = high;
                    lows[lane] = low;
                }
                block.add_values::<E, N, R>(&*sizes, v, &weights, across, &mut lows);
            }
        }

        let denominator = team::reduce_each::<f32, R>(own_denominator.value(), Fold::Sum, Team::Cube, plane);
        let mut factors = Vector::<f32, R>::new(1.0f32);
        #[unroll]
        for row in 0..height {
            let is_writer = unit == 0 && top + row <= bottom;
            if comptime!(!split) {
                let whole = sizes.denominator(&rows[row], row_max.extract(row), denominator.extract(row));
                factors.insert(row, sizes.normalizer(&rows[row], whole));
                if is_writer {
                    sizes.record(&rows[row], row_max.extract(row), whole);
                }
            } else if is_writer {
                let to = out.start(rows[row].query * splits + kv_split);
                out.set::<f32>(to, v.len, row_max.extract(row));
                out.set::<f32>(to, v.len + 1, denominator.extract(row));
            }
        }
        #[unroll]
        for round in 0..comptime!(lanes / SHARERS) {
            #[unroll]
            for own in 0..SHARERS {
                partial[own * PITCH + unit] = highs[round * SHARERS + own] + lows[round * SHARERS + own];
            }
            sync_cube();
            for at in range_stepped(unit, SHARERS * across, CUBE_UNITS) {
                let (own, vector) = (at % SHARERS, at / SHARERS);
                let (col, mut total) =
                    (vector * lanes + round * SHARERS + own, Vector::<f32, R>::new(0.0f32));
                for other in range_stepped(vector, CUBE_UNITS, across) {
                    total += partial[own * PITCH + other];
                }
                #[unroll]
                for row in 0..height {
                    if col < v.len && top + row <= bottom {
                        let to = out.start(rows[row].query * splits + kv_split);
                        out.set::<f32>(to, col, total.extract(row) * factors.extract(row));
                    }
                }
            }
            sync_cube();
        }
    }
}

/// A cube takes a row, and weighs its KV splits by their running maxes.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_kernel<E: Numeric>(
    partial: &View<f32>,
    out: &mut ViewMut<E>,
    sizes: &mut Sizes,
    splits: usize,
    #[define(E)] _elem: ElemType,
) {
    for row in range_stepped(CUBE_POS, sizes.key_heads * sizes.rows, CUBE_COUNT) {
        let (top, visible) = (partial.start(row), sizes.visible(row / sizes.rows, row % sizes.queries, row));
        let mut row_max = f32::min_value();
        for kv_split in 0..splits {
            row_max = max(row_max, partial.get::<f32>(top + kv_split * partial.pitch, out.len));
        }
        for col in range_stepped(UNIT_POS as usize, out.len, CUBE_UNITS) {
            let mut sum = 0.0f32;
            let mut denominator = 0.0f32;
            for kv_split in 0..splits {
                let start = top + kv_split * partial.pitch;
                let rescale_by = (partial.get::<f32>(start, out.len) - row_max).exp();
                sum = fma(partial.get::<f32>(start, col), rescale_by, sum);
                denominator = fma(partial.get::<f32>(start, out.len + 1), rescale_by, denominator);
            }
            denominator = sizes.denominator(&visible, row_max, denominator);
            out.set::<f32>(out.start(row), col, sum * sizes.normalizer(&visible, denominator));
            if col == 0 {
                sizes.record(&visible, row_max, denominator);
            }
        }
    }
}
