//! How kernels reach tensors: any offset and strides, in vectors, with a ragged end.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]
#![allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]

mod any;
mod arg;

pub use any::{AnyView, AnyViewArg};
pub use arg::ViewArg;
use cubecl::{
    frontend::comptime::hardware_properties,
    ir::{ElemType, FloatKind, UIntKind},
    prelude::*,
};

/// The widest vector of a GPU, where picking a lane at run time would move it out of the registers.
const GPU_LANES: usize = 8;

/// How the elements of a row lie, which decides the code that loads a vector of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Every row is whole vectors of this width, so the buffer is bound as vectors.
    Aligned(usize),
    /// Side by side, from any start and to any length. LLVM merges the lanes into one load.
    Dense,
    /// Any distance apart.
    Strided,
    /// All in one place.
    Repeated,
}

/// What a kernel is compiled for: a view's access, and its number of listed dimensions.
pub(crate) type Class = (Access, usize);

/// A tensor inside a kernel: a list of rows, or of matrices.
///
/// An element's address has two parts. `row` comes from [`start`](Self::start), plus a multiple of
/// [`pitch`](Self::pitch) for a matrix; `col` counts along the row.
#[derive(CubeType)]
pub struct View<E: Numeric> {
    /// Holds vectors, whatever its type here says, when `access` is `Aligned`.
    data: Box<[E]>,
    offset: usize,
    /// The lengths and strides of the listed dimensions, innermost first. The outermost needs no
    /// length.
    dims: Sequence<usize>,
    strides: Sequence<usize>,
    step: usize,
    /// The distance between the rows of a matrix.
    pub pitch: usize,
    /// The number of elements in a row.
    pub len: usize,
    #[cube(comptime)]
    access: Access,
}

#[cube]
impl<E: Numeric> View<E> {
    /// Where row or matrix number `index` starts.
    pub fn start(&self, index: usize) -> usize {
        let inner = self.dims.len();
        let mut address = self.offset;
        let mut rest = index;
        #[unroll]
        for dim in 0..inner {
            address += rest % self.dims[dim] * self.strides[dim];
            rest /= self.dims[dim];
        }
        settled(address + rest * self.strides[inner])
    }

    /// The buffer that addresses count from, for a prefetch. Its elements may really be vectors.
    pub fn buffer(&self) -> &[E] {
        &self.data
    }

    /// One element, as `T`. The view must have been made [`scalar`](ViewArg::scalar).
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        let value = Vector::<E, Const<1>>::new(self.data[self.address(row, col)]);
        convert::<E, T, Const<1>>(value).extract(0usize)
    }

    /// Writes one element. The view must have been made [`scalar`](ViewArg::scalar).
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        let address = self.address(row, col);
        self.data[address] = convert::<T, E, Const<1>>(Vector::new(value)).extract(0usize);
    }

    /// The elements from `col` on, as `T`. Lanes past the end of the row hold `fill`.
    ///
    /// `col` must be a multiple of `N` inside the row.
    pub fn load_or<T: Numeric, N: Size>(&self, row: usize, col: usize, fill: T) -> Vector<T, N> {
        let lanes = N::value();
        if comptime!(self.access == Access::Aligned(lanes)) {
            // SAFETY: an aligned view's buffer is declared as these vectors.
            let vectors = unsafe { self.data.downcast_unchecked::<Vector<E, N>>() };
            convert::<E, T, N>(vectors[row / lanes + col / lanes])
        } else {
            let mut result = Vector::<T, N>::new(fill);
            if col + lanes <= self.len {
                if comptime!(self.access == Access::Repeated) {
                    result = Vector::new(self.get::<T>(row, 0usize));
                } else {
                    let mut stored = Vector::<E, N>::empty();
                    #[unroll]
                    for lane in 0..lanes {
                        stored.insert(lane, self.data[self.address(row, col + lane)]);
                    }
                    result = convert::<E, T, N>(stored);
                }
            } else if comptime!(lanes <= GPU_LANES) {
                #[unroll]
                for lane in 0..comptime!(lanes - 1) {
                    if col + lane < self.len {
                        result.insert(lane, self.get::<T>(row, col + lane));
                    }
                }
            } else {
                // In memory, where LLVM can copy the lanes in runs.
                let mut staged = Array::<Vector<T, N>>::new(1usize);
                staged[0usize] = result;
                let cells = staged.with_vector_size_mut::<Const<1>>();
                for lane in 0..self.len - col {
                    cells[lane] = Vector::new(self.get::<T>(row, col + lane));
                }
                result = staged[0usize];
            }
            result
        }
    }

    /// [`load_or`](Self::load_or) as `f32`, with zeros past the end of the row.
    pub fn load<N: Size>(&self, row: usize, col: usize) -> Vector<f32, N> {
        self.load_or::<f32, N>(row, col, 0.0f32)
    }

    /// Writes the elements from `col` on. Lanes past the end of the row are dropped.
    ///
    /// `col` must be a multiple of `N` inside the row.
    pub fn store<T: Numeric, N: Size>(&mut self, row: usize, col: usize, value: Vector<T, N>) {
        let lanes = N::value();
        let stored = convert::<T, E, N>(value);
        if comptime!(self.access == Access::Aligned(lanes)) {
            // SAFETY: an aligned view's buffer is declared as these vectors.
            let vectors = unsafe { self.data.downcast_mut_unchecked::<Vector<E, N>>() };
            vectors[row / lanes + col / lanes] = stored;
        } else if col + lanes <= self.len {
            #[unroll]
            for lane in 0..lanes {
                let address = self.address(row, col + lane);
                self.data[address] = stored.extract(lane);
            }
        } else if comptime!(lanes <= GPU_LANES) {
            #[unroll]
            for lane in 0..comptime!(lanes - 1) {
                if col + lane < self.len {
                    let address = self.address(row, col + lane);
                    self.data[address] = stored.extract(lane);
                }
            }
        } else {
            let mut staged = Array::<Vector<E, N>>::new(1usize);
            staged[0usize] = stored;
            let cells = staged.with_vector_size::<Const<1>>();
            for lane in 0..self.len - col {
                let address = self.address(row, col + lane);
                self.data[address] = cells[lane].extract(0usize);
            }
        }
    }

    fn address(&self, row: usize, col: usize) -> usize {
        comptime! {
            assert!(
                !matches!(self.access, Access::Aligned(_)),
                "a view bound as vectors is used with another width"
            );
        }
        if comptime!(matches!(self.access, Access::Strided | Access::Repeated)) {
            row + col * self.step
        } else {
            row + col
        }
    }
}

