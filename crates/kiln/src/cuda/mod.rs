//! NVIDIA's GPUs, and what the CUDA backend needs at run time. CubeCL would panic at the first kernel
//! without it.

#[cfg(feature = "cuda")]
mod driver;
#[cfg(feature = "cuda")]
mod versions;

#[cfg(feature = "cuda")]
pub(crate) use driver::gpus;

pub(crate) struct Gpu {
    pub name: String,
    /// Why no kernel would compile for it.
    pub refusal: Option<String>,
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn gpus() -> Result<(Vec<Gpu>, String), String> {
    Err("it is not linked".into())
}
