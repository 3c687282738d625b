//! The activations that a model's configuration names.

use candle_core::{Module, Result, Tensor};
pub use candle_nn::activation::{PReLU, prelu};
use kiln::ops::Unary;
use serde::{Deserialize, Serialize};

use crate::ops::unary;

macro_rules! activations {
    ($($(#[$default:meta])? $name:ident $(($parameter:ident: $type:ty))? => $function:expr,)*) => {
        /// [`candle_nn::Activation`], with its smooth functions on kiln's kernels. It is read and written as that is.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
        #[serde(from = "candle_nn::Activation", into = "candle_nn::Activation")]
        #[allow(missing_docs, reason = "they are candle's")]
        pub enum Activation {
            $($(#[$default])? $name $(($type))?,)*
        }

        impl From<candle_nn::Activation> for Activation {
            fn from(theirs: candle_nn::Activation) -> Self {
                match theirs {
                    $(candle_nn::Activation::$name $(($parameter))? => Self::$name $(($parameter))?,)*
                }
            }
        }

        impl From<Activation> for candle_nn::Activation {
            fn from(ours: Activation) -> Self {
                match ours {
                    $(Activation::$name $(($parameter))? => Self::$name $(($parameter))?,)*
                }
            }
        }

        impl Activation {
            fn function(self) -> Option<Unary> {
                match self {
                    $(Self::$name { .. } => $function,)*
                }
            }
        }
    };
}

activations! {
    #[default] Gelu => Some(Unary::Gelu),
    NewGelu => Some(Unary::GeluTanh),
    GeluPytorchTanh => Some(Unary::GeluTanh),
    Silu => Some(Unary::Silu),
    Swish => Some(Unary::Silu),
    Sigmoid => Some(Unary::Sigmoid),
    Mish => Some(Unary::Mish),
    Relu => None,
    Relu2 => None,
    Relu6 => None,
    HardSigmoid => None,
    HardSwish => None,
    Swiglu => None,
    Elu(alpha: f64) => None,
    LeakyRelu(slope: f64) => None,
}

impl Module for Activation {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let result = self.function().map(|function| unary(function, xs)).transpose()?.flatten();
        result.map_or_else(|| candle_nn::Activation::from(*self).forward(xs), Ok)
    }
}
