//! Blocks in shared memory, and the cube's budget for them.

use cubecl::ir::ElemType;

use super::Cube;
use crate::{
    cuda::expression,
    lang::{
        emit::{Cond, Ix, scope},
        lanes::{Lanes, Memory},
        lowering::{Lowering, Storage},
    },
};

/// The most values in a slice of a block that changes its layout.
pub(super) const SLICE_VALUES: usize = 1024;

/// The bytes that loads leave for the common buffers.
const COMMON_BYTES: usize = 20 << 10;

/// The unit of `ldmatrix` and of a swizzle, in bytes.
pub(super) const CHUNK: usize = 16;

/// The elements of a half type in a line of a swizzled panel, which has 128 bytes.
pub(super) const PANEL: usize = 64;

/// What a common buffer is for. Those that one step uses together differ in that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Operand(usize),
    Values(usize),
    Exchange,
}

/// A common buffer, with its number of elements.
pub(super) type Common = (Role, usize, Memory);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    Rows,
    Cols,
}

impl Axis {
    pub fn of<T: Copy>(self, pair: [T; 2]) -> T {
        pair[self as usize]
    }

    /// `pair`, with `value` along this axis.
    pub fn with<T>(self, mut pair: [T; 2], value: T) -> [T; 2] {
        pair[self as usize] = value;
        pair
    }

    pub fn shift(self, at: [Ix; 2], by: Ix) -> [Ix; 2] {
        self.with(at, self.of(at) + by)
    }
}

/// How a block lies in shared memory: as lines with 16 bytes after each, so that a column has no bank conflicts. For `wgmma`
/// it is panels of lines of 128 bytes, with the swizzle of that name.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub elem: ElemType,
    /// The block's rows and columns.
    pub sides: [usize; 2],
    /// Whether the lines are its columns.
    pub transposed: bool,
    pub is_swizzled: bool,
}

impl Form {
    /// The number of lines, and the elements in each.
    pub fn lines(self) -> [usize; 2] {
        if self.transposed { [self.sides[1], self.sides[0]] } else { self.sides }
    }

    pub fn pitch(self) -> usize {
        self.lines()[1] + if self.is_swizzled { 0 } else { CHUNK / self.elem.size() }
    }

    pub fn alignment(self) -> usize {
        if self.is_swizzled { 1024 } else { 128 }
    }

    /// The elements from one block to the next.
    pub fn stride(self) -> usize {
        (self.lines()[0] * self.pitch()).next_multiple_of(self.alignment() / self.elem.size())
    }

    pub fn bytes(self) -> usize {
        self.stride() * self.elem.size()
    }
}

/// A block in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Slab {
    pub memory: Memory,
    pub start: Ix,
    pub form: Form,
}

impl Slab {
    /// The place of element `col` of `line`.
    pub fn in_line(&self, line: Ix, col: Ix) -> Ix {
        let (form, chunk) = (self.form, CHUNK / self.form.elem.size());
        if !form.is_swizzled {
            return self.start + line * form.pitch() + col;
        }
        let swizzled = (col % PANEL / chunk).xor(line % 8) * chunk + col % chunk;
        self.start + col / PANEL * (form.lines()[0] * PANEL) + line * PANEL + swizzled
    }

    pub fn place(&self, [row, col]: [Ix; 2]) -> Ix {
        if self.form.transposed { self.in_line(col, row) } else { self.in_line(row, col) }
    }

    /// The elements of a row from a multiple of `width` on, as they are stored.
    pub fn read(&self, [row, col]: [Ix; 2], width: usize) -> Lanes {
        match self.form.transposed {
            false => self.memory.load(self.place([row, col]), width),
            true => Lanes::join(
                &(0..width)
                    .map(|lane| self.memory.load(self.place([row, col + lane]), 1))
                    .collect::<Vec<_>>(),
            ),
        }
    }

    /// On CUDA, the address of element `at` among those of shared memory.
    pub fn address(&self, at: Ix) -> Ix {
        let base = expression::<u32>(
            scope(),
            "(unsigned)__cvta_generic_to_shared($0)",
            vec![self.memory.pointer(Ix::ZERO)],
        );
        Ix::of_word(base) + at * self.form.elem.size()
    }
}

impl Cube {
    /// Whether loads can have `bytes` more.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        let common: usize =
            self.common.borrow().iter().map(|(_, len, memory)| len * memory.elem.size()).sum();
        self.used.get() + bytes + COMMON_BYTES.saturating_sub(common) <= self.gpu.shared_bytes
    }

    pub(super) fn declare(&self, elem: ElemType, len: usize, alignment: usize) -> Memory {
        self.used.set(self.used.get().next_multiple_of(alignment) + len * elem.size());
        assert!(
            self.used.get() <= self.gpu.shared_bytes,
            "the blocks of this kernel take more than the device's {} KiB of shared memory; list smaller sizes for the `gpu`",
            self.gpu.shared_bytes >> 10
        );
        self.entry.revisit(|| Memory::shared(elem, len, alignment))
    }

    /// A common buffer of at least `len` elements. The cube must sync before it writes to that.
    pub(super) fn common(&self, role: Role, elem: ElemType, len: usize) -> Memory {
        let fits = |&&(own, held, memory): &&Common| own == role && held >= len && memory.elem == elem;
        let found = self.common.borrow().iter().find(fits).copied();
        found
            .unwrap_or_else(|| *self.common.borrow_mut().push_mut((role, len, self.declare(elem, len, 128))))
            .2
    }

    pub(super) fn common_slab(
        &self,
        role: Role,
        elem: ElemType,
        sides: [usize; 2],
        transposed: bool,
    ) -> Slab {
        let form = Form { elem, sides, transposed, is_swizzled: false };
        Slab { memory: self.common(role, elem, form.stride()), start: Ix::ZERO, form }
    }

    /// Writes the slice of `from` that starts at `first` along `axis` to `slab`, which is not transposed. With an `end`, the
    /// elements from there on along that axis are zero.
    pub(super) fn write_slice(&self, slab: &Slab, from: Storage, axis: Axis, first: Ix, end: Option<Ix>) {
        let (sides, covered) = (slab.form.sides, self.layout.covered(from.shape));
        self.sweep(from.shape, &mut |point| {
            let at = axis.shift([point.row, point.col], Ix::ZERO - first);
            let inside = |dim: usize| match dim != axis as usize && covered[dim] <= sides[dim] {
                true => Cond::Known(true),
                false => at[dim].lt(sides[dim]),
            };
            (self.layout.is_first_holder(from.shape) & inside(0) & inside(1)).then(|| {
                let (mut values, zero) = (self.read(from, point), Lanes::zeros(from.elem, 1));
                values = match (end, axis) {
                    (None, _) => values,
                    (Some(end), Axis::Rows) => values.or(point.row.lt(end), zero.splat(point.width)),
                    (Some(end), Axis::Cols) => values.first(end.saturating_sub(point.col), zero),
                };
                slab.memory.store(slab.place(at), values.convert(slab.form.elem));
            });
        });
    }
}
