//! The weight of a linear layer: as it is, laid out for the device, or quantized.

use kiln_array::Cast;
use kiln_launch::{Check, Context, DType, DeviceKind, Layout, Result, Tensor};

use crate::{Quantization, product::Right};

/// The rows in a quantized panel on a GPU: a word of each fills the least that it reads from memory.
pub(crate) const GPU_PANEL: usize = 8;

/// The weight of a [`Linear`](crate::Linear): a tensor, a packed copy of one, or quantized blocks. It is
/// [outputs, inputs], or for a gated layer [2, outputs, inputs].
#[derive(Clone, Debug)]
pub struct Weight {
    tensor: Tensor,
    /// What `tensor` stands for, if it is [panel, part, input or word, lane].
    panels: Option<Panels>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Panels {
    pub outputs: usize,
    pub inputs: usize,
    pub format: Option<Quantization>,
}

impl Weight {
    /// A copy of `weight`, of the same type, in the order that its device reads fastest. Make it
    /// once for a weight that is used many times.
    ///
    /// On a CPU that order is [panel, part, input, lane], where a panel is one vector of outputs:
    /// each core then reads one unbroken stream, and sums nothing across lanes. On a GPU it is
    /// row-major.
    pub fn pack(weight: &Tensor) -> Result<Self> {
        let check = Check("pack_weight");
        check.float("weight", weight)?;
        let [parts, outputs, inputs] = dims(check, weight.shape())?;
        let (context, dtype) = (weight.context(), weight.dtype());
        let copy = |from: &Tensor, to: &Tensor| context.run(&Cast::new(from, dtype), Some(to), None);
        if let DeviceKind::Gpu(_) = context.device().kind {
            return Ok(Self::from(&copy(weight, &context.empty(weight.shape(), dtype)?)?));
        }
        let lanes = context.device().lanes();
        let panels = context.empty(&[outputs.div_ceil(lanes), parts, inputs, lanes], dtype)?;
        let whole = outputs / lanes;
        // The lanes past the last output stay unspecified; their sums are never stored.
        for (range, width) in [(0..whole, lanes), (whole..panels.shape()[0], outputs % lanes)] {
            let first = range.start * lanes;
            let rows = weight.slice(-2, first..first + range.len() * width)?;
            let rows = rows.reshape([parts, range.len(), width, inputs])?.transpose(0, 1)?;
            copy(&rows.transpose(2, 3)?, &panels.slice(0, range)?.slice(3, 0..width)?)?;
        }
        Ok(Self { tensor: panels, panels: Some(Panels { outputs, inputs, format: None }) })
    }

    /// Uploads a quantized weight of `shape`. `blocks` has its rows byte for byte as in a GGUF file.
    ///
    /// The host puts the bits in the order that the device reads fastest, and rounds nothing. They take as much
    /// memory as in the file, or for the `_K` formats up to 3% more.
    pub fn quantized(
        context: &Context,
        blocks: &[u8],
        format: Quantization,
        shape: &[usize],
    ) -> Result<Self> {
        let check = Check("quantized_weight");
        let ([parts, outputs, inputs], len) = (dims(check, shape)?, format.block_len());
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
        let (mut panels, mut row) =
            (Interleaved::new([parts, outputs, words], lanes, DType::I32)?, Vec::new());
        for (index, blocks) in blocks.chunks(row_bytes).enumerate() {
            row.clear();
            row.resize(words, 0);
            format.repack(blocks, &mut row);
            panels.put::<4>(index, bytemuck::cast_slice(&row));
        }
        Ok(Self {
            tensor: panels.upload(context)?,
            panels: Some(Panels { outputs, inputs, format: Some(format) }),
        })
    }

    /// Uploads a weight of `shape` from the native-endian bytes of its floats, in the order that [`pack`](Self::pack)
    /// gives. The host arranges them, so the device never holds a second copy.
    pub fn upload(context: &Context, bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let check = Check("upload_weight");
        let ([parts, outputs, inputs], wanted) =
            (dims(check, shape)?, Layout::contiguous(shape)?.numel() * dtype.size());
        check.argument(DType::FLOATS.contains(&dtype), || format!("a weight cannot be {dtype}"))?;
        check.shape(bytes.len() == wanted, || {
            format!("shape {shape:?} takes {wanted} bytes of {dtype}, but {} were given", bytes.len())
        })?;
        if matches!(context.device().kind, DeviceKind::Gpu(_)) || bytes.is_empty() {
            return Ok(Self::from(&context.tensor_from_bytes(bytes, shape, dtype)?));
        }
        let mut panels = Interleaved::new([parts, outputs, inputs], context.device().lanes(), dtype)?;
        let put = if dtype == DType::F32 { Interleaved::put::<4> } else { Interleaved::put::<2> };
        bytes.chunks(inputs * dtype.size()).enumerate().for_each(|(index, row)| put(&mut panels, index, row));
        drop(bytes);
        Ok(Self { tensor: panels.upload(context)?, panels: Some(Panels { outputs, inputs, format: None }) })
    }

    /// Its size on the device, in bytes.
    pub fn bytes(&self) -> usize {
        self.tensor.bytes()
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The weight as the right operand of a product, and its number of parts.
    pub(crate) fn right(&self, check: Check) -> Result<(Right, usize)> {
        match self.panels {
            Some(panels) => Ok((Right::Panels(self.tensor.clone(), panels), self.tensor.shape()[1])),
            None => {
                check.float("weight", &self.tensor)?;
                let [parts, ..] = dims(check, self.tensor.shape())?;
                Ok((Right::Matrices(self.tensor.transpose(-2, -1)?), parts))
            }
        }
    }
}

/// Panels on the host, while they get their rows.
struct Interleaved {
    bytes: Vec<u8>,
    shape: [usize; 4],
    outputs: usize,
    dtype: DType,
}

impl Interleaved {
    fn new([parts, outputs, len]: [usize; 3], lanes: usize, dtype: DType) -> Result<Self> {
        let shape = [outputs.div_ceil(lanes), parts, len, lanes];
        Ok(Self { bytes: vec![0; Layout::contiguous(&shape)?.numel() * dtype.size()], shape, outputs, dtype })
    }

    /// Writes row number `index`, whose elements have `SIZE` bytes.
    fn put<const SIZE: usize>(&mut self, index: usize, row: &[u8]) {
        let ([_, parts, len, lanes], output) = (self.shape, index % self.outputs);
        let first = (output / lanes * parts + index / self.outputs) * len * lanes;
        let (lines, lane) =
            (self.bytes.as_chunks_mut::<SIZE>().0[first..].chunks_exact_mut(lanes), output % lanes);
        for (line, element) in lines.zip(row.as_chunks().0) {
            line[lane] = *element;
        }
    }

    fn upload(self, context: &Context) -> Result<Tensor> {
        context.tensor_from_bytes(self.bytes, &self.shape, self.dtype)
    }
}

/// The parts, outputs and inputs of a weight.
fn dims(check: Check, shape: &[usize]) -> Result<[usize; 3]> {
    check.shape(matches!(shape, [2, _, _] | [_, _]), || {
        format!("`weight` has shape {shape:?}, but must be [outputs, inputs]")
    })?;
    Ok([shape.len() - 1, shape[shape.len() - 2], shape[shape.len() - 1]])
}

impl From<&Tensor> for Weight {
    fn from(tensor: &Tensor) -> Self {
        Self { tensor: tensor.clone(), panels: None }
    }
}

impl From<&Weight> for Weight {
    fn from(weight: &Weight) -> Self {
        weight.clone()
    }
}
