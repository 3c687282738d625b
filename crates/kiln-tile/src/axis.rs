//! The host's side of an operator that works along one dimension.

use kiln_launch::{Check, Device, Launch, Output, Plan, Result, Tensor};

use crate::{row::Passes, team::Team};

/// A checked tensor `x`, and one of its dimensions. Rank 0 counts as one element along it.
#[derive(Clone, Debug, PartialEq)]
pub struct Axis {
    /// The type of `x`, and its shape with at least one dimension.
    pub input: Output,
    /// The index of the dimension.
    pub dim: usize,
}

impl Axis {
    /// Checks the arguments `x` and `dim` of `op`. `x` must hold floats of at most 32 bits.
    pub fn check(op: &'static str, x: &Tensor, dim: isize) -> Result<Self> {
        Check(op).float("x", x)?;
        Self::of(op, x, dim)
    }

    /// Like [`check`](Self::check), for any type.
    pub fn of(op: &'static str, x: &Tensor, dim: isize) -> Result<Self> {
        let shape = if x.rank() == 0 { vec![1] } else { x.shape().to_vec() };
        Ok(Self { dim: Check(op).dim(dim, &shape)?, input: Output::new(shape, x.dtype())? })
    }

    /// The number of elements in a row along the dimension.
    pub fn width(&self) -> usize {
        self.input.shape[self.dim]
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.input.numel() / self.width().max(1)
    }

    /// The plans of a kernel that gives each row to a team.
    pub fn plans(&self, device: &Device) -> Vec<Plan<Team>> {
        Team::plans(self.rows(), self.width(), device)
    }

    /// The plans of one that passes over each row several times.
    pub fn passes(&self, device: &Device) -> Vec<Plan<Passes>> {
        Passes::plans(self.rows(), self.width(), self.input.dtype, device)
    }

    /// Plans the kernels that follow by the first of those.
    pub fn replan(&self, launch: &mut Launch) -> Result<Passes> {
        let plan = self.passes(launch.device()).swap_remove(0);
        launch.replan(&plan).map(|()| plan.variant)
    }

    /// The views of `tensors` as matrices whose columns run along the dimension. Their rows run the way that
    /// the first one's memory does, unless that is along the dimension too: then they have one element.
    pub fn upright<const K: usize>(&self, tensors: [&Tensor; K]) -> Result<[Tensor; K]> {
        let widen =
            |tensor: &&Tensor| tensor.reshape([tensor.shape(), &[1, 1][tensor.rank().min(1)..]].concat());
        let wide = tensors.iter().map(widen).collect::<Result<Vec<_>>>()?;
        let (layout, added) = (wide[0].layout(), wide[0].rank() - 1);
        let dense = |&dim: &usize| dim != self.dim && layout.shape()[dim] > 1 && layout.strides()[dim] == 1;
        let across = (0..added).find(dense).unwrap_or(added);
        let order: Vec<_> =
            (0..=added).filter(|dim| ![self.dim, across].contains(dim)).chain([self.dim, across]).collect();
        let views = wide.iter().map(|tensor| tensor.permute(&order)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|at| views[at].clone()))
    }

    /// The view of `tensor` that has the dimension last.
    pub fn last(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.rank() == 0 { Ok(tensor.clone()) } else { tensor.transpose(self.dim as isize, -1) }
    }

    /// For each row in turn, the row-major positions of its elements. References use this.
    pub fn positions(&self) -> impl Iterator<Item = Vec<usize>> + use<> {
        let width = self.width();
        let inner: usize = self.input.shape[self.dim + 1..].iter().product();
        (0..self.rows())
            .map(move |row| (0..width).map(|at| (row / inner * width + at) * inner + row % inner).collect())
    }
}

/// `tensors`, which have one shape but for `dim`, as matrices whose columns run along `dim`. Their rows are as long as the strides allow.
pub fn as_lines(tensors: &[Tensor], dim: usize) -> Result<Vec<Tensor>> {
    let layout = tensors[0].layout();
    let mut others: Vec<_> = (0..layout.shape().len()).filter(|&other| other != dim).collect();
    others.sort_by_key(|&other| (layout.shape()[other] > 1, std::cmp::Reverse(layout.strides()[other])));
    let merged = |first: usize| {
        let (outer, inner) = others.split_at(first);
        let lens = |dims: &[usize]| dims.iter().map(|&dim| layout.shape()[dim]).collect::<Vec<_>>();
        let shape =
            |tensor: &Tensor| [lens(outer), vec![tensor.shape()[dim], lens(inner).iter().product()]].concat();
        tensors
            .iter()
            .map(|tensor| tensor.permute([outer, &[dim], inner].concat())?.reshape(shape(tensor)))
            .collect::<Result<Vec<_>>>()
    };
    let last = others.len().saturating_sub(1);
    (0..last).map(merged).find(Result::is_ok).unwrap_or_else(|| merged(last))
}
