//! What holds a kernel's vectors: lists of elements, and variables.

use cubecl::{
    ir::{
        AddressSpace, ElemType,
        dialect::{
            general::ReinterpretCastOp,
            memory::{DeclareVariableOp, IndexOp, LoadOp, StoreOp},
        },
        interfaces::TypedExt,
        prelude::{Operation, TypeHandle, Typed, Value},
        types::{ArrayType, PointerType},
    },
    prelude::*,
};

use super::{
    emit::{Ix, scope},
    lanes::{Lanes, vector_type},
};
use crate::math::Fold;

/// A list of elements, with no bounds: a buffer, a local array or shared memory. Indices count elements, and a vector
/// of a list that is `bound` as vectors starts at a multiple of its width or of theirs, whichever is less.
#[derive(Clone, Copy)]
pub(super) struct Memory {
    pub list: Value,
    pub elem: ElemType,
    pub bound: usize,
}

impl Memory {
    /// The list of `slice`, which starts at its beginning.
    pub fn of<E: CubePrimitive>(slice: &SliceExpand<E>) -> Self {
        let list = slice.__extract_list(scope());
        Self { list, elem: E::Scalar::elem_type(scope()), bound: list.vector_size(scope().ctx()) }
    }

    fn array(elem: ElemType, bound: usize, vectors: usize) -> TypeHandle {
        ArrayType::get(scope().ctx(), vector_type(elem, bound), vectors).into()
    }

    /// A unit's own `vectors` of `bound` lanes. They stay in registers if every index is known.
    pub fn local(elem: ElemType, bound: usize, vectors: usize) -> Self {
        Self { list: scope().create_local_mut(Self::array(elem, bound, vectors), None), elem, bound }
    }

    pub fn shared(elem: ElemType, bound: usize, len: usize, alignment: usize) -> Self {
        Self {
            list: scope().create_shared(Self::array(elem, bound, len / bound), Some(alignment)),
            elem,
            bound,
        }
    }

    /// Gives the declaration of a [shared](Self::shared) list `len` elements. Code that uses it stays as it is.
    pub fn resize_shared(self, len: usize) {
        let (ctx, array) = (scope().ctx(), Self::array(self.elem, self.bound, len / self.bound));
        let declaration =
            self.list.defining_op().and_then(|op| Operation::get_op::<DeclareVariableOp>(op, ctx));
        declaration.expect("shared memory is declared").set_value_ty(ctx, array);
        self.list.set_type(ctx, PointerType::get(ctx, array, AddressSpace::Shared).into());
    }

    /// Its bytes as `len` of `elem`, in vectors of `bound`. Vulkan has no such cast.
    pub fn reinterpret(self, elem: ElemType, bound: usize, len: usize) -> Self {
        Self { list: Self::pointer_to(self.list, Self::array(elem, bound, len / bound)), elem, bound }
    }

    /// `pointer` as one to a `target`.
    fn pointer_to(pointer: Value, target: TypeHandle) -> Value {
        let ctx = scope().ctx_mut();
        let space = pointer.get_type(ctx).deref(ctx).downcast_ref::<PointerType>().map(|ty| ty.address_space);
        let ty = PointerType::get(ctx, target, space.expect("it is a pointer"));
        scope().register_with_result(&ReinterpretCastOp::new(ctx, ty.into(), pointer))
    }

    /// The list from element `at` on. It is for a CPU, whose compiler then adds known indices to one pointer.
    pub fn offset(self, at: Ix) -> Self {
        let (pointer, ctx) = (self.pointer(at), scope().ctx_mut());
        let op = ReinterpretCastOp::new(ctx, self.list.get_type(ctx), pointer);
        Self { list: scope().register_with_result(&op), ..self }
    }

    /// A pointer to the list's item that holds element `at`.
    pub fn pointer(self, at: Ix) -> Value {
        self.item_pointer(at / self.bound)
    }

