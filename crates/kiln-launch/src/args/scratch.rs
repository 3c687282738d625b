//! The working memory of a CPU-shaped kernel.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

use cubecl::prelude::*;
use kiln_runtime::{
    BufferRef,
    checked::{self, Argument},
    name_argument,
};

/// A plan's scratch memory inside a kernel: `f32` values with unspecified contents, reached singly
/// or as vectors. Large local arrays would do the same, but take seconds to compile.
#[derive(CubeType)]
pub struct Scratch {
    values: Box<[f32]>,
    len: usize,
}

#[cube]
impl Scratch {
    /// The first vector of this unit's equal share.
    pub fn own_start<N: Size>(&self) -> usize {
        self.len / N::value() / CUBE_DIM as usize * UNIT_POS as usize
    }

    /// All of it, for a prefetch.
    pub fn buffer(&self) -> &[f32] {
        &self.values
    }

    /// Value number `at`.
    pub fn get(&self, at: usize) -> f32 {
        self.values[at]
    }

    /// Writes value number `at`.
    pub fn set(&mut self, at: usize, value: f32) {
        self.values[at] = value;
    }

    /// Vector number `at`.
    pub fn read<N: Size>(&self, at: usize) -> Vector<f32, N> {
        self.values.as_vectorized().with_vector_size::<N>()[at]
    }

    /// Writes vector number `at`.
    pub fn write<N: Size>(&mut self, at: usize, value: Vector<f32, N>) {
        let vectors = self.values.as_vectorized_mut().with_vector_size_mut::<N>();
        vectors[at] = value;
    }
}

/// The launch argument of a [`Scratch`].
pub struct ScratchArg(pub(crate) BufferRef);

impl ScratchArg {
    /// The number of its values.
    pub fn values(&self) -> usize {
        self.0.bytes / size_of::<f32>()
    }
}

impl LaunchArg for Scratch {
    type RuntimeArg = ScratchArg;
    type CompilationArg = (BufferCompilationArg, Option<Argument>);

    fn register(ScratchArg(buffer): ScratchArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        let len = buffer.bytes / size_of::<f32>();
        <usize as LaunchArg>::register(len, launcher);
        // SAFETY: the length is that of the buffer itself.
        let values = unsafe { BufferArg::from_raw_parts(buffer.placeholder(), len) };
        (<[f32]>::register(values, launcher), name_argument(launcher, "scratch"))
    }

    fn expand((arg, argument): &Self::CompilationArg, builder: &mut KernelBuilder) -> ScratchExpand {
        kiln_runtime::note_compile();
        let len = <usize as LaunchArg>::expand(&(), builder);
        let values = <Box<[f32]> as LaunchArg>::expand(arg, builder);
        argument.inspect(|&argument| checked::label(values.value(&builder.scope), argument));
        ScratchExpand { values, len }
    }
}
