//! Shapes, strides and offsets: the arithmetic of views, with no device in sight.

use std::{fmt, ops::Range};

use smallvec::SmallVec;

use crate::{Check, Result};

/// The most dimensions a tensor may have.
pub const MAX_RANK: usize = 8;

/// The most elements a tensor or a view may have: 2^40. A device may take fewer.
pub const MAX_ELEMENTS: usize = if usize::BITS < 64 { MAX_NARROW } else { 1 << 40 };

/// The most elements that kernels address with 32 bits. The top bit is room for their arithmetic.
pub const MAX_NARROW: usize = i32::MAX as usize;

/// Where a tensor's elements lie in its buffer, counted in elements.
///
/// A dimension of one element always has stride 0, and an empty layout has offset 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    offset: usize,
}

impl Layout {
    /// A layout with the given strides and offset.
    pub fn new(shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        let check = Check("tensor");
        check.shape(shape.len() == strides.len(), || {
            format!("shape {shape:?} and strides {strides:?} differ in length")
        })?;
        check_size(shape)?;
        let empty = shape.contains(&0);
        let mut layout = Self {
            rank: shape.len(),
            shape: [0; MAX_RANK],
            strides: [0; MAX_RANK],
            offset: if empty { 0 } else { offset },
        };
        let mut last = layout.offset;
        for (dim, (&len, &stride)) in shape.iter().zip(strides).enumerate() {
            layout.shape[dim] = len;
            if len > 1 && !empty {
                layout.strides[dim] = stride;
                last = last.saturating_add(stride.saturating_mul(len - 1));
            }
        }
        check.limit(last.saturating_add(1), MAX_ELEMENTS, || {
            format!("the reach of shape {shape:?} with strides {strides:?} at offset {offset}")
        })?;
        Ok(layout)
    }

    /// The row-major layout of `shape`.
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        check_size(shape)?;
        let mut strides = [1; MAX_RANK];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim] * shape[dim];
        }
        Self::new(shape, &strides[..shape.len()], 0)
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The distance between neighbours along each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The position of the first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether the elements lie in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.numel() <= 1 || matches!(self.runs(self.rank)[..], [(_, 1)])
    }

    /// The stretch of the buffer from the first element to the last.
    pub fn span(&self) -> Range<usize> {
        if self.numel() == 0 {
            return 0..0;
        }
        let reach: usize = self.dims().map(|(len, stride)| (len - 1) * stride).sum();
        self.offset..self.offset + reach + 1
    }

    /// The position of every element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let runs = self.runs(self.rank);
        let offset = self.offset;
        (0..self.numel()).map(move |mut index| {
            runs.iter().rev().fold(offset, |position, &(len, stride)| {
                let along = index % len;
                index /= len;
                position + along * stride
            })
        })
    }

    /// Whether each dimension steps clear of all those with smaller strides, which proves that no
    /// two elements share a position.
    pub fn is_injective(&self) -> bool {
        let mut dims = self.runs(self.rank);
        dims.sort_unstable_by_key(|&(_, stride)| stride);
        let mut reach = 0;
        self.numel() == 0
            || dims.into_iter().all(|(len, stride)| {
                let clear = stride > reach;
                reach += (len - 1) * stride;
                clear
            })
    }

    /// The first `rank` dimensions as (length, stride), with those of one element dropped and those
    /// that continue each other merged.
    pub(crate) fn runs(&self, rank: usize) -> SmallVec<[(usize, usize); MAX_RANK]> {
        let mut runs = SmallVec::<[(usize, usize); MAX_RANK]>::new();
        for (len, stride) in self.dims().take(rank).filter(|&(len, _)| len != 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == len * stride => *outer = (outer.0 * len, stride),
                _ => runs.push((len, stride)),
            }
        }
        runs
    }

    fn dims(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    pub(crate) fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        let check = Check("transpose");
        let (first, second) = (check.dim(first, self.shape())?, check.dim(second, self.shape())?);
        let mut layout = *self;
        layout.shape.swap(first, second);
        layout.strides.swap(first, second);
        Ok(layout)
    }

    pub(crate) fn slice(&self, dim: isize, range: Range<usize>) -> Result<Self> {
        let check = Check("slice");
        let dim = check.dim(dim, self.shape())?;
        check.shape(range.start <= range.end && range.end <= self.shape[dim], || {
            format!("{range:?} is out of range for dimension {dim} of shape {:?}", self.shape())
        })?;
        let mut shape = self.shape;
        shape[dim] = range.len();
        let offset = self.offset + range.start * self.strides[dim];
        Self::new(&shape[..self.rank], self.strides(), offset)
    }

    pub(crate) fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        check_size(shape)?;
        let mut pairs = self.shape().iter().rev().zip(shape.iter().rev());
        let fits = shape.len() >= self.rank && pairs.all(|(&from, &to)| from == to || from == 1);
        Check("broadcast_to")
            .shape(fits, || format!("shape {:?} does not broadcast to {shape:?}", self.shape()))?;
        let mut strides = [0; MAX_RANK];
        strides[shape.len() - self.rank..shape.len()].copy_from_slice(self.strides());
        Self::new(shape, &strides[..shape.len()], self.offset)
    }

    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let check = Check("reshape");
        let target = Self::contiguous(shape)?;
        check.shape(target.numel() == self.numel(), || {
            format!("shapes {:?} and {shape:?} differ in their number of elements", self.shape())
        })?;
        if self.numel() == 0 {
            return Ok(target);
        }
        // Each new dimension takes a factor of one run, from the innermost outwards.
        let mut runs = self.runs(self.rank);
        let mut strides = [0; MAX_RANK];
        let (mut left, mut stride) = (1, 0);
        for (dim, &len) in shape.iter().enumerate().rev() {
            if left == 1 {
                (left, stride) = runs.pop().unwrap_or((1, 0));
            }
            check.shape(left.is_multiple_of(len), || {
                format!("{self:?} has no view of shape {shape:?}; make it `contiguous` first")
            })?;
            strides[dim] = stride;
            (left, stride) = (left / len, stride * len);
        }
        Self::new(shape, &strides[..shape.len()], self.offset)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, strides) = (self.shape(), self.strides());
        write!(f, "shape {shape:?} with strides {strides:?} at offset {}", self.offset)
    }
}

