//! Blocks, and all that can be done with them.

use std::{marker::PhantomData, ops};

use cubecl::{
    ir::{ElemType, ExpandValue, Scope},
    prelude::*,
    unexpanded,
};
use kiln_launch::MmaInput;

use super::{
    emit::{Cond, Ix, within},
    extent::{Extent, ExtentExpand, Shape},
    kernel::Kernel,
    lanes::{F32, I32, Lanes},
    maps::tensor_core_input,
    memory::Local,
    node::{Node, Op},
    variable::Variable,
};
use crate::{
    expr::{Binary, Unary},
    math::Fold,
};

/// A tile of values, which a whole team holds: a CPU's core, or a GPU's cube. See [the module](super).
///
/// It has `f32`, `i32`, or as a mask `bool`. Where a method or an operator takes a second block, a number will do, on the right.
/// A block of one row or one column is broadcast.
pub struct Block<T: Kind = f32>(PhantomData<T>);

/// What a [`Block`] can hold.
pub trait Kind: Scalar {}

/// The kinds that have arithmetic.
pub trait Number: Kind + Numeric {}

impl Kind for bool {}
impl Kind for f32 {}
impl Kind for i32 {}
impl Number for f32 {}
impl Number for i32 {}

/// A [`Block`] while a kernel expands.
pub struct BlockExpand<T>(Held, PhantomData<T>);

#[derive(Clone, Copy)]
enum Held {
    Node(&'static Node),
    Variable(&'static Variable),
    /// A number that has just been given in place of a block.
    Number(ExpandValue, ElemType),
}

opaque_type!([T: Kind] Block<T> => BlockExpand<T>);

macro_rules! copy {
    ($($type:ident),*) => {$(
        impl<T: Kind> Copy for $type<T> {}

        impl<T: Kind> Clone for $type<T> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )*};
}
copy!(Block, BlockExpand);

impl<T> BlockExpand<T> {
    pub(super) fn node(self) -> &'static Node {
        match self.0 {
            Held::Node(node) => node,
            Held::Variable(variable) => variable.read(),
            Held::Number(value, elem) => {
                Node::scalar(Lanes { value: value.read_value(super::emit::scope()), elem, width: 1 })
            }
        }
    }

    fn variable(self) -> &'static Variable {
        let Held::Variable(variable) = self.0 else {
            panic!("only a block that is declared by `let mut` can be assigned to")
        };
        variable
    }
}

impl<T> From<&'static Node> for BlockExpand<T> {
    fn from(node: &'static Node) -> Self {
        Self(Held::Node(node), PhantomData)
    }
}

macro_rules! numbers {
    ($($number:ty => $elem:ident),*) => {$(
        impl From<$number> for Block<$number> {
            fn from(_: $number) -> Self {
                unexpanded!()
            }
        }

        impl From<NativeExpand<$number>> for BlockExpand<$number> {
            fn from(number: NativeExpand<$number>) -> Self {
                Self(Held::Number(number.expand, $elem), PhantomData)
            }
        }

        impl From<$number> for BlockExpand<$number> {
            fn from(number: $number) -> Self {
                NativeExpand::<$number>::from(number).into()
            }
        }
    )*};
}
numbers!(f32 => F32, i32 => I32);

impl<T: Kind> IntoMut for BlockExpand<T> {
    fn into_mut(self, scope: &Scope) -> Self {
        Self(Held::Variable(within(scope, || Variable::new(self.node()))), PhantomData)
    }
}

impl<T: Kind> Assign for BlockExpand<T> {
    fn __expand_assign_method(&mut self, scope: &Scope, value: Self) {
        within(scope, || self.variable().assign(value.node()));
    }
}

impl<T: Kind> DerefExpand for BlockExpand<T> {
    type Target = Self;

    fn __expand_deref_method(&self, _: &Scope) -> Self {
        *self
    }
}

fn binary<T, U>(
    scope: &Scope,
    function: Binary,
    a: BlockExpand<T>,
    b: BlockExpand<T>,
    elem: Option<ElemType>,
) -> BlockExpand<U> {
    within(scope, || {
        let operands = [a.node(), b.node()];
        Node::binary(function, operands, elem.unwrap_or(operands[0].elem)).into()
    })
}

