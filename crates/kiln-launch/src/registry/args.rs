//! An operator's arguments by name, as case files, tests and benchmarks give them.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Check, Error, Result, Tensor};

/// Named tensors and attributes. [`from_args`](crate::Listed::from_args) takes them out one by
/// one; any that it leaves are an error.
#[derive(Clone, Debug)]
pub struct Args {
    op: &'static str,
    tensors: BTreeMap<String, Tensor>,
    attrs: Map<String, Value>,
}

impl Args {
    pub(crate) fn new(
        op: &'static str,
        tensors: BTreeMap<String, Tensor>,
        attrs: Map<String, Value>,
    ) -> Self {
        Self { op, tensors, attrs }
    }

    /// Takes a tensor that must be there.
    pub fn tensor(&mut self, name: &str) -> Result<Tensor> {
        self.optional_tensor(name).ok_or_else(|| self.missing(name))
    }

    /// Takes a tensor that may be left out.
    pub fn optional_tensor(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.remove(name)
    }

    /// Takes an attribute that must be there.
    pub fn attr<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional_attr(name)?.ok_or_else(|| self.missing(name))
    }

    /// Takes an attribute that may be left out, or be null.
    pub fn optional_attr<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.attrs.remove(name).unwrap_or_default();
        serde_json::from_value(value)
            .map_err(|error| Error::Argument { op: self.op, reason: format!("`{name}`: {error}") })
    }

    /// Takes the attribute `function`, which may be left out or be one of `aliases`.
    pub fn optional_alias(&mut self, aliases: &[&'static str]) -> Result<Option<&'static str>> {
        let find = |name: String| {
            let reason = || format!("`function` is `{name}`, but must be {}", aliases.join(" or "));
            aliases
                .iter()
                .copied()
                .find(|alias| *alias == name)
                .ok_or_else(|| Error::Argument { op: self.op, reason: reason() })
        };
        let name = self
            .attrs
            .remove("function")
            .map(|name| name.as_str().map_or_else(|| name.to_string(), String::from));
        name.map(find).transpose()
    }

    pub(crate) fn finish(self) -> Result<()> {
        let left: Vec<_> = self.tensors.keys().chain(self.attrs.keys()).cloned().collect();
        Check(self.op).argument(left.is_empty(), || format!("there is no argument `{}`", left.join("` or `")))
    }

    fn missing(&self, name: &str) -> Error {
        Error::Argument { op: self.op, reason: format!("`{name}` is missing") }
    }
}
