//! kiln's matrix products.

mod linear;
mod matmul;
mod precision;
mod product;
mod weight;

pub use kiln_tile::activation::Activation;
pub use linear::Linear;
pub use matmul::Matmul;
pub use precision::Precision;
pub use weight::Weight;