/// Operators, and their assigning forms.
macro_rules! operators {
    ($([$($generic:tt)*] $kind:ty: $trait:ident $method:ident $expand:ident, $assign_trait:ident $assign:ident
        $expand_assign:ident => $function:ident;)*) => {$(
        impl<R: Into<Self>, $($generic)*> ops::$trait<R> for Block<$kind> {
            type Output = Self;

            fn $method(self, _: R) -> Self {
                unexpanded!()
            }
        }

        impl<R: Into<Self>, $($generic)*> ops::$assign_trait<R> for Block<$kind> {
            fn $assign(&mut self, _: R) {
                unexpanded!()
            }
        }

        #[doc(hidden)]
        impl<$($generic)*> BlockExpand<$kind> {
            pub fn $expand(self, scope: &Scope, rhs: impl Into<Self>) -> Self {
                binary(scope, Binary::$function, self, rhs.into(), None)
            }

            pub fn $expand_assign(self, scope: &Scope, rhs: impl Into<Self>) {
                within(scope, || self.variable().update(Binary::$function, rhs.into().node()));
            }
        }
    )*};
}
operators! {
    [T: Number] T: Add add __expand_add_method, AddAssign add_assign __expand_add_assign_method => Add;
    [T: Number] T: Sub sub __expand_sub_method, SubAssign sub_assign __expand_sub_assign_method => Sub;
    [T: Number] T: Mul mul __expand_mul_method, MulAssign mul_assign __expand_mul_assign_method => Mul;
    [] f32: Div div __expand_div_method, DivAssign div_assign __expand_div_assign_method => Div;
    [] bool: BitAnd bitand __expand_bitand_method, BitAndAssign bitand_assign __expand_bitand_assign_method => Minimum;
    [] bool: BitOr bitor __expand_bitor_method, BitOrAssign bitor_assign __expand_bitor_assign_method => Maximum;
}

impl<T: Number> ops::Neg for Block<T> {
    type Output = Self;

    fn neg(self) -> Self {
        unexpanded!()
    }
}

impl ops::Not for Block<bool> {
    type Output = Self;

    fn not(self) -> Self {
        unexpanded!()
    }
}

