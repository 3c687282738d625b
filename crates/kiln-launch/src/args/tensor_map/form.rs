//! What a kernel is compiled for: a box, and how it lies in a tile's memory.

use serde::{Deserialize, Serialize};

use crate::MAX_RANK;

/// The unit of TMA's addresses, in bytes.
pub(super) const CHUNK: usize = 16;

/// A pattern in which the 16-byte chunks of a tile are exchanged, so that those of a column lie in
/// different banks. It is named after the row that it suits, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Swizzle {
    /// Row-major order.
    #[default]
    None,
    /// For rows of 32 bytes.
    B32,
    /// For rows of 64 bytes.
    B64,
    /// For rows of 128 bytes.
    B128,
}

impl Swizzle {
    /// The bytes among which chunks are exchanged.
    pub fn span(self) -> usize {
        CHUNK << self as usize
    }

    /// The bytes after which the pattern repeats, to which a tile must be aligned.
    #[doc(hidden)]
    pub fn period(self) -> usize {
        8 * self.span()
    }
}

/// How a window slides along one spatial dimension, as in a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    /// The number of taps.
    pub taps: usize,
    /// The distance between two positions of the window.
    pub stride: usize,
    /// The zeros on either side of the tensor.
    pub padding: usize,
    /// The distance between two taps.
    pub dilation: usize,
}

impl Slide {
    /// A window of `taps` neighbours that takes every position, with no padding.
    pub const fn new(taps: usize) -> Self {
        Self { taps, stride: 1, padding: 0, dilation: 1 }
    }

    /// The distance from the first tap to the last.
    pub fn reach(self) -> usize {
        self.taps.saturating_sub(1).saturating_mul(self.dilation)
    }

    /// The number of positions along a dimension of `len`.
    pub fn positions(self, len: usize) -> usize {
        let padded = len.saturating_add(self.padding.saturating_mul(2));
        padded.saturating_sub(self.reach()).div_ceil(self.stride.max(1))
    }
}

/// The properties of a map that are known when its kernel compiles.
///
/// A box is `lines` lines of `width` elements that are neighbours along the last dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Form {
    /// The number of the tensor's dimensions.
    pub rank: usize,
    /// The box's side along each of them. Of im2col's, only the last counts.
    pub sides: [usize; MAX_RANK],
    /// The number of lines in a box.
    pub lines: usize,
    /// The number of elements in a line.
    pub width: usize,
    /// The distance between two lines in a tile, before they are swizzled.
    pub pitch: usize,
    /// The pattern of a tile's memory.
    pub swizzle: Swizzle,
    /// Whether the last two dimensions were swapped, so that lines are the columns of a matrix.
    pub transposed: bool,
    /// The window of an im2col map along each spatial dimension.
    pub window: Option<[Slide; 3]>,
    /// What each coordinate is rounded down to a multiple of: a power of two.
    pub grains: [usize; MAX_RANK],
    /// The dimensions in the order of their strides, as TMA wants them.
    pub order: [usize; MAX_RANK],
    /// The dimensions that are broadcast, which TMA is told have one element.
    pub repeated: [bool; MAX_RANK],
    /// The size of an element, in bytes.
    pub size: usize,
    /// The number of elements that the copy moves at once.
    pub lanes: usize,
    /// Whether boxes travel by TMA.
    pub hardware: bool,
    /// Whether boxes can be stored.
    pub writable: bool,
}

impl Form {
    /// A matrix of elements of `size` bytes, with 16 bytes after each line.
    pub fn padded(lines: usize, width: usize, size: usize) -> Self {
        Self {
            rank: 2,
            sides: std::array::from_fn(|dim| [lines, width].get(dim).copied().unwrap_or(1)),
            lines,
            width,
            pitch: width.saturating_add(CHUNK / size),
            swizzle: Swizzle::None,
            transposed: false,
            window: None,
            grains: [1; MAX_RANK],
            order: std::array::from_fn(|dim| dim),
            repeated: [false; MAX_RANK],
            size,
            lanes: 1,
            hardware: false,
            writable: false,
        }
    }

    /// The rows and columns of a box, in the tensor as it was given.
    pub fn matrix(&self) -> (usize, usize) {
        if self.transposed { (self.width, self.lines) } else { (self.lines, self.width) }
    }

    /// The number of bytes that TMA writes for one box.
    pub fn bytes(&self) -> usize {
        self.lines * self.pitch * self.size
    }

    /// The distance between two boxes in a tile's memory, in elements.
    pub fn stride(&self) -> usize {
        self.bytes().next_multiple_of(self.swizzle.period()) / self.size
    }
}
