//! Blocks that a kernel's own code unpacks, such as quantized weights.

use cubecl::{
    ir::{ElemType, Scope},
    prelude::*,
    unexpanded,
};

use super::{
    block::{Block, BlockExpand},
    emit::{Ix, scope, within},
    extent::{Extent, ExtentExpand, Shape},
    kernel::Kernel,
    lanes::Lanes,
};

/// The row and the column, in the tensor, at which a run starts.
type Start = [Ix; 2];
type Unpack<'a> = &'a mut dyn FnMut(&[Lanes], Start) -> Vec<Lanes>;

/// The arguments of [`Block::decode`], for a lowering.
pub(super) struct Decoder<'a> {
    pub extents: [ExtentExpand; 2],
    /// What the values are rounded to.
    pub elem: ElemType,
    pub run: usize,
    pub fetch: &'a mut dyn FnMut(Start) -> Vec<Lanes>,
    pub unpack: Unpack<'a>,
}

impl Decoder<'_> {
    pub fn shape(&self) -> Shape {
        Shape { rows: Some(self.extents[0]), cols: Some(self.extents[1]) }
    }
}

#[allow(unused_variables, reason = "only the expansion runs")]
impl Block {
    /// Operand B of a `dot`, from packed words. Each column is made of runs of `run` rows. Given the row and the column at which
    /// one starts, `fetch` reads its words, and `unpack` makes its values of those. They are rounded to the float type `E`.
    ///
    /// A run that starts inside the edges counts whole, and the others are zero. Neither function may use a block. On a GPU
    /// `fetch` runs a step ahead, so from step to step its words must depend on its arguments alone.
    pub fn decode<E: Numeric>(
        rows: Extent,
        cols: Extent,
        run: usize,
        fetch: impl FnMut(usize, usize) -> Sequence<u32>,
        unpack: impl FnMut(Sequence<u32>, usize, usize) -> Sequence<f32>,
    ) -> Self {
        unexpanded!()
    }

    #[doc(hidden)]
    pub fn __expand_decode<E: Numeric>(
        outer: &Scope,
        rows: ExtentExpand,
        cols: ExtentExpand,
        run: usize,
        mut fetch: impl FnMut(&Scope, NativeExpand<usize>, NativeExpand<usize>) -> SequenceExpand<u32>,
        mut unpack: impl FnMut(
            &Scope,
            SequenceExpand<u32>,
            NativeExpand<usize>,
            NativeExpand<usize>,
        ) -> SequenceExpand<f32>,
    ) -> BlockExpand<f32> {
        let mut fetch = |[row, col]: Start| {
            fetch(scope(), row.expand(), col.expand()).iter_cloned().map(Lanes::scalar).collect()
        };
        let mut unpack = |words: &[Lanes], [row, col]: Start| {
            let mut list = Sequence::<u32>::__expand_new(scope());
            words.iter().for_each(|word| list.__expand_push_method(scope(), word.value.into()));
            let values: Vec<_> =
                unpack(scope(), list, row.expand(), col.expand()).iter_cloned().map(Lanes::scalar).collect();
            assert!(values.len() == run, "`unpack` gives {} values for a run of {run}", values.len());
            values
        };
        within(outer, || {
            let (extents, elem) = ([rows, cols], E::elem_type(outer));
            let mut decoder = Decoder { extents, elem, run, fetch: &mut fetch, unpack: &mut unpack };
            let [size, _] = decoder.shape().sizes("a decoded block");
            assert!(
                size.is_multiple_of(run),
                "a block of {size} rows is no whole runs of {run}; change the cut's `depth`"
            );
            Kernel::get().lowering.decode(&mut decoder).into()
        })
    }
}
