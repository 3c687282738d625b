//! The backend extension: one method, which Burn routes to the backend of its tensors.

use burn::{
    backend::{
        Backend, Cube, Dispatch, DispatchAutodiffContext, ExtensionType, backend_extension,
        tensor::{BoolTensor, FloatTensor, IntTensor},
    },
    tensor::{Bool, DType, Int, Tensor},
};
use kiln::{Error, Result};

use crate::{layer::Layer, tensors::cube_device};

/// A tensor of any kind, or none.
#[derive(ExtensionType, Clone, Debug)]
pub enum Operand<B: Backend> {
    Absent,
    Float(FloatTensor<B>),
    Int(IntTensor<B>),
    Bool(BoolTensor<B>),
}

/// A `Result` that Burn can route.
#[derive(ExtensionType)]
pub enum Outcome<B: Backend> {
    Done(FloatTensor<B>),
    Failed(Error),
}

#[backend_extension(Cube, Autodiff)]
pub trait Kiln: Backend {
    /// The result of `layer`. The operands that are absent come last.
    fn kiln(
        layer: Layer,
        first: FloatTensor<Self>,
        #[extension_type] second: Operand<Self>,
        #[extension_type] third: Operand<Self>,
        #[extension_type] fourth: Operand<Self>,
    ) -> Outcome<Self>;
}

impl<B: Backend> From<Result<FloatTensor<B>>> for Outcome<B> {
    fn from(result: Result<FloatTensor<B>>) -> Self {
        result.map_or_else(Self::Failed, Self::Done)
    }
}

/// A caller's tensor, or the reason that Burn would panic at routing it.
#[derive(Clone, Debug)]
pub(crate) struct Argument(Result<Operand<Dispatch>>);

impl Argument {
    pub const NONE: Self = Self(Ok(Operand::Absent));

    /// `given`, for an option that must not have been set before.
    pub fn once(&self, given: Self) -> Self {
        match self.0 {
            Ok(Operand::Absent) => given,
            _ => Self(Err(Error::Argument {
                op: "attention",
                reason: "it takes only one mask or bias".into(),
            })),
        }
    }
}

impl Default for Argument {
    fn default() -> Self {
        Self::NONE
    }
}

fn float<const D: usize>(tensor: Tensor<D>) -> Result<FloatTensor<Dispatch>> {
    cube_device(&tensor.device())?;
    match tensor.dtype() {
        dtype @ DType::QFloat(_) => Err(Error::UnknownDType { name: dtype.name().into() }),
        _ => Ok(tensor.into_dispatch()),
    }
}

impl<const D: usize> From<Tensor<D>> for Argument {
    fn from(tensor: Tensor<D>) -> Self {
        Self(float(tensor).map(Operand::Float))
    }
}

impl<const D: usize> From<Option<Tensor<D>>> for Argument {
    fn from(tensor: Option<Tensor<D>>) -> Self {
        tensor.map_or(Self::NONE, Self::from)
    }
}

impl<const D: usize> From<Tensor<D, Int>> for Argument {
    fn from(tensor: Tensor<D, Int>) -> Self {
        Self(cube_device(&tensor.device()).map(|_| Operand::Int(tensor.into_dispatch())))
    }
}

impl<const D: usize> From<Tensor<D, Bool>> for Argument {
    fn from(tensor: Tensor<D, Bool>) -> Self {
        Self(cube_device(&tensor.device()).map(|_| Operand::Bool(tensor.into_dispatch())))
    }
}

pub(crate) fn call<const D: usize, const R: usize>(
    layer: Layer,
    first: Tensor<D>,
    [second, third, fourth]: [Argument; 3],
) -> Result<Tensor<R>> {
    let (first, others) = (float(first)?, [second.0?, third.0?, fourth.0?]);
    let contexts =
        others.iter().map(<Operand<Cube> as ExtensionType<Cube>>::autodiff_context).chain([first.autodiff]);
    let enabled: Vec<_> = contexts.filter(|context| *context != DispatchAutodiffContext::Disabled).collect();
    if enabled.windows(2).any(|pair| pair[0] != pair[1]) {
        let reason = "some of its tensors have gradient checkpointing, and others not".into();
        return Err(Error::Argument { op: layer.signature().0, reason });
    }
    let [second, third, fourth] = others;
    match <Dispatch as Kiln>::kiln(layer, first, second, third, fourth) {
        Outcome::Done(result) => Ok(Tensor::from_dispatch(result)),
        Outcome::Failed(error) => Err(error),
    }
}
