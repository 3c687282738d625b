//! Chains of elementwise steps, which become one kernel or a part of one.
//!
//! An [`Expr`] is a graph over tensors. A [`Formula`] is that graph as a list of steps, checked and typed. The
//! steps are known when a kernel compiles, and the tensors and constants are its arguments, as a [`Fused`].

mod formula;
mod function;
mod indexed;
mod kernel;
pub(crate) mod math;
mod reference;
mod slope;
mod sweep;
mod text;
mod typing;

use std::{f64::consts::TAU, fmt, ops, sync::Arc};

pub use formula::{Formula, MAX_STEPS, MAX_TENSORS, NUMBERED, Program};
pub use function::{Binary, Unary};
pub use indexed::{COORDINATES, Indexed, IndexedLaunch, Values};
pub use kernel::{Fused, FusedLaunch};
use kiln_launch::{DType, Tensor};
pub use sweep::{Sweep, SweepLaunch, map, map_all, map_kernel};
pub use typing::Typing;

pub use crate::elementary::{log, tanh};

/// A chain of elementwise steps over tensors whose shapes broadcast. Build one with `Expr::from(&tensor)`, the
/// arithmetic operators and its methods; nothing runs until an operator is given it.
///
/// Types are promoted as in PyTorch: a step is of integers until it meets a float, `/` or a function such as `exp`. Floats
/// are computed in `f32` with no rounding between steps, or with an `f64` among them in that. Integers are computed in
/// `i32`, or with an `i64` or a `u32` in `i64`, and wrap there; a step of `u8` or `u32` wraps at its own width. A bool is
/// 0 or 1 anywhere, and `&`, `|`, `^` and `!` of bools are logical. Constants are arguments, so another value compiles
/// nothing. One that is compared with a tensor is first rounded to the tensor's type, as in PyTorch.
#[derive(Clone)]
pub struct Expr {
    node: Arc<Node>,
    depth: usize,
}

enum Node {
    Tensor(Tensor),
    Constant(Constant),
    Product,
    Position,
    Uniform(u64),
    Coordinate(usize),
    Lookup(Tensor, Vec<Expr>),
    Unary(Unary, Expr),
    RoundTo(DType, Expr),
    Binary(Binary, [Expr; 2]),
    Select([Expr; 3]),
    /// It stands for a chain so deep that walking it could overflow the stack.
    TooLong,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Constant {
    Float(f64),
    Whole(i64),
}

impl Expr {
    fn new(node: Node) -> Self {
        let depth = 1 + node.operands().iter().map(|operand| operand.depth).max().unwrap_or(0);
        Self {
            node: Arc::new(if depth > MAX_STEPS { Node::TooLong } else { node }),
            depth: depth.min(MAX_STEPS),
        }
    }

    /// In the epilogue of a product or a convolution, the value that it would otherwise store.
    pub fn product() -> Self {
        Self::new(Node::Product)
    }

    /// The element's place in the result, in row-major order. It is an integer if the expression has any, and else a
    /// float, of which `f32` counts exactly only up to 2^24.
    pub fn position() -> Self {
        Self::new(Node::Position)
    }

    /// The element's index number `number`, in an [`Indexed`] formula.
    pub fn coordinate(number: usize) -> Self {
        Self::new(Node::Coordinate(number))
    }

    /// The element of `tensor` at `indices`, which are whole numbers, one for each of up to four dimensions. Only attention's
    /// expressions take it.
    pub fn lookup(tensor: &Tensor, indices: impl IntoIterator<Item = impl Into<Expr>>) -> Self {
        Self::new(Node::Lookup(tensor.clone(), indices.into_iter().map(Into::into).collect()))
    }

    /// A random multiple of 2^-24 from 0 up to 1. It depends on `seed` and the element's place alone, and is
    /// the same on every backend.
    pub fn uniform(seed: u64) -> Self {
        Self::new(Node::Uniform(seed))
    }

    /// A standard normal value, from two uniform ones by Box and Muller's transform. Backends differ in rounding.
    pub fn normal(seed: u64) -> Self {
        let radius = ((1.0 - Self::uniform(seed)).log() * -2.0).sqrt();
        radius * ((Self::uniform(seed ^ 0x9e37_79b9_7f4a_7c15) - 0.5) * TAU).cos()
    }

    /// Zero with probability `rate`, and else itself over `1 - rate`. With the same seed and shape, this is
    /// also its own backward pass.
    pub fn dropout(&self, rate: f32, seed: u64) -> Self {
        Self::uniform(seed).ge(rate).select(self * (1.0 / (1.0 - f64::from(rate))), 0.0)
    }

    /// The same steps with `product` for [`Expr::product`], and each tensor through `view`. It must have passed
    /// [`Formula::check`].
    pub fn rebuild(
        &self,
        product: &Expr,
        view: &dyn Fn(&Tensor) -> kiln_launch::Result<Tensor>,
    ) -> kiln_launch::Result<Self> {
        self.with_leaves(&mut Vec::new(), &|leaf| match &*leaf.node {
            Node::Tensor(tensor) => view(tensor).map(Self::from),
            Node::Product => Ok(product.clone()),
            _ => Ok(leaf.clone()),
        })
    }

