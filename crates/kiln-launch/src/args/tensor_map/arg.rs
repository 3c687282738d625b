//! The host's side of a [`TileMap`].

use cubecl::{ir::ElemType, prelude::*, zspace::Strides};
use kiln_runtime::{BufferRef, checked::Argument, name_argument};

use super::{
    Form, RouteExpand, StridedExpand, Swizzle, TileMap, TileMapExpand, TileMapMut, TileMapMutExpand,
    rules::{Descriptor, corners},
};
use crate::{
    DType, Launch, Result, Tensor, View, ViewArg,
    args::{
        sizes::{expand_sizes, register_size},
        view::{Class, Operand, ViewMutExpand, check_type},
    },
};

/// The launch argument of a [`TileMap`], or if it is `WRITABLE` of a [`TileMapMut`]. A
/// [`TensorMapBuilder`](super::TensorMapBuilder) makes one.
#[derive(Clone)]
pub struct TileMapArg<const WRITABLE: bool = false> {
    form: Form,
    shape: Vec<usize>,
    /// In [`Form::order`].
    strides: Vec<usize>,
    memory: Memory<WRITABLE>,
}

#[derive(Clone)]
enum Memory<const WRITABLE: bool> {
    Copy(Box<ViewArg<WRITABLE>>),
    Hardware { buffer: BufferRef, offset_bytes: usize, shape: Vec<usize>, dtype: DType, operand: Operand },
}

/// What a kernel is compiled for, of each map. Only the copy has a view.
type MapClass = (Form, Option<Class>, Option<Argument>);

impl<const WRITABLE: bool> TileMapArg<WRITABLE> {
    pub(super) fn new(
        launch: &Launch,
        tensor: &Tensor,
        form: Form,
        descriptor: Option<Descriptor>,
    ) -> Result<Self> {
        launch.elem(tensor)?;
        let layout = tensor.layout();
        let strides = descriptor.as_ref().map_or(layout.strides(), |descriptor| &descriptor.strides).to_vec();
        let memory = match descriptor.filter(|_| form.hardware) {
            Some(Descriptor { shape, .. }) => Memory::Hardware {
                buffer: tensor.buffer.reference,
                offset_bytes: layout.offset() * form.size,
                shape,
                dtype: tensor.dtype(),
                operand: launch.operand(tensor, WRITABLE),
            },
            None => Memory::Copy(Box::new(launch.view(tensor, 1, form.lanes).first_row())),
        };
        Ok(Self { form, shape: layout.shape().to_vec(), strides, memory })
    }

    /// The box, its place in a tile, and whether it travels by TMA.
    pub fn form(&self) -> &Form {
        &self.form
    }

    fn register<E: Numeric>(self, launcher: &mut KernelLauncher) -> MapClass {
        let Self { form, shape, strides, memory } = self;
        shape.into_iter().for_each(|len| register_size(len, launcher));
        match memory {
            Memory::Copy(row) => {
                strides[..form.rank - 1].iter().for_each(|&stride| register_size(stride, launcher));
                let class = row.register::<E>(launcher);
                (form, Some(class), class.bounds.map(|bounds| bounds.argument))
            }
            Memory::Hardware { buffer, offset_bytes, shape, dtype, operand } => {
                check_type::<E>(&operand.name, dtype, launcher);
                let handle = buffer.placeholder().offset_start(offset_bytes as u64);
                // SAFETY: the descriptor reaches just the elements of a view that lies inside the buffer.
                let tensor = unsafe { TensorArg::from_raw_parts(handle, strides.into(), shape.into()) };
                register_descriptor(&form, tensor, launcher.with_scope(E::elem_type), launcher);
                (form, None, name_argument(launcher, &operand.name))
            }
        }
    }
}

impl<E: Numeric> LaunchArg for TileMap<E> {
    type RuntimeArg = TileMapArg;
    type CompilationArg = MapClass;

    fn register(arg: TileMapArg, launcher: &mut KernelLauncher) -> MapClass {
        arg.register::<E>(launcher)
    }

    fn expand(&(form, class, argument): &MapClass, builder: &mut KernelBuilder) -> TileMapExpand<E> {
        let shape = expand_sizes(form.rank, builder);
        let route = match (class, form.window) {
            (Some(class), _) => {
                let strides = expand_sizes(form.rank - 1, builder);
                RouteExpand::Copy(StridedExpand { row: View::<E>::expand(&class, builder), strides })
            }
            (None, None) => RouteExpand::Tiled(TensorMap::<E, Tiled>::expand(&(), builder)),
            (None, Some(_)) => RouteExpand::Im2col(TensorMap::<E, Im2col>::expand(&(), builder)),
        };
        TileMapExpand { shape, route, form, argument }
    }
}

impl<E: Numeric> LaunchArg for TileMapMut<E> {
    type RuntimeArg = TileMapArg<true>;
    type CompilationArg = MapClass;

    fn register(arg: TileMapArg<true>, launcher: &mut KernelLauncher) -> MapClass {
        arg.register::<E>(launcher)
    }

    fn expand(class: &MapClass, builder: &mut KernelBuilder) -> TileMapMutExpand<E> {
        let map = TileMap::<E>::expand(class, builder);
        let row = match &map.route {
            RouteExpand::Copy(memory) => {
                ComptimeOptionExpand::Some(ViewMutExpand { view: memory.row.clone_unchecked() })
            }
            _ => ComptimeOptionExpand::None,
        };
        TileMapMutExpand { map, row }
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
