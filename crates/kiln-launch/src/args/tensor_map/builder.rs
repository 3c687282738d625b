//! The checked builder of a map.

use cubecl::prelude::Numeric;
use serde::{Deserialize, Serialize};

use super::{
    TensorMapInputsLaunch, TileMapArg,
    form::{CHUNK, Form, Slide, Swizzle},
    rules::describe,
};
use crate::{Check, DeviceKind, Error, Launch, MAX_NARROW, MAX_RANK, Result, Tensor};

/// How a map's boxes may travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transfer {
    /// By TMA if the device has it and the layout allows, and else by the copy.
    #[default]
    Best,
    /// By TMA, or else the map is refused with the rule that it breaks.
    Hardware,
    /// By the copy.
    Copy,
}

/// Turns a tensor into a source of boxes, or into a destination too.
///
/// Any view and any box will do, but TMA takes only some. Along the last dimension, a box whose side is
/// a multiple of 16 bytes starts at one too: the coordinate is rounded down, on every backend, unless the
/// map is [`unaligned`](Self::unaligned).
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorMapBuilder {
    tensor: Tensor,
    boxes: Boxes,
    swizzle: Swizzle,
    padding: usize,
    aligned: bool,
    transfer: Transfer,
}

#[derive(Clone, Debug)]
enum Boxes {
    Tiled(Vec<usize>),
    Matrices([usize; 2]),
    Im2col { window: Vec<Slide>, pixels: usize, channels: usize },
}

impl TensorMapBuilder {
    /// Boxes with one of `sides` for each dimension. A tile's rows count over all but the last.
    pub fn tiled(tensor: &Tensor, sides: impl Into<Vec<usize>>) -> Self {
        Self::new(tensor, Boxes::Tiled(sides.into()))
    }

    /// Boxes of `[rows, cols]` from the matrices over the last two dimensions, at the coordinates that
    /// [`TileMap::matrix`](super::TileMap::matrix) gives.
    ///
    /// Boxes are read along whichever way the memory runs, so one kernel suits a transposed view as
    /// well. For that, rows are rounded to 16 bytes just as columns are.
    pub fn matrices(tensor: &Tensor, sides: [usize; 2]) -> Self {
        Self::new(tensor, Boxes::Matrices(sides))
    }

    /// The windows of a convolution over `tensor`, which is [batch, 1 to 3 spatial dimensions, channels].
    ///
    /// A coordinate is (pixel, tap, channel). Pixels count the window's positions over the batch, and
    /// taps its elements, both in row-major order. A box is one tap of `pixels` by `channels`. It is all
    /// zeros if its pixel is negative, or if there is no such tap.
    pub fn im2col(tensor: &Tensor, window: impl Into<Vec<Slide>>, [pixels, channels]: [usize; 2]) -> Self {
        Self::new(tensor, Boxes::Im2col { window: window.into(), pixels, channels })
    }

    fn new(tensor: &Tensor, boxes: Boxes) -> Self {
        let (swizzle, transfer) = Default::default();
        Self { tensor: tensor.clone(), boxes, swizzle, padding: 0, aligned: true, transfer }
    }

    /// Swizzles the tile's memory.
    pub fn swizzle(self, swizzle: Swizzle) -> Self {
        Self { swizzle, ..self }
    }

    /// Leaves 16 bytes of unspecified contents after each line of the tile. Like a swizzle, that spreads
    /// a column over the banks, but the lines stay evenly spaced.
    pub fn padded(self) -> Self {
        Self { padding: CHUNK, ..self }
    }

    /// Lets a box start at any element. TMA cannot.
    pub fn unaligned(self) -> Self {
        Self { aligned: false, ..self }
    }

    /// Chooses how boxes travel.
    pub fn transfer(self, transfer: Transfer) -> Self {
        Self { transfer, ..self }
    }

    /// Whether a device with TMA could load these boxes with it.
    pub fn suits_hardware(&self) -> bool {
        self.form(Check("tensor_map"))
            .is_ok_and(|(tensor, form)| describe(tensor.layout(), &form, tensor.context().device()).is_ok())
    }

