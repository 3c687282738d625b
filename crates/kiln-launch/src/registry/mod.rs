//! Lists of operators, from which they are called by name, tested, benchmarked and replayed.

mod args;
mod case;
mod compare;
mod listed;
mod operator;

pub use args::Args;
pub use case::{Case, Draw, Input};
pub use compare::{Rounded, Tolerance, compare};
pub use listed::Listed;
pub use operator::{Call, Operator};
