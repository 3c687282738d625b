//! Tensor maps: the rules of `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`, and the ISA's access modes.
//! Dimension 0 is the innermost.

use std::sync::{Mutex, PoisonError};

use crate::fault::{Result, ensure, fault};

/// The size of a `CUtensorMap`.
pub(crate) const BYTES: usize = 128;

/// A map's bytes are opaque, so here they are this mark and its place among those that were encoded.
const MARK: &[u8; 8] = b"kiln-sim";
static ENCODED: Mutex<Vec<TensorMap>> = Mutex::new(Vec::new());

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorMap {
    pub address: u64,
    pub element_bytes: usize,
    pub dims: Vec<u64>,
    /// The bytes between neighbours along each dimension but the first.
    pub strides: Vec<u64>,
    pub traversal_strides: Vec<u32>,
    pub mode: AccessMode,
    /// 16 for no swizzle.
    pub swizzle_span: usize,
    pub fills_with_nan: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AccessMode {
    Tiled { box_dims: Vec<u32> },
    Im2col { lower: Vec<i32>, upper: Vec<i32>, channels: u32, pixels: u32 },
}

/// Bytes that are adjacent in a box and in global memory, or that are out of bounds.
pub(crate) struct Run {
    pub address: Option<u64>,
    pub len: usize,
}

/// Where a swizzle moves a byte of shared memory: the number of its line of 128 bytes flips that of its chunk of 16.
pub(crate) fn swizzle(address: usize, span: usize) -> usize {
    address ^ (address / 128 % (span / 16) * 16)
}

impl TensorMap {
    pub fn encode(self) -> Result<[u8; BYTES]> {
        self.check()?;
        let (mut encoded, mut bytes) = (ENCODED.lock().unwrap_or_else(PoisonError::into_inner), [0; BYTES]);
        bytes[..16].copy_from_slice(&[*MARK, (encoded.len() as u64).to_le_bytes()].concat());
        encoded.push(self);
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let place =
            bytes.strip_prefix(MARK).and_then(<[u8]>::first_chunk).map(|place| u64::from_le_bytes(*place));
        let map = place.and_then(|place| {
            ENCODED.lock().unwrap_or_else(PoisonError::into_inner).get(place as usize).cloned()
        });
        map.ok_or_else(|| fault!(Undefined, "the driver did not encode this tensor map"))
    }

    fn line_len(&self) -> usize {
        match &self.mode {
            AccessMode::Tiled { box_dims } => box_dims[0] as usize,
            AccessMode::Im2col { channels, .. } => *channels as usize,
        }
    }

    fn check(&self) -> Result<()> {
        let rule =
            |holds: bool, rule: &str| if holds { Ok(()) } else { Err(fault!(Invalid, "{rule}: {self:?}")) };
        let (rank, line_bytes) = (self.dims.len(), self.line_len() * self.element_bytes);
        rule(self.address.is_multiple_of(16), "a tensor starts at a multiple of 16 bytes")?;
        rule(self.dims.iter().all(|dim| (1..=1 << 32).contains(dim)), "a dimension is 1 to 2^32")?;
        rule(
            self.strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40),
            "a stride is a multiple of 16 below 2^40",
        )?;
        rule(
            self.traversal_strides.iter().all(|stride| (1..=8).contains(stride)),
            "a traversal stride is 1 to 8",
        )?;
        rule(line_bytes > 0 && line_bytes.is_multiple_of(16), "a box's line is a multiple of 16 bytes")?;
        rule(
            self.swizzle_span == 16 || line_bytes <= self.swizzle_span,
            "a box's line fits its swizzle's span",
        )?;
        ensure!(
            self.swizzle_span == 16 || line_bytes == self.swizzle_span,
            Unknown,
            "a line that is shorter than its swizzle's span"
        );
        match &self.mode {
            AccessMode::Tiled { box_dims } => {
                rule(box_dims.iter().all(|side| (1..=256).contains(side)), "a box's side is 1 to 256")
            }
            AccessMode::Im2col { lower, upper, channels, pixels } => {
                let bound = 1 << (self.offset_bits() - 1);
                rule(
                    lower.iter().chain(upper).all(|corner| (-bound..bound).contains(corner)),
                    "a corner is out of range",
                )?;
                let has_area = (0..rank - 2)
                    .all(|dim| self.dims[dim + 1] as i64 + i64::from(upper[dim] - lower[dim]) > 0);
                rule(has_area, "the bounding box has an area")?;
                rule(
                    *channels <= 256 && (1..=1024).contains(pixels),
                    "a box has up to 256 channels and 1024 pixels",
                )
            }
        }
    }

    /// The bits of an im2col corner or offset.
    fn offset_bits(&self) -> usize {
        16 / (self.dims.len() - 2)
    }

    /// An element that is out of bounds.
    pub fn fill(&self) -> Vec<u8> {
        // The pattern of hardware's special NaN is a NaN in every float type.
        if self.fills_with_nan { vec![0xf7, 0x7f] } else { vec![0] }
    }

    /// The box at `start`, line after line.
    pub fn runs(&self, start: &[i64], im2col_offsets: &[i64]) -> Result<Vec<Run>> {
        let (rank, size) = (self.dims.len(), self.element_bytes as i64);
        ensure!(start.len() == rank, Undefined, "{} coordinates for a map of rank {rank}", start.len());
        ensure!(start[0] * size % 16 == 0, OutOfBounds, "a box starts at byte {} of a line", start[0] * size);
        let (first, end) = (start[0], start[0] + self.line_len() as i64);
        let [from, to] = [0, self.dims[0] as i64].map(|edge| edge.clamp(first, end));
        let line = |position: Vec<i64>| {
            let is_inside = from < to
                && position.iter().zip(&self.dims[1..]).all(|(&at, &dim)| (0..dim as i64).contains(&at));
            let offsets = position.iter().zip(&self.strides).map(|(&at, stride)| at as u64 * stride);
            let address = is_inside.then(|| self.address + offsets.sum::<u64>() + (from * size) as u64);
            [(None, from - first), (address, to - from), (None, end - to)]
        };
        let runs = self.lines(start, im2col_offsets)?.into_iter().flat_map(line).filter(|&(_, len)| len > 0);
        Ok(runs.map(|(address, len)| Run { address, len: (len * size) as usize }).collect())
    }

    /// For each line of a box, its coordinates past the first.
    fn lines(&self, start: &[i64], offsets: &[i64]) -> Result<Vec<Vec<i64>>> {
        let (mut position, steps) = (start[1..].to_vec(), &self.traversal_strides[1..]);
        // The range along each dimension, at whose end the next dimension takes a step.
        let (count, ranges): (u32, Vec<_>) = match &self.mode {
            AccessMode::Tiled { box_dims } => {
                ensure!(offsets.is_empty(), Undefined, "an im2col copy through a tiled map");
                let sides = || box_dims[1..].iter().zip(steps);
                let ranges =
                    sides().zip(&position).map(|((&side, _), &first)| first..first + i64::from(side));
                (sides().map(|(side, step)| side.div_ceil(*step)).product(), ranges.collect())
            }
            AccessMode::Im2col { lower, upper, pixels, .. } => {
                ensure!(offsets.len() == lower.len(), Undefined, "a tiled copy through an im2col map");
                ensure!(
                    offsets.iter().all(|offset| offset >> self.offset_bits() == 0),
                    Undefined,
                    "the im2col offsets {offsets:?}"
                );
                let range =
                    |dim: usize| i64::from(lower[dim])..self.dims[dim + 1] as i64 + i64::from(upper[dim]);
                let ranges: Vec<_> =
                    (0..lower.len()).map(range).chain(std::iter::once(i64::MIN..i64::MAX)).collect();
                let is_inside = ranges.iter().zip(&position).all(|(range, at)| range.contains(at));
                ensure!(is_inside, Undefined, "the filter's base {start:?} lies outside the bounding box");
                (*pixels, ranges)
            }
        };
        let next = |_| {
            let line = position
                .iter()
                .zip(offsets.iter().chain(std::iter::repeat(&0)))
                .map(|(at, offset)| at + offset)
                .collect();
            for ((at, range), &step) in position.iter_mut().zip(&ranges).zip(steps) {
                *at += i64::from(step);
                if *at < range.end {
                    break;
                }
                *at = range.start;
            }
            line
        };
        Ok((0..count).map(next).collect())
    }
}
