//! Loading blocks from tensor maps, and storing them.

use cubecl::{
    ir::{ElemType, FloatKind, IntKind, Scope, UIntKind},
    prelude::*,
    unexpanded,
};
use kiln_launch::{
    MmaInput, TileMap, TileMapMut,
    tensor_map::{TileMapExpand, TileMapMutExpand},
};

use super::{
    block::{Block, BlockExpand, Number},
    cut::{Cut, CutExpand},
    deferred::DeferredStore,
    emit::{Ix, Place, within},
    extent::{Extent, ExtentExpand, Shape},
    kernel::Kernel,
    lanes::{F32, Lanes, scatter},
    lowering::Point,
    node::{Load, Node, Op},
    source::Source,
    tiles::{Tiles, TilesExpand},
};
use crate::cpu::Cache;

/// The blocks of a [`TileMap`]. Elements past the tensor's edges are zero.
///
/// They come from the matrix of the tile at hand. A map of one matrix serves every tile.
#[allow(unused_variables, reason = "only the expansions run")]
pub trait MapBlocks {
    /// This team's tiles of the map's matrices.
    fn tiles(&self, cut: &Cut) -> Tiles {
        unexpanded!()
    }

    /// The block at `rows` and `cols`.
    fn load(&self, rows: Extent, cols: Extent) -> Block {
        unexpanded!()
    }

    /// That of matrix number `matrix`, or of that tap of an im2col map, whose rows are pixels.
    fn load_from(&self, matrix: usize, rows: Extent, cols: Extent) -> Block {
        unexpanded!()
    }

    /// The same as `f32` or as `i32`.
    fn load_as<T: Number>(&self, matrix: usize, rows: Extent, cols: Extent) -> Block<T> {
        unexpanded!()
    }

    /// These columns of the first row, such as those of a bias. They are broadcast to any number of rows.
    fn load_row(&self, cols: Extent) -> Block {
        unexpanded!()
    }
}

impl<E: Numeric> MapBlocks for TileMap<E> {}

/// [`MapBlocks`] while a kernel expands.
#[doc(hidden)]
pub trait MapBlocksExpand {
    fn __expand_tiles_method(&self, scope: &Scope, cut: &CutExpand) -> TilesExpand;

    fn __expand_load_method(
        &self,
        scope: &Scope,
        rows: ExtentExpand,
        cols: ExtentExpand,
    ) -> BlockExpand<f32> {
        self.__expand_load_from_method(scope, Kernel::get().matrix.get().expand(), rows, cols)
    }

    fn __expand_load_from_method(
        &self,
        scope: &Scope,
        matrix: NativeExpand<usize>,
        rows: ExtentExpand,
        cols: ExtentExpand,
    ) -> BlockExpand<f32> {
        self.__expand_load_as_method(scope, matrix, rows, cols)
    }

    fn __expand_load_as_method<T: Number>(
        &self,
        scope: &Scope,
        matrix: NativeExpand<usize>,
        rows: ExtentExpand,
        cols: ExtentExpand,
    ) -> BlockExpand<T>;

    fn __expand_load_row_method(&self, scope: &Scope, cols: ExtentExpand) -> BlockExpand<f32>;
}

/// The type that tensor cores would multiply values of `elem` as.
pub(super) fn tensor_core_input(elem: ElemType) -> Option<MmaInput> {
    match elem {
        ElemType::Float(FloatKind::F16) => Some(MmaInput::F16),
        ElemType::Float(FloatKind::BF16) => Some(MmaInput::BF16),
        ElemType::Int(IntKind::I8) => Some(MmaInput::I8),
        _ => None,
    }
}

fn load<E: Numeric, T: Number>(
    scope: &Scope,
    map: &TileMapExpand<E>,
    matrix: Ix,
    shape: Shape,
) -> BlockExpand<T> {
    let (stored, elem) = (E::elem_type(scope), T::elem_type(scope));
    let is_float = matches!(stored, ElemType::Float(_) | ElemType::UInt(UIntKind::U16));
    assert!(
        stored.size() <= 4 && (is_float == (elem == F32) || stored.size() == 1),
        "a block of {elem} cannot hold every {stored}; blocks are f32, or i32 from `load_as::<i32>`, so cast the tensor first"
    );
    let load = Load::new(Source::new(map, matrix), shape);
    // Tensor cores add bytes up as integers.
    let input = tensor_core_input(stored).filter(|_| is_float == (elem == F32));
    Node::new(Op::Load(load), shape, elem, input).into()
}

impl<E: Numeric> MapBlocksExpand for TileMapExpand<E> {
    fn __expand_tiles_method(&self, scope: &Scope, _: &CutExpand) -> TilesExpand {
        within(scope, || {
            let batch = self.shape.iter_cloned().take(self.form.rank.saturating_sub(2));
            let matrices = batch.fold(Ix::Known(1), |matrices, len| matrices * len);
            let lens = [self.__expand_rows_method(scope).into(), self.__expand_cols_method(scope).into()];
            TilesExpand { matrices, lens }
        })
    }

    fn __expand_load_as_method<T: Number>(
        &self,
        scope: &Scope,
        matrix: NativeExpand<usize>,
        rows: ExtentExpand,
        cols: ExtentExpand,
    ) -> BlockExpand<T> {
        let shape = Shape { rows: Some(rows), cols: Some(cols) };
        assert!(
            rows.size.is_some(),
            "only a block's columns can be a whole dimension; transpose the tensor on the host"
        );
        within(scope, || load(scope, self, matrix.into(), shape))
    }

