//! The expressions by which users change and hide scores.

use kiln_launch::{Args, Check, MAX_NARROW, Result};
use kiln_tile::expr::{Expr, Formula};

use super::Attention;

/// The numbers of the coordinates, in the order of [`ScoreIndices`].
pub(super) const BATCH: usize = 0;
pub(super) const HEAD: usize = 1;
pub(super) const KEY: usize = 3;

/// The indices of a score, for [`Attention::score_mod`] and [`Attention::mask_mod`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ScoreIndices<'a> {
    /// The sequence in the batch.
    pub batch: &'a Expr,
    /// The head of `q`.
    pub head: &'a Expr,
    /// The row of `q`.
    pub query: &'a Expr,
    /// The row of `k`.
    pub key: &'a Expr,
    /// The query's own key: `query`, plus the number of keys, less the number of queries. With it, a step against a cache
    /// gives what the whole sequence does.
    pub position: &'a Expr,
}

fn with_indices<T>(build: impl FnOnce(ScoreIndices) -> T) -> T {
    let [batch, head, query, key, position] = &[0, 1, 2, 3, 4].map(Expr::coordinate);
    build(ScoreIndices { batch, head, query, key, position })
}

/// An attention's expressions.
#[derive(Clone, Debug)]
pub(super) struct Mods {
    score: Expr,
    mask: Option<Expr>,
    /// Both as one: the new score, or minus infinity.
    pub formula: Formula,
}

impl Mods {
    fn new(score: Expr, mask: Option<Expr>) -> Self {
        Self { formula: Formula::new([&hidden(mask.as_ref(), &score)]), score, mask }
    }

    /// `shape` is that of all the scores.
    pub fn check(&self, check: Check, shape: [usize; 4]) -> Result<()> {
        let queries = shape[..3].iter().product();
        check.limit(queries, MAX_NARROW, || format!("an expression for {queries} queries"))?;
        self.formula.check_indexed(check, shape)?;
        self.mask.as_ref().map_or(Ok(()), |mask| Formula::new([mask]).check_leaves(check, false, false))
    }

    /// The new value of `score`, as kernels take it.
    pub fn of(&self, score: &Expr) -> Result<Expr> {
        hidden(self.mask.as_ref(), &self.score).looked_up(score)
    }

    /// Zero or minus infinity, if there is a mask.
    pub fn mask_alone(&self) -> Result<Option<Expr>> {
        self.mask.as_ref().map(|mask| hidden(Some(mask), &0.0.into()).looked_up(&Expr::product())).transpose()
    }

    pub fn has_mask(&self) -> bool {
        self.mask.is_some()
    }

    /// From the postfix texts `score_mod` and `mask_mod`, whose words are `score` and the fields of [`ScoreIndices`].
    pub fn from_args(args: &mut Args) -> Result<Option<Self>> {
        let mut read = |name| {
            let Some(text) = args.optional_attr::<String>(name)? else { return Ok(None) };
            with_indices(|ScoreIndices { batch, head, query, key, position }| {
                let score = &Expr::product();
                let names = [
                    ("score", score),
                    ("batch", batch),
                    ("head", head),
                    ("query", query),
                    ("key", key),
                    ("position", position),
                ];
                Expr::from_postfix_with(&text, args, &names).map(Some)
            })
        };
        let (score, mask) = (read("score_mod")?, read("mask_mod")?);
        Ok((score.is_some() || mask.is_some()).then(|| Self::new(score.unwrap_or_else(Expr::product), mask)))
    }
}

fn hidden(mask: Option<&Expr>, score: &Expr) -> Expr {
    mask.map_or(score.clone(), |mask| mask.select(score, f64::NEG_INFINITY))
}

impl Attention {
    fn parts(&mut self) -> (Expr, Option<Expr>) {
        self.mods.take().map_or((Expr::product(), None), |mods| (mods.score, mods.mask))
    }

    /// Replaces each score by an expression of it and of its indices. The score has been scaled and capped, and a float
    /// [`mask`](Self::mask) is added afterwards. Minus infinity hides a key. A second call changes the result of the first.
    ///
    /// The expression may read tensors of floats, `i32`, `i8` or bools: by [`Expr::lookup`], or as they are if they broadcast to
    /// [batch, heads, queries, keys]. A lookup outside its tensor is an error when the result is read, unless the key is hidden or
    /// a `select` takes the other side. Whole numbers are `i32`, and become `f32` where they meet a float or are divided.
    pub fn score_mod(mut self, change: impl FnOnce(Expr, ScoreIndices) -> Expr) -> Self {
        let (score, mask) = self.parts();
        Self { mods: Some(Mods::new(with_indices(|at| change(score, at)), mask)), ..self }
    }

    /// Hides the keys where an expression of the indices is zero. `*` is "and", and `maximum` is "or". It reads tensors as
    /// [`score_mod`](Self::score_mod) does, and a second call hides more. The forward pass skips blocks that are wholly hidden.
    pub fn mask_mod(mut self, is_seen: impl FnOnce(ScoreIndices) -> Expr) -> Self {
        let ((score, before), mask) = (self.parts(), with_indices(is_seen));
        let mask = before.map_or(mask.clone(), |before| before.select(&mask, 0));
        Self { mods: Some(Mods::new(score, Some(mask))), ..self }
    }
}
