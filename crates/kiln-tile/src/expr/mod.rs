//! Chains of elementwise steps, which become one kernel or a part of one.
//!
//! An [`Expr`] is a graph over tensors. A [`Formula`] is that graph as a list of steps, checked and typed. The
//! steps are known when a kernel compiles, and the tensors and constants are its arguments, as a [`Fused`].

mod formula;
mod function;
mod indexed;
mod kernel;
pub(crate) mod math;
mod slope;
mod text;

use std::{
    f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, TAU},
    fmt, ops,
    sync::Arc,
};

pub use formula::{Formula, MAX_STEPS, MAX_TENSORS, NUMBERED, Program};
pub use function::{Binary, Unary};
pub use indexed::{COORDINATES, Indexed, IndexedLaunch, Values};
pub use kernel::{Fused, FusedLaunch, map};
pub use kernel::{Sweep, SweepLaunch, map_all, map_kernel};
use kiln_launch::Tensor;

pub use crate::elementary::{log, tanh};

/// A chain of elementwise steps over tensors whose shapes broadcast. Build one with `Expr::from(&tensor)`, the
/// arithmetic operators and its methods; nothing runs until an operator is given it.
///
/// Floats of up to 32 bits may be mixed, and are computed in `f32` with no rounding between steps. With an
/// `f64` among them all is in `f64`, which has arithmetic, comparisons and square roots only. Integers are
/// computed in `i32`, or with an `i64` in that; they wrap, and take neither division nor floats. A bool is 0 or
/// 1 anywhere. Constants are arguments, so another value compiles nothing. One that is compared with a tensor is
/// first rounded to the tensor's type, as in PyTorch.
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

macro_rules! unary_methods {
    ($($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`Unary::", stringify!($function), "`] of it.")]
        pub fn $method(&self) -> Self {
            self.unary(Unary::$function)
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`Binary::", stringify!($function), "`] of it and `other`.")]
        pub fn $method(&self, other: impl Into<Expr>) -> Self {
            self.binary(Binary::$function, other)
        }
    )*};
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

    /// The element's place in the result, in row-major order. It has the type that all is computed in, and
    /// `f32` counts exactly only up to 2^24.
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

    /// `function` of it and `other`.
    pub fn binary(&self, function: Binary, other: impl Into<Expr>) -> Self {
        Self::new(Node::Binary(function, [self.clone(), other.into()]))
    }

    /// `a` where this is not zero, and else `b`. What the other holds does not matter, even NaN.
    pub fn select(&self, a: impl Into<Expr>, b: impl Into<Expr>) -> Self {
        Self::new(Node::Select([self.clone(), a.into(), b.into()]))
    }

    unary_methods!(abs Abs, relu Relu, sqrt Sqrt, rsqrt Rsqrt, exp Exp, log Log, sin Sin, cos Cos, erf Erf);
    unary_methods!(tanh Tanh, sigmoid Sigmoid, silu Silu, gelu Gelu, gelu_tanh GeluTanh);
    binary_methods!(pow Pow, maximum Maximum, minimum Minimum, eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge);

    /// The gradient of this input of `function`, given `grad` for its result. At 0, `abs` and `relu` have slope 0.
    pub fn backward(&self, function: Unary, grad: impl Into<Expr>) -> Self {
        let (x, grad) = (self, grad.into());
        // `sigmoid(x) * sigmoid(-x)`, in a form that keeps its tails.
        let bell = |x: &Expr| {
            let decay = (-x.abs()).exp();
            &decay / ((&decay + 1.0) * (&decay + 1.0))
        };
        let slope = match function {
            Unary::Neg => return -grad,
            Unary::Relu => return x.le(0.0).select(0.0, grad),
            Unary::Log => return grad / x,
            Unary::Abs => x.gt(0.0) - x.lt(0.0),
            Unary::Sqrt => x.rsqrt() * 0.5,
            Unary::Rsqrt => x.rsqrt() * -0.5 / x,
            Unary::Exp => x.exp(),
            Unary::Sin => x.cos(),
            Unary::Cos => -x.sin(),
            Unary::Erf => (-(x * x)).exp() * FRAC_2_SQRT_PI,
            Unary::Tanh => bell(&(x * 2.0)) * 4.0,
            Unary::Sigmoid => bell(x),
            Unary::Silu => {
                let gate = x.sigmoid();
                &gate * (x * (1.0 - &gate) + 1.0)
            }
            Unary::Gelu => {
                ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + x * (x * x * -0.5).exp() * TAU.sqrt().recip()
            }
            Unary::GeluTanh => {
                // The slope is 0 or 1 long before the cube overflows.
                let x = &x.maximum(-100.0).minimum(100.0);
                let (linear, square) = (2.0 * FRAC_2_PI.sqrt(), x * x * 0.044715);
                let gate = (x * (&square + 1.0) * linear).sigmoid();
                &gate * (x * (1.0 - &gate) * (square * 3.0 + 1.0) * linear + 1.0)
            }
        };
        grad * slope
    }
}

impl Node {
    fn operands(&self) -> &[Expr] {
        match self {
            Self::Unary(_, operand) => std::slice::from_ref(operand),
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
}

macro_rules! operators {
    ($($method:ident $function:ident),*) => {$(
        impl<R: Into<Expr>> ops::$function<R> for Expr {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(Binary::$function, other)
            }
        }

        impl<R: Into<Expr>> ops::$function<R> for &Expr {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(Binary::$function, other)
            }
        }

        impl ops::$function<Expr> for f64 {
            type Output = Expr;
            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).binary(Binary::$function, other)
            }
        }

        impl ops::$function<&Expr> for f64 {
            type Output = Expr;
            fn $method(self, other: &Expr) -> Expr {
                Expr::from(self).binary(Binary::$function, other)
            }
        }
    )*};
}

operators!(add Add, sub Sub, mul Mul, div Div);

impl ops::Neg for Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        self.unary(Unary::Neg)
    }
}

impl ops::Neg for &Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        self.unary(Unary::Neg)
    }
}