    /// A pointer to its item number `index`.
    pub fn item_pointer(self, index: Ix) -> Value {
        let index = index.value();
        scope().register_with_result(&IndexOp::maybe_checked(scope().ctx_mut(), self.list, index, false))
    }

    /// A pointer to `width` elements, if the device can make one. A CPU's code takes any alignment.
    fn vector_pointer(self, at: Ix, width: usize) -> Option<Value> {
        if width == self.bound {
            return Some(self.pointer(at));
        }
        let is_cpu = scope().state().device_properties.as_ref()?.hardware.num_cpu_cores.is_some();
        (is_cpu && self.bound == 1).then(|| Self::pointer_to(self.pointer(at), vector_type(self.elem, width)))
    }

    pub fn item(self, index: Ix) -> Lanes {
        let pointer = self.item_pointer(index);
        let value = scope().register_with_result(&LoadOp::new(scope().ctx_mut(), pointer));
        Lanes { value, elem: self.elem, width: self.bound }
    }

    pub fn load(self, at: impl Into<Ix>, width: usize) -> Lanes {
        let at = at.into();
        if let Some(pointer) = self.vector_pointer(at, width) {
            let value = scope().register_with_result(&LoadOp::new(scope().ctx_mut(), pointer));
            Lanes { value, elem: self.elem, width }
        } else if width > self.bound {
            let items = (0..width).step_by(self.bound).map(|first| self.load(at + first, self.bound));
            let lanes = items.flat_map(|item| (0..self.bound).map(move |lane| item.lane(lane)));
            Lanes::join(&lanes.collect::<Vec<_>>())
        } else {
            let (item, first) = (self.load(at, self.bound), at % self.bound);
            let later = |chosen: Lanes, part| chosen.or(first.lt(part), item.part(part, width));
            (width..self.bound).step_by(width).fold(item.part(0, width), later)
        }
    }

    /// `lanes` are of this type, and at least as wide as the list's items.
    pub fn store(self, at: impl Into<Ix>, lanes: Lanes) {
        let at = at.into();
        match self.vector_pointer(at, lanes.width) {
            Some(pointer) => scope().register(&StoreOp::new(scope().ctx_mut(), pointer, lanes.value)),
            None => (0..lanes.width)
                .step_by(self.bound)
                .for_each(|first| self.store(at + first, lanes.part(first, self.bound))),
        }
    }
}

/// A variable that holds a vector.
#[derive(Clone, Copy)]
pub(super) struct Local(Lanes);

impl Local {
    pub fn new(start: Lanes) -> Self {
        let local = Self(Lanes {
            value: scope().create_local_mut(start.value.get_type(scope().ctx()), None),
            ..start
        });
        local.set(start);
        local
    }

    pub fn get(self) -> Lanes {
        Lanes { value: scope().register_with_result(&LoadOp::new(scope().ctx_mut(), self.0.value)), ..self.0 }
    }

    pub fn set(self, lanes: Lanes) {
        scope().register(&StoreOp::new(scope().ctx_mut(), self.0.value, lanes.value));
    }
}

/// A running fold in each lane, with a high part if it is a long sum.
pub(super) struct Total {
    fold: Fold,
    low: Local,
    high: Local,
}

impl Total {
    pub fn new(fold: Fold, identity: Lanes) -> Self {
        Self { fold, low: Local::new(identity), high: Local::new(identity) }
    }

    pub fn add(&self, values: Lanes) {
        self.low.set(self.low.get().combine(self.fold, values));
    }

    pub fn carry(&self) {
        let (high, low) = self.high.get().carry(self.low.get());
        self.high.set(high);
        self.low.set(low);
    }

    /// The fold of all lanes.
    pub fn finish(&self, has_carried: bool) -> Lanes {
        let low = self.low.get();
        if has_carried { low.combine(self.fold, self.high.get()) } else { low }.fold(self.fold)
    }
}
