//! Expressions in case files and tests.

use std::collections::BTreeMap;

use kiln_launch::{Args, Error, Result};
use serde::{Deserialize, de::value::StrDeserializer};

use super::{Binary, Expr, Unary};

impl Expr {
    /// Reads postfix words, as in `a b mul 0.5 add gelu`. A word is a function, `where`, a number, `product`,
    /// `position`, `uniform:SEED`, `normal:SEED`, or else the name of a tensor, which is taken from `args`.
    #[doc(hidden)]
    pub fn from_postfix(text: &str, args: &mut Args) -> Result<Self> {
        let (mut stack, mut tensors) = (Vec::<Expr>::new(), BTreeMap::new());
        let unbalanced =
            || Error::Argument { op: "expression", reason: format!("`{text}` does not leave one value") };
        for word in text.split_whitespace() {
            let mut pop = || stack.pop().ok_or_else(unbalanced);
            let name = StrDeserializer::<serde::de::value::Error>::new(word);
            let seed = |kind: &str| word.strip_prefix(kind)?.parse().ok();
            let value = if let Ok(function) = Unary::deserialize(name) {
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
                    "product" => Expr::product(),
                    "position" => Expr::position(),
                    _ if tensors.contains_key(word) => Expr::clone(&tensors[word]),
                    _ => tensors.entry(word).or_insert(Expr::from(args.tensor(word)?)).clone(),
                }
            };
            stack.push(value);
        }
        stack.pop().filter(|_| stack.is_empty()).ok_or_else(unbalanced)
    }
}
