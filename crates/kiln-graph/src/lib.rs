//! Turns a framework's graph of plain operators into fused calls of kiln's, so that an adapter only translates.
//!
//! ```
//! use kiln::{DType, Session, ops::{Binary, Unary}};
//! use kiln_graph::{Explanation, Graph};
//!
//! let session = Session::auto()?;
//! let mut graph = Graph::new(&session);
//! let (x, weight) = (graph.input(&[1, 2], DType::F32)?, graph.input(&[2, 2], DType::F32)?);
//! let product = graph.matmul(x, weight)?;
//! let shifted = graph.binary_scalar(Binary::Sub, product, 8.0)?;
//! let y = graph.unary(Unary::Relu, shifted)?;
//! let plan = graph.plan(&[y])?;
//!
//! let inputs = [session.tensor(&[1.0f32, 2.0], [1, 2])?, session.tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?];
//! let mut explanation = Explanation::default();
//! let outputs = plan.run_explained(inputs, &mut explanation)?;
//! assert_eq!(outputs[0].to_vec::<f32>()?, [0.0, 2.0]);
//! assert_eq!(explanation.to_string().trim(), "1 x matmul: matmul sub relu");
//! # Ok::<(), kiln::Error>(())
//! ```
//!
//! The manual's page on graphs lists what is fused.

mod build;
mod explain;
mod node;
mod plan;
mod rewrite;
mod run;

pub use build::Graph;
pub use explain::{Call, Explanation, Left};
pub use node::{ConvOptions, Placement, PoolWindow, Scalar, Slice, Value};
pub use plan::Plan;
pub use run::{Frozen, Input, freeze};
