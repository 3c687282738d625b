//! The gradients of the tensors that attention's expressions read.
//!
//! For each lookup and each score of a band, the backward kernel writes a term and the number of the element that it belongs to.
//! A scatter adds them up, so the order is always the same.

use cubecl::prelude::*;
use kiln_array::{Map, Reduce, Reduction, ScatterAdd};
use kiln_launch::{Check, DType, Launch, Result, Tensor, ViewMut};
use kiln_tile::expr::{Expr, Formula, Indexed, Values};

use crate::attention::Attention;

pub(super) const NAMES: [&str; 4] = ["grad_0", "grad_1", "grad_2", "grad_3"];

/// The results of a backward formula before those of its lookups: the new score, and its slope in the old.
pub(crate) const FIRST_LOOKUP: usize = 2;

/// A tensor whose gradient is wanted.
pub(super) struct Learned {
    /// Its gradient so far.
    pub acc: Tensor,
    lookups: usize,
}

/// The expressions and their slopes, with the number of lookups in each of `learned`. Each lookup has two results: the new
/// score's slope in it, and the number of its element.
pub(crate) fn formula(forward: &Attention, learned: &[Tensor]) -> Result<Option<(Formula, Vec<usize>)>> {
    let Some(mods) = &forward.mods else { return Ok(None) };
    let old = Expr::product();
    let new = mods.of(&old)?;
    let (mut roots, mut counts) = (vec![new.clone(), new.slope(&old)], Vec::new());
    for tensor in learned {
        let (lookups, last) = (new.lookups(tensor), tensor.numel() as i64 - 1);
        counts.push(lookups.len());
        roots.extend(
            lookups.iter().flat_map(|(lookup, place)| [new.slope(lookup), place.minimum(last).maximum(0)]),
        );
    }
    Ok(Some((Formula::new(&roots), counts)))
}

pub(super) fn check(check: Check, forward: &Attention, learned: &[Tensor]) -> Result<()> {
    check.limit(learned.len(), NAMES.len(), || "the number of learned tensors".into())?;
    let (formula, counts) = formula(forward, learned)?.unzip();
    for (at, tensor) in learned.iter().enumerate() {
        check.argument(
            tensor.dtype().is_float() && counts.as_ref().is_some_and(|counts| counts[at] > 0),
            || format!("learned tensor {at} must hold floats, and be the same view that an expression reads"),
        )?;
    }
    formula.map_or(Ok(()), |formula| formula.check_size(check))
}

/// The formula, and a gradient of zeros for each of `learned`.
pub(super) fn start(
    launch: &mut Launch,
    forward: &Attention,
    learned: &[Tensor],
) -> Result<(Option<Formula>, Vec<Learned>)> {
    let (formula, counts) = formula(forward, learned)?.unzip();
    let zeros = |(tensor, lookups): (&Tensor, usize)| {
        Ok(Learned { acc: launch.run(&Map::new(0).shape(tensor.shape()), &[])?, lookups })
    };
    Ok((formula, learned.iter().zip(counts.into_iter().flatten()).map(zeros).collect::<Result<_>>()?))
}

/// Room for the terms of a band and for their places, as [rows, lookups, keys], if there are any.
pub(super) fn terms(
    launch: &mut Launch,
    learned: &[Learned],
    [rows, keys]: [usize; 2],
) -> Result<Option<[Tensor; 2]>> {
    let shape = [rows, learned.iter().map(|learned| learned.lookups).sum(), keys];
    Ok(match learned {
        [] => None,
        _ => Some([launch.temporary(&shape, DType::F32)?, launch.temporary(&shape, DType::I32)?]),
    })
}

/// Where the backward kernel writes them.
#[derive(CubeType, CubeLaunch)]
pub struct Terms {
    values: ViewMut<f32>,
    places: ViewMut<i32>,
    #[cube(comptime)]
    lookups: usize,
}

pub(super) fn argument(launch: &Launch, terms: &Option<[Tensor; 2]>) -> Result<ComptimeOptionArgs<Terms>> {
    let argument = |[values, places]: &[Tensor; 2]| {
        Ok(TermsLaunch::new(launch.rows_mut(values)?, launch.rows_mut(places)?, values.shape()[1]))
    };
    Ok(terms.as_ref().map(argument).transpose()?.into())
}

#[cube]
impl Terms {
    /// Writes those of `row` from `col` on. `grad` is the gradient of the new scores.
    pub fn store<N: Size>(
        &mut self,
        formula: &Indexed,
        values: &Values<N>,
        grad: Vector<f32, N>,
        row: usize,
        col: usize,
    ) {
        #[unroll]
        for at in 0..comptime!(self.lookups) {
            let (root, line) = (comptime!(FIRST_LOOKUP + 2 * at), row * self.lookups + at);
            let (to, places_to) = (self.values.start(line), self.places.start(line));
            self.values.store::<f32, N>(to, col, chained::<N>(grad, formula.result::<N>(values, root)));
            self.places.store::<i32, N>(
                places_to,
                col,
                formula.whole_result::<N>(values, comptime!(root + 1)),
            );
        }
    }
}

/// `grad * slope`, but zero where `grad` is. At a hidden key the slope may be anything.
#[cube]
pub fn chained<N: Size>(grad: Vector<f32, N>, slope: Vector<f32, N>) -> Vector<f32, N> {
    let zeros = Vector::new(0.0f32);
    select_many(
        (Vector::<u32, N>::reinterpret(grad) << Vector::new(1u32)).equal(&Vector::new(0u32)),
        zeros,
        grad * slope,
    )
}

/// Adds the terms of a band of `height` queries to the gradients.
pub(super) fn add(
    launch: &mut Launch,
    learned: &[Learned],
    terms: &Option<[Tensor; 2]>,
    height: usize,
) -> Result<()> {
    let Some(terms) = terms else { return Ok(()) };
    let (rows, keys) = (terms[0].shape()[0], terms[0].shape()[2]);
    let sums = learned.iter().flat_map(|learned| std::iter::repeat_n(&learned.acc, learned.lookups));
    for (at, acc) in sums.enumerate() {
        // A line is added up by one worker, into sums of its own. Those take no more room than the terms.
        let lines =
            [rows, rows / height].into_iter().find(|lines| lines * acc.numel() <= rows * keys).unwrap_or(1);
        launch.scope(|launch| {
            let [values, places] = terms.each_ref().map(|all| {
                kiln_array::Cast::dense(launch, &all.slice(1, at..at + 1)?, all.dtype())?
                    .reshape([lines, rows * keys / lines])
            });
            let zeros = launch.run(&Map::new(0).shape([lines, acc.numel()]), &[])?;
            let parts = launch.run(&ScatterAdd::new(&zeros, 1, &places?, &values?), &[&zeros])?;
            let sum = launch.run(&Reduce::new(Reduction::Sum, &parts, [0]), &[])?.reshape(acc.shape())?;
            launch.run(&Map::new(Expr::from(acc) + sum), &[acc]).map(drop)
        })?;
    }
    Ok(())
}
