//! The results that a caller asks for, of an operator that can leave some out.

use crate::{Args, Check, Output, Result, Summary};

/// The names of the results that are asked for. By default all are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wanted(Option<Vec<String>>);

impl Wanted {
    /// Those with these names.
    pub fn only(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self(Some(names.into_iter().map(|name| name.as_ref().into()).collect()))
    }

    /// Takes the attribute `only`, if it is there.
    pub fn from_args(args: &mut Args) -> Result<Self> {
        args.optional_attr("only").map(Self)
    }

    /// Whether the result `name` is asked for.
    pub fn has(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.iter().any(|own| own == name))
    }

    /// A call that gives the wanted among `results`, in the order of those. Each has its name, its shape and type if the
    /// call has it at all, and its FLOPs.
    pub fn summary(
        &self,
        check: Check,
        results: impl IntoIterator<Item = (&'static str, Option<Output>, usize)>,
    ) -> Result<Summary> {
        let mut all: Vec<_> =
            results.into_iter().filter_map(|(name, output, flops)| Some((name, output?, flops))).collect();
        let choices = || all.iter().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ");
        for name in self.0.iter().flatten() {
            check.argument(all.iter().any(|(own, ..)| own == name), || {
                format!("there is no result `{name}`; choose from {}", choices())
            })?;
        }
        check.argument(all.iter().any(|(name, ..)| self.has(name)), || {
            "there is no result to compute".into()
        })?;
        all.retain(|(name, ..)| self.has(name));
        let flops = all.iter().fold(0usize, |sum, (.., flops)| sum.saturating_add(*flops));
        let (name, first, _) = all.remove(0);
        let summary = Summary::new(first, flops).named(name).options(self);
        Ok(all.into_iter().fold(summary, |summary, (name, output, _)| summary.and(name, output)))
    }

    /// The values of the wanted among `results`, one after another, for a [reference](crate::Op::reference).
    pub fn keep(&self, results: impl IntoIterator<Item = (&'static str, Vec<f64>)>) -> Vec<f64> {
        results.into_iter().filter(|(name, _)| self.has(name)).flat_map(|(_, values)| values).collect()
    }
}

/// Gives an operator that has the field `wanted`, a [`Wanted`], the method that sets it.
#[macro_export]
macro_rules! only {
    () => {
        /// Computes only the results with these names, such as `["grad_x"]`. They keep their order, and the first is what
        /// `run` gives.
        pub fn only(self, results: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
            Self { wanted: $crate::Wanted::only(results), ..self }
        }
    };
}
