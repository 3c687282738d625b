//! Convolutions, and their transposes.

use candle_core::{Module, Result, Tensor};
pub use candle_nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};
use kiln::ops::Conv;

use crate::bridge::{call, loaders, stand_in};

/// Defines a layer of so many `lengths`. `$op` makes the operator from the layer's `config`, `x` and the weight.
macro_rules! convolution {
    ($name:ident, $config_type:ident, $lengths:literal, |$config:ident, $x:ident, $weight:ident| $op:expr) => {
        stand_in!($name);

        impl $name {
            /// The arguments are those of candle's.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config_type) -> Self {
                Self(candle_nn::$name::new(weight, bias, config))
            }
        }

        impl Module for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                if x.rank() != 2 + $lengths {
                    return self.0.forward(x);
                }
                let (operands, $config): (Vec<_>, _) =
                    ([x, self.weight()].into_iter().chain(self.bias()).collect(), *self.config());
                let layer = move |tensors: &[kiln::Tensor]| {
                    let ($x, $weight) = (&tensors[0], &tensors[1]);
                    let conv: Conv = $op;
                    let conv = conv.stride([$config.stride; $lengths]).padding([$config.padding; $lengths]);
                    conv.dilation([$config.dilation; $lengths]).bias(tensors.get(2))
                };
                let result = call(
                    &operands,
                    &["grad_x", "grad_weight", "grad_bias"],
                    |x| Ok(layer(x)),
                    move |x, wanted| Ok(layer(&x[..x.len() - 1]).backward(&x[x.len() - 1]).only(wanted)),
                )?;
                result.map_or_else(|| self.0.forward(x), Ok)
            }
        }
    };
}

convolution!(Conv1d, Conv1dConfig, 1, |config, x, weight| Conv::new(x, weight).groups(config.groups));
convolution!(Conv2d, Conv2dConfig, 2, |config, x, weight| Conv::new(x, weight).groups(config.groups));
convolution!(ConvTranspose1d, ConvTranspose1dConfig, 1, |config, x, weight| {
    Conv::transposed(x, weight).groups(config.groups).output_padding([config.output_padding])
});
convolution!(ConvTranspose2d, ConvTranspose2dConfig, 2, |config, x, weight| {
    Conv::transposed(x, weight).output_padding([config.output_padding; 2])
});

impl Conv2d {
    /// It with `bn` after it, as one convolution.
    pub fn absorb_bn(&self, bn: &candle_nn::BatchNorm) -> Result<Self> {
        self.0.absorb_bn(bn).map(Self)
    }
}

loaders! { Conv1d:
    conv1d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig);
    conv1d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv1dConfig);
}

loaders! { Conv2d:
    conv2d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig);
    conv2d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: Conv2dConfig);
}

loaders! { ConvTranspose1d:
    conv_transpose1d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose1dConfig);
    conv_transpose1d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose1dConfig);
}

loaders! { ConvTranspose2d:
    conv_transpose2d(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig);
    conv_transpose2d_no_bias(in_channels: usize, out_channels: usize, kernel_size: usize, cfg: ConvTranspose2dConfig);
}
