//! The results of a call, and the checks of those that a caller supplies.

use std::sync::Arc;

use crate::{Check, Error, Op, Output, Result, Tensor};

/// The results of one call, in order and by name. There is at least one.
#[derive(Clone, Debug)]
pub struct Outputs(pub(crate) Vec<(&'static str, Tensor)>);

impl Outputs {
    /// The first.
    pub fn first(&self) -> &Tensor {
        &self.0[0].1
    }

    /// The one called `name`.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.iter().find(|(other, _)| *other == name).map(|(_, tensor)| tensor).ok_or_else(|| {
            let names: Vec<_> = self.iter().map(|(name, _)| name).collect();
            Error::Argument {
                op: "outputs",
                reason: format!("there is no `{name}`, but {}", names.join(", ")),
            }
        })
    }

    /// Each, with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Tensor)> + Clone {
        self.0.iter().map(|(name, tensor)| (*name, tensor))
    }

    #[doc(hidden)]
    pub fn into_first(mut self) -> Tensor {
        self.0.swap_remove(0).1
    }

    pub(crate) fn hold_nothing(&self) -> bool {
        self.iter().all(|(_, tensor)| tensor.numel() == 0)
    }

    /// Those of a call: `given` for the first few, once they are checked, and the rest from `make`.
    pub(crate) fn of<O: Op>(
        problem: &O::Problem,
        inputs: &[(&'static str, &Tensor)],
        given: &[&Tensor],
        mut make: impl FnMut(&Output) -> Result<Tensor>,
    ) -> Result<Self> {
        let (all, mut outputs) = (super::results::<O>(problem), Self(Vec::new()));
        let count = all.len();
        Check(O::NAME).argument(given.len() <= count, || {
            format!("it has {count} results, but {} were given", given.len())
        })?;
        for (at, (name, wanted)) in all.into_iter().enumerate() {
            let Some(&out) = given.get(at) else {
                outputs.0.push((name, make(&wanted)?));
                continue;
            };
            Check(O::NAME).like(name, out, &wanted)?;
            Check(O::NAME).writable(name, out)?;
            let aliasing = |other| Err(Error::Aliasing { op: O::NAME, output: name, other });
            if !out.layout.is_injective() {
                return aliasing(format!("itself, as it has {:?}", out.layout));
            }
            let apart =
                inputs.iter().copied().filter(|(name, input)| !(O::IN_PLACE.contains(name) && input.is(out)));
            if let Some((other, _)) = apart.chain(outputs.iter()).find(|(_, other)| overlap(out, other)) {
                return aliasing(format!("`{other}`"));
            }
            outputs.0.push((name, out.clone()));
        }
        Ok(outputs)
    }
}

/// Views of one buffer count as overlapping if their spans do.
fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let starts_before_end = |a: &Tensor, b: &Tensor| {
        a.layout.span().start * a.dtype.size() < b.layout.span().end * b.dtype.size()
    };
    Arc::ptr_eq(&a.buffer, &b.buffer) && starts_before_end(a, b) && starts_before_end(b, a)
}
