//! Telling what ran where.

use std::fmt;

/// What kiln ran and what it left to the framework, in the order of first appearance. Equal entries are counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Explanation {
    calls: Vec<Call>,
    left: Vec<Left>,
}

/// Calls of one of kiln's operators.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The operator's name.
    pub operator: &'static str,
    /// The names of the graph's nodes that each call stood for. Views are left out.
    pub nodes: Vec<&'static str>,
    /// The number of such calls.
    pub count: usize,
}

/// Calls that stayed with the framework.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Left {
    /// The framework's name for the operator.
    pub operator: String,
    /// Why kiln did not take it.
    pub reason: String,
    /// The number of such calls.
    pub count: usize,
}

impl Explanation {
    /// kiln's calls.
    pub fn calls(&self) -> &[Call] {
        &self.calls
    }

    /// The framework's.
    pub fn left(&self) -> &[Left] {
        &self.left
    }

    /// The number of calls of kiln's `operator`.
    pub fn count(&self, operator: &str) -> usize {
        self.calls.iter().filter(|call| call.operator == operator).map(|call| call.count).sum()
    }

    /// Notes that an adapter leaves `operator` to its framework. The reason is often a graph's error.
    pub fn leave(&mut self, operator: impl Into<String>, reason: impl ToString) {
        let (operator, reason) = (operator.into(), reason.to_string());
        match self.left.iter_mut().find(|left| left.operator == operator && left.reason == reason) {
            Some(left) => left.count += 1,
            None => self.left.push(Left { operator, reason, count: 1 }),
        }
    }

    pub(crate) fn record(&mut self, operator: &'static str, nodes: Vec<&'static str>) {
        match self.calls.iter_mut().find(|call| call.operator == operator && call.nodes == nodes) {
            Some(call) => call.count += 1,
            None => self.calls.push(Call { operator, nodes, count: 1 }),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Call { operator, nodes, count } in &self.calls {
            write!(f, "{count:5} x {operator}")?;
            if !nodes.is_empty() && nodes[..] != [*operator] {
                write!(f, ": {}", nodes.join(" "))?;
            }
            writeln!(f)?;
        }
        self.left.iter().try_for_each(|Left { operator, reason, count }| {
            writeln!(f, "{count:5} x {operator} is left to the framework: {reason}")
        })
    }
}
