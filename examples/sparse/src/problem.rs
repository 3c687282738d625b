//! The matrix to solve with.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, bail, ensure};
use kiln::sparse::{
    Triplets,
    market::{self, Symmetry},
};

use crate::{memory, options::Float};

/// The seven-point Laplacian on a cube of `side` points an edge, with zeros around it.
pub fn poisson(side: u32) -> (Triplets, Symmetry) {
    let (points, mut entries) = (side.pow(3), Vec::new());
    for point in 0..points {
        entries.push((point, point, 6.0));
        for step in [1, side, side * side].into_iter().filter(|step| point / step % side > 0) {
            entries.extend([(point, point - step, -1.0), (point - step, point, -1.0)]);
        }
    }
    (Triplets { shape: [points as usize; 2], entries }, Symmetry::Symmetric)
}

/// A file's matrix, unless it plainly has no solution.
pub fn read(path: &Path, dtype: Float) -> Result<(Triplets, Symmetry)> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let file = market::read(file).with_context(|| path.display().to_string())?;
    let (name, rows, entries) = (path.display(), file.matrix.shape[0], file.matrix.entries.len());
    memory::on_exhaustion(format!("{name}: out of memory for a matrix of {rows} rows and {entries} entries"));
    check(&file.matrix, dtype).with_context(|| path.display().to_string())?;
    Ok((file.matrix, file.symmetry))
}

fn check(Triplets { shape: [rows, cols], entries }: &Triplets, dtype: Float) -> Result<()> {
    ensure!(rows == cols, "the matrix is {rows} by {cols}, but must be square");
    if let Some((row, col, value)) = entries.iter().find(|entry| !entry.2.is_finite()) {
        bail!("the entry in row {} and column {} is {value}", row + 1, col + 1);
    }
    // With fewer entries than rows, one of these is empty. So a header's size alone allocates nothing.
    let mut largest = vec![None::<f64>; (entries.len() + 1).min(*rows)];
    for &(row, _, value) in entries {
        if let Some(largest) = largest.get_mut(row as usize) {
            *largest = Some(value.abs().max(largest.unwrap_or(0.0)));
        }
    }
    // Rounded to subnormal numbers, a row would be that of another matrix.
    let least = if let Float::F32 = dtype { f32::MIN_POSITIVE.into() } else { 0.0 };
    for (row, largest) in (1usize..).zip(largest) {
        let largest = largest.with_context(|| format!("row {row} has no entry, so there is no solution"))?;
        ensure!(largest > 0.0, "row {row} holds only zeros, so there is no solution");
        ensure!(
            largest >= least,
            "f32 cannot hold row {row}, whose largest entry is {largest:e}; try --dtype f64"
        );
    }
    Ok(())
}
