//! The CPU's plans suit other processors than this one, and its launches take any kernel.

use kiln::{
    DType, Result, Session, Tensor,
    cubecl::{self, prelude::*},
};
use kiln_check::{Effort, Report, check};
use kiln_launch::{
    ByteDot, Context, DeviceKind, Grid, Op, OpLaunch, Output, Plan, Steps, Summary, View, ViewMut, launch,
};
use kiln_tile::cpu::{byte_bias, dot_bytes, dot_many_bytes};

use crate::{CORES, SESSIONS, fixed_cases, say};

fn cpu() -> Option<&'static Session> {
    let found = SESSIONS.iter().find(|s| s.backend() == "cpu");
    found.or_else(|| {
        say("\nNOT RUN: this test needs the feature `cpu`");
        None
    })
}

/// The test of all operators has three cores, and the other of 256 and 512 bits.
#[test]
fn block_plans_hold_for_one_core_of_128_bits_and_sixteen_of_512() {
    let (Some(s), _turn) = (cpu(), CORES.lock()) else { return };
    let blocked = ["matmul", "linear", "conv", "attention", "paged_attention"];
    let (effort, report) = (
        Effort {
            dtypes: &[DType::F32],
            fixed_cases: fixed_cases().map(|_| 2),
            random_cases: fixed_cases().map_or(2, |_| 0),
            long_rows: false,
            ..Effort::default()
        },
        Report::default(),
    );
    for (cores, registers, width, l1_kib, l2_kib) in [(1, 16, 4, 16, 128), (16, 32, 16, 64, 2048)] {
        let mut device = s.device().clone();
        let DeviceKind::Cpu(cpu) = &mut device.kind else { unreachable!() };
        (cpu.cores, cpu.registers, device.vector_width) = (cores, registers, width);
        (cpu.l1_bytes, cpu.l2_bytes) = (l1_kib << 10, l2_kib << 10);
        let (name, context) =
            (format!("{cores} cores of {} bits", 32 * width), Context::new(s.client(), device));
        for operator in kiln::ops::ALL.iter().filter(|operator| blocked.contains(&operator.name)) {
            check(operator, &name, &context, effort, &report);
        }
    }
    assert_eq!(report.failures(), [""; 0]);
    assert!(report.passed() > fixed_cases().map_or(200, |_| 30), "{}", report.passed());
}

/// A kernel on the rows of a matrix of words.
struct Words(Tensor, Kernel);

/// The times that a dot product is added again: one more than 16 bits hold of the smallest.
const MANY: usize = 9;

#[derive(Clone, Copy)]
enum Kernel {
    Dot { lanes: usize, bits: usize, how: ByteDot },
    Reverse,
}

impl Op for Words {
    const NAME: &str = "words";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Summary::new(Output::new(vec![self.0.shape()[1]], DType::I32)?, 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let plan = |units, lanes| Plan { variant: (), grid: Grid { cubes: 1, units }, lanes, scratch: 0 };
        match self.1 {
            Kernel::Dot { lanes, bits, how } => {
                launch.replan(&plan(1, lanes))?;
                launch!(
                    launch,
                    dot_kernel::launch,
                    lanes,
                    launch.rows(&self.0),
                    launch.rows_mut(out)?,
                    bits,
                    how
                );
            }
            Kernel::Reverse => {
                launch.replan(&plan(out.numel(), 1))?;
                launch!(launch, reverse_kernel::launch, launch.rows(&self.0), launch.rows_mut(out)?);
            }
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let words = self.0.to_vec::<i32>()?;
        let Kernel::Dot { bits, how, .. } = self.1 else {
            return Ok(words.into_iter().rev().map(f64::from).collect());
        };
        let (unsigned, signed) = words.split_at(words.len() / 2);
        let dot = |(a, b): (&i32, &i32)| {
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            f64::from(
                pairs.map(|(a, b)| (i32::from(a) - byte_bias(how, bits)) * i32::from(b as i8)).sum::<i32>()
                    * (MANY as i32 + 1)
                    + 7,
            )
        };
        Ok(unsigned.iter().zip(signed).map(dot).collect())
    }
}

#[cube(launch, address_type = "dynamic")]
fn dot_kernel<N: Size>(
    x: &View<i32>,
    out: &mut ViewMut<i32>,
    #[comptime] bits: usize,
    #[comptime] how: ByteDot,
) {
    for col in range_stepped(0, out.len, N::value()) {
        let (a, b) = (
            x.load_or::<u32, N>(x.start(0usize), col, 0u32),
            x.load_or::<u32, N>(x.start(1usize), col, 0u32),
        );
        let mut unsigned = Sequence::<Vector<u32, N>>::new();
        let mut signed = Sequence::<Vector<u32, N>>::new();
        #[unroll]
        for _ in 0..MANY {
            unsigned.push(a);
            signed.push(b);
        }
        // SAFETY: the test takes only what this processor has.
        let once = unsafe { dot_bytes::<N>(Vector::new(7u32), a, b, bits, how) };
        // SAFETY: the test takes only what this processor has.
        out.store::<u32, N>(out.start(0usize), col, unsafe {
            dot_many_bytes::<N>(once, &unsigned, &signed, bits, how)
        });
    }
}

#[cube(launch, address_type = "dynamic")]
fn reverse_kernel(x: &View<i32>, out: &mut ViewMut<i32>) {
    let mut shared = Shared::<[i32]>::new_slice(8usize);
    let unit = UNIT_POS as usize;
    shared[unit] = x.get::<i32>(x.start(0usize), unit);
    sync_cube();
    out.set::<i32>(out.start(0usize), unit, shared[out.len - 1 - unit]);
}

fn agrees(s: &Session, op: Words) -> bool {
    s.run(&op).unwrap().to_f64().unwrap() == op.reference(&op.problem().unwrap()).unwrap()
}

#[test]
fn every_way_to_multiply_bytes_is_exact_at_the_extremes() {
    let ways = [ByteDot::Widened, ByteDot::Avx2, ByteDot::Vnni];
    let known = ways.iter().position(|&how| how == ByteDot::of_host()).unwrap_or(0) + 1;
    ways[known..].iter().for_each(|how| say(&format!("\nNOT RUN: this processor has no {how:?} of bytes")));
    for s in SESSIONS.iter() {
        let widths: &[usize] = if s.backend() == "cpu" { &[8, 16, 32] } else { &[4] };
        for (&lanes, &how) in
            widths.iter().flat_map(|lanes| ways[..known].iter().map(move |how| (lanes, how)))
        {
            for bits in [4, 5, 6, 8] {
                // Each of the first 16 words has four equal bytes, so that their products pile up.
                let unsigned =
                    (0..256).map(|at| (if at < 64 { at / 4 % 2 * 255 } else { at * 37 }) as u8 >> (8 - bits));
                let signed = (0..256).map(|at| if at < 64 { at / 8 % 2 * 254 } else { at * 91 % 255 } - 127);
                let bytes = unsigned.chain(signed.map(|value: i32| value as u8)).collect();
                let x = s.tensor_from_bytes(bytes, [2, 64], DType::I32).unwrap();
                assert!(
                    agrees(s, Words(x, Kernel::Dot { lanes, bits, how })),
                    "{s:?}: {lanes} {bits} {how:?}"
                );
            }
        }
    }
}

#[test]
fn a_kernel_with_a_barrier_may_have_more_units_than_there_are_cores() {
    let Some(s) = cpu() else { return };
    assert!(agrees(s, Words(s.tensor(&[1, 2, 3, 4, 5], [1, 5]).unwrap(), Kernel::Reverse)));
}
