//! Running one operator in each type and layout.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData, kind::Basic};

use crate::{devices, difference, number};

pub const FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16];
pub const ALL_FLOATS: &[DType] = &[DType::F32, DType::BF16, DType::F16, DType::F64];
pub const INTEGERS: &[DType] = &[DType::I32, DType::I64, DType::U8, DType::I8, DType::U32];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Dense,
    /// With the last two dimensions swapped in memory.
    Transposed,
    /// Part of a larger tensor.
    Gapped,
    /// With no element along a dimension that is [`BATCH`].
    Empty,
}

/// The length of the dimensions that an empty case has none of.
pub const BATCH: usize = 3;

/// What makes an operator's inputs.
pub struct Case {
    pub device: Device,
    pub dtype: DType,
    /// The type that the device computes in. `flex` computes halves in f32, since its own round their sums.
    computed: DType,
    layout: Layout,
    seed: Cell<usize>,
}

impl Case {
    pub fn batch(&self) -> usize {
        if self.layout == Layout::Empty { 0 } else { BATCH }
    }

    fn make<const D: usize, K: Basic>(
        &self,
        shape: [usize; D],
        make: impl Fn([usize; D], Vec<f32>) -> Tensor<D, K>,
    ) -> Tensor<D, K> {
        let (mut stored, seed) = (shape, self.seed.replace(self.seed.get() + 1));
        match self.layout {
            Layout::Transposed if D > 1 => stored.swap(D - 2, D - 1),
            Layout::Gapped => stored[D - 1] += 2,
            _ => {}
        }
        let whole = make(stored, (0..stored.iter().product()).map(|at| number(at, seed)).collect());
        match self.layout {
            Layout::Transposed if D > 1 => whole.swap_dims(D - 2, D - 1),
            Layout::Gapped => whole.narrow(D - 1, 1, shape[D - 1]),
            _ => whole,
        }
    }

    pub fn float<const D: usize>(&self, shape: [usize; D]) -> Tensor<D> {
        self.make(shape, |shape, values| {
            Tensor::from_data(TensorData::new(values, shape), (&self.device, self.computed))
        })
    }

    /// Numbers from `least` up to `least + count`.
    fn wholes<const D: usize>(
        &self,
        shape: [usize; D],
        dtype: DType,
        least: i64,
        count: usize,
    ) -> Tensor<D, Int> {
        let whole = |value: f32| least + (64.0 * value + 128.0) as i64 % count as i64;
        self.make(shape, |shape, values| {
            Tensor::from_data(
                TensorData::new(values.into_iter().map(whole).collect(), shape),
                (&self.device, dtype),
            )
        })
    }

    pub fn int<const D: usize>(&self, shape: [usize; D]) -> Tensor<D, Int> {
        self.wholes(shape, self.dtype, if self.dtype.is_uint() { 0 } else { -5 }, 11)
    }

    pub fn positive<const D: usize>(&self, shape: [usize; D]) -> Tensor<D, Int> {
        self.wholes(shape, self.dtype, 1, 3)
    }

    pub fn indices<const D: usize>(&self, shape: [usize; D], bound: usize) -> Tensor<D, Int> {
        self.wholes(shape, if self.layout == Layout::Dense { DType::I32 } else { DType::I64 }, 0, bound)
    }

    pub fn bool<const D: usize>(&self, shape: [usize; D]) -> Tensor<D, Bool> {
        self.make(shape, |shape, values| {
            Tensor::from_data(
                TensorData::new(values.iter().map(|&value| value > -1.0).collect(), shape),
                &self.device,
            )
        })
    }
}

/// Results that can be read.
pub trait Read {
    fn read(self) -> Vec<TensorData>;
}

impl<const D: usize, K: Basic> Read for Tensor<D, K> {
    fn read(self) -> Vec<TensorData> {
        vec![self.into_data()]
    }
}

