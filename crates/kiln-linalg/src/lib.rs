//! kiln's matrix products and convolutions.

mod conv;
mod embedding;
mod expand;
mod experts;
mod gemm;
mod linear;
mod matmul;
mod precision;
mod quantized;
mod weight;

pub use conv::{Conv, ConvBackward};
pub use embedding::Embedding;
pub use experts::Experts;
pub use kiln_tile::activation::Activation;
pub use linear::{Linear, LinearBackward};
pub use matmul::Matmul;
pub use precision::Precision;
pub use quantized::Quantization;
pub use weight::Weight;

use kiln_launch::{Args, Result};
use kiln_tile::expr::{Expr, Formula};

/// Takes the attribute `then`, and its tensors.
fn then_from_args(args: &mut Args) -> Result<Option<Formula>> {
    args.optional_attr::<String>("then")?
        .map(|text| Ok(Formula::new([&Expr::from_postfix(&text, args)?])))
        .transpose()
}