    /// Checks the map, and gives the launch argument of a [`TileMap`](super::TileMap).
    pub fn build(&self, launch: &Launch) -> Result<TileMapArg> {
        self.argument(launch)
    }

    /// The same for a [`TileMapMut`](super::TileMapMut). The tensor must be a view of a result or of a temporary.
    pub fn build_mut(&self, launch: &Launch) -> Result<TileMapArg<true>> {
        let is_tiled = !matches!(self.boxes, Boxes::Im2col { .. });
        Check(launch.op()).argument(is_tiled, || "an im2col map cannot be stored to".into())?;
        launch.check_writes(&self.tensor)?;
        self.argument(launch)
    }

    fn argument<const WRITABLE: bool>(&self, launch: &Launch) -> Result<TileMapArg<WRITABLE>> {
        let (op, device) = (launch.op(), launch.device());
        launch.context().check_owned(op, "tensor_map", &self.tensor)?;
        let (tensor, mut form) = self.form(Check(op))?;
        launch.addresses(&tensor);
        form.writable = WRITABLE;
        form.lanes = form.grains[form.rank - 1].min(device.max_lanes);
        let descriptor = describe(tensor.layout(), &form, tensor.context().device());
        if let Ok(descriptor) = &descriptor {
            // The copy follows the descriptor too, so that a device without TMA tests it.
            (form.order, form.repeated) = (descriptor.order, descriptor.repeated);
        }
        form.hardware = descriptor.is_ok() && device.has_tma() && self.transfer != Transfer::Copy;
        if self.transfer == Transfer::Hardware && !form.hardware {
            let rule = descriptor.err().unwrap_or_else(|| format!("{} has none", device.name));
            return Err(Error::Tma { op, rule });
        }
        TileMapArg::new(launch, &tensor, form, descriptor.ok())
    }

    /// The tensor as the kernel sees it, and the form of its boxes.
    fn form(&self, check: Check) -> Result<(Tensor, Form)> {
        let (tensor, transposed, mut sides) = self.oriented(check)?;
        let (rank, size, shape) = (tensor.rank(), tensor.dtype().size(), tensor.shape());
        let longest = shape.iter().copied().max().unwrap_or(0);
        check.limit(longest, MAX_NARROW, || format!("a dimension of {longest} in a tensor map"))?;
        let (window, lines) = match &self.boxes {
            Boxes::Im2col { window, pixels, .. } => (Some(check_window(check, shape, window)?), *pixels),
            _ => (None, sides[..rank - 1].iter().fold(1, |lines, side| side.saturating_mul(lines))),
        };
        let width = sides[rank - 1];
        let pitch = width.saturating_add(self.padding / size);
        check.shape(lines > 0 && width > 0, || format!("a box of {lines} lines of {width} is empty"))?;
        let bytes = lines.saturating_mul(pitch).saturating_mul(size);
        let limit = tensor.context().device().shared_bytes;
        check.limit(bytes, limit, || format!("a box of {bytes} bytes"))?;

        sides.resize(MAX_RANK, 1);
        let rounded = rank - if matches!(self.boxes, Boxes::Matrices(_)) { 2 } else { 1 }..rank;
        let grains = std::array::from_fn(|dim| {
            let whole = self.aligned && rounded.contains(&dim) && (sides[dim] * size).is_multiple_of(CHUNK);
            if whole { CHUNK / size } else { 1 }
        });
        let (sides, swizzle) = (std::array::from_fn(|dim| sides[dim]), self.swizzle);
        let form = Form {
            rank,
            sides,
            pitch,
            swizzle,
            transposed,
            window,
            grains,
            ..Form::padded(lines, width, size)
        };
        Ok((tensor, form))
    }

