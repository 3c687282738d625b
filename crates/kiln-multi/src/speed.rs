//! What work costs on each device of a group.

use std::time::Instant;

use kiln::{
    Result, Session,
    ops::{Expr, Map, Matmul},
    tune::Figures,
};
use kiln_launch::Cost;

use crate::DeviceGroup;

/// The sides of the products that are timed, until one takes [`LONG_ENOUGH`] seconds.
const SIDES: [usize; 5] = [256, 512, 1024, 2048, 4096];
const LONG_ENOUGH: f64 = 2e-3;

/// The seconds that any copy takes, for its threads to wake and its queues to drain.
const COPY_LATENCY: f64 = 1e-4;

/// A device's figures, with the rate of a real product in place of its peak. A software GPU has nearly the processor's
/// peak, and a small part of its speed.
pub(crate) fn measure(session: &Session) -> Result<Figures> {
    let mut figures = session.tuner().figures(session.context())?;
    for side in SIDES {
        let a = session.run(&Map::new(Expr::uniform(1)).shape([side, side]))?;
        let product = Matmul::new(&a, &a);
        let out = session.run(&product)?;
        out.wait()?;
        let time = |best: f64, _| {
            let start = Instant::now();
            session.run_into(&product, &out)?;
            out.wait().map(|()| best.min(start.elapsed().as_secs_f64()))
        };
        let seconds = (0..3).try_fold(f64::INFINITY, time)?;
        figures.flops = 2.0 * (side as f64).powi(3) / seconds;
        if seconds >= LONG_ENOUGH {
            break;
        }
    }
    Ok(figures)
}

/// The times that plans are made from.
pub(crate) struct Speeds {
    /// None where nothing is to be chosen. All then takes no time.
    figures: Option<Vec<Figures>>,
    /// What each device runs on, as the number of the first that runs on the same. Those of one take turns.
    pub processors: Vec<usize>,
}

impl Speeds {
    /// It measures the devices if there are several, and `has_choice`.
    pub fn of(group: &DeviceGroup, has_choice: bool) -> Result<Self> {
        let (members, devices) = (&group.members, 0..group.members.len());
        let host = members.iter().position(|member| member.runs_on_host);
        let processor = |device: usize| host.filter(|_| members[device].runs_on_host).unwrap_or(device);
        let figures =
            (has_choice && members.len() > 1).then(|| devices.clone().map(|at| group.figures(at)).collect());
        Ok(Self { figures: figures.transpose()?, processors: devices.map(processor).collect() })
    }

    /// The seconds of a call.
    pub fn work(&self, device: usize, cost: Cost) -> f64 {
        self.figures.as_ref().map_or(0.0, |figures| figures[device].seconds(cost))
    }

    /// The seconds of a copy.
    pub fn copy(&self, from: usize, to: usize, bytes: usize) -> f64 {
        let through_host = |figures: &Vec<Figures>| {
            COPY_LATENCY + bytes as f64 * (figures[from].transfer.recip() + figures[to].transfer.recip())
        };
        self.figures.as_ref().filter(|_| from != to).map_or(0.0, through_host)
    }
}
