//! The weight of a linear layer: as it is, laid out for the device, or quantized.

use std::sync::Arc;

use kiln_array::Cast;
use kiln_launch::{Check, Context, DType, DeviceKind, Layout, Result, Tensor, runtime::try_vec};

use crate::{Quantization, gemm::Rhs};

/// The rows in a quantized panel on a GPU: a word of each fills the least that it reads from memory.
pub(crate) const GPU_PANEL: usize = 8;

/// The weight of a [`Linear`](crate::Linear): a tensor, a packed copy of one, or quantized blocks. It is
/// [outputs, inputs], or for a gated layer [2, outputs, inputs].
#[derive(Clone, Debug)]
pub struct Weight {
    tensor: Tensor,
    /// What `tensor` stands for, if it is [panel, part, input or word, lane].
    panels: Option<Panels>,
    /// Whether `tensor` has a first dimension of experts besides.
    is_stack: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Panels {
    pub outputs: usize,
    pub inputs: usize,
    pub format: Option<Quantization>,
    /// Whether no quantized weight can overflow f16.
    pub fits_f16: bool,
}

impl Weight {
    /// A copy of `weight`, of the same type, in the order that its device reads fastest. Make it
    /// once for a weight that is used many times.
    ///
    /// On a CPU that order is [panel, part, input, lane], where a panel is one vector of outputs:
    /// each core then reads one unbroken stream, and sums nothing across lanes. On a GPU it is
    /// row-major.
    pub fn pack(weight: &Tensor) -> Result<Self> {
        Self::packed(weight, false)
    }

    pub(crate) fn packed(weight: &Tensor, is_stack: bool) -> Result<Self> {
        let check = Check("pack_weight");
        check.float("weight", weight)?;
        let [experts, parts, outputs, inputs] = dims(check, weight.shape(), is_stack)?;
        let (context, dtype) = (weight.context(), weight.dtype());
        let copy = |from: &Tensor, to: &Tensor| context.run(&Cast::new(from, dtype), Some(to), None);
        if let DeviceKind::Gpu(_) = context.device().kind {
            return Ok(Self::plain(&copy(weight, &context.empty(weight.shape(), dtype)?)?, is_stack));
        }
        let lanes = context.device().lanes();
        let panels = context.empty(&[experts, outputs.div_ceil(lanes), parts, inputs, lanes], dtype)?;
        let whole = outputs / lanes;
        // The lanes past the last output stay unspecified; their sums are never stored.
        for (range, width) in [(0..whole, lanes), (whole..panels.shape()[1], outputs % lanes)] {
            let first = range.start * lanes;
            let rows = weight.slice(-2, first..first + range.len() * width)?;
            let rows = rows.reshape([experts, parts, range.len(), width, inputs])?.transpose(1, 2)?;
            copy(&rows.transpose(3, 4)?, &panels.slice(1, range)?.slice(4, 0..width)?)?;
        }
        let tensor = if is_stack { panels } else { panels.select(0, 0)? };
        Ok(Self { tensor, panels: Some(Panels { outputs, inputs, format: None, fits_f16: false }), is_stack })
    }

    /// Uploads a quantized weight of `shape`. `blocks` has its rows byte for byte as in a GGUF file.
    ///
    /// The host puts the bits in the order that the device reads fastest, and rounds nothing. They take as much
    /// memory as in the file, or for blocks of 256 up to 6% more.
    pub fn quantized(
        context: &Context,
        blocks: &[u8],
        format: Quantization,
        shape: &[usize],
    ) -> Result<Self> {
        Self::of_blocks(context, blocks, format, shape, false)
    }

    pub(crate) fn of_blocks(
        context: &Context,
        blocks: &[u8],
        format: Quantization,
        shape: &[usize],
        is_stack: bool,
    ) -> Result<Self> {
        let check = Check("quantized_weight");
        let ([experts, parts, outputs, inputs], len) = (dims(check, shape, is_stack)?, format.block_len());
        let wanted = Layout::contiguous(shape)?.numel() / len * format.block_bytes();
        check.shape(inputs > 0 && inputs.is_multiple_of(len), || {
            format!("a row has {inputs} weights, but must be one or more whole {format} blocks of {len}")
        })?;
        check.shape(blocks.len() == wanted, || {
            format!(
                "shape {shape:?} takes {wanted} bytes of {format} blocks, but {} were given",
                blocks.len()
            )
        })?;
        let lanes = match context.device().kind {
            DeviceKind::Cpu(_) => context.device().lanes(),
            DeviceKind::Gpu(_) => GPU_PANEL,
        };
        let (words, row_bytes) = (format.row_words(inputs), inputs / len * format.block_bytes());
        let shape = [experts, outputs.div_ceil(lanes), parts, words, lanes];
        let count = Layout::contiguous(&shape)?.numel();
        let (mut panels, mut row) = (try_vec::<i32>(check.0, count)?, vec![0; words]);
        panels.resize(count, 0);
        let mut fits_f16 = true;
        for (index, blocks) in blocks.chunks(row_bytes).enumerate() {
            row.fill(0);
            format.repack(blocks, &mut row);
            fits_f16 &= format.fits_f16(&row);
            let (expert, part, output) = (index / outputs / parts, index / outputs % parts, index % outputs);
            let lines = panels[((expert * shape[1] + output / lanes) * parts + part) * words * lanes..]
                .chunks_exact_mut(lanes);
            lines.zip(&row).for_each(|(line, &word)| line[output % lanes] = word as i32);
        }
        // A copy is aligned for the kernels' vectors, which the vector is not.
        Ok(Self {
            tensor: context.tensor(&panels, &shape[usize::from(!is_stack)..])?,
            is_stack,
            panels: Some(Panels { outputs, inputs, format: Some(format), fits_f16 }),
        })
    }

