//! The order in which tasks are placed. Every device runs its own in that order, so none waits in a circle.

use std::{cmp::Reverse, collections::BinaryHeap};

use kiln::Result;

use super::{CHECK, Node};

/// The most tasks of a cycle that its error names.
const NAMED: usize = 8;

/// Every task after all that it needs; of those that are ready, the highest priority and then the oldest.
pub(super) fn sorted(nodes: &[Node]) -> Result<Vec<usize>> {
    let mut followers = vec![Vec::new(); nodes.len()];
    for (task, node) in nodes.iter().enumerate() {
        node.needs().for_each(|need| followers[need.index].push(task));
    }
    let sort = |priorities: &[i32]| {
        let entry = |task: usize| (priorities[task], Reverse(task));
        let mut waiting: Vec<_> = nodes.iter().map(|node| node.needs().count()).collect();
        let mut ready: BinaryHeap<_> =
            (0..nodes.len()).filter(|&task| waiting[task] == 0).map(entry).collect();
        let mut order = Vec::with_capacity(nodes.len());
        while let Some((_, Reverse(task))) = ready.pop() {
            order.push(task);
            for &follower in &followers[task] {
                waiting[follower] -= 1;
                ready.extend((waiting[follower] == 0).then(|| entry(follower)));
            }
        }
        CHECK.argument(order.len() == nodes.len(), || cycle(nodes, &waiting)).map(|()| order)
    };
    let mut priorities: Vec<_> = nodes.iter().map(|node| node.priority).collect();
    for task in sort(&priorities)?.into_iter().rev() {
        priorities[task] =
            followers[task].iter().map(|&follower| priorities[follower]).fold(priorities[task], i32::max);
    }
    sort(&priorities)
}

/// Describes a cycle among the tasks that are still `waiting`. Each of those needs another.
fn cycle(nodes: &[Node], waiting: &[usize]) -> String {
    let is_stuck = |task: &usize| waiting[*task] > 0;
    let next = |task: &usize| nodes[*task].needs().map(|need| need.index).find(is_stuck);
    let mut seen = vec![false; nodes.len()];
    let mut walk = std::iter::successors((0..nodes.len()).find(is_stuck), next);
    let start = walk.find(|&task| std::mem::replace(&mut seen[task], true)).unwrap_or_default();
    let rest: Vec<_> = walk.take_while(|&task| task != start).collect();
    let named: String = rest.iter().take(NAMED).map(|task| format!("{task}, which waits for ")).collect();
    let more = if rest.len() > NAMED { "others, which wait for " } else { "" };
    format!("it has a cycle: task {start} waits for {named}{more}{start}")
}
