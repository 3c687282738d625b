//! A matrix on the host, and its upload.

use kiln_launch::{Check, Context, DType, Result, Tensor, runtime::try_vec};

use crate::{Coo, MAX_SIZE, structure::Side};

const CHECK: Check = Check("coo");

/// The entries that are converted at once.
const CHUNK: usize = 1 << 12;

/// More than the padding of a device buffer, so that an upload need not move its bytes to add that.
const PADDING: usize = 64;

/// A matrix on the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Triplets {
    /// The numbers of rows and of columns.
    pub shape: [usize; 2],
    /// Each entry's row and column, counted from 0, and its value.
    pub entries: Vec<(u32, u32, f64)>,
}

impl Triplets {
    /// The matrix on a device, rounded to `dtype`. A value that would become infinite, or that an integer type
    /// cannot hold, is an error. So is a lack of memory.
    pub fn upload(&self, context: &Context, dtype: DType) -> Result<Coo> {
        let (&Self { shape: [rows, cols], ref entries }, count) = (self, self.entries.len());
        CHECK.limit(count, MAX_SIZE, || format!("a matrix of {count} entries"))?;
        Side::ROW_IDX.limit(CHECK, rows)?;
        Side::COL_IDX.limit(CHECK, cols)?;
        for (entry, &(row, col, value)) in entries.iter().enumerate() {
            CHECK.argument(holds(dtype, value), || {
                format!("{dtype} cannot hold {value:e}, in row {row} and column {col}")
            })?;
            Side::ROW_IDX.index(CHECK, entry, row.into(), rows, String::new)?;
            Side::COL_IDX.index(CHECK, entry, col.into(), cols, String::new)?;
        }
        let values = self.list(context, dtype, |entry| entry.2)?;
        let row_idx = self.list(context, DType::I32, |entry| entry.0.into())?;
        let col_idx = self.list(context, DType::I32, |entry| entry.1.into())?;
        Coo::trusted(row_idx, col_idx, values, self.shape)
    }

    /// One `field` of each entry, on the device.
    fn list(
        &self,
        context: &Context,
        dtype: DType,
        field: impl Fn(&(u32, u32, f64)) -> f64,
    ) -> Result<Tensor> {
        let count = self.entries.len();
        let mut bytes = try_vec(CHECK.0, count * dtype.size() + PADDING)?;
        for chunk in self.entries.chunks(CHUNK) {
            bytes.extend(dtype.encode(chunk.iter().map(&field)));
        }
        context.tensor_from_bytes(bytes, &[count], dtype)
    }
}

fn holds(dtype: DType, value: f64) -> bool {
    match dtype {
        DType::I32 => f64::from(value as i32) == value,
        DType::I64 => value.fract() == 0.0 && value.abs() < 2f64.powi(63),
        _ if !value.is_finite() => true,
        DType::F16 => value.abs() < 65520.0,
        DType::BF16 => value.abs() < 2f64.powi(128) - 2f64.powi(119),
        DType::F32 => (value as f32).is_finite(),
        _ => true,
    }
}