    /// The same steps, with each leaf through `leaf`. `done` has the nodes so far.
    fn with_leaves(
        &self,
        done: &mut Vec<(*const Node, Expr)>,
        leaf: &dyn Fn(&Expr) -> kiln_launch::Result<Expr>,
    ) -> kiln_launch::Result<Self> {
        if let Some((_, again)) = done.iter().find(|(node, _)| *node == Arc::as_ptr(&self.node)) {
            return Ok(again.clone());
        }
        let mut walk = |operand: &Expr| operand.with_leaves(done, leaf);
        let again = match &*self.node {
            Node::Unary(function, x) => walk(x)?.unary(*function),
            Node::RoundTo(dtype, x) => walk(x)?.round_to(*dtype),
            Node::Binary(function, [a, b]) => walk(a)?.binary(*function, walk(b)?),
            Node::Select([condition, a, b]) => walk(condition)?.select(walk(a)?, walk(b)?),
            Node::Lookup(tensor, indices) => {
                Self::lookup(tensor, indices.iter().map(walk).collect::<Result<Vec<_>, _>>()?)
            }
            _ => leaf(self)?,
        };
        done.push((Arc::as_ptr(&self.node), again.clone()));
        Ok(again)
    }

    /// `function` of it.
    pub fn unary(&self, function: Unary) -> Self {
        Self::new(Node::Unary(function, self.clone()))
    }

    /// The float that it would be once stored as `dtype`, which is f32, f16 or bf16. Its slope is 1, and it does not
    /// change the type of the result. Attention's expressions do not take it.
    pub fn round_to(&self, dtype: DType) -> Self {
        Self::new(Node::RoundTo(dtype, self.clone()))
    }

    /// `function` of it and `other`.
    pub fn binary(&self, function: Binary, other: impl Into<Expr>) -> Self {
        Self::new(Node::Binary(function, [self.clone(), other.into()]))
    }

    /// `a` where this is not zero, and else `b`. What the other holds does not matter, even NaN.
    pub fn select(&self, a: impl Into<Expr>, b: impl Into<Expr>) -> Self {
        Self::new(Node::Select([self.clone(), a.into(), b.into()]))
    }

    /// It, but at least `low` and then at most `high`.
    pub fn clamp(&self, low: impl Into<Expr>, high: impl Into<Expr>) -> Self {
        self.maximum(low).minimum(high)
    }

    /// Itself where it is positive, and else times `slope`.
    pub fn leaky_relu(&self, slope: f64) -> Self {
        self.gt(0).select(self, self * slope)
    }
}

impl Node {
    fn operands(&self) -> &[Expr] {
        match self {
            Self::Unary(_, operand) | Self::RoundTo(_, operand) => std::slice::from_ref(operand),
            Self::Binary(_, operands) => operands,
            Self::Select(operands) => operands,
            Self::Lookup(_, indices) => indices,
            _ => &[],
        }
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Formula::new([self]).fmt(f)
    }
}

macro_rules! conversions {
    ($($from:ty, $value:ident => $expr:expr;)*) => {$(
        impl From<$from> for Expr {
            fn from($value: $from) -> Self {
                $expr
            }
        }
    )*};
}

conversions! {
    &Expr, expr => expr.clone();
    &Tensor, tensor => Self::new(Node::Tensor(tensor.clone()));
    Tensor, tensor => Self::new(Node::Tensor(tensor));
    f64, value => Self::new(Node::Constant(Constant::Float(value)));
    f32, value => f64::from(value).into();
    i64, value => Self::new(Node::Constant(Constant::Whole(value)));
    i32, value => i64::from(value).into();
    u32, value => i64::from(value).into();
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident $($left:ty)?),*) => {$(
        impl<R: Into<Expr>> ops::$trait<R> for Expr {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(Binary::$function, other)
            }
        }

        impl<R: Into<Expr>> ops::$trait<R> for &Expr {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(Binary::$function, other)
            }
        }

        $(
            impl ops::$trait<Expr> for $left {
                type Output = Expr;
                fn $method(self, other: Expr) -> Expr {
                    Expr::from(self).binary(Binary::$function, other)
                }
            }

            impl ops::$trait<&Expr> for $left {
                type Output = Expr;
                fn $method(self, other: &Expr) -> Expr {
                    Expr::from(self).binary(Binary::$function, other)
                }
            }
        )?
    )*};
}

operators!(Add add Add f64, Sub sub Sub f64, Mul mul Mul f64, Div div Div f64);
operators!(BitAnd bitand BitwiseAnd, BitOr bitor BitwiseOr, BitXor bitxor BitwiseXor);
operators!(Shl shl BitwiseLeftShift, Shr shr BitwiseRightShift);

macro_rules! prefixes {
    ($($trait:ident $method:ident $function:ident $operand:ty),*) => {$(
        impl ops::$trait for $operand {
            type Output = Expr;
            fn $method(self) -> Expr {
                self.unary(Unary::$function)
            }
        }
    )*};
}

prefixes!(Neg neg Neg Expr, Neg neg Neg &Expr, Not not BitwiseNot Expr, Not not BitwiseNot &Expr);
