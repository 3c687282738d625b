//! Argument checks whose errors name the operator, the argument and the values that clash.

use crate::{Error, Result};

/// Argument checks, for the operator of this name.
#[derive(Clone, Copy, Debug)]
pub struct Check(pub &'static str);

impl Check {
    /// Requires `holds`, or gives an [`Error::Shape`].
    pub fn shape(self, holds: bool, reason: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::Shape { op: self.0, reason: reason() }) }
    }

    /// Requires `holds`, or gives an [`Error::Argument`].
    pub fn argument(self, holds: bool, reason: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::Argument { op: self.0, reason: reason() }) }
    }

    /// Requires `value` to be finite and not negative.
    pub fn not_negative(self, argument: &str, value: f32) -> Result<()> {
        self.argument(value.is_finite() && value >= 0.0, || {
            format!("`{argument}` is {value}, but must be finite and not negative")
        })
    }

    /// Requires `value` to be at most `limit`.
    pub fn limit(self, value: usize, limit: usize, what: impl FnOnce() -> String) -> Result<()> {
        if value <= limit { Ok(()) } else { Err(Error::TooLarge { op: self.0, what: what(), limit }) }
    }

    /// The index of `dim` in `shape`. A negative one counts from the end.
    pub fn dim(self, dim: isize, shape: &[usize]) -> Result<usize> {
        let index = if dim < 0 { shape.len().wrapping_add_signed(dim) } else { dim as usize };
        self.shape(index < shape.len(), || format!("dimension {dim} is out of range for shape {shape:?}"))?;
        Ok(index)
    }
}
