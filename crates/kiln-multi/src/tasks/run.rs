//! Carrying out a plan. Each device has a thread for its tasks, and one that brings it copies meanwhile.

use std::{
    thread,
    time::{Duration, Instant},
};

use kiln::{Error, Result, Session, Tensor};
use kiln_launch::{DeviceKind, catch_panic};

use super::{CHECK, Node, Work, blame, plan::Plan, slot::Slot};
use crate::{DeviceGroup, copy::Parcel, lock};

struct Run<'a> {
    group: &'a DeviceGroup,
    plan: &'a Plan,
    nodes: &'a [Node],
    slots: Vec<Slot<Tensor>>,
    /// Each result as other devices get it, if any does.
    parcels: Vec<Option<Slot<Parcel>>>,
    /// Whether another task is ordered after each.
    is_awaited: Vec<bool>,
}

/// Gives each task's result, if it is kept.
pub(super) fn run(
    group: &DeviceGroup,
    plan: &Plan,
    nodes: &[Node],
    works: Vec<Work>,
) -> Result<Vec<Result<Option<Tensor>>>> {
    let (run, mut works) = (&Run::new(group, plan, nodes), works.into_iter().map(Some).collect::<Vec<_>>());
    let mut lists =
        plan.tasks.iter().enumerate().filter(|(_, tasks)| !tasks.is_empty()).map(|(device, tasks)| {
            (device, tasks.iter().filter_map(|&task| Some((task, works[task].take()?))).collect::<Vec<_>>())
        });
    thread::scope(|scope| {
        let (own, builder) = (lists.next(), |name: &str| thread::Builder::new().name(name.into()));
        let copiers = (0..plan.copies.len()).filter(|&device| !plan.copies[device].is_empty());
        let copiers =
            copiers.map(|device| builder("kiln-copies").spawn_scoped(scope, move || run.bring(device)));
        let workers = lists
            .map(|(device, list)| builder("kiln-tasks").spawn_scoped(scope, move || run.work(device, list)));
        if let Some(error) = copiers.chain(workers).find_map(|thread| thread.err()) {
            return Err(
                run.abandon(Error::Device { op: CHECK.0, reason: format!("cannot start a thread: {error}") })
            );
        }
        own.into_iter().for_each(|(device, list)| run.work(device, list));
        Ok(())
    })?;
    Ok(run.slots[..nodes.len()].iter().map(Slot::read).collect())
}

impl<'a> Run<'a> {
    fn new(group: &'a DeviceGroup, plan: &'a Plan, nodes: &'a [Node]) -> Self {
        let (mut readers, mut copies) = (vec![0; plan.slots()], vec![0; nodes.len()]);
        let mut is_awaited = vec![false; nodes.len()];
        plan.copies.iter().flatten().for_each(|&task| copies[task] += 1);
        for (node, &device) in nodes.iter().zip(&plan.devices) {
            node.inputs.iter().for_each(|input| readers[plan.slot(input.index, device)] += 1);
            node.after.iter().for_each(|first| is_awaited[first.index] = true);
        }
        for (task, node) in nodes.iter().enumerate() {
            readers[task] += usize::from(node.is_kept || readers[task] + copies[task] == 0);
        }
        let parcels = copies.into_iter().map(|copies| (copies > 0).then(|| Slot::new(copies))).collect();
        Self { group, plan, nodes, slots: readers.into_iter().map(Slot::new).collect(), parcels, is_awaited }
    }

    /// Fails all that is not done, so that no thread waits for one that never started.
    fn abandon(&self, error: Error) -> Error {
        self.slots.iter().for_each(|slot| slot.fill(Err(error.clone())));
        self.parcels.iter().flatten().for_each(|slot| slot.fill(Err(error.clone())));
        error
    }

    /// Runs the tasks of `device`.
    fn work(&self, device: usize, list: Vec<(usize, Work)>) {
        let (member, start) = (&self.group.members[device], Instant::now());
        let (session, mut idle, mut count) = (&member.session, Duration::ZERO, 0);
        for (task, work) in list {
            let node = &self.nodes[task];
            let inputs = || node.inputs.iter().map(|input| &self.slots[self.plan.slot(input.index, device)]);
            let earlier = || node.after.iter().map(|first| &self.slots[first.index]);
            if !inputs().chain(earlier()).all(Slot::is_filled) {
                set_going(session);
                let since = Instant::now();
                inputs().chain(earlier()).for_each(|slot| _ = slot.wait());
                idle += since.elapsed();
            }
            // All are read, even after a failure, so that all are freed.
            let inputs: Vec<_> = inputs().filter_map(|slot| slot.read().transpose()).collect();
            let inputs =
                earlier().try_for_each(Slot::wait).and(inputs.into_iter().collect::<Result<Vec<_>>>());
            let result = inputs.and_then(|inputs| {
                count += u64::from(node.given.is_none());
                blamed(task, || {
                    let result = work(session, &inputs)?;
                    CHECK.argument(session.context().owns(&result), || {
                        "its result is on another device".into()
                    })?;
                    if self.is_awaited[task] { result.wait().map(|()| result) } else { Ok(result) }
                })
            });
            if let Some(parcel) = &self.parcels[task] {
                parcel.fill(result.clone().and_then(|result| blamed(task, || Parcel::of(&result))));
            }
            self.slots[task].fill(result);
        }
        // A failure of the device shows on its own results, and spares the others'.
        let _ = session.sync();
        let mut load = lock(&member.load);
        load.tasks += count;
        load.busy += start.elapsed().saturating_sub(idle);
    }

    /// Copies to `device` what its tasks read, each as soon as it is there.
    fn bring(&self, device: usize) {
        for &task in &self.plan.copies[device] {
            let receive =
                |parcel| blamed(task, || self.group.members[device].receive(&parcel, self.group.route));
            if let Some(parcel) = self.parcels[task].as_ref().and_then(|slot| slot.read().transpose()) {
                self.slots[self.plan.slot(task, device)].fill(parcel.and_then(receive));
            }
        }
    }
}

/// Makes the device run what is queued, before its thread sleeps. A failure shows on the results.
fn set_going(session: &Session) {
    match session.device().kind {
        DeviceKind::Cpu(_) => drop(session.sync()),
        DeviceKind::Gpu(_) => drop(session.event()),
    }
}

fn blamed<T>(task: usize, call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(call)
        .unwrap_or_else(|message| Err(Error::Panic { message }))
        .map_err(|cause| blame(task, cause))
}
