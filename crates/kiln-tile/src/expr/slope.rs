//! The derivatives of expressions.

use std::sync::Arc;

use kiln_launch::Tensor;

use super::{Binary, Expr, Node};

impl Expr {
    /// Its derivative in `part`, which is one of the expressions that it was built from. Where the two sides of a maximum or
    /// a minimum are equal, each has half, as in PyTorch.
    pub fn slope(&self, part: &Expr) -> Self {
        self.slope_with(&mut vec![(Arc::as_ptr(&part.node), Some(1.0.into()))]).unwrap_or(0.0.into())
    }

    /// It is none where it is surely zero. `done` has the nodes so far.
    fn slope_with(&self, done: &mut Vec<(*const Node, Option<Expr>)>) -> Option<Self> {
        if let Some((_, slope)) = done.iter().find(|(node, _)| *node == Arc::as_ptr(&self.node)) {
            return slope.clone();
        }
        let sum = |terms: [Option<Expr>; 2]| terms.into_iter().flatten().reduce(|a, b| a + b);
        let either = |slopes: [Option<Expr>; 2]| {
            slopes.iter().any(Option::is_some).then(|| slopes.map(|slope| slope.unwrap_or(0.0.into())))
        };
        let slope = match &*self.node {
            Node::Unary(function, x) => x.slope_with(done).map(|slope| x.backward(*function, slope)),
            Node::Select([condition, a, b]) => {
                either([a, b].map(|side| side.slope_with(done))).map(|[da, db]| condition.select(da, db))
            }
            Node::Binary(function, [a, b]) => {
                let [da, db] = [a, b].map(|side| side.slope_with(done));
                match function {
                    Binary::Add => sum([da, db]),
                    Binary::Sub => sum([da, db.map(|db| -db)]),
                    Binary::Mul => sum([da.map(|da| da * b), db.map(|db| db * a)]),
                    Binary::Div => sum([da.map(|da| da / b), db.map(|db| -(db * self / b))]),
                    Binary::Pow => sum([
                        da.map(|da| b.eq(0).select(0.0, da * b * a.pow(b - 1))),
                        db.map(|db| a.eq(0).select(0.0, db * self * a.log())),
                    ]),
                    Binary::Maximum | Binary::Minimum => either([da, db])
                        .map(|[da, db]| a.eq(b).select((&da + &db) * 0.5, self.eq(a).select(&da, &db))),
                    Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le | Binary::Gt | Binary::Ge => None,
                }
            }
            _ => None,
        };
        done.push((Arc::as_ptr(&self.node), slope.clone()));
        slope
    }

    /// Each of its [lookups](Self::lookup) in `tensor`, with the number of the element that it reads, in row-major order.
    pub fn lookups(&self, tensor: &Tensor) -> Vec<(Expr, Expr)> {
        let (mut parts, mut at) = (vec![self], 0);
        while let Some(&part) = parts.get(at) {
            for operand in part.node.operands() {
                if !parts.iter().any(|other| Arc::ptr_eq(&other.node, &operand.node)) {
                    parts.push(operand);
                }
            }
            at += 1;
        }
        let place = |indices: &[Expr]| {
            indices
                .iter()
                .zip(tensor.shape())
                .fold(Expr::from(0), |place, (index, &len)| place * len as i64 + index)
        };
        let lookup = |part: &Expr| match &*part.node {
            Node::Lookup(own, indices) if own.is(tensor) => Some((part.clone(), place(indices))),
            _ => None,
        };
        parts.into_iter().filter_map(lookup).collect()
    }
}
