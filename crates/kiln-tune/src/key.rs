//! The classes of calls that share one choice.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

use kiln_launch::{Candidates, DType, ProblemId, Tensor};
use serde::{Deserialize, Serialize};

/// A class of calls that share one choice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Key {
    /// The operator.
    pub op: String,
    /// The revision of its kernels.
    pub revision: u32,
    /// Its settings, and each tensor's type and layout.
    pub form: String,
    /// Each tensor's shape, with every length rounded up to a power of two.
    pub sizes: String,
    /// The variants that compete, best guess first.
    pub variants: String,
}

/// How finely shapes are told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grain {
    Buckets,
    Exact,
}

impl Grain {
    fn round(self, len: usize) -> usize {
        if self == Self::Exact { len } else { len.next_power_of_two() }
    }
}

/// What a kernel's speed depends on in a tensor, apart from its size.
#[derive(Hash)]
struct Form {
    dtype: DType,
    /// How far from the end lies the last dimension whose elements are neighbours in memory.
    dense: Option<usize>,
    /// Whether runs along that dimension start at multiples of 16 bytes.
    aligned: bool,
    broadcast: bool,
}

impl Form {
    fn of(tensor: &Tensor) -> Self {
        let (layout, dtype) = (tensor.layout(), tensor.dtype());
        let long = || {
            layout.shape().iter().zip(layout.strides()).rev().enumerate().filter(|(_, (len, _))| **len > 1)
        };
        let strides = || long().map(|(_, (_, &stride))| stride);
        let mut starts = strides().filter(|&stride| stride != 1).chain([layout.offset()]);
        Self {
            dtype,
            dense: long().find(|(_, (_, stride))| **stride == 1).map(|(back, _)| back),
            aligned: starts.all(|start| start.is_multiple_of(16 / dtype.size())),
            broadcast: strides().any(|stride| stride == 0),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.dtype)?;
        match self.dense {
            Some(0) => {}
            Some(back) => write!(f, ",along-{}", back + 1)?,
            None => f.write_str(",stepped")?,
        }
        f.write_str(if self.aligned { "" } else { ",unaligned" })?;
        f.write_str(if self.broadcast { ",broadcast" } else { "" })
    }
}

fn tensors<'a>(candidates: &'a Candidates) -> impl Iterator<Item = (&'static str, &'a Tensor)> {
    candidates.inputs.iter().copied().chain(candidates.outs.iter())
}

/// A hash of all that is in the call's [`Key`], made without allocating.
pub(crate) fn id(candidates: &Candidates, variants: &[&str], grain: Grain) -> ProblemId {
    let mut hasher = DefaultHasher::new();
    (candidates.op, candidates.revision, &candidates.settings, variants).hash(&mut hasher);
    for (name, tensor) in tensors(candidates) {
        (name, Form::of(tensor), tensor.rank()).hash(&mut hasher);
        tensor.shape().iter().for_each(|&len| hasher.write_usize(grain.round(len)));
    }
    ProblemId(hasher.finish())
}

impl Key {
    pub(crate) fn of(candidates: &Candidates, variants: &[&str], grain: Grain) -> Self {
        let forms = tensors(candidates).map(|(name, tensor)| format!("{name}={}", Form::of(tensor)));
        let settings = candidates.settings.iter().map(|(name, value)| format!("{name}={value}"));
        let size = |(name, tensor): (&str, &Tensor)| {
            let lengths: Vec<_> = tensor.shape().iter().map(|&len| grain.round(len).to_string()).collect();
            format!("{name}={}", lengths.join("x"))
        };
        Self {
            op: candidates.op.into(),
            revision: candidates.revision,
            form: forms.chain(settings).collect::<Vec<_>>().join(" "),
            sizes: tensors(candidates).map(size).collect::<Vec<_>>().join(" "),
            variants: variants.join(" "),
        }
    }

    /// The most doublings by which any length differs, if the two differ in size alone.
    pub(crate) fn distance(&self, other: &Self) -> Option<u32> {
        let rest = |key: &Self| (key.revision, key.sizes.matches('x').count());
        let alike = self.op == other.op && self.form == other.form && self.variants == other.variants;
        let apart = || self.doublings().zip(other.doublings()).map(|(a, b)| a.abs_diff(b)).max();
        (alike && rest(self) == rest(other)).then(apart).flatten()
    }

    fn doublings(&self) -> impl Iterator<Item = u32> {
        let shapes = self.sizes.split(' ').filter_map(|tensor| Some(tensor.split_once('=')?.1));
        shapes.flat_map(|shape| shape.split('x')).filter_map(|len| len.parse::<u64>().ok()?.checked_ilog2())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.op, self.sizes))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::Key;

    pub fn key(sizes: &str) -> Key {
        let (op, form, variants) = ("op".into(), "x=f32 out=f32".into(), "a b".into());
        Key { op, revision: 0, form, sizes: sizes.into(), variants }
    }

    #[test]
    fn neighbours_differ_in_size_alone() {
        let near = key("x=4x1024 out=4");
        assert_eq!(near.distance(&key("x=8x256 out=8")), Some(2));
        assert_eq!(near.distance(&key("x=1x4x1024 out=4")), None);
        assert_eq!(near.distance(&Key { revision: 1, ..near.clone() }), None);
        assert_eq!(near.distance(&Key { form: "x=f16 out=f16".into(), ..near.clone() }), None);
    }
}
