//! Running sums and products, and linear recurrences.

mod backward;
mod cumprod;
mod cumsum;
mod kernels;
mod linear;
mod squares;

pub use backward::LinearScanBackward;
pub use cumprod::Cumprod;
pub use cumsum::Cumsum;
pub use linear::LinearScan;