impl<A: Read, B: Read> Read for (A, B) {
    fn read(self) -> Vec<TensorData> {
        [self.0.read(), self.1.read()].concat()
    }
}

/// An operation of Burn's, the operator or node of kiln's that must run it, and its types.
pub struct Operator {
    pub source: &'static str,
    pub runs: &'static str,
    pub dtypes: &'static [DType],
    pub run: fn(&Case) -> Vec<TensorData>,
}

/// Lists operators as `"kiln's name", TYPES: expression;`, where `$case` makes the inputs.
macro_rules! operators {
    (|$case:ident| $($runs:literal, $dtypes:ident: $result:expr;)*) => {
        [$($crate::cases::Operator {
            source: stringify!($result),
            runs: $runs,
            dtypes: $dtypes,
            run: |$case| $crate::cases::Read::read($result),
        }),*]
    };
}
pub(crate) use operators;

/// Checks each of `operators`. A quick run takes its first type in dense tensors, and in turn another type and layout; and on
/// a device other than the first, only every third.
pub fn check(operators: &[Operator]) {
    let is_thorough = std::env::var("KILN_TEST_FIXED").is_ok_and(|most| most == "0");
    let (layouts, mut faults) =
        ([Layout::Transposed, Layout::Gapped, Layout::Dense, Layout::Empty], Vec::new());
    for (number, device) in devices().iter().enumerate() {
        for (at, operator @ Operator { source, dtypes, .. }) in operators.iter().enumerate() {
            let other = (dtypes[(1 + at / 2) % dtypes.len()], layouts[at % 2]);
            let cases = match number {
                _ if is_thorough => {
                    dtypes.iter().flat_map(|&dtype| layouts.map(|layout| (dtype, layout))).collect()
                }
                0 => vec![(dtypes[0], Layout::Dense), other, (dtypes[0], Layout::Empty)],
                _ => [other].into_iter().filter(|_| at % 3 == 0).collect(),
            };
            for (dtype, layout) in cases {
                let fault = check_one(operator, device, dtype, layout);
                faults.extend(
                    fault.map(|fault| format!("{source} in {dtype:?}, {layout:?}, on {device:?}: {fault}")),
                );
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn check_one(operator: &Operator, device: &Device, dtype: DType, layout: Layout) -> Option<String> {
    let case = |device: Device, computed: DType| Case { device, dtype, computed, layout, seed: Cell::new(0) };
    let is_half = matches!(dtype, DType::F16 | DType::BF16);
    let reference = || (operator.run)(&case(Device::flex(), if is_half { DType::F32 } else { dtype }));
    let Ok(want) = catch_unwind(AssertUnwindSafe(reference)) else {
        kiln_check::say(&format!("NOT RUN: flex panics at {} in {layout:?}", operator.source));
        return (layout != Layout::Empty).then(|| "there is no reference".into());
    };
    let (got, explanation) =
        kiln_burn::explain(device, || (operator.run)(&case(device.clone(), dtype))).unwrap();
    let has_run = operator.runs == "view"
        || layout == Layout::Empty
        || explanation
            .calls()
            .iter()
            .any(|call| call.operator == operator.runs || call.nodes.contains(&operator.runs));
    if !has_run || !explanation.left().is_empty() {
        return Some(format!("kiln has not run it as `{}`:\n{explanation}", operator.runs));
    }
    let roundings = explanation.calls().iter().map(|call| call.count * call.nodes.len()).sum::<usize>();
    got.iter().zip(want).find_map(|(got, want)| {
        let want = if is_half && got.dtype() == dtype { want.convert_dtype(dtype) } else { want };
        // Attention in halves may be off by a rounding of the largest value, and its gradient reads its rounded result.
        let size = if is_half && operator.runs.starts_with("attention") {
            2.0 / roundings.max(1) as f64
        } else {
            0.0
        };
        difference(got, &want, roundings as f64, size)
    })
}
