//! Finding the operators that arrive in pieces, and putting kiln's in their place.
//!
//! Each node is tried as the last piece of each pattern, in the order of the calls. So a pattern sees its operands as they
//! are after their own rewrites: attention looks for a softmax, and not for the pieces of one.

mod activation;
mod attention;
mod matching;
mod norm;
mod rope;
mod softmax;

use std::mem;

use crate::{
    Graph,
    node::{Op, Value},
};

/// A graph that is being rewritten.
pub(crate) struct Rewriter<'a> {
    graph: &'a mut Graph,
    /// For each node, its users that lead to an output. Being an output counts as one.
    uses: Vec<usize>,
    /// For each node, the names of the pieces that it stands for, if it is the result of a rewrite.
    pieces: Vec<Vec<&'static str>>,
}

/// It adds nodes whose last one has the value of the given node, or gives none.
type Pattern = fn(&mut Rewriter, Value) -> Option<Value>;

fn patterns(op: &Op) -> &'static [Pattern] {
    use kiln::ops::{Binary::*, Reduction, Unary};
    match op {
        Op::Binary(Mul) => &[norm::normalized, norm::affine, activation::gelu],
        Op::Binary(Div) => &[softmax::softmax, norm::normalized, activation::gelu],
        Op::Binary(Add) => &[norm::affine, rope::rotate_half],
        Op::Binary(Sub) => &[softmax::log_softmax],
        Op::Unary(Unary::Exp) => &[activation::sigmoid],
        Op::Cast => &[norm::narrowed, softmax::narrowed],
        Op::Reshape => &[reshaped_twice],
        Op::Matmul => &[attention::attention],
        Op::Concat(_) => &[rope::pairs],
        Op::Reduce(Reduction::Sum, _) => &[rope::by_matmul],
        _ => &[],
    }
}

/// A rewrite may end in a reshape that its user undoes, and that would take a copy.
fn reshaped_twice(rewriter: &mut Rewriter, root: Value) -> Option<Value> {
    let node = rewriter.graph[root].clone();
    let source = rewriter.operand(node.operands[0], |op| matches!(op, Op::Reshape))?;
    rewriter.graph.add(Op::Reshape, &[source], &node.shape, node.dtype).ok()
}

/// Rewrites `graph`, if `fuses`. It gives the nodes that `outputs` need, each after its operands, and their pieces.
pub(crate) fn rewrite(
    graph: &mut Graph,
    outputs: &[Value],
    fuses: bool,
) -> (Vec<Value>, Vec<Vec<&'static str>>) {
    let count = graph.nodes.len();
    let mut rewriter = Rewriter { graph, uses: vec![0; count], pieces: vec![Vec::new(); count] };
    outputs.iter().for_each(|output| rewriter.uses[output.0] += 1);
    rewriter.count_uses(0);
    let mut order = Vec::with_capacity(count);
    for value in (0..count).map(Value) {
        let first = rewriter.graph.nodes.len();
        if fuses && rewriter.uses[value.0] > 0 && rewriter.graph[value].numel() > 0 {
            rewriter.try_patterns(value);
        }
        order.extend((first..rewriter.graph.nodes.len()).map(Value).chain([value]));
    }
    order.retain(|value| rewriter.uses[value.0] > 0);
    (order, rewriter.pieces)
}

impl Rewriter<'_> {
    /// Adds the uses by the needed nodes from number `first` on.
    fn count_uses(&mut self, first: usize) {
        for (at, node) in self.graph.nodes.iter().enumerate().skip(first).rev() {
            if self.uses[at] > 0 {
                node.operands.iter().for_each(|operand| self.uses[operand.0] += 1);
            }
        }
    }

    fn try_patterns(&mut self, root: Value) {
        let first = self.graph.nodes.len();
        for pattern in patterns(&self.graph[root].op) {
            let is_alike = |rewriter: &Self, new: Value| {
                let (old, node) = (&rewriter.graph[root], &rewriter.graph[new]);
                new.0 >= first && (&node.shape, node.dtype) == (&old.shape, old.dtype)
            };
            match pattern(self, root) {
                Some(new) if is_alike(self, new) => return self.replace(root, new, first),
                _ => self.graph.nodes.truncate(first),
            }
        }
    }

    /// Moves the node of `new` to `root`. The nodes from number `first` on are new.
    fn replace(&mut self, root: Value, new: Value, first: usize) {
        self.uses.resize(self.graph.nodes.len(), 0);
        self.pieces.resize(self.graph.nodes.len(), Vec::new());
        self.uses[new.0] = 1;
        self.count_uses(first);
        self.uses[new.0] = 0;
        self.graph.nodes.swap(root.0, new.0);
        let (mut unused, mut dead) = (vec![new], Vec::new());
        while let Some(value) = unused.pop() {
            dead.push(value);
            for &operand in &self.graph[value].operands {
                self.uses[operand.0] -= 1;
                unused.extend((self.uses[operand.0] == 0).then_some(operand));
            }
        }
        dead.sort_unstable_by_key(|value| value.0);
        // They are told with the new call, or else with the last new node that computes.
        let added = || {
            (first..self.uses.len())
                .map(Value)
                .map(|own| if own == new { root } else { own })
                .filter(|own| self.uses[own.0] > 0)
        };
        let call = added().find(|&own| matches!(self.graph[own].op, Op::Call { .. }));
        let heir = call.or(added().rfind(|&own| self.graph[own].op.name().is_some())).unwrap_or(root);
        for value in dead {
            let (name, own) = (self.graph[value].op.name(), mem::take(&mut self.pieces[value.0]));
            self.pieces[heir.0].extend(own.iter().copied().chain(name.filter(|_| own.is_empty())));
        }
    }
}
