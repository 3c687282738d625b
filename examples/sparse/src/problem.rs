//! The matrix to solve with.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, bail, ensure};
use kiln::sparse::{
    Triplets,
    market::{self, Symmetry},
};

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
pub fn read(path: &Path) -> Result<(Triplets, Symmetry)> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let file = market::read(file).with_context(|| path.display().to_string())?;
    check(&file.matrix).with_context(|| path.display().to_string())?;
    Ok((file.matrix, file.symmetry))
}

fn check(Triplets { shape: [rows, cols], entries }: &Triplets) -> Result<()> {
    ensure!(rows == cols, "the matrix is {rows} by {cols}, but must be square");
    if let Some((row, col, value)) = entries.iter().find(|entry| !entry.2.is_finite()) {
        bail!("the entry in row {} and column {} is {value}", row + 1, col + 1);
    }
    // With fewer entries than rows, one of these is empty. So a header's size alone allocates nothing.
    let mut is_filled = vec![false; (entries.len() + 1).min(*rows)];
    for &(row, ..) in entries {
        is_filled.get_mut(row as usize).into_iter().for_each(|is_filled| *is_filled = true);
    }
    match is_filled.iter().position(|is_filled| !is_filled) {
        Some(row) => bail!("row {} has no entry, so there is no solution", row + 1),
        None => Ok(()),
    }
}
