//! Blocks as a graph of operations, and their evaluation.
//!
//! An operation emits no code. A store, an assignment, a reduction or a `dot` sweeps over its operand's points and
//! evaluates the whole expression at each, so elementwise steps are fused. What cannot be evaluated so is *forced*: it
//! gets storage, and is computed at the place where it was written. That lifts it out of any loop that it is used in.

use std::{
    any::Any,
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    ptr,
    rc::Rc,
};

use cubecl::ir::ElemType;
use kiln_launch::MmaInput;

use super::{
    deferred::DeferredStore,
    emit::{Ix, Place, block, now, scope},
    extent::{ExtentExpand, Shape, common},
    kernel::Kernel,
    lanes::{F32, I32, Lanes, gather},
    lowering::{Point, Storage},
    source::Source,
    variable::Variable,
};
use crate::{
    cpu::Cache,
    expr::{Binary, Unary},
    math::Fold,
};

pub(super) struct Node {
    pub op: Op,
    pub shape: Shape,
    /// `f32` or `i32`. A mask is 1 or 0.
    pub elem: ElemType,
    /// The type that holds its values, if tensor cores can multiply that.
    pub input: Option<MmaInput>,
    pub place: Place,
    pub storage: OnceCell<Storage>,
    /// What the lowering keeps of it. A load shares that with its transpose.
    pub staged: Rc<RefCell<Option<Rc<dyn Any>>>>,
    /// The maps that it is stored to, and at which extents.
    pub targets: RefCell<Vec<(Load, Shape)>>,
}

