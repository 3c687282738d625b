//! Collectives. Before any data move, the ranks compare [headers](header), so that a clash is an error on all of them.

mod header;
mod local;
#[cfg(feature = "mpi")]
mod processes;

use std::{fmt, sync::Mutex};

use header::Call;
use kiln::{
    DType, Error, Result, Session, Tensor,
    ops::{Expr, Map},
};
use kiln_launch::Check;
pub(crate) use local::among;

use crate::{
    copy::{dense, widened},
    lock,
};

/// The types that can be added up.
const SUMMED: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64];

/// How the ranks' tensors are combined. Half types are combined in `f32`, and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum. Integers wrap.
    Sum,
    /// Their mean, for floats.
    Mean,
}

/// One of several ranks: the devices of a group, or processes under MPI.
///
/// All ranks must make the same calls in the same order, with tensors of one shape and type. If they do not, or if one's
/// tensor has failed, each gets an error and they can go on. Once a rank is dropped, every call of the others is an error.
pub struct Communicator {
    session: Session,
    rank: usize,
    size: usize,
    link: Mutex<Box<dyn Link>>,
}

/// A transport between ranks.
trait Link: Send {
    /// Carries out `call` if all ranks have the same `description` and no failure. `input` is row-major, of no half type if
    /// it is to be summed, and may be overwritten by a call that works in place.
    fn exchange(&mut self, call: Call, description: String, input: Result<Tensor>) -> Result<Tensor>;
}

impl Communicator {
    /// Its number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The session of its tensors.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Replaces `tensor` with the combination of all ranks'.
    pub fn all_reduce(&self, tensor: &Tensor, reduction: ReduceOp) -> Result<()> {
        let sum = self.exchange(Call::AllReduce(reduction), tensor)?;
        self.finish(&sum, reduction, tensor)
    }

    /// Combines all ranks' tensors, cuts that evenly along its first dimension, and gives this rank's part.
    pub fn reduce_scatter(&self, tensor: &Tensor, reduction: ReduceOp) -> Result<Tensor> {
        let sum = self.exchange(Call::ReduceScatter(reduction), tensor)?;
        self.finish(&sum, reduction, &sum)?;
        dense(&sum, tensor.dtype())
    }

    /// All ranks' tensors, joined along their first dimension.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.exchange(Call::AllGather, tensor)
    }

    /// Replaces `tensor` with that of the rank `root`.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<()> {
        let got = self.exchange(Call::Broadcast(root), tensor)?;
        if self.rank == root { Ok(()) } else { self.finish(&got, ReduceOp::Sum, tensor) }
    }

    /// Waits until every rank's session has run what it has queued.
    pub fn barrier(&self) -> Result<()> {
        let nothing = self.session.sync().and_then(|()| self.session.empty([0], DType::F32));
        lock(&self.link).exchange(Call::Barrier, "barrier".into(), nothing).map(drop)
    }

    fn exchange(&self, call: Call, tensor: &Tensor) -> Result<Tensor> {
        let description = format!("{call} of {} {:?}", tensor.dtype(), tensor.shape());
        lock(&self.link).exchange(call, description, self.checked(call, tensor))
    }

    /// `tensor` as a link takes it.
    fn checked(&self, call: Call, tensor: &Tensor) -> Result<Tensor> {
        let (check, size, shape) = (Check(call.name()), self.size, tensor.shape());
        if !self.session.context().owns(tensor) {
            return Err(Error::ForeignTensor { op: check.0, argument: "tensor" });
        }
        match call {
            Call::AllGather => check.dim(0, shape).map(drop)?,
            Call::ReduceScatter(_) => check
                .shape(shape.first().is_some_and(|len| len.is_multiple_of(size)), || {
                    format!("the first dimension of {shape:?} does not part evenly among {size} ranks")
                })?,
            Call::Broadcast(root) => {
                check.argument(root < size, || format!("there is no rank {root} among {size}"))?
            }
            _ => {}
        }
        check.argument(!(call.writes(self.rank) && tensor.is_frozen()), || {
            "`tensor` is read-only; use a copy".into()
        })?;
        let (Call::AllReduce(reduction) | Call::ReduceScatter(reduction)) = call else {
            return dense(tensor, tensor.dtype());
        };
        check.dtype("tensor", tensor, if reduction == ReduceOp::Mean { &SUMMED[..4] } else { SUMMED })?;
        dense(tensor, widened(tensor.dtype()))
    }

    /// Writes what a link gave to `out`.
    fn finish(&self, got: &Tensor, reduction: ReduceOp, out: &Tensor) -> Result<()> {
        match reduction {
            ReduceOp::Mean => self.session.run_into(&Map::like(Expr::from(got) / self.size as f64, out), out),
            ReduceOp::Sum if got.is(out) => Ok(()),
            ReduceOp::Sum => self.session.copy_into(got, out),
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator({} of {}, {:?})", self.rank, self.size, self.session)
    }
}
