//! A projection on the host, between its file and the device.

use std::ops::Range;

use anyhow::{Result, ensure};
use kiln_hub::{Bytes, Encoding, Stored};

pub(crate) struct Matrix {
    pub name: String,
    pub weight: Stored,
    pub bias: Option<Stored>,
    pub outputs: usize,
    pub inputs: usize,
}

impl Matrix {
    pub fn is_like(&self, other: &Self) -> bool {
        let encodings =
            |matrix: &Self| (matrix.weight.encoding, matrix.bias.as_ref().map(|bias| bias.encoding));
        encodings(self) == encodings(other)
    }

    /// Adds the outputs of `other`, which is like it.
    pub fn append(&mut self, other: Self) {
        self.outputs += other.outputs;
        for (own, more) in
            [&mut self.weight].into_iter().chain(&mut self.bias).zip([other.weight].iter().chain(&other.bias))
        {
            own.bytes.to_mut().extend_from_slice(&more.bytes);
        }
    }

    /// Puts the outputs of each head that turn together half a head apart. GGUF's Llama has them side by side.
    pub fn part_pairs(&mut self, head_dim: usize) {
        for stored in [&mut self.weight].into_iter().chain(&mut self.bias) {
            let row = stored.bytes.len() / self.outputs;
            for head in stored.bytes.to_mut().chunks_mut(head_dim * row) {
                for (at, values) in head.to_vec().chunks(row).enumerate() {
                    head[(at % 2 * head_dim / 2 + at / 2) * row..][..row].copy_from_slice(values);
                }
            }
        }
    }

    /// Only these of its outputs.
    pub fn with_outputs(mut self, outputs: &Range<usize>) -> Self {
        for stored in
            [&mut self.weight].into_iter().chain(&mut self.bias).filter(|_| outputs.len() < self.outputs)
        {
            let row = stored.bytes.len() / self.outputs;
            stored.bytes = Bytes::Owned(stored.bytes[outputs.start * row..outputs.end * row].to_vec());
        }
        Self { outputs: outputs.len(), ..self }
    }

    /// The part of its sums that these inputs give. The first part has the bias.
    pub fn with_inputs(mut self, inputs: &Range<usize>) -> Result<Self> {
        if inputs.len() == self.inputs {
            return Ok(self);
        }
        let (len, bytes) = match self.weight.encoding {
            Encoding::Floats(dtype) => (1, dtype.size()),
            Encoding::Blocks(format) => (format.block_len(), format.block_bytes()),
        };
        ensure!(
            inputs.start.is_multiple_of(len) && inputs.end.is_multiple_of(len),
            "the inputs {inputs:?} of `{}` are no whole {} blocks of {len}; take another number of ranks",
            self.name,
            self.weight.encoding
        );
        let rows = self.weight.bytes.chunks(self.inputs / len * bytes);
        self.weight.bytes = Bytes::Owned(
            rows.map(|row| &row[inputs.start / len * bytes..inputs.end / len * bytes])
                .collect::<Vec<_>>()
                .concat(),
        );
        Ok(Self { inputs: inputs.len(), bias: self.bias.filter(|_| inputs.start == 0), ..self })
    }
}
