//! Stores of whole rows, whose code is added only when the tile's body has been expanded. If a reduction of the same block
//! follows one, the two share a pass.

use std::ptr;

use super::{emit::Place, kernel::Kernel, lanes::Lanes, lowering::Point, node::Node};

pub(super) struct DeferredStore {
    pub node: &'static Node,
    pub place: Place,
    pub write: Box<dyn Fn(Point, Lanes)>,
}

impl DeferredStore {
    /// The store of `operand` that comes before `place` on every path, if there is one.
    pub fn take(operand: &Node, place: Place) -> Option<Self> {
        let kernel = Kernel::get();
        let mut all = kernel.deferred.borrow_mut();
        let is_it = |store: &Self| {
            ptr::eq(store.node, operand) && store.place.block == place.block && store.place.time < place.time
        };
        all.iter().position(is_it).map(|at| all.remove(at))
    }

    /// Emits those that are left.
    pub fn flush() {
        let kernel = Kernel::get();
        for Self { node, place, write } in kernel.deferred.take() {
            let width = kernel.lowering.store_width(node.shape);
            place.revisit(|| {
                kernel.lowering.cells(&[node], width, &mut |point, values| write(point, values[0]))
            });
        }
    }
}
