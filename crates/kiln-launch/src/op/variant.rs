//! The ways in which an operator can run.

use std::fmt::Debug;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Device, Output, Plan};

/// One way to run an operator, with its block sizes.
pub trait Variant: Clone + Debug + Serialize + DeserializeOwned {
    /// Every name that [`name`](Self::name) can give.
    const NAMES: &[&str];

    /// The names of those that only hardware can prove, such as all that use TMA. They run only on request, except
    /// where they are [`PROVEN_ON`](Self::PROVEN_ON).
    const UNPROVEN: &[&str] = &[];

    /// Pairs of an unproven name and a [compute capability](crate::Gpu::capability) whose hardware has passed it. One
    /// architecture proves nothing of another.
    const PROVEN_ON: &[(&str, u32)] = &[];

    /// The names of the plainest ones. The tuner checks all others against the first of these that has a
    /// plan, or else against the best guess.
    const BASELINES: &[&str] = &[];

    /// For some of the names, the instructions that their CUDA machine code must have, such as `HMMA`.
    const CLAIMS: &[(&str, &[&str])] = &[];

    /// A stable name, by which users and tests pick it.
    fn name(&self) -> &'static str;

    /// The plans of an operator that gives none of its own, for its first result.
    fn default_plans(_output: &Output, _device: &Device) -> Vec<Plan<Self>> {
        Vec::new()
    }

    /// Whether the variant called `name` may run on `device` without being asked for.
    fn is_proven(name: &str, device: &Device) -> bool {
        !Self::UNPROVEN.contains(&name)
            || device.capability().is_some_and(|own| Self::PROVEN_ON.contains(&(name, own)))
    }
}

/// The one variant of an operator that has nothing to tune. It runs other operators with
/// [`Launch::run`](crate::Launch::run), and kernels after [`Launch::replan`](crate::Launch::replan).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps;

impl Variant for Steps {
    const NAMES: &[&str] = &["steps"];

    fn name(&self) -> &'static str {
        Self::NAMES[0]
    }

    fn default_plans(_: &Output, device: &Device) -> Vec<Plan<Self>> {
        vec![Plan::of_steps(Self, device)]
    }
}

/// Declares an enum whose cases are [`Variant`]s with these names.
///
/// ```
/// kiln_launch::variants! {
///     /// The ways to add up a row.
///     pub enum Method {
///         /// In one kernel.
///         Direct = "direct",
///         /// By way of partial sums.
///         Split = "split",
///     }
/// }
/// # use kiln_launch::Variant;
/// assert_eq!(Method::Split.name(), "split");
/// ```
#[macro_export]
macro_rules! variants {
    ($(#[$doc:meta])* $vis:vis enum $type:ident { $($(#[$case_doc:meta])* $case:ident = $name:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, $crate::serde::Serialize, $crate::serde::Deserialize)]
        #[serde(crate = "kiln_launch::serde")]
        $vis enum $type {
            $($(#[$case_doc])* $case),+
        }

        impl $crate::Variant for $type {
            const NAMES: &[&str] = &[$($name),+];

            fn name(&self) -> &'static str {
                Self::NAMES[*self as usize]
            }
        }
    };
}