/// Empty dimensions count as one, so that no product of lengths overflows later.
fn check_size(shape: &[usize]) -> Result<()> {
    let check = Check("tensor");
    check.limit(shape.len(), MAX_RANK, || format!("rank {}", shape.len()))?;
    let size = shape.iter().fold(1usize, |size, &len| size.saturating_mul(len.max(1)));
    check.limit(size, MAX_ELEMENTS, || format!("the element count of shape {shape:?}"))
}

/// The shape that `a` and `b` both broadcast to, by NumPy's rule.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = long.to_vec();
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *len == 1 {
            *len = other;
        } else if other != 1 && other != *len {
            return None;
        }
    }
    Some(shape)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn dense(shape: &[usize]) -> Layout {
        Layout::contiguous(shape).unwrap()
    }

    fn positions(layout: Result<Layout>) -> Vec<usize> {
        layout.unwrap().positions().collect()
    }

    #[test]
    fn views_reach_the_expected_elements() {
        let matrix = dense(&[2, 3]);
        assert_eq!(positions(matrix.transpose(0, -1)), [0, 3, 1, 4, 2, 5]);
        assert_eq!(positions(matrix.slice(1, 1..3)), [1, 2, 4, 5]);
        assert_eq!(positions(dense(&[2, 1]).broadcast_to(&[2, 2, 2])), [0, 0, 1, 1, 0, 0, 1, 1]);
        assert_eq!(positions(Ok(dense(&[]))), [0]);
        assert_eq!(positions(matrix.slice(0, 2..2)), [0; 0]);
    }

    #[test]
    fn reshape_keeps_the_order_of_a_strided_view_or_refuses() {
        let padded = dense(&[2, 3, 10]).slice(2, 2..6).unwrap();
        for shape in [&[6, 4][..], &[3, 2, 2, 2], &[1, 6, 1, 4, 1]] {
            assert_eq!(positions(padded.reshape(shape)), positions(Ok(padded)));
        }
        for shape in [&[24][..], &[2, 12], &[4, 6], &[5, 5]] {
            assert!(matches!(padded.reshape(shape), Err(Error::Shape { .. })), "{shape:?}");
        }
    }

    #[test]
    fn sizes_past_the_limits_are_refused_without_overflow() {
        for layout in [
            Layout::contiguous(&[1; MAX_RANK + 1]),
            Layout::contiguous(&[usize::MAX, usize::MAX, 0]),
            Layout::contiguous(&[1 << 21, 1 << 20]),
            Layout::new(&[3], &[usize::MAX], 0),
            Layout::new(&[], &[], usize::MAX),
            dense(&[1]).broadcast_to(&[1 << 41]),
        ] {
            assert!(matches!(layout, Err(Error::TooLarge { .. })), "{layout:?}");
        }
    }

    #[test]
    fn repeated_positions_are_detected() {
        assert!(dense(&[4, 5]).transpose(0, 1).unwrap().is_injective());
        assert!(!dense(&[1, 5]).broadcast_to(&[2, 5]).unwrap().is_injective());
        assert!(!Layout::new(&[3, 3], &[2, 1], 0).unwrap().is_injective());
    }

    #[test]
    fn shapes_broadcast_from_the_right() {
        assert_eq!(broadcast_shapes(&[4, 1, 3], &[0, 1]), Some(vec![4, 0, 3]));
        assert_eq!(broadcast_shapes(&[2], &[2, 3]), None);
    }
}
