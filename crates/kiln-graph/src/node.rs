//! What a graph is made of.

use std::sync::Arc;

use kiln::{
    DType, DynOp, Error, Result, Tensor,
    ops::{Binary, Conv, Expr, Pool, Pooling, Reduction, Unary},
};
use smallvec::SmallVec;

/// A tensor of a [`Graph`](crate::Graph). It means nothing to another graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) usize);

/// A number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A float.
    Float(f64),
    /// An integer, or a bool as 0 or 1.
    Integer(i64),
}

impl Scalar {
    /// It as a value of `dtype`, if that has one. A float keeps its precision, and loses its fraction as an integer.
    pub(crate) fn convert(self, dtype: DType) -> Result<Self> {
        let whole = match self {
            _ if dtype.is_float() => return Ok(Self::Float(self.to_f64())),
            _ if dtype == DType::Bool => Some((self.to_f64() != 0.0).into()),
            Self::Integer(value) => Some(value),
            Self::Float(value) => (value.abs() < 2f64.powi(63)).then_some(value as i64),
        };
        whole.filter(|whole| dtype.range().contains(whole)).map(Self::Integer).ok_or_else(|| {
            Error::Argument { op: "constant", reason: format!("{} is no {dtype}", self.to_f64()) }
        })
    }

    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Integer(value) => value as f64,
        }
    }

    pub(crate) fn expr(self) -> Expr {
        match self {
            Self::Float(value) => value.into(),
            Self::Integer(value) => value.into(),
        }
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}

/// `len` places along one dimension, `step` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The first place.
    pub start: usize,
    /// The number of places.
    pub len: usize,
    /// The distance between two.
    pub step: usize,
}

impl From<std::ops::Range<usize>> for Slice {
    fn from(range: std::ops::Range<usize>) -> Self {
        Self { start: range.start, len: range.len(), step: 1 }
    }
}

/// The options of a convolution, as [`Conv`] takes them. A list has a number for each dimension, or is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is a method of `Conv`")]
pub struct ConvOptions {
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub output_padding: Vec<usize>,
    pub groups: usize,
    pub transposed: bool,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let [stride, padding, dilation, output_padding] = Default::default();
        Self { stride, padding, dilation, output_padding, groups: 1, transposed: false }
    }
}

impl ConvOptions {
    /// The operator, with the channels of `x` last.
    pub(crate) fn op(&self, x: &Tensor, weight: &Tensor) -> Conv {
        let conv = if self.transposed { Conv::transposed(x, weight) } else { Conv::new(x, weight) };
        let conv = conv.stride(&self.stride).padding(&self.padding).dilation(&self.dilation);
        conv.output_padding(&self.output_padding).groups(self.groups).channels_last()
    }
}

/// The windows of a pool over images, down and across, as [`Pool`] takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is an argument of `Pool`")]
pub struct PoolWindow {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub ceil_mode: bool,
}

impl PoolWindow {
    /// The operator.
    pub fn op(self, pooling: Pooling, x: &Tensor) -> Pool {
        Pool::new(pooling, x, self.size).stride(self.stride).padding(self.padding).ceil_mode(self.ceil_mode)
    }
}

/// Where the first result of a [`call`](crate::Graph::call) goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Into new memory.
    New,
    /// Into new memory, whose dimensions have the order that those of this operand have.
    Like(usize),
    /// Into the first operand, if nothing else needs that. The operator must take it in place.
    Update,
}

pub(crate) type Dims = SmallVec<[usize; 5]>;
pub(crate) type Slices = SmallVec<[Slice; 4]>;
pub(crate) type MakeOp = Arc<dyn Fn(&[Tensor]) -> Result<Box<dyn DynOp>> + Send + Sync>;

#[derive(Clone)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) operands: SmallVec<[Value; 3]>,
    pub(crate) shape: Dims,
    pub(crate) dtype: DType,
}

#[derive(Clone)]
pub(crate) enum Op {
    Input,
    Constant(Scalar),
    /// Values that depend on the element's place alone, so that they are never part of a chain.
    Generate(Expr),
    Unary(Unary),
    Binary(Binary),
    Select,
    Cast,
    Reshape,
    Permute(Dims),
    Broadcast,
    Slice(Slices),
    /// The first operand, with these places replaced by the second.
    Assign(Slices),
    Concat(usize),
    /// The reduced dimensions are kept.
    Reduce(Reduction, Dims),
    Matmul,
    /// With the channels last, and no bias.
    Conv(Arc<ConvOptions>),
    Softmax {
        dim: usize,
        log: bool,
    },
    /// Along the last dimension. The further operands are the weight, and then the bias.
    Norm {
        centered: bool,
        eps: f32,
    },
    Call {
        name: &'static str,
        placement: Placement,
        make: MakeOp,
    },
    /// This further result of a call.
    Result(usize),
}

impl Op {
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast)
    }

    /// Whether it is a view that keeps every element, and so may be applied to an expression's tensors in its place.
    pub fn is_whole_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Broadcast)
    }

    /// Whether it takes an epilogue.
    pub fn is_product(&self) -> bool {
        matches!(self, Self::Matmul | Self::Conv(_))
    }

    /// Its name in an explanation, if it computes anything.
    pub fn name(&self) -> Option<&'static str> {
        Some(match self {
            Self::Input | Self::Constant(_) | Self::Result(_) => return None,
            Self::Reshape | Self::Permute(_) | Self::Broadcast | Self::Slice(_) => return None,
            Self::Generate(_) => "generate",
            Self::Unary(function) => function.name(),
            Self::Binary(function) => function.name(),
            Self::Select => "where",
            Self::Cast => "cast",
            Self::Assign(_) => "assign",
            Self::Concat(_) => "concat",
            Self::Reduce(Reduction::Sum, _) => "sum",
            Self::Reduce(Reduction::Mean, _) => "mean",
            Self::Reduce(Reduction::Max, _) => "amax",
            Self::Reduce(Reduction::Min, _) => "amin",
            Self::Reduce(..) => "reduce",
            Self::Matmul => "matmul",
            Self::Conv(_) => "conv",
            Self::Softmax { log: false, .. } => "softmax",
            Self::Softmax { log: true, .. } => "log_softmax",
            Self::Norm { centered: true, .. } => "layer_norm",
            Self::Norm { centered: false, .. } => "rms_norm",
            Self::Call { name, .. } => name,
        })
    }
}

impl Node {
    pub(crate) fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }
}

/// Whether `dtype` is f32, f16 or bf16, which are all computed in f32.
pub(crate) fn is_narrow_float(dtype: DType) -> bool {
    DType::FLOATS.contains(&dtype)
}

/// The order that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Dims {
    let mut inverse = Dims::from_elem(0, order.len());
    order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    inverse
}
