//! Lengths, strides and offsets as kernel arguments.
//!
//! They travel as `u32` or `u64`, like the launch's addresses. A `usize` would cost a lookup of its
//! type at each launch.

use cubecl::{ir::AddressType, prelude::*};

pub(crate) fn register_size(size: usize, launcher: &mut KernelLauncher) {
    match launcher.settings.address_type {
        AddressType::U32 => launcher.register_scalar(size as u32),
        AddressType::U64 => launcher.register_scalar(size as u64),
    }
}

pub(crate) fn expand_size(builder: &mut KernelBuilder) -> NativeExpand<usize> {
    kiln_runtime::note_compile();
    if usize::__expand_size(&builder.scope) == size_of::<u32>() {
        let size = <u32 as LaunchArg>::expand(&(), builder);
        usize::__expand_cast_from::<u32>(&builder.scope, size)
    } else {
        let size = <u64 as LaunchArg>::expand(&(), builder);
        usize::__expand_cast_from::<u64>(&builder.scope, size)
    }
}

pub(crate) fn expand_sizes(count: usize, builder: &mut KernelBuilder) -> SequenceExpand<usize> {
    let mut sizes = Sequence::<usize>::__expand_new(&builder.scope);
    for _ in 0..count {
        let size = expand_size(builder);
        sizes.__expand_push_method(&builder.scope, size);
    }
    sizes
}
