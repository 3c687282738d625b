//! `ndarray`'s arrays.

use ndarray::{ArrayD, ArrayRef, Dimension};

use crate::{Element, Error, Result, Session, Tensor};

/// Uploads `array`, which may have any strides.
///
/// ```
/// use kiln::convert::{from_ndarray, to_ndarray};
///
/// let array = ndarray::array![[1.0f32, 2.0], [3.0, 4.0]];
/// let tensor = from_ndarray(&kiln::Session::auto()?, &array.t())?;
/// assert_eq!(to_ndarray::<f32>(&tensor)?, array.t().into_dyn());
/// # Ok::<(), kiln::Error>(())
/// ```
pub fn from_ndarray<T: Element, D: Dimension>(session: &Session, array: &ArrayRef<T, D>) -> Result<Tensor> {
    match array.as_slice() {
        Some(values) => session.tensor(values, array.shape()),
        None => session.tensor(&array.iter().copied().collect::<Vec<_>>(), array.shape()),
    }
}

/// Waits for `tensor`, whose elements must be `T`, and gives them as a row-major array.
pub fn to_ndarray<T: Element>(tensor: &Tensor) -> Result<ArrayD<T>> {
    ArrayD::from_shape_vec(tensor.shape(), tensor.to_vec()?)
        .map_err(|error| Error::Shape { op: "to_ndarray", reason: error.to_string() })
}
