//! How a lent struct travels. Packing, registering and expanding all walk its fields in order.

use std::{any::Any, collections::HashMap, marker::PhantomData, ops::Range, sync::Arc};

use cubecl::{ir::ElemType, prelude::*};
use kiln_runtime::{
    BufferRef, GRANULE,
    checked::{self, Argument},
    name_argument, try_vec,
};

use super::{Lend, Plain, view::LentViewExpand};
use crate::{
    AnyViewArg, Check, Context, DType, MAX_NARROW, Result, Tensor, ViewArg,
    args::view::{Class, Operand},
};

/// A field, as a launch needs it.
enum Field {
    Scalar {
        elem: ElemType,
        bytes: Vec<u8>,
    },
    /// These elements of the buffer of slices.
    Slice {
        elem: ElemType,
        range: Range<usize>,
        name: String,
    },
    Tensor {
        rows: usize,
        view: Box<AnyViewArg>,
    },
    Presence(bool),
}

/// A packed struct.
pub(super) struct Packed {
    fields: Arc<[Field]>,
    /// Its tensor fields.
    pub tensors: Vec<Tensor>,
    /// The contents of its slices, as words.
    pub slices: Tensor,
}

impl Packed {
    /// The launch argument.
    pub fn arg<T, const WRITABLE: bool>(&self) -> LentArg<T, WRITABLE> {
        LentArg { fields: self.fields.clone(), slices: self.slices.buffer.reference, host: PhantomData }
    }
}

/// Takes a struct's fields, to upload them.
pub struct Packer<'host> {
    context: &'host Context,
    fields: Vec<Field>,
    tensors: Vec<Tensor>,
    contents: Vec<&'host [u8]>,
    bytes: usize,
    /// The names of the fields that lead to the one at hand.
    path: Vec<&'static str>,
}

impl<'host> Packer<'host> {
    pub(super) fn upload(context: &'host Context, value: &'host impl Lend) -> Result<Packed> {
        let mut packer = Self {
            context,
            fields: Vec::new(),
            tensors: Vec::new(),
            contents: Vec::new(),
            bytes: 0,
            path: Vec::new(),
        };
        value.pack(&mut packer)?;
        let Self { fields, tensors, contents, bytes, .. } = packer;
        // The narrowest elements must be within reach of 32 bits too.
        let limit = context.device().max_buffer_bytes.min(MAX_NARROW.saturating_mul(2));
        Check("lend").limit(bytes, limit, || format!("a total of {bytes} bytes in slices"))?;
        let mut all = try_vec("lend", bytes)?;
        for slice in contents {
            all.extend_from_slice(slice);
            all.resize(all.len().next_multiple_of(GRANULE), 0);
        }
        Ok(Packed {
            fields: fields.into(),
            tensors,
            slices: context.tensor_from_bytes(all, &[bytes / size_of::<i32>()], DType::I32)?,
        })
    }

    /// Takes the field called `name`.
    pub fn field(&mut self, name: &'static str, value: &'host impl Lend) -> Result<()> {
        self.path.push(name);
        value.pack(self).inspect(|()| _ = self.path.pop())
    }

    pub(super) fn scalar<T: Plain>(&mut self, value: T) -> Result<()> {
        self.fields.push(Field::Scalar { elem: self.elem::<T>()?, bytes: bytemuck::bytes_of(&value).into() });
        Ok(())
    }

    pub(super) fn slice<T: Plain>(&mut self, values: &'host [T]) -> Result<()> {
        let start = self.bytes / size_of::<T>();
        self.fields.push(Field::Slice {
            elem: self.elem::<T>()?,
            range: start..start + values.len(),
            name: self.path.join("."),
        });
        self.contents.push(bytemuck::cast_slice(values));
        self.bytes += size_of_val(values).next_multiple_of(GRANULE);
        Ok(())
    }

    pub(super) fn tensor(&mut self, tensor: &Tensor) -> Result<()> {
        self.context.check_owned("lend", "value", tensor)?;
        let elem = self.context.device().storage_type(tensor.dtype())?;
        let rows = tensor.shape().iter().rev().skip(1).product();
        let operand = Operand { name: self.path.join(".").into(), span: tensor.layout().span() };
        let view = Box::new(AnyViewArg(ViewArg::new(tensor, operand, 1, 1), elem));
        self.fields.push(Field::Tensor { rows, view });
        self.tensors.push(tensor.clone());
        Ok(())
    }

    pub(super) fn presence(&mut self, present: bool) {
        self.fields.push(Field::Presence(present));
    }

    fn elem<T: Plain>(&self) -> Result<ElemType> {
        self.context.device().storage_type(T::NEEDS)?;
        Ok(T::elem_type_native())
    }
}

/// Gives a struct's slices their contents back.
pub struct Unpacker<'a>(pub(super) &'a [u8]);