/// Methods, each with its body as a function of the nodes of `self` and of its arguments.
macro_rules! methods {
    (impl[$($generic:tt)*] $kind:ty { $($(#[$doc:meta])* fn $name:ident $expand:ident($own:ident $(, $argument:ident: $of:ty)*)
        -> $result:ty = $body:expr;)* }) => {
        #[allow(unused_variables, clippy::should_implement_trait, reason = "only the expansions run")]
        impl<$($generic)*> Block<$kind> {
            $($(#[$doc])* pub fn $name(self $(, $argument: impl Into<Block<$of>>)*) -> Block<$result> {
                unexpanded!()
            })*
        }

        #[doc(hidden)]
        impl<$($generic)*> BlockExpand<$kind> {
            $(pub fn $expand(self, scope: &Scope $(, $argument: BlockExpand<$of>)*) -> BlockExpand<$result> {
                within(scope, || {
                    let $own = self.node();
                    $(let $argument = $argument.node();)*
                    $body.into()
                })
            })*
        }
    };
}

fn unary(function: Unary, x: &'static Node) -> &'static Node {
    Node::new(Op::Unary(function, x), x.shape, x.elem, None)
}

fn indices(extent: Option<ExtentExpand>, shape: Shape) -> &'static Node {
    assert!(extent.is_some(), "a block has no indices along the axis where it is broadcast");
    Node::new(Op::Indices, shape, I32, None)
}

/// `sums`, over the length of a row of `x`.
fn mean(x: &Node, sums: &'static Node) -> &'static Node {
    let count = Lanes::counting(x.shape.lens()[1], 1).convert(F32);
    Node::binary(Binary::Div, [sums, Node::scalar(count)], F32)
}

methods!(impl[T: Kind] T {
    /// Its rows as columns. That costs nothing for a block that has just been loaded.
    fn transpose __expand_transpose_method(x) -> T = x.transpose();
    /// The index of each of its rows in the tensor, as a column.
    fn row_indices __expand_row_indices_method(x) -> i32 = indices(x.shape.rows, Shape { cols: None, ..x.shape });
    /// The index of each of its columns, as a row.
    fn col_indices __expand_col_indices_method(x) -> i32 = indices(x.shape.cols, Shape { rows: None, ..x.shape });
});

methods!(impl[T: Number] T {
    /// The matrix product, on the best hardware there is. `sum += a.dot(b)` adds it in place.
    ///
    /// Tensor cores take operands of one half type: loads of such tensors, and blocks that were [rounded](Self::round_to) to
    /// it. They take loads of `i8` too. All else is multiplied as it is.
    fn dot __expand_dot_method(a, b: T) -> T = a.dot(b);
    /// The greater of each pair. NaN wins.
    fn maximum __expand_maximum_method(a, b: T) -> T = Node::binary(Binary::Maximum, [a, b], a.elem);
    /// The lesser of each pair. NaN wins.
    fn minimum __expand_minimum_method(a, b: T) -> T = Node::binary(Binary::Minimum, [a, b], a.elem);
    /// Where it equals `b`.
    fn eq __expand_eq_method(a, b: T) -> bool = Node::binary(Binary::Eq, [a, b], I32);
    /// Where it does not.
    fn ne __expand_ne_method(a, b: T) -> bool = Node::binary(Binary::Ne, [a, b], I32);
    /// Where it is less than `b`.
    fn lt __expand_lt_method(a, b: T) -> bool = Node::binary(Binary::Lt, [a, b], I32);
    /// Where it is at most `b`.
    fn le __expand_le_method(a, b: T) -> bool = Node::binary(Binary::Le, [a, b], I32);
    /// Where it is greater than `b`.
    fn gt __expand_gt_method(a, b: T) -> bool = Node::binary(Binary::Gt, [a, b], I32);
    /// Where it is at least `b`.
    fn ge __expand_ge_method(a, b: T) -> bool = Node::binary(Binary::Ge, [a, b], I32);
    /// The absolute values.
    fn abs __expand_abs_method(x) -> T = unary(Unary::Abs, x);
    /// `max(x, 0)`.
    fn relu __expand_relu_method(x) -> T = unary(Unary::Relu, x);
    /// The sum of each row, as a column. Its error does not grow with the length of a whole row.
    fn row_sum __expand_row_sum_method(x) -> T = x.reduce(Fold::Sum);
    /// The greatest of each row. NaN wins.
    fn row_max __expand_row_max_method(x) -> T = x.reduce(Fold::Max);
    /// The least of each row. NaN wins.
    fn row_min __expand_row_min_method(x) -> T = x.reduce(Fold::Min);
    /// The sum of each column, as a row.
    fn col_sum __expand_col_sum_method(x) -> T = x.transpose().reduce(Fold::Sum).transpose();
    /// The greatest of each column. NaN wins.
    fn col_max __expand_col_max_method(x) -> T = x.transpose().reduce(Fold::Max).transpose();
    /// The least of each column. NaN wins.
    fn col_min __expand_col_min_method(x) -> T = x.transpose().reduce(Fold::Min).transpose();
});

methods!(impl[] f32 {
    /// The mean of each row, as a column.
    fn row_mean __expand_row_mean_method(x) -> f32 = mean(x, x.reduce(Fold::Sum));
    /// `e^x`. On a CPU, results below 2^-125 are zero.
    fn exp __expand_exp_method(x) -> f32 = unary(Unary::Exp, x);
    /// `e^x` for the weights of a softmax. On a GPU it is off by up to `3 + 2 |x|` units in the last place, and results below
    /// 2^-126 may be zero.
    fn fast_exp __expand_fast_exp_method(x) -> f32 = Node::new(Op::FastExp(x), x.shape, F32, None);
    /// The natural logarithm.
    fn log __expand_log_method(x) -> f32 = unary(Unary::Log, x);
    /// The square root.
    fn sqrt __expand_sqrt_method(x) -> f32 = unary(Unary::Sqrt, x);
    /// One over the square root.
    fn rsqrt __expand_rsqrt_method(x) -> f32 = unary(Unary::Rsqrt, x);
    /// `x^y`.
    fn pow __expand_pow_method(x, y: f32) -> f32 = Node::binary(Binary::Pow, [x, y], F32);
    /// The sine.
    fn sin __expand_sin_method(x) -> f32 = unary(Unary::Sin, x);
    /// The cosine.
    fn cos __expand_cos_method(x) -> f32 = unary(Unary::Cos, x);
    /// The error function.
    fn erf __expand_erf_method(x) -> f32 = unary(Unary::Erf, x);
    /// The hyperbolic tangent.
    fn tanh __expand_tanh_method(x) -> f32 = unary(Unary::Tanh, x);
    /// `1 / (1 + e^-x)`.
    fn sigmoid __expand_sigmoid_method(x) -> f32 = unary(Unary::Sigmoid, x);
    /// `x * sigmoid(x)`.
    fn silu __expand_silu_method(x) -> f32 = unary(Unary::Silu, x);
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    fn gelu __expand_gelu_method(x) -> f32 = unary(Unary::Gelu, x);
    /// GELU's approximation by `tanh`.
    fn gelu_tanh __expand_gelu_tanh_method(x) -> f32 = unary(Unary::GeluTanh, x);
    /// The same values, which `dot` may cut to TF32 if both of its operands allow that.
    fn allow_tf32 __expand_allow_tf32_method(x) -> f32 = x.marked(MmaInput::TF32);
});

#[allow(unused_variables, reason = "only the expansions run")]
impl<T: Number> Block<T> {
    /// `value` at these rows and columns.
    pub fn full(rows: Extent, cols: Extent, value: T) -> Self {
        unexpanded!()
    }

    /// A column of `value`, with one for each of `rows`.
    pub fn column(rows: Extent, value: T) -> Self {
        unexpanded!()
    }

    /// A row of `value`.
    pub fn row(cols: Extent, value: T) -> Self {
        unexpanded!()
    }

    /// The values as `U`. A float loses its fraction.
    pub fn cast<U: Number>(self) -> Block<U> {
        unexpanded!()
    }
}

#[doc(hidden)]
impl<T: Number> Block<T> {
    fn filled(scope: &Scope, shape: Shape, value: NativeExpand<T>) -> BlockExpand<T> {
        within(scope, || Node::new(Op::Scalar(Lanes::scalar(value)), shape, T::elem_type(scope), None).into())
    }

    pub fn __expand_full(
        scope: &Scope,
        rows: ExtentExpand,
        cols: ExtentExpand,
        value: NativeExpand<T>,
    ) -> BlockExpand<T> {
        Self::filled(scope, Shape { rows: Some(rows), cols: Some(cols) }, value)
    }

    pub fn __expand_column(scope: &Scope, rows: ExtentExpand, value: NativeExpand<T>) -> BlockExpand<T> {
        Self::filled(scope, Shape { rows: Some(rows), cols: None }, value)
    }

    pub fn __expand_row(scope: &Scope, cols: ExtentExpand, value: NativeExpand<T>) -> BlockExpand<T> {
        Self::filled(scope, Shape { rows: None, cols: Some(cols) }, value)
    }
}

#[doc(hidden)]
impl<T: Number> BlockExpand<T> {
    pub fn __expand_neg_method(self, scope: &Scope) -> Self {
        within(scope, || unary(Unary::Neg, self.node()).into())
    }

    pub fn __expand_cast_method<U: Number>(self, scope: &Scope) -> BlockExpand<U> {
        within(scope, || {
            let (x, elem) = (self.node(), U::elem_type(scope));
            Node::new(Op::Cast(elem, x), x.shape, elem, None).into()
        })
    }
}

#[allow(unused_variables, reason = "only the expansions run")]
impl Block {
    /// Zeros at these rows and columns.
    pub fn zeros(rows: Extent, cols: Extent) -> Self {
        unexpanded!()
    }

    /// Each row less its mean, and the variance of each row as a column. What rounding took from the mean is subtracted too, so
    /// a row that is far from zero keeps its digits. Its squared distances must fit an `f32`.
    pub fn row_moments(self) -> (Self, Self) {
        unexpanded!()
    }

    /// The values, rounded to the float type `E`. If that is a half type, `dot` can then use tensor cores.
    pub fn round_to<E: Numeric>(self) -> Self {
        unexpanded!()
    }

    #[doc(hidden)]
    pub fn __expand_zeros(scope: &Scope, rows: ExtentExpand, cols: ExtentExpand) -> BlockExpand<f32> {
        Self::__expand_full(scope, rows, cols, 0f32.into())
    }
}

#[doc(hidden)]
impl BlockExpand<f32> {
    pub fn __expand_row_moments_method(self, scope: &Scope) -> (Self, Self) {
        within(scope, || {
            let (x, of) = (self.node(), |function, a, b| Node::binary(function, [a, b], F32));
            let distances = of(Binary::Sub, x, mean(x, x.reduce(Fold::Sum)));
            let [rest, square] = distances.sum_and_squares().map(|sums| mean(x, sums));
            let variance = unary(Unary::Abs, of(Binary::Sub, square, of(Binary::Mul, rest, rest)));
            (of(Binary::Sub, distances, rest).into(), variance.into())
        })
    }

    pub fn __expand_round_to_method<E: Numeric>(self, scope: &Scope) -> Self {
        within(scope, || match (self.node(), E::elem_type(scope)) {
            (x, elem) if elem.size() >= 4 => x.into(),
            (x, elem) => {
                let input = tensor_core_input(elem).filter(|&input| input != MmaInput::I8);
                Node::new(Op::Cast(elem, x), x.shape, F32, input).into()
            }
        })
    }
}

#[allow(unused_variables, reason = "only the expansions run")]
impl Block<bool> {
    /// `then` where the mask holds, and else `otherwise`: NumPy's `where`.
    pub fn select<T: Number>(self, then: impl Into<Block<T>>, otherwise: impl Into<Block<T>>) -> Block<T> {
        unexpanded!()
    }

    /// Whether it holds anywhere. All units of the team get the same answer, so a kernel can skip a step by it.
    pub fn any(self) -> bool {
        unexpanded!()
    }
}

#[doc(hidden)]
impl BlockExpand<bool> {
    pub fn __expand_not_method(self, scope: &Scope) -> Self {
        binary(scope, Binary::Eq, BlockExpand::<i32>(self.0, PhantomData), 0.into(), None)
    }

    pub fn __expand_select_method<T: Number>(
        self,
        scope: &Scope,
        then: BlockExpand<T>,
        otherwise: BlockExpand<T>,
    ) -> BlockExpand<T> {
        within(scope, || {
            let operands = [self.node(), then.node(), otherwise.node()];
            let shape = operands.iter().fold(Shape::SCALAR, |shape, operand| shape.broadcast(operand.shape));
            Node::new(Op::Select(operands), shape, operands[1].elem, None).into()
        })
    }

    pub fn __expand_any_method(self, scope: &Scope) -> NativeExpand<bool> {
        within(scope, || {
            let (lowering, mask, zero) = (&Kernel::get().lowering, self.node(), Lanes::zeros(I32, 1));
            let (found, [rows, cols]) = (Local::new(zero), mask.shape.lens());
            mask.prepare(mask.shape);
            lowering.sweep(mask.shape, &mut |point| {
                let (count, inside) = match point.down {
                    true => (rows.saturating_sub(point.row), Cond::Known(true)),
                    false => (cols.saturating_sub(point.col), point.row.lt(rows)),
                };
                let own = mask.at(point).first(inside.select(count, 0), zero).fold(Fold::Max);
                found.set(found.get().combine(Fold::Max, own));
            });
            let found = u32::__expand_cast_from::<i32>(scope, found.get().value.into());
            lowering.any(!Ix::of_word(found).is_zero()).expand()
        })
    }
}
