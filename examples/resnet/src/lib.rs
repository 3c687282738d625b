//! A ResNet from timm on kiln's kernels: a [`Recipe`] turns an image file into pixels, and the [`Model`] those into
//! logits.

mod config;
mod decode;
mod model;
mod recipe;
mod resize;
mod weights;

pub use kiln_hub::Source;
pub use model::Model;
pub use recipe::Recipe;

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "timm/resnet18.a1_in1k";
