//! The launches of each variant.

use kiln_launch::{Launch, Result, Tensor, launch};
use kiln_tile::spread::Spread;

use super::{
    Problem, Spmm,
    merge::{SumsLaunch, cubes_kernel, mend_kernel, vector_kernel, walk_kernel},
    plans::Split,
    rows::{planes_kernel, units_kernel},
};
use crate::dense::with_whole_rows;

/// Queues a product that has entries. `out` is its result as matrices.
pub(super) fn multiply(
    op: &Spmm,
    launch: &mut Launch,
    problem: &Problem,
    split: Split,
    out: &Tensor,
) -> Result<()> {
    let (&Problem { ref pattern, width, dtype, .. }, matrices, lanes) =
        (problem, problem.matrices(), launch.lanes());
    let (columns, x) = (lanes.min(width), &with_whole_rows(launch, &op.matrices()?)?);
    let elems = [launch.elem(x)?, launch.device().storage_type(dtype.arithmetic())?, launch.elem(out)?];
    let result = launch.matrices_mut(out)?;
    // SAFETY: the pattern is checked and frozen, and its rows and columns are those of `out` and `x`. An order holds
    // only places among the values. `edges` has two rows for each tile.
    unsafe {
        if split == Split::Units {
            launch!(
                launch,
                units_kernel::launch_unchecked,
                columns,
                op.factors(launch, problem, x)?,
                result,
                elems
            );
            return Ok(());
        } else if split == Split::Planes {
            launch!(launch, planes_kernel::launch_unchecked, op.factors(launch, problem, x)?, result, elems);
            return Ok(());
        }
        let tiles = matrices * pattern.tile_count();
        let edges = launch.temporary(&[2 * tiles, width], dtype.arithmetic())?;
        let (sums, edges) = ((result.clone(), launch.rows_mut(&edges)?), launch.rows(&edges));
        match (split, width) {
            (Split::Merge, 1) => {
                let (factors, sums) = (op.factors(launch, problem, x)?, SumsLaunch::new(sums.0, sums.1));
                launch!(launch, cubes_kernel::launch_unchecked, factors, sums, elems);
            }
            (_, 1) => {
                let (factors, sums) = (op.factors(launch, problem, x)?, SumsLaunch::new(sums.0, sums.1));
                launch!(
                    launch,
                    vector_kernel::launch_unchecked,
                    factors,
                    sums,
                    split == Split::Streamed,
                    elems
                );
            }
            _ => {
                let spread = if split == Split::Cores { Spread::Cores } else { Spread::Units };
                let (factors, sums) = (op.factors(launch, problem, x)?, SumsLaunch::new(sums.0, sums.1));
                launch!(launch, walk_kernel::launch_unchecked, columns, factors, sums, spread, elems);
            }
        }
        let spread = Spread::tasks(launch, tiles * width.div_ceil(columns), tiles * width, columns)?;
        let (places, elems) = (pattern.places(launch), [elems[1], elems[2]]);
        launch!(
            launch,
            mend_kernel::launch_unchecked,
            columns,
            places,
            edges,
            result,
            matrices,
            spread,
            elems
        );
    }
    Ok(())
}
