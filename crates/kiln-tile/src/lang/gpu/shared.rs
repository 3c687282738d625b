//! Blocks in shared memory, and the cube's budget for them.

use cubecl::ir::ElemType;

use super::Cube;
use crate::{
    cuda::{TURING, expression},
    lang::{
        emit::{Ix, scope},
        lanes::Lanes,
        maps::tensor_core_input,
        memory::Memory,
    },
};

/// The bytes that loads leave for the common buffers, whose sizes are known only when the kernel ends. They hold the slices of both
/// operands of a tile of 64 by 64, in `f32` and in a half type.
const COMMON_BYTES: usize = 18 << 10;

/// The least that an [operand](Purpose::Operand) leaves for them.
const LEAST_COMMON_BYTES: usize = 12 << 10;

/// What a load is staged for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// It would otherwise go through common buffers, so on a small GPU it leaves them only three eighths of the memory.
    Operand,
    /// Each unit could read its own elements from global memory.
    Elements,
}

/// The unit of `ldmatrix` and of a swizzle, in bytes.
pub(super) const CHUNK: usize = 16;

/// The elements of a half type in a line of the widest swizzled panel, which has 128 bytes: one word of each bank.
pub(super) const PANEL: usize = 64;

/// What a common buffer is for. Those that one step uses together differ in that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// A slice of the operand or the block of this number.
    Slice(usize),
    Exchange,
}

/// A declaration of shared memory.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    memory: Memory,
    len: usize,
    alignment: usize,
    /// A buffer with a role is common: any step may use it between two barriers of its own.
    role: Option<Role>,
}

impl Buffer {
    fn bytes(&self) -> usize {
        self.len * self.memory.elem.size()
    }
}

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

/// How a block lies in shared memory. The device's fragments need evenly spaced lines, so each has 16 bytes after it, which
/// spreads a column over the banks. For `ldmatrix` and `wgmma` it is panels of lines of 32, 64 or 128 bytes, with TMA's swizzle of
/// that name. Then neither a line nor a column has a bank conflict.
#[derive(Clone, Copy)]
pub(super) struct Form {
    pub elem: ElemType,
    /// The block's rows and columns.
    pub sides: [usize; 2],
    /// Whether the lines are its columns.
    pub transposed: bool,
    pub is_swizzled: bool,
    /// The width of the vectors that the memory is declared as.
    pub bound: usize,
}

impl Form {
    pub fn padded(elem: ElemType, sides: [usize; 2], transposed: bool) -> Self {
        Self { elem, sides, transposed, is_swizzled: false, bound: 1 }
    }

    /// The number of lines, and the elements in each.
    pub fn lines(self) -> [usize; 2] {
        self.oriented(self.sides)
    }

    /// The elements in a line of a swizzled panel.
    pub fn panel(self) -> usize {
        1 << (self.lines()[1] | PANEL).trailing_zeros()
    }

    pub fn pitch(self) -> usize {
        self.lines()[1] + if self.is_swizzled { 0 } else { CHUNK / self.elem.size() }
    }

    /// The place of element `col` of `line`, from the block's start.
    pub fn in_line(self, line: Ix, col: Ix) -> Ix {
        if !self.is_swizzled {
            return line * self.pitch() + col;
        }
        let panel = self.panel();
        let swizzle = line % 8 / (PANEL / panel) * (CHUNK / self.elem.size());
        col / panel * (self.lines()[0] * panel) + line * panel + (col % panel).xor(swizzle)
    }

    /// The bits of a place to flip, and then what to add to it, to move by `lines`, a multiple of 8, and by `cols`, which have no
    /// bit in common with its column.
    pub fn distance(self, [lines, cols]: [usize; 2]) -> (usize, usize) {
        match self.is_swizzled.then(|| self.panel()) {
            Some(panel) => (cols % panel, (cols / panel * self.lines()[0] + lines) * panel),
            None => (0, lines * self.pitch() + cols),
        }
    }

    /// A row and a column, as a line and a place in that.
    pub fn oriented<T>(self, [row, col]: [T; 2]) -> [T; 2] {
        if self.transposed { [col, row] } else { [row, col] }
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
        self.in_line_from([line, col], [0, 0])
    }

