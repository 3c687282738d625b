//! Assigning or adding elements or slices at indices.

mod backward;
mod cases;
mod kernels;
mod update;

pub use backward::ScatterBackward;
use kiln_launch::{Op, OpLaunch, Result, Steps, Summary, Tensor};
use update::Update;

macro_rules! scatter {
    ($(#[$doc:meta])* $type:ident, $name:literal, $slices:literal, adds: $adds:literal) => {
        $(#[$doc])*
        ///
        /// The output may be `x` itself. `source` has its type. An index that is negative or past the end is an error when
        /// the result is read, and touches no memory outside it.
        #[derive(Clone, Debug)]
        pub struct $type(Update);

        impl $type {
            /// The reverse of [`Gather`](crate::Gather): `index` has an index for each element, and `source` is no smaller.
            pub fn new(x: &Tensor, dim: isize, index: &Tensor, source: &Tensor) -> Self {
                let [x, index, source] = [x, index, source].map(Tensor::clone);
                Self(Update { op: $name, x, dim, index, source, by_slices: false, adds: $adds })
            }

            #[doc = concat!("The reverse of [`IndexSelect`](crate::IndexSelect), or `", $slices, "`: `index` has an index for each slice.")]
            pub fn slices(x: &Tensor, dim: isize, index: &Tensor, source: &Tensor) -> Self {
                Self(Update { by_slices: true, ..Self::new(x, dim, index, source).0 })
            }

            /// Its gradients, given `grad` for its result.
            pub fn backward(self, grad: &Tensor) -> ScatterBackward {
                ScatterBackward::new(self.0, grad)
            }
        }

        impl Op for $type {
            const NAME: &str = $name;
            const ERROR_FLOOR: f64 = if $adds { 0.1 } else { 0.0 };
            const IN_PLACE: &[&str] = &["x"];
            type Problem = Summary;
            type Variant = Steps;

            fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
                self.0.inputs()
            }

            fn problem(&self) -> Result<Summary> {
                self.0.problem()
            }

            fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
                self.0.in_lines()?.launch(launch, out)
            }

            fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
                self.0.in_lines()?.reference()
            }
        }
    };
}

scatter! {
    /// `x`, of any type, with the elements of `source` put where `index` says along `dim`. Of a repeated index, the last
    /// counts.
    Scatter, "scatter", "index_copy", adds: false
}

scatter! {
    /// `x`, of numbers, with the elements of `source` added where `index` says along `dim`. Repeated indices add up in
    /// order, in `f32` for the half types, with an error that does not grow with their number, and the result is rounded once.
    ScatterAdd, "scatter_add", "index_add", adds: true
}
