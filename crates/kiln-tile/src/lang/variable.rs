//! Blocks that are declared `mut`.

use std::cell::{Cell, RefCell};

use super::{
    emit::{Place, scope, tick},
    kernel::Kernel,
    lanes::F32,
    lowering::Storage,
    node::{Node, Op},
    steps::Use,
};
use crate::expr::Binary;

pub(super) struct Variable {
    pub storage: Storage,
    pub place: Place,
    /// The times of its assignments.
    writes: RefCell<Vec<u64>>,
    /// Whether tensor cores add to it.
    pub is_on_tensor_cores: Cell<bool>,
    /// What the lowering keeps of it.
    pub fragments: RefCell<Option<std::rc::Rc<dyn std::any::Any>>>,
}

impl Variable {
    pub fn new(start: &'static Node) -> &'static Self {
        start.shape.sizes("a `mut` block");
        let storage = Kernel::get().lowering.allocate(start.shape, start.elem);
        start.write_to(storage);
        let (writes, is_on_tensor_cores, fragments) = Default::default();
        scope().create_kernel_ref(Self {
            storage,
            place: Place::here(),
            writes,
            is_on_tensor_cores,
            fragments,
        })
    }

    /// Whether it is assigned to between two times.
    pub fn changes(&self, from: u64, until: u64) -> bool {
        self.writes.borrow().iter().any(|&time| from < time && time < until)
    }

    /// What it holds now.
    pub fn read(&'static self) -> &'static Node {
        self.note(Use::Other);
        self.snapshot()
    }

    fn snapshot(&'static self) -> &'static Node {
        Node::new(Op::Snapshot(self), self.storage.shape, self.storage.elem, None)
    }

    fn note(&'static self, used: Use) {
        Kernel::get().loops.borrow().iter().for_each(|outer| outer.note(self, used));
    }

    pub fn assign(&'static self, value: &'static Node) {
        self.note(Use::Other);
        self.write(value);
    }

    fn write(&self, value: &'static Node) {
        let shape = self.storage.shape;
        assert!(
            shape.broadcast(value.shape).is_as_full_as(shape),
            "a `mut` block of one row or column is given a block of more; declare it with `Block::full`, or reduce the value"
        );
        value.write_to(self.storage);
        self.writes.borrow_mut().push(tick());
    }

    /// `self = self <function> value`.
    pub fn update(&'static self, function: Binary, value: &'static Node) {
        let (elem, shape) = (self.storage.elem, self.storage.shape);
        match (function, &value.op) {
            (Binary::Add, &Op::Dot(operands))
                if value.storage.get().is_none() && value.shape.is_as_full_as(shape) =>
            {
                let to = Storage { shape: shape.broadcast(value.shape), ..self.storage };
                Kernel::get().lowering.dot(to, operands, true, Some(self));
                self.writes.borrow_mut().push(tick());
                return self.note(Use::Product);
            }
            (Binary::Add | Binary::Sub, _) if elem == F32 => self.note(Use::Term),
            (Binary::Mul | Binary::Div, _) if elem == F32 => {
                self.note(Use::Factor(function, value, Place::here()))
            }
            _ => self.note(Use::Other),
        }
        self.write(Node::binary(function, [self.snapshot(), value], elem));
    }
}
