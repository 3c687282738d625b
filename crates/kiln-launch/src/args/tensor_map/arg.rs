//! The host's side of a [`TileMap`].

use cubecl::{ir::ElemType, prelude::*, zspace::Strides};
use kiln_runtime::BufferRef;

use super::{
    Form, RouteExpand, StridedExpand, Swizzle, TileMap, TileMapExpand,
    rules::{Descriptor, corners},
};
use crate::{
    Tensor, View, ViewArg,
    args::{
        sizes::{expand_sizes, register_size},
        view::Class,
    },
};

/// The launch argument of a [`TileMap`], from [`TensorMapBuilder::build`](super::TensorMapBuilder::build).
#[derive(Clone)]
pub struct TileMapArg {
    form: Form,
    shape: Vec<usize>,
    /// In [`Form::order`].
    strides: Vec<usize>,
    memory: Memory,
}

#[derive(Clone)]
enum Memory {
    Copy(ViewArg),
    Hardware { buffer: BufferRef, offset_bytes: usize, shape: Vec<usize>, elem: ElemType },
}

impl TileMapArg {
    pub(super) fn new(tensor: &Tensor, form: Form, descriptor: Option<Descriptor>, elem: ElemType) -> Self {
        let layout = tensor.layout();
        let strides = descriptor.as_ref().map_or(layout.strides(), |descriptor| &descriptor.strides).to_vec();
        let memory = match descriptor.filter(|_| form.hardware) {
            Some(Descriptor { shape, .. }) => {
                let (buffer, offset_bytes) = (tensor.buffer.reference, layout.offset() * form.size);
                Memory::Hardware { buffer, offset_bytes, shape, elem }
            }
            None => Memory::Copy(ViewArg::new(tensor, 1, form.lanes).first_row()),
        };
        Self { form, shape: layout.shape().to_vec(), strides, memory }
    }

    /// The box, its place in a tile, and whether it travels by TMA.
    pub fn form(&self) -> &Form {
        &self.form
    }
}

impl<E: Numeric> LaunchArg for TileMap<E> {
    type RuntimeArg = TileMapArg;
    type CompilationArg = (Form, Option<Class>);

    fn register(arg: TileMapArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        let TileMapArg { form, shape, strides, memory } = arg;
        shape.into_iter().for_each(|len| register_size(len, launcher));
        match memory {
            Memory::Copy(row) => {
                strides[..form.rank - 1].iter().for_each(|&stride| register_size(stride, launcher));
                (form, Some(View::<E>::register(row, launcher)))
            }
            Memory::Hardware { buffer, offset_bytes, shape, elem } => {
                let handle = buffer.placeholder().offset_start(offset_bytes as u64);
                // SAFETY: the descriptor reaches just the elements of a view that lies inside the buffer.
                let tensor = unsafe { TensorArg::from_raw_parts(handle, strides.into(), shape.into()) };
                register_descriptor(&form, tensor, elem, launcher);
                (form, None)
            }
        }
    }

    fn expand(&(form, class): &Self::CompilationArg, builder: &mut KernelBuilder) -> TileMapExpand<E> {
        let shape = expand_sizes(form.rank, builder);
        let route = match (class, form.window) {
            (Some(class), _) => {
                let strides = expand_sizes(form.rank - 1, builder);
                RouteExpand::Copy(StridedExpand { row: View::<E>::expand(&class, builder), strides })
            }
            (None, None) => RouteExpand::Tiled(TensorMap::<E, Tiled>::expand(&(), builder)),
            (None, Some(_)) => RouteExpand::Im2col(TensorMap::<E, Im2col>::expand(&(), builder)),
        };
        TileMapExpand { shape, route, form }
    }
}

fn register_descriptor(form: &Form, tensor: TensorArg, elem: ElemType, launcher: &mut KernelLauncher) {
    let swizzle = match form.swizzle {
        Swizzle::None => TensorMapSwizzle::None,
        Swizzle::B32 => TensorMapSwizzle::B32,
        Swizzle::B64 => TensorMapSwizzle::B64,
        Swizzle::B128 => TensorMapSwizzle::B128,
    };
    let Some(window) = form.window else {
        let outer = form.order[..form.rank - 1].iter().map(|&dim| form.sides[dim]);
        let tile_size = outer.chain([form.pitch]).collect::<Vec<_>>().into();
        let map = TensorMapArg::<Tiled>::new(TiledArgs { tile_size }, tensor, elem);
        let map = map.with_swizzle(swizzle).with_prefetch(TensorMapPrefetch::B128);
        return launcher.register_tensor_map(map, form.size);
    };
    let window = &window[..form.rank - 2];
    let [pixel_box_lower_corner, pixel_box_upper_corner] =
        [0, 1].map(|end| window.iter().map(|&slide| corners(slide)[end]).collect());
    let (channels_per_pixel, pixels_per_column) = (form.pitch as u32, form.lines as u32);
    let args =
        Im2colArgs { pixel_box_lower_corner, pixel_box_upper_corner, channels_per_pixel, pixels_per_column };
    let steps: Vec<_> = [1].into_iter().chain(window.iter().map(|slide| slide.stride)).chain([1]).collect();
    let map = TensorMapArg::<Im2col>::new(args, tensor, elem);
    launcher.register_tensor_map(map.with_swizzle(swizzle).with_elem_stride(Strides::from(steps)), form.size);
}
