//! The types that a lent struct's fields can have.

use cubecl::prelude::*;
use half::f16;

use super::{
    Expander, Lend, LentView, Packer, SliceRef, Unpacker, ViewRef,
    view::{LentViewExpand, SliceRefExpand, ViewRefExpand},
};
use crate::{Check, DType, MAX_NARROW, Result, Tensor};

/// A number that is the same on the host and in a kernel: `f32`, `f16`, `i32`, `u32` or `i64`.
pub trait Plain: Lend<Device = Self, ReadOnly = Self> + Numeric + ScalarArgSettings + bytemuck::Pod {
    /// The type that a device must have to hold it.
    #[doc(hidden)]
    const NEEDS: DType;
}

macro_rules! plain {
    ($($number:ty => $dtype:ident),*) => {$(
        impl Plain for $number {
            const NEEDS: DType = DType::$dtype;
        }

        impl Lend for $number {
            type Device = Self;
            type ReadOnly = Self;

            fn pack(&self, packer: &mut Packer) -> Result<()> {
                packer.scalar(*self)
            }

            fn expand(expander: &mut Expander) -> NativeExpand<Self> {
                expander.scalar::<Self, Self>()
            }

            fn read_only(lent: NativeExpand<Self>) -> NativeExpand<Self> {
                lent
            }
        }
    )*};
}
plain!(f32 => F32, f16 => F16, i32 => I32, u32 => I32, i64 => I64);

impl Lend for usize {
    type Device = Self;
    type ReadOnly = Self;

    fn pack(&self, packer: &mut Packer) -> Result<()> {
        Check("lend").limit(*self, MAX_NARROW, || format!("a `usize` field of {self}"))?;
        packer.scalar(*self as u32)
    }

    fn expand(expander: &mut Expander) -> NativeExpand<Self> {
        expander.scalar::<u32, Self>()
    }

    fn read_only(lent: NativeExpand<Self>) -> NativeExpand<Self> {
        lent
    }
}

impl Lend for bool {
    type Device = Self;
    type ReadOnly = Self;

    fn pack(&self, packer: &mut Packer) -> Result<()> {
        packer.scalar(u32::from(*self))
    }

    fn expand(expander: &mut Expander) -> NativeExpand<Self> {
        expander.scalar::<u32, Self>()
    }

    fn read_only(lent: NativeExpand<Self>) -> NativeExpand<Self> {
        lent
    }
}

macro_rules! slices {
    ($($slice:ty),*) => {$(
        impl<T: Plain> Lend for $slice {
            type Device = Box<[T]>;
            type ReadOnly = SliceRef<T>;

            fn pack<'host>(&'host self, packer: &mut Packer<'host>) -> Result<()> {
                packer.slice(self)
            }

            fn unpack(&mut self, unpacker: &mut Unpacker) {
                unpacker.slice(self);
            }

            fn expand(expander: &mut Expander) -> NativeExpand<Box<[T]>> {
                expander.slice()
            }

            fn read_only(values: NativeExpand<Box<[T]>>) -> SliceRefExpand<T> {
                SliceRefExpand { values }
            }
        }
    )*};
}
slices!(Vec<T>, Box<[T]>);

impl<T: Lend> Lend for Option<T> {
    type Device = ComptimeOption<T::Device>;
    type ReadOnly = ComptimeOption<T::ReadOnly>;

    fn pack<'host>(&'host self, packer: &mut Packer<'host>) -> Result<()> {
        packer.presence(self.is_some());
        self.as_ref().map_or(Ok(()), |value| value.pack(packer))
    }

    fn unpack(&mut self, unpacker: &mut Unpacker) {
        if let Some(value) = self {
            value.unpack(unpacker);
        }
    }

    fn expand(expander: &mut Expander) -> ComptimeOptionExpand<T::Device> {
        match expander.presence() {
            true => ComptimeOptionExpand::Some(T::expand(expander)),
            false => ComptimeOptionExpand::None,
        }
    }

    fn read_only(lent: ComptimeOptionExpand<T::Device>) -> ComptimeOptionExpand<T::ReadOnly> {
        match lent {
            ComptimeOptionExpand::Some(lent) => ComptimeOptionExpand::Some(T::read_only(lent)),
            ComptimeOptionExpand::None => ComptimeOptionExpand::None,
        }
    }
}

impl Lend for Tensor {
    type Device = LentView;
    type ReadOnly = ViewRef;

    fn pack(&self, packer: &mut Packer) -> Result<()> {
        packer.tensor(self)
    }

    fn expand(expander: &mut Expander) -> LentViewExpand {
        expander.tensor()
    }

    fn read_only(lent: LentViewExpand) -> ViewRefExpand {
        lent.into_readable()
    }
}
