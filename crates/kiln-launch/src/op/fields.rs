//! The items of an [`Op`](crate::Op) that follow from its struct's fields.

/// Implements [`Op::inputs`](crate::Op::inputs) for an operator whose inputs are fields of these names: `inputs!(x, weight);`.
#[macro_export]
macro_rules! inputs {
    ($($field:ident),+ $(,)?) => {
        fn inputs(&self) -> Vec<(&'static str, &$crate::Tensor)> {
            vec![$((stringify!($field), &self.$field)),+]
        }
    };
}

/// Names every field of an operator's struct: the tensors, and after a `;` the [numbers](Setting). That implements
/// [`Op::inputs`](crate::Op::inputs), makes the problem a [`Summary`](crate::Summary), and lets a repeated call
/// [reuse its launch](crate::Op::FULLY_DESCRIBED). A field that is left out does not compile:
///
/// ```compile_fail
/// # use kiln_launch::*;
/// struct Scale { x: Tensor, factor: f32, shift: f32 }
///
/// impl Op for Scale {
///     const NAME: &str = "scale";
///     type Variant = Steps;
///     fields!(x; factor);
/// #   fn problem(&self) -> Result<Summary> { Ok(Output::like(&self.x).into()) }
/// #   fn launch(&self, _: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> { Ok(()) }
/// }
/// ```
#[macro_export]
macro_rules! fields {
    ($($tensor:ident),+ $(; $($number:ident),+)?) => {
        const FULLY_DESCRIBED: bool = true;
        type Problem = $crate::Summary;

        $crate::inputs!($($tensor),+);

        fn options(&self) -> impl ::std::hash::Hash {
            let Self { $($tensor: _,)+ $($($number),+)? } = self;
            let bits: [u64; _] = [$($($crate::Setting::bits($number)),+)?];
            bits
        }
    };
}

/// A field of an operator that is a number.
#[diagnostic::on_unimplemented(
    message = "`fields!` takes tensors, and after a `;` numbers, but not `{Self}`",
    note = "implement `Setting` for it, or use `inputs!` and `type Problem = Summary`"
)]
pub trait Setting {
    /// Unequal values must give unequal bits.
    fn bits(&self) -> u64;
}

macro_rules! settings {
    ($($($number:ty),+ => |$value:ident| $bits:expr;)*) => {$($(
        impl Setting for $number {
            fn bits(&self) -> u64 {
                let $value = *self;
                $bits
            }
        }
    )+)*};
}

settings! {
    f32 => |value| value.to_bits().into();
    f64 => |value| value.to_bits();
    u64 => |value| value;
    bool, i32, i64, isize, u32, usize => |value| value as u64;
}
