//! Attention's expressions inside its kernels.

use cubecl::prelude::*;
use kiln_launch::IndexFault;
use kiln_tile::{
    expr::{Indexed, Values},
    math::{Fold, counting, fold_lanes},
};

use super::{
    mask::{Sizes, SizesExpand, VisibleKeys, biased, is_hidden},
    mods::KEY,
};

/// The expressions, whose first result is the new score.
#[derive(CubeType, CubeLaunch)]
pub struct Modifier {
    pub formula: Indexed,
    fault: IndexFault,
}

/// The sets of coordinates that differ among neighbouring keys, and among the rows of a key head.
pub const ALONG_KEYS: u8 = 1 << KEY;
pub const ALONG_ROWS: u8 = 0b10110;

#[cube]
impl Sizes {
    /// The coordinates of the scores of the queries with these numbers, which are of one key head. The keys are zero.
    pub fn coordinates<N: Size>(&self, numbers: Vector<u32, N>, shift: i32) -> Sequence<Vector<i32, N>> {
        let (queries, heads) = (Vector::new(self.queries as u32), Vector::new(self.heads as u32));
        let (head, query) = (numbers / queries, Vector::<i32, N>::cast_from(numbers % queries));
        let mut coordinates = Sequence::<Vector<i32, N>>::new();
        coordinates.push(Vector::cast_from(head / heads));
        coordinates.push(Vector::cast_from(head % heads));
        coordinates.push(query);
        coordinates.push(Vector::new(0i32));
        coordinates.push(query + Vector::new(shift));
        coordinates
    }

    /// What the expressions can know before they have the keys. The set `varying` of `coordinates` differs among the lanes.
    pub fn prepare<N: Size>(
        &self,
        coordinates: &Sequence<Vector<i32, N>>,
        #[comptime] varying: u8,
    ) -> Values<N> {
        #[comptime]
        match &self.mods {
            ComptimeOption::Some(mods) => mods.formula.evaluate::<N>(
                &Values::<N>::none(),
                coordinates,
                Vector::new(0.0f32),
                varying,
                ALONG_KEYS,
            ),
            ComptimeOption::None => Values::<N>::none(),
        }
    }

    /// The rest, for capped `scores` of `keys`.
    pub fn evaluate<N: Size>(
        &self,
        prepared: &Values<N>,
        coordinates: &Sequence<Vector<i32, N>>,
        keys: Vector<u32, N>,
        scores: Vector<f32, N>,
        #[comptime] varying: u8,
    ) -> Values<N> {
        let mut all = Sequence::<Vector<i32, N>>::new();
        #[unroll]
        for at in 0..coordinates.len() {
            all.push(if comptime!(at == KEY) { Vector::cast_from(keys) } else { coordinates[at] });
        }
        #[comptime]
        match &self.mods {
            ComptimeOption::Some(mods) => mods.formula.evaluate::<N>(prepared, &all, scores, varying, 0u8),
            ComptimeOption::None => Values::<N>::none(),
        }
    }

    /// The same for one query's keys from `key` on.
    pub fn evaluate_row<N: Size>(
        &self,
        visible: &VisibleKeys,
        key: usize,
        scores: Vector<f32, N>,
    ) -> Values<N> {
        let own = self.coordinates::<Const<1>>(Vector::new(visible.query as u32), visible.shift);
        let mut coordinates = Sequence::<Vector<i32, N>>::new();
        #[unroll]
        for at in 0..own.len() {
            coordinates.push(Vector::new(own[at].extract(0usize)));
        }
        self.evaluate::<N>(&Values::<N>::none(), &coordinates, counting::<N>(key), scores, ALONG_KEYS)
    }

    /// What the expressions make of capped `scores`, plus `bias`. It reports a lookup that strays for a key that `counts` and
    /// is not hidden.
    pub fn modified<N: Size>(
        &mut self,
        values: &Values<N>,
        scores: Vector<f32, N>,
        bias: Vector<f32, N>,
        counts: Vector<bool, N>,
    ) -> Vector<f32, N> {
        let mut result = scores;
        #[comptime]
        if let ComptimeOption::Some(mods) = &mut self.mods {
            let none = Vector::<u32, N>::new(0u32);
            let strays = select_many(
                is_hidden::<N>(bias),
                none,
                select_many(counts, mods.formula.strays::<N>(values), none),
            );
            let stray = fold_lanes::<u32, N>(strays, Fold::Max);
            if stray != 0 {
                mods.fault.raise(stray as usize - 1);
            }
            result = mods.formula.result::<N>(values, 0usize);
        }
        biased::<N>(result, bias)
    }
}
