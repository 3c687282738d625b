//! What is known of the kernel that is being expanded.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use cubecl::prelude::SliceExpand;

use super::{
    cpu::Core,
    cut::{Class, Sums, Target, TileSizes},
    deferred::DeferredStore,
    emit::{Ix, Place},
    gpu::Cube,
    lowering::Lowering,
    memory::Memory,
    steps::Loop,
};

thread_local! {
    static KERNEL: RefCell<Option<Rc<Kernel>>> = const { RefCell::new(None) };
}

pub(super) struct Kernel {
    pub sizes: TileSizes,
    pub sums: Sums,
    pub lowering: Box<dyn Lowering>,
    /// Where the outermost loop over tiles starts. All arguments have been declared by then.
    pub first_loop: Cell<Option<Place>>,
    /// The matrix of the tile at hand.
    pub matrix: Cell<Ix>,
    /// The loops over steps that are being expanded, the innermost last.
    pub loops: RefCell<Vec<Rc<Loop>>>,
    pub deferred: RefCell<Vec<DeferredStore>>,
}

impl Kernel {
    pub fn begin(Class { sizes, target, sums }: Class, scratch: Option<&SliceExpand<f32>>) {
        let lowering: Box<dyn Lowering> = match (target, scratch) {
            (Target::Cpu { registers, width }, Some(scratch)) => {
                Box::new(Core::new(registers, width, Memory::of(scratch)))
            }
            (Target::Gpu(gpu), _) => Box::new(Cube::new(gpu, sizes, Place::here())),
            (Target::Cpu { .. }, None) => unreachable!("a CPU's cut has scratch memory"),
        };
        KERNEL.set(Some(Rc::new(Self {
            sizes,
            sums,
            lowering,
            first_loop: Cell::new(None),
            matrix: Cell::new(Ix::ZERO),
            loops: RefCell::default(),
            deferred: RefCell::default(),
        })));
    }

    pub fn get() -> Rc<Self> {
        KERNEL.with_borrow(Option::clone).expect("a kernel that uses blocks must take a `&Cut`")
    }

    /// A place from which the code at hand is reached, and which is outside any loop over steps.
    pub fn entry(&self) -> Place {
        let outermost = self.loops.borrow().first().map(|steps| steps.before);
        self.first_loop.get().or(outermost).unwrap_or_else(Place::here)
    }

    pub fn innermost_loop(&self) -> Option<Rc<Loop>> {
        self.loops.borrow().last().cloned()
    }
}
