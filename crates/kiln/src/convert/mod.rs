//! Copies to and from other libraries' tensors, behind the features `ndarray` and `safetensors`.

#[cfg(feature = "ndarray")]
mod arrays;
#[cfg(feature = "safetensors")]
mod files;

#[cfg(feature = "ndarray")]
pub use arrays::{from_ndarray, to_ndarray};
#[cfg(feature = "safetensors")]
pub use files::{from_safetensors, to_safetensors};
