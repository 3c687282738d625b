//! Burn with kiln installed, against its `flex` backend, which shares no code with CubeCL.

mod cases;
mod layers;
mod models;
mod operators;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Device, Tensor, TensorData};

/// Each CubeCL device that this build and this machine have. The CPU's threads spin, so tests take turns at them.
fn devices() -> MutexGuard<'static, Vec<Device>> {
    static DEVICES: LazyLock<Mutex<Vec<Device>>> = LazyLock::new(|| {
        kiln_burn::install().unwrap();
        let backends =
            kiln::Backend::ALL.iter().map(|&backend| (backend.name(), kiln::Session::open(backend)));
        let device = |(name, _)| match name {
            #[cfg(feature = "cpu")]
            "cpu" => Some(Device::cpu()),
            #[cfg(feature = "cuda")]
            "cuda" => Some(Device::cuda(0)),
            #[cfg(feature = "wgpu")]
            "wgpu" => Some(Device::wgpu(Default::default())),
            _ => None,
        };
        Mutex::new(kiln_check::present(backends).into_iter().filter_map(device).collect())
    });
    let devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(!devices.is_empty());
    devices
}

/// A multiple of 1/64 between -2 and 2, which every float type holds.
fn number(at: usize, seed: usize) -> f32 {
    ((at * at * 31 + at * 7 + seed * 101) % 257) as f32 / 64.0 - 2.0
}

fn values<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    Tensor::from_data(
        TensorData::new((0..shape.iter().product()).map(|at| number(at, seed)).collect(), shape),
        device,
    )
}

/// What is wrong with `got`, if anything. Floats get kiln's stated accuracy, and so many `roundings` to
/// their type of a number that is `size` larger.
fn difference(got: &TensorData, want: &TensorData, roundings: f64, size: f64) -> Option<String> {
    if got.shape() != want.shape() || want.dtype().is_float() && got.dtype() != want.dtype() {
        return Some(format!(
            "it is {:?} of {:?}, not {:?} of {:?}",
            got.dtype(),
            got.shape(),
            want.dtype(),
            want.shape()
        ));
    }
    let unit = match want.dtype() {
        DType::BF16 => 2e-5 + roundings * 2f64.powi(-8),
        DType::F16 => 2e-5 + roundings * 2f64.powi(-11),
        DType::F32 => 2e-5,
        DType::F64 => 1e-12,
        _ => 0.0,
    };
    let [got, want]: [Vec<f64>; 2] = [got, want].map(|data| data.iter::<f64>().collect());
    let mean = want.iter().filter(|value| value.is_finite()).map(|value| value.abs()).sum::<f64>()
        / want.len() as f64;
    let agrees = |(got, want): (&f64, &f64)| {
        got == want
            || got.is_nan() && want.is_nan()
            || want.is_finite() && (got - want).abs() <= unit * (want.abs() + mean.max(0.1) + size)
    };
    got.iter()
        .zip(&want)
        .position(|pair| !agrees(pair))
        .map(|at| format!("element {at} is {}, not {}", got[at], want[at]))
}

#[track_caller]
fn assert_close<const D: usize>(got: Tensor<D>, want: Tensor<D>) {
    assert_eq!(difference(&got.into_data(), &want.into_data(), 1.0, 0.0), None);
}
