//! kiln's neural-network operators.

mod attention;
mod rms_norm;
mod rope;
mod softmax;
mod swiglu;

pub use attention::{Attention, MAX_HEAD_DIM};
pub use rms_norm::RmsNorm;
pub use rope::{Pairing, Rope};
pub use softmax::Softmax;
pub use swiglu::SwiGlu;
