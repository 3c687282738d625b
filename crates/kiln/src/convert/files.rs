//! The tensors of safetensors files.

use std::borrow::Cow;

use safetensors::{Dtype, View};

use crate::{DType, Error, Result, Session, Tensor};

const TYPES: [(DType, Dtype); 10] = [
    (DType::U8, Dtype::U8),
    (DType::U32, Dtype::U32),
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bool, Dtype::BOOL),
];

/// Uploads one tensor of a file.
///
/// ```
/// use kiln::convert::{from_safetensors, to_safetensors};
///
/// let session = kiln::Session::auto()?;
/// let weight = session.tensor(&[1, 2, 3, 4], [2, 2])?.transpose(0, 1)?;
/// let bytes = safetensors::serialize([("weight", to_safetensors(&weight)?)], None)?;
///
/// let file = safetensors::SafeTensors::deserialize(&bytes)?;
/// assert_eq!(from_safetensors(&session, &file.tensor("weight")?)?.to_vec::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn from_safetensors(session: &Session, stored: &impl View) -> Result<Tensor> {
    let known = TYPES.iter().find(|(_, theirs)| *theirs == stored.dtype());
    let (dtype, _) = known.ok_or_else(|| Error::UnknownDType { name: stored.dtype().to_string() })?;
    session.tensor_from_bytes(stored.data().into_owned(), stored.shape(), *dtype)
}

/// Waits for `tensor`, and gives what `safetensors::serialize` takes.
pub fn to_safetensors(tensor: &Tensor) -> Result<impl View + use<>> {
    let known = TYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
    let reason = || format!("a file cannot hold {}", tensor.dtype());
    let &(_, dtype) = known.ok_or_else(|| Error::Argument { op: "to_safetensors", reason: reason() })?;
    Ok(Downloaded { dtype, shape: tensor.shape().to_vec(), bytes: tensor.to_bytes()? })
}

struct Downloaded {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl View for Downloaded {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}
