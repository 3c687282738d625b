//! A matmul over several devices.

use kiln::{DType, Result, Session, Tensor};
use kiln_launch::{Check, Cost};

use super::{Shares, shares::Job, spread};
use crate::{
    DeviceGroup,
    copy::{dense, joined, widened},
};

const CHECK: Check = Check("sharded_matmul");

/// Where the matmul of `a`, which is `[m, k]`, and `b`, which is `[k, n]`, is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Along `m`: a device holds all of `b`, and gets some rows of `a`.
    Rows,
    /// Along `n`: it holds some columns of `b`, and gets all of `a`.
    Columns,
    /// Along `k`: it holds some rows of `b`, and gets those columns of `a`. The parts' products are added up, and so
    /// half types are held and summed as `f32`.
    Inner,
}

/// Matmuls with one matrix B, of which the devices keep copies.
#[derive(Clone, Debug)]
pub struct ShardedMatmul<'a> {
    group: &'a DeviceGroup,
    split: Split,
    shares: Shares,
    k_len: usize,
    dtype: DType,
    /// What each device holds of `b`.
    parts: Vec<Option<Tensor>>,
}

impl<'a> ShardedMatmul<'a> {
    /// Shares out `b` by measured speed, for matrices A of about this many `rows` on the device of `b`. A device
    /// whose copies would cost more than it saves gets no share.
    pub fn new(group: &'a DeviceGroup, b: &Tensor, rows: usize, split: Split) -> Result<Self> {
        let [k_len, columns] = CHECK.dims("b", b, ["k", "n"])?;
        let [lhs, out] = [k_len, columns].map(|width| rows.saturating_mul(width * b.dtype().size()));
        let (whole_bytes, split_bytes) = match split {
            Split::Rows => (0, lhs.saturating_add(out)),
            Split::Columns => (lhs, out),
            Split::Inner => (out, lhs),
        };
        let cost = Cost {
            flops: rows.saturating_mul(2 * b.numel()),
            bytes: lhs.saturating_add(out).saturating_add(b.bytes()),
        };
        let job = Job {
            home: group.home(CHECK.0, "b", b)?,
            holders: group.holders(b),
            cost,
            whole_bytes,
            split_bytes,
        };
        Self::with_shares(group, b, split, Shares::of(group, &job)?)
    }

    /// Shares out `b` as told.
    pub fn with_shares(group: &'a DeviceGroup, b: &Tensor, split: Split, shares: Shares) -> Result<Self> {
        let ([k_len, columns], mut parts) =
            (CHECK.dims("b", b, ["k", "n"])?, vec![None; group.members.len()]);
        let ranges = shares.ranges(group, if split == Split::Inner { k_len } else { columns })?;
        if split == Split::Rows {
            for (device, _) in shares.fractions().iter().enumerate().filter(|(_, share)| **share > 0.0) {
                parts[device] = Some(group.copy(b, device)?);
            }
        } else {
            let dtype =
                if split == Split::Inner && ranges.len() > 1 { widened(b.dtype()) } else { b.dtype() };
            for (device, range) in ranges {
                let part = b.slice(isize::from(split == Split::Columns), range)?;
                parts[device] = Some(dense(&group.copy(&part, device)?, dtype)?);
            }
        }
        Ok(Self { group, split, shares, k_len, dtype: b.dtype(), parts })
    }

    /// The share of each device.
    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    /// `a @ b`, on the device of `a`.
    pub fn run(&self, a: &Tensor) -> Result<Tensor> {
        let ([rows, _], home) = (CHECK.dims("a", a, ["m", "k"])?, self.group.home(CHECK.0, "a", a)?);
        CHECK.has_shape("a", a, &[rows, self.k_len])?;
        CHECK.dtype("a", a, &[self.dtype])?;
        let cut = |dim: usize| -> Result<Vec<_>> {
            let ranges = self.shares.ranges(self.group, a.shape()[dim])?.into_iter();
            ranges.map(|(device, range)| Ok((device, a.slice(dim as isize, range)?))).collect()
        };
        let operands = match self.split {
            Split::Rows => cut(0)?,
            Split::Inner => cut(1)?,
            Split::Columns => (0..self.parts.len())
                .filter(|&at| self.parts[at].is_some())
                .map(|at| (at, a.clone()))
                .collect(),
        };
        let held: Vec<_> = operands.iter().filter_map(|(device, _)| self.parts[*device].as_ref()).collect();
        let multiply = |session: &Session, part: usize, a: &Tensor| match held[part] {
            b if b.dtype() == a.dtype() => session.matmul(a, b),
            b => session.matmul(&session.cast(a, b.dtype())?, b),
        };
        let join = |session: &Session, parts: &[Tensor]| match (parts, self.split) {
            ([whole], _) => Ok(whole.clone()),
            ([first, rest @ ..], Split::Inner) => {
                let sum = rest.iter().try_fold(first.clone(), |sum, part| session.add(&sum, part))?;
                if self.dtype.is_float() { dense(&sum, self.dtype) } else { Ok(sum) }
            }
            _ => joined(session, parts, isize::from(self.split == Split::Columns)),
        };
        spread(self.group, home, operands, multiply, join)
    }
}
