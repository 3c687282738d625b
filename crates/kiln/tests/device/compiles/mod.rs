//! Compiling for the CPU: the disk cache, work beside a compile, the memory of loaded code, and the end of a process.
#![cfg(feature = "cpu")]

mod cache;
mod exit;
mod overlap;

use std::{
    process::{Command, Output},
    sync::{Mutex, mpsc},
};

use kiln::{
    Backend, DType, Session, Tensor,
    cubecl::{self, prelude::*},
    kernel_cache,
};
use kiln_launch::{Cost, Device, Grid, Op, OpLaunch, Plan, Result, View, ViewMut, launch};
use kiln_tile::spread::Spread;

use crate::process::{child, role, succeed};

/// If it is set, [`Scale`] also adds this. It stands for an edit to the kernel's source, since its ID stays the same.
const EDIT: &str = "KILN_TEST_EDIT";

fn cpu() -> Session {
    Session::open(Backend::Cpu).unwrap()
}

/// The compiles of [`Scale`] that must wait, by their factors' bits.
static GATES: Mutex<Vec<(u32, mpsc::Receiver<()>)>> = Mutex::new(Vec::new());

/// Keeps the first compile for `factor` from ending, until the result is dropped.
fn hold(factor: f32) -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    GATES.lock().unwrap().push((factor.to_bits(), receiver));
    sender
}

fn is_being_compiled(factor: f32) -> bool {
    GATES.lock().unwrap().iter().all(|(bits, _)| *bits != factor.to_bits())
}

/// What the kernel adds. It is called while that is expanded.
fn addend(factor: u32) -> f32 {
    let gate = GATES.lock().unwrap().extract_if(.., |(bits, _)| *bits == factor).next();
    if let Some((_, receiver)) = gate {
        // A test that waits for this compile fails, where it would otherwise hang.
        let outcome = receiver.recv_timeout(std::time::Duration::from_secs(60));
        assert_eq!(outcome, Err(mpsc::RecvTimeoutError::Disconnected), "the compile was never let go");
    }
    std::env::var(EDIT).map_or(0.0, |addend| f32::from_bits(addend.parse().unwrap()))
}

/// The bits of a factor that only tell kernels apart, which is quicker than compiling ones that differ.
const TAG: u32 = 0xfff;

/// One number times a factor, with a kernel for each factor.
struct Scale(Tensor, f32);

impl Op for Scale {
    const NAME: &str = "scale";
    type Problem = ();
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> Result<()> {
        Ok(())
    }

    fn output((): &()) -> kiln::Output {
        kiln::Output { shape: vec![1], dtype: DType::F32 }
    }

    fn plans((): &(), _: &Device) -> Vec<Plan<Spread>> {
        vec![Plan { variant: Spread::Units, grid: Grid { cubes: 1, units: 1 }, lanes: 1, scratch: 0 }]
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, (): &(), _: &Spread, out: &Tensor) -> Result<()> {
        launch!(launch, scale_kernel::launch, launch.rows(&self.0), launch.rows_mut(out)?, self.1.to_bits());
        Ok(())
    }

    fn cost((): &()) -> Cost {
        Cost { flops: 1, bytes: 8 }
    }

    fn reference(&self, (): &()) -> Result<Vec<f64>> {
        Ok(vec![self.0.to_f64()?[0] * f64::from(self.1)])
    }
}

// With debug data, as every kernel has in a plain `cargo build`.
#[cube(launch, address_type = "dynamic", debug_symbols)]
fn scale_kernel(x: &View<f32>, out: &mut ViewMut<f32>, #[comptime] factor: u32) {
    let value = x.get::<f32>(x.start(0usize), 0usize) * comptime!(f32::from_bits(factor & !TAG))
        + comptime!(addend(factor));
    out.set::<f32>(out.start(0usize), 0usize, value);
}

fn number(s: &Session, value: f32) -> Tensor {
    s.tensor(&[value], [1]).unwrap()
}

fn scale(s: &Session, x: &Tensor, factor: f32) -> Tensor {
    s.run(&Scale(x.clone(), factor)).unwrap()
}

fn read(x: &Tensor) -> f32 {
    x.to_vec().unwrap()[0]
}

#[test]
fn loaded_code_is_bounded_and_a_handle_outlives_its_kernels_unloading() {
    if role().is_none() {
        return drop(succeed(&mut child("many")));
    }
    let s = cpu();
    let one = number(&s, 1.0);
    let first = Scale(one.clone(), 0.5);
    let handle = s.prepare(&first).unwrap();
    assert_eq!(read(&handle.run(&first).unwrap()), 0.5);
    let value = |at: u32| (1 + at % 7) as f32;
    let factor = |at: u32| f32::from_bits(value(at).to_bits() | at);
    let (mut most, mut count) = (0, 0);
    while kernel_cache::statistics().loaded_bytes >= most {
        most = kernel_cache::statistics().loaded_bytes;
        assert!(most < 256_000_000);
        let results: Vec<_> = (count..count + 50).map(|at| scale(&s, &one, factor(at))).collect();
        assert!(results.iter().map(read).eq((count..count + 50).map(value)));
        count += 50;
    }
    let loads = || kernel_cache::statistics().compiles + kernel_cache::statistics().disk_hits;
    let before = loads();
    assert_eq!((read(&scale(&s, &one, factor(count - 1))), loads()), (value(count - 1), before));
    assert_eq!((read(&handle.run(&first).unwrap()), loads()), (0.5, before + 1));
}