#[allow(clippy::large_enum_variant, reason = "a kernel has few nodes, and none moves")]
pub(super) enum Op {
    Scalar(Lanes),
    Load(Load),
    /// The indices of the one extent that it has.
    Indices,
    Unary(Unary, &'static Node),
    FastExp(&'static Node),
    Binary(Binary, [&'static Node; 2]),
    Select([&'static Node; 3]),
    /// The values by way of this type.
    Cast(ElemType, &'static Node),
    /// The same values, in another shape or for other hardware.
    Same(&'static Node),
    Transpose(&'static Node),
    Reduce(Fold, &'static Node),
    Dot([&'static Node; 2]),
    /// What a variable holds at this place.
    Snapshot(&'static Variable),
    /// What is in its storage.
    Stored,
    /// What the lowering has [staged](Node::staged).
    Staged,
}

/// A block of a map.
#[derive(Clone)]
pub(super) struct Load {
    pub source: Source,
    /// Whether the block's columns are the source's lines.
    pub transposed: bool,
    /// The number of its matrix, but for what its extents add.
    pub first_matrix: Ix,
    /// The passes over a row that have read it so far.
    passes: Cell<usize>,
}

impl Load {
    pub fn new(source: Source, shape: Shape) -> Self {
        Self { transposed: source.transposed, first_matrix: source.index, source, passes: Cell::new(0) }
            .at(shape)
    }

    /// The same load, for a block of `shape`.
    pub fn at(mut self, shape: Shape) -> Self {
        self.source.index = shape.matrix(self.first_matrix);
        self
    }

    /// The columns that `row` of a block of `shape` has in the map.
    fn reach(&self, shape: Shape, row: Ix) -> Ix {
        let ([lines, along], row) = (self.extents(shape), shape.rows.map_or(Ix::ZERO, |_| row));
        self.source.lines()(lines.start + row).len.saturating_sub(along.start)
    }

    /// The extents of a block of `shape` across the source's lines, and along them.
    pub fn extents(&self, shape: Shape) -> [ExtentExpand; 2] {
        let shape = if self.transposed { shape.transposed() } else { shape };
        let first = || ExtentExpand::within(Ix::ZERO, 1, 1.into(), super::extent::ALIGNED);
        [shape.rows, shape.cols].map(|extent| extent.unwrap_or_else(first))
    }

    /// Its elements at `point`, straight from memory.
    pub fn direct(&self, shape: Shape, point: Point) -> Lanes {
        let (source, [lines, along]) = (&self.source, self.extents(shape));
        let (line, col) = if self.transposed { (point.col, point.row) } else { (point.row, point.col) };
        let (line, col, find) = (lines.start + line, along.start + col, source.lines());
        if point.is_inside
            && !self.transposed
            && shape.cols.is_some()
            && source.is_dense()
            && source.memory.bound == 1
        {
            // Only a CPU has such points. A second pass finds its row in the cache, so it prefetches the next.
            if shape.rows.is_some() && self.passes.replace(self.passes.get() + 1) == 1 {
                source.prefetch(find(line + 1), col, point.width, Cache::Near);
            }
            return source.memory.load(find(line).start + col, point.width);
        }
        if point.down == self.transposed || point.width == 1 {
            let grain = 1 << (along.grain | point.width).trailing_zeros();
            return source.load(find(line), col, source.width, point.width, grain);
        }
        gather(source.memory.elem, point.width, point.width.into(), |lane| {
            source.load(find(line + lane), col, source.width, 1, 1)
        })
    }
}

impl Node {
    pub fn new(op: Op, shape: Shape, elem: ElemType, input: Option<MmaInput>) -> &'static Self {
        let (storage, staged, targets) = Default::default();
        scope().create_kernel_ref(Self {
            op,
            shape,
            elem,
            input,
            place: Place::here(),
            storage,
            staged,
            targets,
        })
    }

    pub fn stored(storage: Storage) -> &'static Self {
        let node = Self::new(Op::Stored, storage.shape, storage.elem, None);
        node.storage.get_or_init(|| storage);
        node
    }

    pub fn scalar(value: Lanes) -> &'static Self {
        Self::new(Op::Scalar(value), Shape::SCALAR, value.elem, None)
    }

    pub fn binary(function: Binary, [a, b]: [&'static Self; 2], elem: ElemType) -> &'static Self {
        Self::new(Op::Binary(function, [a, b]), a.shape.broadcast(b.shape), elem, None)
    }

    pub fn transpose(&'static self) -> &'static Self {
        let op = match &self.op {
            Op::Load(load) => {
                return self.reload(
                    Load { transposed: !load.transposed, ..load.clone() },
                    self.shape.transposed(),
                    self.input,
                );
            }
            Op::Transpose(original) => return original,
            Op::Indices => Op::Indices,
            _ if self.shape.is_as_full_as(Shape::SCALAR) => return self,
            _ => Op::Transpose(self),
        };
        Self::new(op, self.shape.transposed(), self.elem, self.input)
    }

    /// Another load in its place, which so can be pipelined or lifted out of a loop alike.
    fn reload(&self, load: Load, shape: Shape, input: Option<MmaInput>) -> &'static Self {
        let (op, staged, (storage, targets)) = (Op::Load(load), self.staged.clone(), Default::default());
        scope().create_kernel_ref(Self {
            op,
            shape,
            input,
            storage,
            staged,
            targets,
            elem: self.elem,
            place: self.place,
        })
    }

    pub fn reduce(&'static self, fold: Fold) -> &'static Self {
        if self.shape.cols.is_none() {
            return self;
        }
        let shape = Shape { cols: None, ..self.shape };
        shape.sizes("the result of a reduction");
        Self::new(Op::Reduce(fold, self), shape, self.elem, None)
    }

    /// The sum of each row and that of its squares, from one pass.
    pub fn sum_and_squares(&'static self) -> [&'static Self; 2] {
        let (lowering, squares) =
            (&Kernel::get().lowering, Self::binary(Binary::Mul, [self, self], self.elem));
        if self.shape.cols.is_none() {
            return [self, squares];
        }
        self.prepare(self.shape);
        let sums = [self, squares]
            .map(|node| (node, lowering.allocate(Shape { cols: None, ..self.shape }, self.elem)));
        lowering.reduce(&sums, Fold::Sum, &|_, _| ());
        sums.map(|(_, storage)| Self::stored(storage))
    }

    pub fn dot(&'static self, rhs: &'static Self) -> &'static Self {
        let [a, b] = [self, rhs].map(|operand| operand.shape);
        let is_matrix = |shape: Shape| shape.rows.is_some() && shape.cols.is_some();
        assert!(is_matrix(a) && is_matrix(b), "`dot` takes no broadcast block; multiply, and take `row_sum`");
        let (lhs_sizes, rhs_sizes) = (a.sizes("an operand of `dot`"), b.sizes("an operand of `dot`"));
        assert!(
            lhs_sizes[1] == rhs_sizes[0],
            "`dot` of blocks of {lhs_sizes:?} and {rhs_sizes:?}: the columns of the first must be the rows of the \
             second; load both with the same step, or `transpose` one"
        );
        Self::new(Op::Dot([self, rhs]), Shape { rows: a.rows, cols: b.cols }, self.elem, None)
    }

    /// The same values, which tensor cores may take as `input`.
    pub fn marked(&'static self, input: MmaInput) -> &'static Self {
        match &self.op {
            Op::Load(load) if load.source.memory.elem == F32 => {
                self.reload(load.clone(), self.shape, Some(input))
            }
            _ => Self::new(Op::Same(self), self.shape, self.elem, Some(input)),
        }
    }

    /// The length of the sums in the product of `operands`.
    pub fn depth([a, b]: [&Self; 2]) -> ExtentExpand {
        common(a.shape.cols, b.shape.rows, "K").expect("the operands of a product are matrices")
    }

    /// The load that it is, unless it has been computed.
    pub fn as_load(&self) -> Option<&Load> {
        match &self.op {
            Op::Load(load) if self.storage.get().is_none() => Some(load),
            _ => None,
        }
    }

    fn operands(&self) -> &[&'static Self] {
        match &self.op {
            Op::Unary(_, operand) | Op::FastExp(operand) | Op::Cast(_, operand) | Op::Same(operand) => {
                std::slice::from_ref(operand)
            }
            Op::Binary(_, operands) => operands,
            Op::Select(operands) => operands,
            _ => &[],
        }
    }

    /// Its storage. If it has none yet, it is computed at its place.
    pub fn force(&'static self) -> Storage {
        if let Some(&storage) = self.storage.get() {
            return storage;
        }
        let lowering = &Kernel::get().lowering;
        let allocate = |node: &Self| {
            node.shape.sizes("a block that is transposed or kept");
            lowering.allocate(node.shape, node.elem)
        };
        let storage = match self.op {
            Op::Reduce(fold, operand) => match DeferredStore::take(operand, self.place) {
                Some(store) => store.place.revisit(|| {
                    let storage = allocate(self);
                    lowering.reduce(&[(operand, storage)], fold, &store.write);
                    storage
                }),
                // At the operand's place, all of the operand's other users can have the copy.
                None => operand.place.revisit(|| {
                    let is_worth_keeping = operand.shape.is_bounded() && !operand.operands().is_empty();
                    operand.prepare(operand.shape);
                    let copy =
                        (is_worth_keeping && operand.storage.get().is_none()).then(|| allocate(operand));
                    let storage = allocate(self);
                    let keep =
                        |point, values| copy.iter().for_each(|&copy| lowering.write(copy, point, values));
                    lowering.reduce(&[(operand, storage)], fold, &keep);
                    copy.inspect(|&copy| _ = operand.storage.set(copy));
                    storage
                }),
            },
            _ => self.place.revisit(|| {
                let storage = allocate(self);
                match self.op {
                    Op::Transpose(operand) => lowering.transpose(storage, operand.force()),
                    Op::Dot(operands) => lowering.dot(storage, operands, false, None),
                    _ => self.write_to(storage),
                }
                storage
            }),
        };
        *self.storage.get_or_init(|| storage)
    }

    /// Evaluates it into `storage`, to whose shape it broadcasts.
    pub fn write_to(&'static self, storage: Storage) {
        let lowering = &Kernel::get().lowering;
        if !(self.shape.is_as_full_as(storage.shape) && lowering.fill(storage, self)) {
            self.prepare(storage.shape);
            let shape = storage.shape.broadcast(self.shape);
            lowering.sweep(shape, &mut |point| lowering.write(storage, point, self.at(point)));
        }
    }

    /// Forces all that a sweep over `swept` cannot evaluate, or would evaluate again and again.
    pub fn prepare(&'static self, swept: Shape) {
        if self.storage.get().is_some() {
            return;
        }
        let is_repeated = !self.shape.is_as_full_as(swept)
            && !self.shape.is_as_full_as(Shape::SCALAR)
            && self.shape.is_bounded();
        match &self.op {
            Op::Transpose(_) | Op::Reduce(..) | Op::Dot(_) => _ = self.force(),
            // In another IR block, a loop may assign to the variable after this code and then come back to it.
            Op::Snapshot(variable)
                if block() != self.place.block || variable.changes(self.place.time, now()) =>
            {
                self.force();
            }
            Op::Load(load) => Kernel::get().lowering.prepare_load(self, load),
            _ if is_repeated && !self.operands().is_empty() => _ = self.force(),
            _ => self.operands().iter().for_each(|operand| operand.prepare(swept)),
        }
    }

    /// The columns of `row` that its loads along that row and its targets have, if that is fewer than `most`.
    pub fn reach(&self, row: Ix, most: Ix) -> Ix {
        let most = self
            .targets
            .borrow()
            .iter()
            .fold(most, |most, (target, shape)| most.min(target.reach(*shape, row)));
        match self.as_load().filter(|load| !load.transposed && self.shape.cols.is_some()) {
            Some(load) => most.min(load.reach(self.shape, row)),
            None if self.storage.get().is_some() => most,
            None => self.operands().iter().fold(most, |most, operand| operand.reach(row, most)),
        }
    }

    /// Its elements at `point`, once it is [prepared](Self::prepare).
    pub fn at(&self, point: Point) -> Lanes {
        self.evaluate(point, &mut HashMap::new())
    }

    /// Those of each of `nodes`. What they share is evaluated once.
    pub fn all_at(nodes: impl IntoIterator<Item = &'static Self>, point: Point) -> Vec<Lanes> {
        let mut known = HashMap::new();
        nodes.into_iter().map(|node| node.evaluate(point, &mut known)).collect()
    }

    fn evaluate(&self, swept: Point, known: &mut HashMap<*const Self, Lanes>) -> Lanes {
        if let Some(&values) = known.get(&ptr::from_ref(self)) {
            return values.splat(swept.width);
        }
        let (lowering, point) = (&Kernel::get().lowering, swept.on(self.shape));
        let mut of = |operand: &Self| operand.evaluate(point, known);
        let values = match (self.storage.get(), &self.op) {
            (Some(&storage), _) => lowering.read(storage, point),
            (_, Op::Snapshot(variable)) => lowering.read(variable.storage, point),
            (_, Op::Scalar(value)) => *value,
            (_, Op::Load(load)) => lowering.read_load(self, load, point).convert(self.elem),
            (_, Op::Indices) => {
                let extent = self.shape.rows.or(self.shape.cols).expect("indices have an extent");
                Lanes::counting(extent.start + point.row + point.col, point.width)
            }
            (_, Op::Unary(Unary::Exp, x)) => lowering.exp(of(x)),
            (_, Op::FastExp(x)) => lowering.fast_exp(of(x)),
            (_, Op::Staged) => lowering.read_staged(self, point).convert(self.elem),
            (_, Op::Unary(function, x)) => of(x).unary(*function),
            (_, Op::Binary(function, [a, b])) => of(a).binary(*function, of(b)).convert(self.elem),
            (_, Op::Select([mask, then, otherwise])) => of(mask).select(of(then), of(otherwise)),
            (_, Op::Cast(through, x)) => of(x).convert(*through).convert(self.elem),
            (_, Op::Same(x)) => of(x),
            (None, Op::Transpose(_) | Op::Reduce(..) | Op::Dot(_) | Op::Stored) => {
                unreachable!("it is prepared")
            }
        };
        debug_assert!(values.elem == F32 || values.elem == I32);
        known.insert(self, values);
        values.splat(swept.width)
    }
}
