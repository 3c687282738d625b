//! kiln's matrix products.

mod linear;
mod matmul;
mod product;
mod weight;

pub use kiln_tile::activation::Activation;
pub use linear::Linear;
pub use matmul::Matmul;
pub use weight::Weight;
