//! The CUDA backend, with `kiln-sim` in the place of the driver.

mod driver;
mod mistakes;
mod traffic;

use kiln::{
    Backend, DType, Op, Session, Tensor,
    ops::{Activation, Attention, Linear, Matmul, Precision},
};
use kiln_check::{
    Tolerance, compare_all,
    simulator::{self, Allocation, Setup, in_own_process},
};

use crate::{
    CORES,
    rerun::{is_required, rerun_on},
};

fn is_available() -> bool {
    is_required(simulator::is_available(true))
}

fn install(setup: Setup) {
    // SAFETY: this process runs one test, for which its only other thread waits.
    unsafe { simulator::install(setup, Allocation::Separate) }.unwrap();
}

fn open(setup: Setup) -> Session {
    install(setup);
    Session::open(Backend::Cuda).unwrap()
}

fn waves(s: &Session, shape: &[usize], dtype: DType) -> Tensor {
    let values: Vec<_> =
        (0..shape.iter().product()).map(|at: usize| ((at * at % 8191) as f64).sin() / 2.0).collect();
    s.context().tensor_from_f64(&values, shape, dtype).unwrap()
}

/// Runs a variant, and compares its result with the reference.
fn judge<O: Op>(s: &Session, op: &O, variant: &str) -> Result<(), String> {
    let problem = op.problem().unwrap();
    let prepared = s.context().prepare(op, Some(variant)).map_err(|error| error.to_string())?;
    let tolerance = Tolerance {
        floor: O::ERROR_FLOOR,
        extra_tolerance: O::extra_tolerance(&problem, &prepared.plan().variant, &|_| 0.5),
    };
    let got = s.context().run_all(op, &[], Some(variant)).map_err(|error| error.to_string())?;
    // After a fault, the reference could not read its inputs.
    got.iter().try_for_each(|(_, result)| result.to_f64().map(drop)).map_err(|error| error.to_string())?;
    let rounded = op.rounded_reference(&problem, &prepared.plan().variant).unwrap();
    let want = rounded.unwrap_or_else(|| op.reference(&problem).unwrap().into());
    compare_all(&got, &want, tolerance).map_err(|error| error.to_string())
}

#[test]
fn every_cuda_variant_agrees_with_its_reference() {
    let _turn = CORES.lock();
    if is_available() {
        simulator::assert_conforms(kiln::ops::ALL, || {
            Session::open(Backend::Cuda).map(|s| s.context().clone())
        });
    }
}

#[test]
fn tensor_maps_streams_events_and_graphs_work_under_cuda() {
    let mut modules = vec!["tensor_maps::", "streams::", "events::", "recordings::", "signs::"];
    if crate::fixed_cases().is_none() {
        modules.extend([
            "state::",
            "failures::",
            "arithmetic::",
            "functions::",
            "quantized::",
            "views::",
            "solvers::",
            "training::",
        ]);
    }
    if is_available() {
        rerun_on("h100", &modules, &[("KILN_TEST_SWEEP", "18")]);
    }
}

/// The operators' own cases have few tiles. Here each cluster takes several, ragged on every side.
#[test]
fn hoppers_wide_tile_is_right_for_every_layout_and_epilogue() {
    if !is_available() || in_own_process(&["h100"]).is_none() {
        return;
    }
    let is_wide = |ptx: &str| {
        assert!(!ptx.contains("wgmma") || ptx.contains("m64n256k16") && ptx.contains(".multicast"));
        ptx.to_string()
    };
    let s = open(Setup { edit_ptx: Some(is_wide), ..Setup::default() });
    let (m, k, n) = (504, 328, 760);
    let matrix = |rows, cols, dtype, is_transposed| match is_transposed {
        true => waves(&s, &[cols, rows], dtype).transpose(0, 1).unwrap(),
        false => waves(&s, &[rows, cols], dtype),
    };
    for (dtype, a, b) in [
        (DType::BF16, false, false),
        (DType::F16, false, true),
        (DType::F16, true, false),
        (DType::BF16, true, true),
    ] {
        judge(&s, &Matmul::new(&matrix(m, k, dtype, a), &matrix(k, n, dtype, b)), "hopper").unwrap();
    }
    let of = |shape: &[usize]| waves(&s, shape, DType::BF16);
    let fused = Linear::new(&of(&[m, k]), &of(&[n, k]))
        .bias(&of(&[n]))
        .activation(Activation::Gelu)
        .residual(&of(&[m, n]));
    let gated = Linear::new(&of(&[m, k]), &of(&[2, 376, k])).gated().activation(Activation::Silu);
    [fused, gated].iter().for_each(|op| judge(&s, op, "hopper").unwrap());
}

/// Five blocks of keys and values go more than twice around the ring.
#[test]
fn hoppers_attention_is_right_when_its_ring_wraps() {
    if is_available() && in_own_process(&["h100"]).is_some() {
        let s = open(Setup::default());
        let [q, k, v] = [200, 590, 590].map(|rows| waves(&s, &[1, 1, rows, 128], DType::BF16));
        let plain = Attention::new(&q, &k, &v).causal(true);
        let lengths = s.tensor(&[531], [1]).unwrap();
        judge(&s, &plain, "hopper").unwrap();
        let busy = plain.window(300).softcap(2.0).lengths(&lengths).sinks(&s.tensor(&[5.0f32], [1]).unwrap());
        judge(&s, &busy.log_sum_exp(), "hopper").unwrap();
    }
}

/// Lavapipe has no such fragments, so no other test requires this variant to run.
#[test]
fn tf32_is_right_on_tensor_cores() {
    if is_available() && in_own_process(&["a100"]).is_some() {
        let s = open(Setup { gpu: simulator::Gpu::A100, ..Setup::default() });
        // TF32 holds the values of an f16 exactly.
        let [a, b] =
            [[150, 70], [70, 130]].map(|shape| s.cast(&waves(&s, &shape, DType::F16), DType::F32).unwrap());
        judge(&s, &Matmul::new(&a, &b).precision(Precision::Reduced), "mma_tf32").unwrap();
    }
}