impl Unpacker<'_> {
    pub(super) fn slice<T: Plain>(&mut self, values: &mut [T]) {
        let bytes = size_of_val(values);
        bytemuck::cast_slice_mut(values).copy_from_slice(&self.0[..bytes]);
        self.0 = &self.0[bytes.next_multiple_of(GRANULE)..];
    }
}

/// The launch argument of a lent `T`, which kernels can write if it is `WRITABLE`.
pub struct LentArg<T, const WRITABLE: bool = false> {
    fields: Arc<[Field]>,
    slices: BufferRef,
    host: PhantomData<fn(T)>,
}

impl<T, const WRITABLE: bool> Clone for LentArg<T, WRITABLE> {
    fn clone(&self) -> Self {
        Self { fields: self.fields.clone(), slices: self.slices, host: PhantomData }
    }
}

impl<T, const WRITABLE: bool> LentArg<T, WRITABLE> {
    /// Registers the fields. The buffer of slices is bound once for each element type in it.
    pub fn register(self, launcher: &mut KernelLauncher) -> Outline {
        let (mut outline, mut bound) = (Vec::new(), Vec::new());
        for field in self.fields.iter() {
            match field {
                Field::Scalar { elem, bytes } => launcher.register_scalar_raw(bytes, *elem),
                Field::Slice { elem, range, name } => {
                    if !bound.contains(elem) {
                        bound.push(*elem);
                        let slices = self.slices;
                        // SAFETY: the length is that of the buffer itself.
                        let buffer = unsafe {
                            BufferArg::from_raw_parts(slices.placeholder(), slices.bytes / elem.size())
                        };
                        launcher.register_buffer(buffer, elem.size());
                    }
                    <usize as LaunchArg>::register(range.start, launcher);
                    <usize as LaunchArg>::register(range.end, launcher);
                    outline.push(Choice::Slice(name_argument(launcher, name)));
                }
                Field::Tensor { rows, view } => {
                    <usize as LaunchArg>::register(*rows, launcher);
                    outline.push(Choice::Tensor(view.clone().register(launcher)));
                }
                Field::Presence(present) => outline.push(Choice::Presence(*present)),
            }
        }
        Outline(outline)
    }
}

/// What a kernel is compiled for, beyond the struct's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Outline(Vec<Choice>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Choice {
    Slice(Option<Argument>),
    Tensor((Class, ElemType)),
    Presence(bool),
}

impl Outline {
    /// Declares the fields of a `T` in the kernel being built.
    pub fn expand<T: Lend>(&self, builder: &mut KernelBuilder) -> <T::Device as CubeType>::ExpandType {
        kiln_runtime::note_compile();
        T::expand(&mut Expander { builder, choices: self.0.iter(), buffers: HashMap::new() })
    }
}

/// Declares a struct's fields in a kernel.
pub struct Expander<'a> {
    builder: &'a mut KernelBuilder,
    choices: std::slice::Iter<'a, Choice>,
    /// The buffer of slices, as each element type that has been met.
    buffers: HashMap<ElemType, Box<dyn Any>>,
}

impl Expander<'_> {
    /// A variable of type `T`, which starts as a scalar that travels as `Sent`.
    pub(super) fn scalar<Sent: Plain, T: Scalar>(&mut self) -> NativeExpand<T> {
        let sent = Sent::expand_scalar(self.builder);
        T::__expand_cast_from::<Sent>(&self.builder.scope, sent).into_mut(&self.builder.scope)
    }

    pub(super) fn slice<T: Plain>(&mut self) -> NativeExpand<Box<[T]>> {
        let declare = || {
            Box::new(<[T] as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, self.builder)) as _
        };
        let whole = self.buffers.entry(T::elem_type_native()).or_insert_with(declare);
        let whole: &SliceExpand<T> = whole.downcast_ref().expect("an element type has one Rust type");
        let [start, end] = [(); 2].map(|()| <usize as LaunchArg>::expand(&(), self.builder));
        let slice = whole.__expand_slice_method(&self.builder.scope, start, end);
        let Some(Choice::Slice(argument)) = self.choices.next() else { unreachable!("{ORDER}") };
        argument.inspect(|&argument| checked::label(slice.value(&self.builder.scope), argument));
        slice.expand.into()
    }

    pub(super) fn tensor(&mut self) -> LentViewExpand {
        let Some(Choice::Tensor(class)) = self.choices.next() else { unreachable!("{ORDER}") };
        LentViewExpand::new(class, self.builder)
    }

    pub(super) fn presence(&mut self) -> bool {
        let Some(Choice::Presence(present)) = self.choices.next() else { unreachable!("{ORDER}") };
        *present
    }
}

const ORDER: &str = "a struct expands its fields in the order that it packs them";
