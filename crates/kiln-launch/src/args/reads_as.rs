//! Lets a kernel's argument stand in for the read-only type that it holds.

/// `Deref` to a field, for a type and for its expansion. `#[cube]` passes arguments by `into`, so that is given too.
macro_rules! reads_as {
    ([$($generic:tt)*] $field:ident: $outer:ty => $inner:ty, $outer_expand:ty => $inner_expand:ty) => {
        impl<$($generic)*> std::ops::Deref for $outer {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.$field
            }
        }

        impl<$($generic)*> std::ops::Deref for $outer_expand {
            type Target = $inner_expand;

            fn deref(&self) -> &$inner_expand {
                &self.$field
            }
        }

        impl<'a, $($generic)*> From<&'a $outer_expand> for &'a $inner_expand {
            fn from(outer: &'a $outer_expand) -> Self {
                outer
            }
        }

        impl<'a, $($generic)*> From<&'a mut $outer_expand> for &'a $inner_expand {
            fn from(outer: &'a mut $outer_expand) -> Self {
                outer
            }
        }
    };
}
pub(super) use reads_as;