/// `value`, for an address or a bound of a hot loop. If that comes from a division, LLVM may divide anew in each
/// turn on a CPU, and spill the loop's registers to do so. It cannot see through this. A GPU gets `value` itself.
#[cube]
pub fn settled(value: usize) -> usize {
    let hardware = hardware_properties();
    if comptime!(hardware.num_cpu_cores.is_some()) { value ^ (CUBE_COUNT_X >> 31) as usize } else { value }
}

fn is_half(elem: ElemType) -> bool {
    matches!(elem, ElemType::Float(FloatKind::F16 | FloatKind::BF16))
}

/// Converts between element types, rounding to nearest even, and through `f32` to or from a half type. A float
/// too large for an integer gives the greatest. `u16` stands for the bits of a bf16.
#[cube]
pub fn convert<A: Numeric, B: Numeric, N: Size>(value: Vector<A, N>) -> Vector<B, N> {
    let from = elem_type_of::<A>();
    let to = elem_type_of::<B>();
    if comptime!(from == to) {
        Vector::<B, N>::cast_from(value)
    } else if comptime!(from == ElemType::UInt(UIntKind::U16)) {
        let bits = Vector::<u32, N>::cast_from(value) << Vector::new(16u32);
        Vector::<B, N>::cast_from(Vector::<f32, N>::reinterpret(bits))
    } else if comptime!(to == ElemType::UInt(UIntKind::U16)) {
        let bits = Vector::<u32, N>::reinterpret(Vector::<f32, N>::cast_from(value));
        let upper = bits >> Vector::new(16u32);
        let half = Vector::new(0x7fffu32) + (upper & Vector::new(1u32));
        let is_nan = (bits & Vector::new(0x7fff_ffffu32)).greater_than(&Vector::new(0x7f80_0000u32));
        let quiet = upper | Vector::new(0x40u32);
        Vector::<B, N>::cast_from(select_many(is_nan, quiet, (bits + half) >> Vector::new(16u32)))
    } else if comptime!(matches!(
        (from, to),
        (ElemType::Float(FloatKind::F32 | FloatKind::F64), ElemType::Int(_))
    )) {
        let most = Vector::<B, N>::max_value();
        select_many(
            value.greater_equal(&Vector::<A, N>::cast_from(most)),
            most,
            Vector::<B, N>::cast_from(value),
        )
    } else if comptime!(!is_half(from) && !is_half(to)) {
        Vector::<B, N>::cast_from(value)
    } else {
        Vector::<B, N>::cast_from(Vector::<f32, N>::cast_from(value))
    }
}
