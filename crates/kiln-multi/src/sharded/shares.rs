//! How much of a job each device gets.

use std::ops::Range;

use kiln::Result;
use kiln_launch::{Check, Cost};

use crate::{DeviceGroup, group::Devices, speed::Speeds};

const CHECK: Check = Check("shares");

/// Several devices get a job only if they should take less than this part of the best one's time. Estimates are no finer.
const CLEAR_GAIN: f64 = 0.9;

/// A fraction for each device of a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Shares(Vec<f64>);

/// A job that starts and ends on one device.
pub(super) struct Job {
    pub home: usize,
    /// Those that can take part. `home` is one.
    pub holders: Devices,
    pub cost: Cost,
    /// The bytes that travel to or from each other device that takes part...
    pub whole_bytes: usize,
    /// ...and those of which its share does.
    pub split_bytes: usize,
}

/// A device takes `fixed + share * whole` seconds.
#[derive(Clone, Copy)]
struct Estimate {
    device: usize,
    fixed: f64,
    whole: f64,
}

impl Shares {
    /// Shares in proportion to `weights`.
    pub fn new(weights: &[f64]) -> Result<Self> {
        let total: f64 = weights.iter().sum();
        CHECK.argument(
            weights.iter().all(|&weight| weight >= 0.0) && total > 0.0 && total.is_finite(),
            || format!("the weights {weights:?} must be finite and not negative, and one must be above 0"),
        )?;
        Ok(Self(weights.iter().map(|weight| weight / total).collect()))
    }

    /// The shares with which the devices finish work of this `cost` together, if their data are there already.
    pub fn measured(group: &DeviceGroup, cost: Cost) -> Result<Self> {
        Self::balanced(group, Devices::ALL, |speeds, device| estimate(speeds, device, cost))
    }

    /// The same for `job`, with its copies.
    pub(super) fn of(group: &DeviceGroup, job: &Job) -> Result<Self> {
        Self::balanced(group, job.holders, |speeds, device| {
            let (Estimate { fixed, whole, .. }, copy) =
                (estimate(speeds, device, job.cost), |bytes| speeds.copy(job.home, device, bytes));
            Estimate {
                device,
                fixed: fixed + copy(0) + copy(job.whole_bytes),
                whole: whole + copy(job.split_bytes) - copy(0),
            }
        })
    }

    fn balanced(
        group: &DeviceGroup,
        holders: Devices,
        estimate: impl Fn(&Speeds, usize) -> Estimate,
    ) -> Result<Self> {
        let (speeds, mut weights) = (Speeds::of(group, true)?, vec![0.0; group.members.len()]);
        let mut able: Vec<_> = (0..weights.len())
            .filter(|&device| holders.has(device))
            .map(|device| estimate(&speeds, device))
            .collect();
        // Of those on one processor, any second would take its time from the fastest.
        able.sort_by(|a, b| (a.fixed + a.whole).total_cmp(&(b.fixed + b.whole)));
        let (best, mut taken) = (able[0], vec![false; weights.len()]);
        able.retain(|one| {
            !std::mem::replace(&mut taken[speeds.processors[one.device]], true) && one.whole > 0.0
        });
        // The time at which they all end. One that has not begun by then is left out.
        able.sort_by(|a, b| a.fixed.total_cmp(&b.fixed));
        let end = |able: &[Estimate]| {
            (1.0 + able.iter().map(|one| one.fixed / one.whole).sum::<f64>())
                / able.iter().map(|one| one.whole.recip()).sum::<f64>()
        };
        while able.last().is_some_and(|last| last.fixed >= end(&able)) {
            able.pop();
        }
        match end(&able) {
            end if end < CLEAR_GAIN * (best.fixed + best.whole) => {
                able.iter().for_each(|one| weights[one.device] = (end - one.fixed) / one.whole);
            }
            _ => weights[best.device] = 1.0,
        }
        Self::new(&weights)
    }

    /// The fractions, which add up to 1.
    pub fn fractions(&self) -> &[f64] {
        &self.0
    }

    /// Cuts `0..len`, and gives each part that is not empty with its device. There is always one.
    pub(super) fn ranges(&self, group: &DeviceGroup, len: usize) -> Result<Vec<(usize, Range<usize>)>> {
        let (count, devices) = (self.0.len(), group.members.len());
        CHECK.argument(count == devices, || format!("there are {count} of them, for {devices} devices"))?;
        let last = self.0.iter().rposition(|&share| share > 0.0).unwrap_or(0);
        let (mut ranges, mut start, mut sum) = (Vec::new(), 0, 0.0);
        for (device, share) in self.0.iter().enumerate().take(last + 1) {
            sum += share;
            let end = if device == last { len } else { len.min((sum * len as f64).round() as usize) };
            if start < end || len == 0 && device == last {
                ranges.push((device, start..end));
            }
            start = end;
        }
        Ok(ranges)
    }
}

fn estimate(speeds: &Speeds, device: usize, cost: Cost) -> Estimate {
    let fixed = speeds.work(device, Cost::default());
    Estimate { device, fixed, whole: speeds.work(device, cost) - fixed }
}