    fn __expand_load_row_method(&self, scope: &Scope, cols: ExtentExpand) -> BlockExpand<f32> {
        within(scope, || {
            load(scope, self, Kernel::get().matrix.get(), Shape { rows: None, cols: Some(cols) })
        })
    }
}

/// Storing blocks to a [`TileMapMut`], in the matrix of the tile at hand. What lies past the extents or the tensor is dropped.
#[allow(unused_variables, reason = "only the expansions run")]
pub trait StoreBlocks {
    /// Writes `block`, which is broadcast, to `rows` and `cols`.
    fn store<T: Number>(&mut self, rows: Extent, cols: Extent, block: Block<T>) {
        unexpanded!()
    }

    /// The same in matrix number `matrix`.
    fn store_to<T: Number>(&mut self, matrix: usize, rows: Extent, cols: Extent, block: Block<T>) {
        unexpanded!()
    }

    /// Writes a block of one row to these columns of the first row.
    fn store_row<T: Number>(&mut self, cols: Extent, block: Block<T>) {
        unexpanded!()
    }
}

impl<E: Numeric> StoreBlocks for TileMapMut<E> {}

/// [`StoreBlocks`] while a kernel expands.
#[doc(hidden)]
pub trait StoreBlocksExpand {
    fn __expand_store_method<T: Number>(
        &mut self,
        scope: &Scope,
        rows: ExtentExpand,
        cols: ExtentExpand,
        block: BlockExpand<T>,
    ) {
        self.__expand_store_to_method(scope, Kernel::get().matrix.get().expand(), rows, cols, block);
    }

    fn __expand_store_to_method<T: Number>(
        &mut self,
        scope: &Scope,
        matrix: NativeExpand<usize>,
        rows: ExtentExpand,
        cols: ExtentExpand,
        block: BlockExpand<T>,
    );

    fn __expand_store_row_method<T: Number>(
        &mut self,
        scope: &Scope,
        cols: ExtentExpand,
        block: BlockExpand<T>,
    );
}

impl<E: Numeric> StoreBlocksExpand for TileMapMutExpand<E> {
    fn __expand_store_to_method<T: Number>(
        &mut self,
        scope: &Scope,
        matrix: NativeExpand<usize>,
        rows: ExtentExpand,
        cols: ExtentExpand,
        block: BlockExpand<T>,
    ) {
        within(scope, || {
            store(self, matrix.into(), Shape { rows: Some(rows), cols: Some(cols) }, block.node())
        });
    }

    fn __expand_store_row_method<T: Number>(
        &mut self,
        scope: &Scope,
        cols: ExtentExpand,
        block: BlockExpand<T>,
    ) {
        within(scope, || {
            store(self, Kernel::get().matrix.get(), Shape { rows: None, cols: Some(cols) }, block.node())
        });
    }
}

fn store<E: Numeric>(map: &TileMapExpand<E>, matrix: Ix, shape: Shape, node: &'static Node) {
    let (kernel, both) = (Kernel::get(), shape.broadcast(node.shape));
    assert!(
        both.is_as_full_as(shape),
        "`store_row` takes a block of one row; `transpose` a column, or use `store`"
    );
    let target = Load::new(Source::new(map, matrix), shape);
    let ([lines, along], bound) = (target.extents(both), target.source.memory.bound);
    assert!(
        along.grain.is_multiple_of(bound) && !(target.transposed && bound > 1),
        "this map is written in vectors of {bound}, which these extents may split; make it with `launch.map_mut`, or \
         `unaligned`, and give the cut `cols` that are a multiple of {bound}"
    );
    let (width, source, transposed) =
        (kernel.lowering.store_width(both).max(bound), target.source.clone(), target.transposed);
    let (find, is_plain) = (source.lines(), !transposed && source.is_dense() && bound == 1);
    let write = move |point: Point, values: Lanes| {
        let (line, col) = (lines.start + point.row, along.start + point.col);
        if point.is_inside && is_plain {
            source.prefetch(find(line + 1), col, width, Cache::Near);
            source.memory.store(find(line).start + col, values.convert(source.memory.elem));
        } else if transposed {
            scatter(values, lines.len - point.col, |lane, value| {
                source.store(
                    find(lines.start + point.col + lane),
                    along.start + point.row,
                    along.end(),
                    value,
                );
            });
        } else {
            source.store(find(line), col, along.end(), values);
        }
    };
    let reach = |node: &Node| node.targets.borrow_mut().extend(is_plain.then_some((target, both)));
    let can_wait =
        kernel.lowering.can_store_while_reducing() && kernel.first_loop.get().is_some() && is_plain;
    if can_wait && !both.is_bounded() && node.shape.is_as_full_as(both) && node.shape.lens() == both.lens() {
        reach(node);
        node.prepare(both);
        kernel.deferred.borrow_mut().push(DeferredStore {
            node,
            place: Place::here(),
            write: Box::new(write),
        });
    } else {
        let node = Node::new(Op::Same(node), both, node.elem, None);
        reach(node);
        kernel.lowering.cells(&[node], width, &mut |point, values| write(point, values[0]));
    }
}
