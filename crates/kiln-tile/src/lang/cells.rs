//! The way from blocks to their elements and back, for what the operations on blocks cannot say.

use std::marker::PhantomData;

use cubecl::{ir::Scope, prelude::*, unexpanded};

use super::{
    block::{Block, BlockExpand, Number},
    emit::{Ix, scope, within},
    extent::Shape,
    kernel::Kernel,
    lanes::{Lanes, gather},
    node::{Node, Op},
};

/// Neighbouring elements of a row of one or two blocks. Lanes past the block's edge are unspecified.
#[derive(CubeType, Clone, Copy)]
pub struct Cell<T: Number, N: Size> {
    /// The row's index in the tensor.
    pub row: usize,
    /// The index of the first lane's column.
    pub col: usize,
    /// The elements.
    pub values: Vector<T, N>,
    /// Those of the second block, or else the same.
    pub others: Vector<T, N>,
}

/// This unit's share of a block's [`Cell`]s. The loop's body is compiled once, and must use no block.
pub struct Cells<T, N>(PhantomData<(T, N)>);

/// [`Cells`] while a kernel expands.
pub struct CellsExpand<T, N>(Vec<&'static Node>, PhantomData<(T, N)>);

impl<T, N> Clone for CellsExpand<T, N> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

opaque_type!([T: Number, N: Size] Cells<T, N> => CellsExpand<T, N>);

impl<T, N> IntoMut for CellsExpand<T, N> {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

impl<T: Number, N: Size> Iterator for Cells<T, N> {
    type Item = Cell<T, N>;

    fn next(&mut self) -> Option<Cell<T, N>> {
        unexpanded!()
    }
}

/// The indices in the tensor of a block's element.
fn indices(shape: Shape, row: Ix, col: Ix) -> [NativeExpand<usize>; 2] {
    [(shape.rows, row), (shape.cols, col)]
        .map(|(extent, at)| extent.map_or(at, |extent| extent.start + at).expand())
}

impl<T: Number, N: Size> Iterable for CellsExpand<T, N> {
    type Item = CellExpand<T, N>;

    fn expand(self, outer: &Scope, body: &mut dyn FnMut(&Scope, Self::Item)) {
        within(outer, || {
            let (shape, width) = (self.0[0].shape, N::__expand_value(outer));
            assert!(
                shape.cols.is_some() || width == 1,
                "the cells of a column have one lane; use `cells::<Const<1>>()`"
            );
            Kernel::get().lowering.cells(&self.0, width, &mut |point, values| {
                let [row, col] = indices(shape, point.row, point.col);
                let [values, others] = [values[0], values[values.len() - 1]].map(|lanes| lanes.value.into());
                body(scope(), CellExpand { row, col, values, others });
            });
        });
    }

    fn expand_unroll(self, scope: &Scope, body: &mut dyn FnMut(&Scope, Self::Item)) {
        self.expand(scope, body);
    }
}

#[allow(unused_variables, reason = "only the expansions run")]
impl<T: Number> Block<T> {
    /// Its elements in vectors of `N`, a power of two, for an epilogue that writes through views.
    pub fn cells<N: Size>(self) -> Cells<T, N> {
        unexpanded!()
    }

    /// The same, beside those of `other`.
    pub fn cells_with<N: Size>(self, other: Self) -> Cells<T, N> {
        unexpanded!()
    }

    /// What `function` gives for each element, its row's index and its column's. It is called only inside the edges, and must
    /// use no block. On a GPU several units may call it for one element.
    pub fn map<U: Number>(self, function: impl FnMut(T, usize, usize) -> U) -> Block<U> {
        unexpanded!()
    }
}

#[doc(hidden)]
impl<T: Number> BlockExpand<T> {
    pub fn __expand_cells_method<N: Size>(self, scope: &Scope) -> CellsExpand<T, N> {
        within(scope, || CellsExpand(vec![self.node()], PhantomData))
    }

    pub fn __expand_cells_with_method<N: Size>(self, scope: &Scope, other: Self) -> CellsExpand<T, N> {
        within(scope, || {
            let nodes = [self.node(), other.node()];
            let shape = nodes[0].shape.broadcast(nodes[1].shape);
            CellsExpand(
                nodes.map(|node| Node::new(Op::Same(node), shape, node.elem, None)).into(),
                PhantomData,
            )
        })
    }

    pub fn __expand_map_method<U: Number>(
        self,
        outer: &Scope,
        mut function: impl FnMut(
            &Scope,
            NativeExpand<T>,
            NativeExpand<usize>,
            NativeExpand<usize>,
        ) -> NativeExpand<U>,
    ) -> BlockExpand<U> {
        within(outer, || {
            let (lowering, node, elem) = (&Kernel::get().lowering, self.node(), U::elem_type(outer));
            node.shape.sizes("a block that is mapped");
            let (storage, [rows, cols]) = (lowering.allocate(node.shape, elem), node.shape.lens());
            node.prepare(node.shape);
            lowering.sweep(node.shape, &mut |point| {
                let values = node.at(point).spilled();
                let count = match point.down {
                    true => rows.saturating_sub(point.row),
                    false => point.row.lt(rows).select(cols.saturating_sub(point.col), 0),
                };
                let results = gather(elem, point.width, count, |lane| {
                    let [row, col] = match point.down {
                        true => indices(node.shape, point.row + lane, point.col),
                        false => indices(node.shape, point.row, point.col + lane),
                    };
                    Lanes::scalar(function(scope(), values(lane).value.into(), row, col))
                });
                lowering.write(storage, point, results);
            });
            Node::stored(storage).into()
        })
    }
}
