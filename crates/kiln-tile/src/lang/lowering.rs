//! What a kind of hardware must do for blocks.

use cubecl::ir::ElemType;

use super::{
    decode::Decoder,
    emit::{Cond, Ix},
    extent::Shape,
    lanes::Lanes,
    memory::Memory,
    node::{Load, Node},
    variable::Variable,
};
use crate::math::Fold;

/// A block that has been computed: where it starts, in a core's workspace or in each unit's registers.
#[derive(Clone, Copy)]
pub(super) struct Storage {
    pub memory: Memory,
    pub start: Ix,
    pub shape: Shape,
    pub elem: ElemType,
}

/// Neighbouring elements of a block, counted from its corner.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub row: Ix,
    pub col: Ix,
    pub width: usize,
    /// Whether the elements run down a column. They do only in a block of one column.
    pub down: bool,
    /// Whether they are known to lie inside the block, and within the [reach](Node::reach) of its loads.
    pub is_inside: bool,
    /// On a GPU, which of the unit's own rows and vectors they are.
    pub slot: [usize; 2],
}

impl Point {
    /// `width` elements of `row`.
    pub fn new(row: Ix, col: Ix, width: usize) -> Self {
        Self { row, col, width, down: false, is_inside: false, slot: [0; 2] }
    }

    /// The same in a block of `shape`, which may be broadcast.
    pub fn on(self, shape: Shape) -> Self {
        let (has_rows, has_cols) = (shape.rows.is_some(), shape.cols.is_some());
        Self {
            row: if has_rows { self.row } else { Ix::ZERO },
            col: if has_cols { self.col } else { Ix::ZERO },
            width: if [has_cols, has_rows][usize::from(self.down)] { self.width } else { 1 },
            slot: [self.slot[0] * usize::from(has_rows), self.slot[1] * usize::from(has_cols)],
            ..self
        }
    }
}

pub(super) trait Lowering {
    /// This team's share of `count` tasks.
    fn tasks(&self, count: Ix, emit: &mut dyn FnMut(Ix));

    /// The rows and columns of the tiles of `matrices` matrices, which are at most `most`.
    fn tile(&self, _matrices: Ix, _lens: [Ix; 2], most: [usize; 2]) -> [(Ix, usize); 2] {
        most.map(|most| (most.into(), most))
    }

    /// The row and the column of tile `number`, among those of a matrix.
    fn place(&self, number: Ix, down: Ix, _across: Ix) -> [Ix; 2] {
        [number % down, number / down]
    }

    /// The steps between two carries of a long sum.
    fn carry_period(&self, depth: usize) -> usize;

    /// Room for a block with unspecified contents. `shape` is bounded.
    fn allocate(&self, shape: Shape, elem: ElemType) -> Storage;

    /// Emits `visit` for each point of `shape` that this unit has. It may take in some past the edges.
    fn sweep(&self, shape: Shape, visit: &mut dyn FnMut(Point));

    fn read(&self, storage: Storage, point: Point) -> Lanes;

    fn write(&self, storage: Storage, point: Point, values: Lanes);

    fn exp(&self, x: Lanes) -> Lanes;

    fn fast_exp(&self, x: Lanes) -> Lanes {
        self.exp(x)
    }

    /// The block that `decoder` gives.
    fn decode(&self, decoder: &mut Decoder) -> &'static Node;

    /// The elements at `point` of what [`decode`](Self::decode) has left where the team shares it.
    fn read_staged(&self, _node: &Node, _point: Point) -> Lanes {
        unreachable!("this lowering stages nothing")
    }

    /// Gets ready for a sweep to read `node`, which is `load`.
    fn prepare_load(&self, node: &'static Node, load: &Load);

    /// Its elements at `point`, as they are stored.
    fn read_load(&self, node: &Node, load: &Load, point: Point) -> Lanes {
        load.direct(node.shape, point)
    }

    /// Computes `node` into `to`, if there is a better way than a sweep.
    fn fill(&self, _to: Storage, _node: &'static Node) -> bool {
        false
    }

    /// Folds each row of each of `nodes`, which have one shape, into its storage. `visit` gets the values of the first
    /// on the way.
    fn reduce(&self, nodes: &[(&'static Node, Storage)], fold: Fold, visit: &dyn Fn(Point, Lanes));

    fn transpose(&self, to: Storage, from: Storage);

    /// Sets `to` to the product, or adds that to it. If it is the storage of a `variable`, the sum may be left pending there.
    fn dot(&self, to: Storage, operands: [&'static Node; 2], adds: bool, variable: Option<&'static Variable>);

    /// Emits `visit` once for the whole team, in a loop over the vectors of `width` of `nodes` that start inside them.
    fn cells(&self, nodes: &[&'static Node], width: usize, visit: &mut dyn FnMut(Point, &[Lanes]));

    /// The width of the vectors in which `shape` is best stored.
    fn store_width(&self, shape: Shape) -> usize;

    /// Whether a reduction over whole rows visits the same points as their store does.
    fn can_store_while_reducing(&self) -> bool {
        false
    }

    /// Whether `holds` does in any unit of the team.
    fn any(&self, holds: Cond) -> Cond;
}
