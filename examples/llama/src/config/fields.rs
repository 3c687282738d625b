//! Reading settings, with errors that name them.

use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

/// A JSON object, read so that errors name the field. Null counts as left out.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn optional<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>> {
        Deserialize::deserialize(self.0.get(name).unwrap_or(&Value::Null))
            .with_context(|| format!("`{name}` is invalid"))
    }

    pub fn required<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("`{name}` is missing"))
    }

    pub fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = self.optional(name)?.map(|size: NonZeroU32| size.get() as usize);
        size.or(default).with_context(|| format!("`{name}` is missing"))
    }

    pub fn positive(&self, name: &str, default: Option<f64>) -> Result<f64> {
        let value = self.optional(name)?.or(default).with_context(|| format!("`{name}` is missing"))?;
        ensure!(value > 0.0, "`{name}` is {value}, but must be above zero");
        Ok(value)
    }

    /// Requires the field to be left out, or to be `supported`.
    pub fn only(&self, name: &str, supported: Value) -> Result<()> {
        let same =
            |value: &Value| *value == supported || value.is_number() && value.as_f64() == supported.as_f64();
        match self.0.get(name) {
            Some(value) if !value.is_null() && !same(value) => {
                bail!("the option `{name}` is {value}, which is not supported")
            }
            _ => Ok(()),
        }
    }
}
