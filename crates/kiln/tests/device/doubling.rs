//! An operator whose variants are wrong, failing or slow on purpose.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use kiln::{
    DType, Device, Op, Result, Session, Tensor,
    cubecl::{self, prelude::*},
    tune::{Cache, Policy},
};
use kiln_launch::{Cost, Grid, Launch, OpLaunch, Output, Plan, Variant, View, ViewMut, launch};
use serde::{Deserialize, Serialize};

use crate::SESSIONS;

/// A budget that no test runs out of.
pub const MEASURE: Policy = Policy::Measure { budget: Duration::from_secs(600) };

/// A new session on each backend, with a cache of its own.
pub fn sessions(policy: Policy) -> impl Iterator<Item = Session> {
    SESSIONS.iter().map(move |shared| {
        let session = Session::named(shared.backend()).unwrap();
        session.tuner().set_cache(Cache::in_memory());
        session.tuner().set_policy(policy);
        session
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Way {
    /// The baseline: right, and slow.
    Plain,
    Fast,
    /// As fast, but unproven.
    Novel,
    /// Off by one part in a thousand, in the last element.
    Wrong,
    /// It writes nothing.
    Lazy,
    /// It also writes all the rest of the output's buffer.
    Stray,
    /// It also writes to its input.
    Vandal,
    /// Its kernel does not compile.
    Broken,
    /// It panics on the host.
    Panicky,
}

impl Variant for Way {
    const NAMES: &[&str] =
        &["plain", "fast", "novel", "wrong", "lazy", "stray", "vandal", "broken", "panicky"];
    const UNPROVEN: &[&str] = &["novel"];
    const BASELINES: &[&str] = &["plain"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

/// Twice a row of `f32`.
#[derive(Clone)]
pub struct Doubling {
    pub x: Tensor,
    pub ways: Vec<Way>,
    /// Whether the ways that are otherwise fast have become slower than the plain one.
    pub sluggish: bool,
    /// The way of each call that was put together.
    pub log: Arc<Mutex<Vec<Way>>>,
}

impl Doubling {
    /// That of the numbers up to `len`.
    pub fn new(session: &Session, len: usize, ways: &[Way]) -> Self {
        let x = session.tensor(&numbers(len, 1.0), [len]).unwrap();
        Self { x, ways: ways.to_vec(), sluggish: false, log: Arc::default() }
    }

    /// Runs it, checks the result, and gives the way of every call that this took, the real one last.
    #[track_caller]
    pub fn run(&self) -> Vec<Way> {
        self.log.lock().unwrap().clear();
        let out = self.x.context().run(self, None, None).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), numbers(self.x.numel(), 2.0));
        self.log.lock().unwrap().clone()
    }
}

pub fn numbers(len: usize, step: f32) -> Vec<f32> {
    (0..len).map(|at| at as f32 * step).collect()
}

impl Op for Doubling {
    const NAME: &str = "doubling";
    const IN_PLACE: &[&str] = &["x"];
    type Problem = (usize, Vec<Way>);
    type Variant = Way;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Self::Problem> {
        Ok((self.x.numel(), self.ways.clone()))
    }

    fn output((len, _): &Self::Problem) -> Output {
        Output { shape: vec![*len], dtype: DType::F32 }
    }

    fn plans((_, ways): &Self::Problem, _: &Device) -> Vec<Plan<Way>> {
        ways.iter()
            .map(|&variant| Plan { variant, grid: Grid { cubes: 1, units: 1 }, lanes: 1, scratch: 0 })
            .collect()
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        &(len, _): &Self::Problem,
        &way: &Way,
        out: &Tensor,
    ) -> Result<()> {
        self.log.lock().unwrap().push(way);
        let scale = |launch: &mut Launch, from: &Tensor, to: &Tensor, factor: f32| {
            launch!(
                launch,
                scale_kernel::launch,
                launch.rows(from),
                launch.rows_mut(to)?,
                factor,
                way == Way::Broken
            );
            Ok(())
        };
        // SAFETY: the kernel stays inside the buffer, which in a trial run is the tuner's own.
        let spoil = |launch: &mut Launch, tensor: &Tensor| unsafe {
            launch!(launch, spoil_kernel::launch_unchecked, launch.rows_of(&tensor.buffer()?, 1));
            Ok(())
        };
        let last = |tensor: &Tensor| tensor.slice(0, len - 1..len);
        match way {
            Way::Lazy => return Ok(()),
            Way::Panicky => panic!("this variant panics on purpose"),
            Way::Stray => spoil(launch, out)?,
            _ => {}
        }
        scale(launch, &self.x, out, 2.0)?;
        match way {
            Way::Wrong => scale(launch, &last(&self.x)?, &last(out)?, 2.002)?,
            Way::Vandal => spoil(launch, &self.x)?,
            _ => {}
        }
        // The gaps are so wide that no load on the machine can change the order.
        let idle = if way == Way::Plain { 100 } else { 3000 * usize::from(self.sluggish) };
        let (nothing, nowhere) = (self.x.slice(0, 0..0)?, out.slice(0, 0..0)?);
        (0..idle).try_for_each(|_| scale(launch, &nothing, &nowhere, 1.0))
    }

    fn cost((len, _): &Self::Problem) -> Cost {
        Cost { flops: *len, bytes: 8 * len }
    }

    fn reference(&self, _: &Self::Problem) -> Result<Vec<f64>> {
        Ok(self.x.to_f64()?.iter().map(|x| 2.0 * x).collect())
    }
}

#[cube(launch, address_type = "dynamic")]
fn scale_kernel(from: &View<f32>, to: &mut ViewMut<f32>, factor: f32, #[comptime] broken: bool) {
    comptime!(assert!(!broken, "this kernel fails on purpose"));
    for at in 0..to.len {
        to.set::<f32>(to.start(0usize), at, factor * from.get::<f32>(from.start(0usize), at));
    }
}

/// Writes all of a buffer that it may only read.
#[cube(launch_unchecked, address_type = "dynamic")]
#[allow(clippy::needless_range_loop, reason = "a kernel has no `iter_mut`")]
fn spoil_kernel(whole: &mut View<f32>) {
    // SAFETY: one unit runs.
    let values = unsafe { whole.buffer().as_mut_unchecked() };
    for at in 0..whole.len {
        values[at] = 3.0f32;
    }
}
