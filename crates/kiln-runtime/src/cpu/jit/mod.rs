//! Compiling kernels for the CPU with CubeCL's compiler, keeping their code on disk, and running it.

mod code;
mod disk;
mod key;
mod linker;
mod loader;
mod program;
mod single_cube;

pub(crate) use program::Program;
