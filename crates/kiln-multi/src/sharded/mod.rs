//! Tensors and operators in parts, one on each device that has a share.

mod matmul;
mod shares;
mod spmv;

use std::ops::Range;

use kiln::{Result, Session, Tensor};
use kiln_launch::Check;
pub use matmul::{ShardedMatmul, Split};
pub use shares::Shares;
pub use spmv::ShardedSpmv;

use crate::{DeviceGroup, Graph, Task, copy::joined};

/// A tensor that is cut along one dimension.
#[derive(Clone, Debug)]
pub struct Sharded<'a> {
    group: &'a DeviceGroup,
    dim: usize,
    shards: Vec<Shard>,
}

/// One part of a [`Sharded`] tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shard {
    /// Where it is.
    pub device: usize,
    /// Its place along the dimension.
    pub range: Range<usize>,
    /// Its elements.
    pub tensor: Tensor,
}

impl<'a> Sharded<'a> {
    /// Copies the parts of `tensor` along `dim` to the devices.
    pub fn new(group: &'a DeviceGroup, tensor: &Tensor, dim: isize, shares: &Shares) -> Result<Self> {
        let dim = Check("shard").dim(dim, tensor.shape())?;
        let shard = |(device, range): (usize, Range<usize>)| {
            Ok(Shard {
                device,
                tensor: group.copy(&tensor.slice(dim as isize, range.clone())?, device)?,
                range,
            })
        };
        let shards =
            shares.ranges(group, tensor.shape()[dim])?.into_iter().map(shard).collect::<Result<_>>()?;
        Ok(Self { group, dim, shards })
    }

    /// The parts, in order. A device whose share is nothing has none.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// Runs `work` on all parts at once, each on its device. It must keep the length of the dimension that is cut.
    pub fn map(&self, work: impl Fn(&Session, &Shard) -> Result<Tensor> + Sync) -> Result<Self> {
        let (mut graph, work) = (Graph::new(), &work);
        let task = |shard| graph.add(Task::new([], move |session, _| work(session, shard)).on(shard.device));
        let tasks: Vec<_> = self.shards.iter().map(task).collect();
        let results = self.group.run(graph)?;
        let mapped = |(shard, task): (&Shard, _)| {
            let (tensor, dim, len) = (results.get(task)?, self.dim, shard.range.len());
            Check("shard").shape(tensor.shape().get(dim) == Some(&len), || {
                format!("a part now has shape {:?}, but must keep {len} in dimension {dim}", tensor.shape())
            })?;
            Ok(Shard { tensor, ..shard.clone() })
        };
        Ok(Self { shards: self.shards.iter().zip(tasks).map(mapped).collect::<Result<_>>()?, ..*self })
    }

    /// The whole, on `device`.
    pub fn gather(&self, device: usize) -> Result<Tensor> {
        let mut graph = Graph::new();
        let parts: Vec<_> = self.shards.iter().map(|shard| graph.input(&shard.tensor)).collect();
        let join = |session: &Session, parts: &[Tensor]| joined(session, parts, self.dim as isize);
        let whole = graph.add(Task::new(parts, join).on(device));
        self.group.run(graph)?.get(whole)
    }
}

/// Sends each of `operands` from `home` to its device, runs `work` on them all at once, and `join`s the results at home.
fn spread(
    group: &DeviceGroup,
    home: usize,
    operands: Vec<(usize, Tensor)>,
    work: impl Fn(&Session, usize, &Tensor) -> Result<Tensor> + Sync,
    join: impl FnOnce(&Session, &[Tensor]) -> Result<Tensor> + Send,
) -> Result<Tensor> {
    if let [(device, operand)] = &operands[..]
        && *device == home
    {
        let session = group.session(home)?;
        return join(session, &[work(session, 0, operand)?]);
    }
    let (mut graph, work) = (Graph::new(), &work);
    let task = |(part, (device, operand)): (usize, &(usize, Tensor))| {
        let operand = graph.input(operand);
        graph.add(Task::new([operand], move |session, inputs| work(session, part, &inputs[0])).on(*device))
    };
    let parts: Vec<_> = operands.iter().enumerate().map(task).collect();
    let whole = graph.add(Task::new(parts, join).on(home));
    group.run(graph)?.get(whole)
}
