//! The options of attention that are numbers.

use kiln_launch::{Args, Check, MAX_NARROW, Result};

/// See the methods of [`Attention`](super::Attention).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Options {
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    /// The rate and the seed.
    pub dropout: Option<(f32, u64)>,
    pub lse: bool,
}

impl Options {
    /// Checks them, for this many queries in all heads.
    pub fn check(&self, check: Check, queries: usize) -> Result<()> {
        if let Some(cap) = self.softcap {
            check.argument((1e-9..=1e9).contains(&cap), || {
                format!("`softcap` is {cap}, but must be from 1e-9 to 1e9")
            })?;
        }
        if let Some((rate, _)) = self.dropout {
            check.argument((0.0..1.0).contains(&rate), || {
                format!("`dropout` is {rate}, but must be from 0 up to 1")
            })?;
            check.limit(queries, MAX_NARROW, || format!("dropout for {queries} queries"))?;
        }
        Ok(())
    }

    /// Those that hide keys.
    pub fn hiding(&self) -> Self {
        Self { window: self.window, ..Self::default() }
    }

    /// What the weights that dropout keeps are multiplied by.
    pub fn boost(&self) -> f64 {
        self.dropout.map_or(1.0, |(rate, _)| (1.0 - f64::from(rate)).recip())
    }

    /// Those that are set, for the tuner.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let flags =
            [("softcap", self.softcap.is_some()), ("dropout", self.dropout.is_some()), ("lse", self.lse)];
        let set = flags.into_iter().filter(|(_, set)| *set).map(|(name, _)| (name, 1));
        self.window.map(|window| ("window", window)).into_iter().chain(set)
    }

    pub fn from_args(args: &mut Args) -> Result<Self> {
        let dropout = args
            .optional_attr("dropout")?
            .map(|rate| args.attr("seed").map(|seed| (rate, seed)))
            .transpose()?;
        Ok(Self {
            window: args.optional_attr("window")?,
            softcap: args.optional_attr("softcap")?,
            dropout,
            lse: args.optional_attr("lse")?.unwrap_or(false),
        })
    }
}

/// Gives an operator that wraps an `Attention`, in its field `attention`, some of the methods of that.
macro_rules! forward_options {
    ($($name:ident($($argument:ident: $type:ty),*)),*) => {$(
        #[doc = concat!("As [`Attention::", stringify!($name), "`].")]
        pub fn $name(self $(, $argument: $type)*) -> Self {
            Self { attention: self.attention.$name($($argument),*), ..self }
        }
    )*};
}

pub(super) use forward_options;