    /// Uploads a weight of `shape` from the native-endian bytes of its floats, in the order that [`pack`](Self::pack)
    /// gives. The device never holds a second copy.
    pub fn upload(context: &Context, bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_mapped(context, &Arc::new(bytes), dtype, shape)
    }

    /// Like [`upload`](Self::upload), from the bytes of a mapped file. It does not keep `bytes`.
    pub fn from_mapped<F: AsRef<[u8]> + Send + Sync + ?Sized + 'static>(
        context: &Context,
        bytes: &Arc<F>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::of_bytes(context, bytes, dtype, shape, false)
    }

    pub(crate) fn of_bytes<F: AsRef<[u8]> + Send + Sync + ?Sized + 'static>(
        context: &Context,
        bytes: &Arc<F>,
        dtype: DType,
        shape: &[usize],
        is_stack: bool,
    ) -> Result<Self> {
        let (check, given) = (Check("upload_weight"), (**bytes).as_ref().len());
        dims(check, shape, is_stack)?;
        let wanted = Layout::contiguous(shape)?.numel() * dtype.size();
        check.argument(DType::FLOATS.contains(&dtype), || format!("a weight cannot be {dtype}"))?;
        check.shape(given == wanted, || {
            format!("shape {shape:?} takes {wanted} bytes of {dtype}, but {given} were given")
        })?;
        let rows = context.tensor_from_mapped(bytes, 0, shape, dtype)?;
        if matches!(context.device().kind, DeviceKind::Gpu(_)) || given == 0 {
            return Ok(Self::plain(&rows, is_stack));
        }
        let weight = Self::packed(&rows, is_stack)?;
        weight.tensor.wait().map(|()| weight)
    }

    /// The type of its floats, unless it is quantized.
    pub fn dtype(&self) -> Option<DType> {
        self.panels.and_then(|panels| panels.format).is_none().then(|| self.tensor.dtype())
    }

    /// The same weight with its floats rounded to `dtype`. One that has that type, or is quantized, is not copied.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        Check("cast_weight")
            .argument(DType::FLOATS.contains(&dtype), || format!("a weight cannot be {dtype}"))?;
        if self.dtype().is_none_or(|own| own == dtype) {
            return Ok(self.clone());
        }
        Ok(Self { tensor: self.tensor.context().run(&Cast::new(&self.tensor, dtype), None, None)?, ..*self })
    }

    /// Its size on the device, in bytes.
    pub fn bytes(&self) -> usize {
        self.tensor.bytes()
    }

    pub(crate) fn plain(tensor: &Tensor, is_stack: bool) -> Self {
        Self { tensor: tensor.clone(), panels: None, is_stack }
    }

    /// The number of its experts, if it has any.
    pub(crate) fn experts(&self) -> Option<usize> {
        self.is_stack.then(|| self.tensor.shape().first().copied().unwrap_or(0))
    }

    /// One part of a checked weight, as a weight that is not gated.
    pub(crate) fn part(&self, part: usize) -> Result<Self> {
        let tensor = match self.panels {
            Some(_) => self.tensor.slice(-3, part..part + 1)?,
            None if self.tensor.rank() == 2 + usize::from(self.is_stack) => self.tensor.clone(),
            None => self.tensor.select(-3, part as isize)?,
        };
        Ok(Self { tensor, ..*self })
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The weight as operand B of a GEMM, and its number of parts.
    pub(crate) fn rhs(&self, check: Check) -> Result<(Rhs, usize)> {
        match self.panels {
            Some(panels) => {
                Ok((Rhs::Panels(self.tensor.clone(), panels), self.tensor.shape()[self.tensor.rank() - 3]))
            }
            None => {
                check.float("weight", &self.tensor)?;
                let [_, parts, ..] = dims(check, self.tensor.shape(), self.is_stack)?;
                Ok((Rhs::Matrices(self.tensor.transpose(-2, -1)?), parts))
            }
        }
    }
}

/// The experts, parts, outputs and inputs of a weight.
fn dims(check: Check, shape: &[usize], is_stack: bool) -> Result<[usize; 4]> {
    let own = shape.get(usize::from(is_stack)..).unwrap_or_default();
    check.shape(matches!(own, [2, _, _] | [_, _]), || {
        format!(
            "`weight` has shape {shape:?}, but must be [{}outputs, inputs]",
            if is_stack { "experts, " } else { "" }
        )
    })?;
    Ok([if is_stack { shape[0] } else { 1 }, own.len() - 1, own[own.len() - 2], own[own.len() - 1]])
}

impl From<&Tensor> for Weight {
    fn from(tensor: &Tensor) -> Self {
        Self::plain(tensor, false)
    }
}

impl From<&Weight> for Weight {
    fn from(weight: &Weight) -> Self {
        weight.clone()
    }
}
