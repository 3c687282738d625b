//! Placing tasks, one by one, where each would finish first.

use std::collections::HashMap;

use kiln_launch::Cost;

use super::Node;
use crate::{DeviceGroup, group::Devices, speed::Speeds};

/// What each device is to do. A *slot* holds a tensor on one device: first each task's result, and then each copy.
#[derive(Default)]
pub(super) struct Plan {
    /// The device of each task.
    pub devices: Vec<usize>,
    /// The tasks of each device, in order.
    pub tasks: Vec<Vec<usize>>,
    /// The tasks whose results are copied to each device, in order.
    pub copies: Vec<Vec<usize>>,
    /// The slot of each copy, by its task and its device.
    copied: HashMap<[usize; 2], usize>,
}

impl Plan {
    pub fn slots(&self) -> usize {
        self.devices.len() + self.copied.len()
    }

    /// Where `device` finds the result of `task`, which one of its own reads.
    pub fn slot(&self, task: usize, device: usize) -> usize {
        if self.devices[task] == device { task } else { self.copied[&[task, device]] }
    }
}

pub(super) fn place(group: &DeviceGroup, nodes: &[Node], order: &[usize], speeds: &Speeds) -> Plan {
    let count = speeds.processors.len();
    let lists = vec![Vec::new(); count];
    let mut plan =
        Plan { devices: vec![0; nodes.len()], tasks: lists.clone(), copies: lists, ..Plan::default() };
    // When each slot is filled, each processor is free, and each device has had its copies.
    let (mut filled, mut free, mut received) =
        (vec![0.0; nodes.len()], vec![0.0; count], vec![0.0f64; count]);
    let (mut sizes, mut holders) = (vec![0; nodes.len()], vec![Devices::ALL; nodes.len()]);
    for &task in order {
        let node = &nodes[task];
        let inputs = || node.inputs.iter().map(|input| input.index);
        // Its result is taken to be as large as its largest input.
        let largest = inputs().map(|input| sizes[input]).max();
        sizes[task] = node
            .given
            .as_ref()
            .map(|given| given.bytes())
            .or(largest)
            .or(node.cost.map(|cost| cost.bytes))
            .unwrap_or(0);
        let bytes = inputs().map(|input| sizes[input]).fold(sizes[task], usize::saturating_add);
        let cost = node.cost.unwrap_or(Cost { flops: 0, bytes });

        let arrival = |input: usize, device: usize, after: f64, filled: &[f64], plan: &Plan| {
            after.max(filled[input]) + speeds.copy(plan.devices[input], device, sizes[input])
        };
        let finish = |device: usize| {
            let earlier = node.after.iter().map(|first| filled[first.index]);
            let (mut start, mut line) =
                (earlier.fold(free[speeds.processors[device]], f64::max), received[device]);
            for input in inputs() {
                let slot = if plan.devices[input] == device {
                    Some(&input)
                } else {
                    plan.copied.get(&[input, device])
                };
                if slot.is_none() {
                    line = arrival(input, device, line, &filled, &plan);
                }
                start = start.max(slot.map_or(line, |&slot| filled[slot]));
            }
            (device, start + if node.given.is_some() { 0.0 } else { speeds.work(device, cost) })
        };
        // It does not go to a device that lacks the type of a graph's input behind it, or the room.
        let own = node.given.as_ref().map_or(Devices::ALL, |given| group.holders(given));
        holders[task] = inputs().map(|input| holders[input]).fold(own, Devices::and);
        let choices =
            (0..count).filter(|&device| node.device.map_or(holders[task].has(device), |own| own == device));
        let (device, end) =
            choices.map(finish).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_else(|| finish(0));

        for input in inputs() {
            if plan.devices[input] != device && !plan.copied.contains_key(&[input, device]) {
                received[device] = arrival(input, device, received[device], &filled, &plan);
                plan.copied.insert([input, device], filled.len());
                plan.copies[device].push(input);
                filled.push(received[device]);
            }
        }
        (plan.devices[task], filled[task], free[speeds.processors[device]]) = (device, end, end);
        plan.tasks[device].push(task);
    }
    plan
}