    /// The view to load from, whether it is transposed, and the box's side along each of its dimensions.
    fn oriented(&self, check: Check) -> Result<(Tensor, bool, Vec<usize>)> {
        let (tensor, rank) = (&self.tensor, self.tensor.rank());
        let needs = |holds: bool, what: &str| {
            check.shape(holds, || format!("a tensor map of shape {:?} needs {what}", tensor.shape()))
        };
        match &self.boxes {
            Boxes::Tiled(sides) => {
                needs(rank > 0 && rank == sides.len(), &format!("a side for each dimension, not {sides:?}"))?;
                Ok((tensor.clone(), false, sides.clone()))
            }
            &Boxes::Matrices([rows, cols]) => {
                needs(rank >= 2, "two dimensions or more")?;
                let mut shape: Vec<_> = tensor.layout().runs(rank - 2).iter().map(|&(len, _)| len).collect();
                let mut sides = vec![1; shape.len()];
                shape.extend(&tensor.shape()[rank - 2..]);
                let merged = tensor.reshape(shape)?;
                let transposed = matches!(*tensor.layout().strides(), [.., 1, step] if step != 1);
                sides.extend(if transposed { [cols, rows] } else { [rows, cols] });
                Ok((if transposed { merged.transpose(-2, -1)? } else { merged }, transposed, sides))
            }
            Boxes::Im2col { window, channels, .. } => {
                needs((3..=5).contains(&rank), "3 to 5 dimensions for im2col")?;
                needs(rank == window.len() + 2, &format!("{} slides, not {}", rank - 2, window.len()))?;
                Ok((tensor.clone(), false, [vec![1; rank - 1], vec![*channels]].concat()))
            }
        }
    }
}

impl Launch<'_> {
    /// The matrices of `tensor`, for a kernel that loads blocks of any size from a [`TileMap`](super::TileMap). A vector is
    /// one row.
    pub fn map(&self, tensor: &Tensor) -> Result<TileMapArg> {
        self.blocks(tensor, false)?.build(self)
    }

    /// The same for a [`TileMapMut`](super::TileMapMut), of a result or a temporary.
    pub fn map_mut(&self, tensor: &Tensor) -> Result<TileMapArg<true>> {
        self.blocks(tensor, true)?.build_mut(self)
    }

    /// The same for two, as [`TensorMapInputs`](super::TensorMapInputs).
    pub fn maps<E: Numeric, R: Numeric>(
        &self,
        lhs: &Tensor,
        rhs: &Tensor,
    ) -> Result<TensorMapInputsLaunch<E, R>> {
        Ok(TensorMapInputsLaunch::new(self.map(lhs)?, self.map(rhs)?))
    }

    fn blocks(&self, tensor: &Tensor, is_written: bool) -> Result<TensorMapBuilder> {
        let matrices = tensor.reshape([&[1, 1][tensor.rank().min(2)..], tensor.shape()].concat())?;
        // A CPU loads vectors from any address, and columns are written an element at a time.
        let is_transposed = matches!(*matrices.layout().strides(), [.., 1, step] if step != 1);
        let is_scalar = matches!(self.device().kind, DeviceKind::Cpu(_)) || is_written && is_transposed;
        let side = if is_scalar { 1 } else { CHUNK / tensor.dtype().size() };
        Ok(TensorMapBuilder::matrices(&matrices, [side; 2]).transfer(Transfer::Copy))
    }
}

fn check_window(check: Check, shape: &[usize], window: &[Slide]) -> Result<[Slide; 3]> {
    let (mut pixels, mut taps) = (shape[0], 1usize);
    for (&slide, &len) in window.iter().zip(&shape[1..]) {
        let positive = slide.taps > 0 && slide.stride > 0 && slide.dilation > 0;
        check.shape(positive && slide.positions(len) > 0, || {
            format!("{slide:?} has no position along {len}")
        })?;
        let farthest =
            len.saturating_add(slide.padding.saturating_mul(2)).max(slide.stride).max(slide.dilation);
        check.limit(farthest, MAX_NARROW, || format!("the extent of {slide:?}"))?;
        (pixels, taps) = (pixels.saturating_mul(slide.positions(len)), taps.saturating_mul(slide.taps));
    }
    check.limit(pixels.max(taps), MAX_NARROW, || format!("a window of {taps} taps at {pixels} pixels"))?;
    Ok(std::array::from_fn(|dim| window.get(dim).copied().unwrap_or(Slide::new(1))))
}