    /// That of the element `lines` and `cols` further on, where `cols` has no bit in common with `col`. Places that differ only
    /// in those share nearly all of their arithmetic.
    pub fn in_line_from(&self, [line, col]: [Ix; 2], [lines, cols]: [usize; 2]) -> Ix {
        // The swizzle repeats after eight lines.
        let (flips, offset) = self.form.distance([lines / 8 * 8, cols]);
        self.form.in_line(line + lines % 8, col).xor(flips.into()) + self.start + offset
    }

    pub fn place(&self, at: [Ix; 2]) -> Ix {
        self.place_from(at, [0, 0])
    }

    /// [`in_line_from`](Self::in_line_from), for a row and a column.
    pub fn place_from(&self, at: [Ix; 2], offset: [usize; 2]) -> Ix {
        self.in_line_from(self.form.oriented(at), self.form.oriented(offset))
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
    /// The bytes of shared memory that are taken.
    fn used(&self) -> usize {
        let buffers = self.buffers.borrow();
        buffers.iter().fold(0, |end, buffer| end.next_multiple_of(buffer.alignment) + buffer.bytes())
    }

    /// Whether a load can have `bytes` more.
    pub(super) fn has_room(&self, purpose: Purpose, bytes: usize) -> bool {
        let common: usize =
            self.buffers.borrow().iter().filter(|buffer| buffer.role.is_some()).map(Buffer::bytes).sum();
        let reserve = match purpose {
            Purpose::Operand => (self.gpu.shared_bytes / 8 * 3).clamp(LEAST_COMMON_BYTES, COMMON_BYTES),
            Purpose::Elements => COMMON_BYTES,
        };
        self.used() + bytes + reserve.saturating_sub(common) <= self.gpu.shared_bytes
    }

    /// The form of an operand that is written in vectors of `width`. On CUDA it is declared as scalars, and stores cast it.
    pub(super) fn operand_form(
        &self,
        elem: ElemType,
        sides: [usize; 2],
        transposed: bool,
        width: usize,
    ) -> Form {
        let has_fragments =
            tensor_core_input(elem).is_some_and(|input| self.gpu.fragments[input as usize].is_some());
        let is_half = has_fragments && elem.size() == 2;
        let bound = if is_half && self.gpu.capability.is_none() { width } else { 1 };
        Form { elem, sides, transposed, is_swizzled: is_half && self.gpu.capability >= Some(TURING), bound }
    }

    /// The first of `buffers` new slabs in a row.
    pub(super) fn declare_slabs(&self, form: Form, buffers: usize) -> Slab {
        let memory = self.declare(None, form.elem, form.bound, buffers * form.stride(), form.alignment());
        Slab { memory, start: Ix::ZERO, form }
    }

    fn declare(
        &self,
        role: Option<Role>,
        elem: ElemType,
        bound: usize,
        len: usize,
        alignment: usize,
    ) -> Memory {
        let memory = self.entry.revisit(|| Memory::shared(elem, bound, len, alignment));
        self.buffers.borrow_mut().push(Buffer { memory, len, alignment, role });
        self.assert_fits();
        memory
    }

    fn assert_fits(&self) {
        assert!(
            self.used() <= self.gpu.shared_bytes,
            "the blocks of this kernel take more than the device's {} KiB of shared memory; list smaller sizes for the `gpu`",
            self.gpu.shared_bytes >> 10
        );
    }

    /// The common buffer for `role` and `elem`, grown to at least `len` elements. The cube must sync before it writes to that.
    pub(super) fn common(&self, role: Role, elem: ElemType, len: usize) -> Memory {
        let is_it = |buffer: &Buffer| buffer.role == Some(role) && buffer.memory.elem == elem;
        let found = self.buffers.borrow().iter().position(is_it);
        let Some(at) = found else { return self.declare(Some(role), elem, 1, len, 128) };
        let Buffer { memory, len: held, .. } = self.buffers.borrow()[at];
        if held < len {
            self.buffers.borrow_mut()[at].len = len;
            memory.resize_shared(len);
            self.assert_fits();
        }
        memory
    }

    pub(super) fn common_slab(
        &self,
        role: Role,
        elem: ElemType,
        sides: [usize; 2],
        transposed: bool,
    ) -> Slab {
        let form = Form::padded(elem, sides, transposed);
        Slab { memory: self.common(role, elem, form.stride()), start: Ix::ZERO, form }
    }
}
