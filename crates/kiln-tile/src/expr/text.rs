//! Expressions in case files and tests.

use std::collections::BTreeMap;

use kiln_launch::{Args, DType, Error, Result, Tensor};
use serde::{Deserialize, de::value::StrDeserializer};

use super::{Binary, Expr, Unary};

impl Expr {
    /// Reads postfix words, as in `a b mul 0.5 add gelu`. A word is a function, `where`, a number, `product`,
    /// `position`, `as_f32`, `as_f16`, `as_bf16`, `uniform:SEED`, `normal:SEED`, or before all those the name of a tensor, which is taken from `args`. `table@` looks
    /// up `table` at the values before it.
    pub fn from_postfix(text: &str, args: &mut Args) -> Result<Self> {
        Self::from_postfix_with(text, args, &[])
    }

    /// The same, where the words of `names` have these values.
    pub fn from_postfix_with(text: &str, args: &mut Args, names: &[(&str, &Expr)]) -> Result<Self> {
        Self::several_from_postfix(text, args, names).map(|[expr]| expr)
    }

    /// The same, where the words leave several values.
    pub fn several_from_postfix<const N: usize>(
        text: &str,
        args: &mut Args,
        names: &[(&str, &Expr)],
    ) -> Result<[Self; N]> {
        let (mut stack, mut tensors) = (Vec::<Expr>::new(), BTreeMap::<&str, Tensor>::new());
        let unbalanced = || Error::Argument {
            op: "expression",
            reason: format!(
                "`{text}` does not leave {}",
                if N == 1 { "one value".into() } else { format!("{N} values") }
            ),
        };
        for word in text.split_whitespace() {
            let mut pop = || stack.pop().ok_or_else(unbalanced);
            let name = StrDeserializer::<serde::de::value::Error>::new(word);
            let seed = |kind: &str| word.strip_prefix(kind)?.parse().ok();
            let value = if let Some(&(_, value)) = names.iter().find(|(name, _)| *name == word) {
                value.clone()
            } else if let Some(tensor) = args.optional_tensor(word).or_else(|| tensors.get(word).cloned()) {
                Expr::from(&*tensors.entry(word).or_insert(tensor))
            } else if let Ok(function) = Unary::deserialize(name) {
                pop()?.unary(function)
            } else if let Ok(function) = Binary::deserialize(name) {
                let (b, a) = (pop()?, pop()?);
                a.binary(function, b)
            } else if let Ok(number) =
                word.parse::<i64>().map(Expr::from).or(word.parse::<f64>().map(Expr::from))
            {
                number
            } else if let Some(random) =
                seed("uniform:").map(Expr::uniform).or(seed("normal:").map(Expr::normal))
            {
                random
            } else {
                match word {
                    "where" => {
                        let (b, a, condition) = (pop()?, pop()?, pop()?);
                        condition.select(a, b)
                    }
                    "as_f32" => pop()?.round_to(DType::F32),
                    "as_f16" => pop()?.round_to(DType::F16),
                    "as_bf16" => pop()?.round_to(DType::BF16),
                    "product" => Expr::product(),
                    "position" => Expr::position(),
                    _ => {
                        let name = word.trim_end_matches('@');
                        if !tensors.contains_key(name) {
                            tensors.insert(name, args.tensor(name)?);
                        }
                        let tensor = &tensors[name];
                        let first = stack.len().checked_sub(tensor.rank()).ok_or_else(unbalanced)?;
                        Expr::lookup(tensor, stack.split_off(first))
                    }
                }
            };
            stack.push(value);
        }
        stack.try_into().map_err(|_| unbalanced())
    }
}
