//! A sparse matrix times a vector, over several devices.

use std::ops::Range;

use kiln::{
    DType, Result, Session, Tensor,
    ops::{Add, Map, Spmm},
    sparse::Csr,
};
use kiln_launch::{Check, Cost};

use super::{Shares, shares::Job, spread};
use crate::{
    DeviceGroup,
    copy::{dense, widened},
};

const CHECK: Check = Check("sharded_spmv");

/// Products with one sparse matrix, of whose entries each device keeps a run. A cut may fall inside a row, so the shares
/// hold however uneven the rows are. Half types are then held and summed as `f32`.
#[derive(Clone, Debug)]
pub struct ShardedSpmv<'a> {
    group: &'a DeviceGroup,
    shares: Shares,
    shape: [usize; 2],
    dtype: DType,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
struct Part {
    device: usize,
    rows: Range<usize>,
    matrix: Csr,
}

impl<'a> ShardedSpmv<'a> {
    /// Shares out `a` by measured speed, for vectors on its own device. A device whose copies would cost more than it
    /// saves gets no share.
    pub fn new(group: &'a DeviceGroup, a: &Csr) -> Result<Self> {
        let ([out, x], entries) =
            (a.shape().map(|len| len * a.values().dtype().size()), a.pattern().entries());
        let cost =
            Cost { flops: 2 * entries, bytes: a.values().bytes() + a.pattern().col_idx().bytes() + x + out };
        let job = Job {
            home: group.home(CHECK.0, "a", a.values())?,
            holders: group.holders(a.values()),
            cost,
            whole_bytes: x,
            split_bytes: out,
        };
        Self::with_shares(group, a, Shares::of(group, &job)?)
    }

    /// Shares out the entries of `a` as told.
    pub fn with_shares(group: &'a DeviceGroup, a: &Csr, shares: Shares) -> Result<Self> {
        let ([entries], [rows, cols]) = (CHECK.dims("values", a.values(), ["entries"])?, a.shape());
        let (ranges, dtype) = (shares.ranges(group, entries)?, a.values().dtype());
        let (starts, held) =
            (a.pattern().row_ptr().to_vec::<i32>()?, if ranges.len() > 1 { widened(dtype) } else { dtype });
        let part = |(device, range): (usize, Range<usize>)| {
            let (first, last) = (range.start as i32, range.end as i32);
            let top = if first == 0 { 0 } else { starts.partition_point(|&start| start <= first) - 1 };
            let bottom =
                if range.end == entries { rows } else { starts.partition_point(|&start| start < last) };
            let own: Vec<_> =
                starts[top..=bottom].iter().map(|start| start.clamp(&first, &last) - first).collect();
            let copy = |list: &Tensor| group.copy(&list.slice(0, range.clone())?, device);
            let (row_ptr, values) =
                (group.session(device)?.tensor(&own, [own.len()])?, dense(&copy(a.values())?, held)?);
            Ok(Part {
                device,
                rows: top..bottom,
                matrix: Csr::new(&row_ptr, &copy(a.pattern().col_idx())?, &values, cols)?,
            })
        };
        let parts = ranges.into_iter().map(part).collect::<Result<_>>()?;
        Ok(Self { group, shares, shape: a.shape(), dtype, parts })
    }

    /// The share of each device.
    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    /// The matrix times the vector `x`, on the device of `x`.
    pub fn run(&self, x: &Tensor) -> Result<Tensor> {
        CHECK.has_shape("x", x, &self.shape[1..])?;
        CHECK.dtype("x", x, &[self.dtype])?;
        let multiply = |session: &Session, part: usize, x: &Tensor| {
            let matrix = &self.parts[part].matrix;
            session.run(&Spmm::new(matrix, &dense(x, matrix.values().dtype())?))
        };
        let join = |session: &Session, sums: &[Tensor]| {
            if let [whole] = sums {
                return Ok(whole.clone());
            }
            let out = session.run(&Map::new(0).shape([self.shape[0]]).dtype(widened(self.dtype)))?;
            for (part, sum) in self.parts.iter().zip(sums) {
                let rows = out.slice(0, part.rows.clone())?;
                session.run_into(&Add::new(&rows, sum), &rows)?;
            }
            dense(&out, self.dtype)
        };
        let operands = self.parts.iter().map(|part| (part.device, x.clone())).collect();
        spread(self.group, self.group.home(CHECK.0, "x", x)?, operands, multiply, join)
    }
}
