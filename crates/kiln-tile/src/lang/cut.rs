//! Tile sizes: how an author lists them, the plans that they become, and the kernel's argument.

use cubecl::{ir::Scope, prelude::*};
use kiln_launch::{
    Device, DeviceKind, Gpu, Grid, Launch, MmaInput, Output, Plan, PlaneSize, Result, Scratch, ScratchArg,
    runtime::refuse,
};
use serde::{Deserialize, Serialize};

use super::{cpu::WORKSPACE, emit::within, kernel::Kernel};
use crate::{
    plane::WARP,
    spread::{CUBE_UNITS, cube_grid},
    sum::{PLAIN_SLICES, PLAIN_TERMS},
};

/// The most terms that tensor cores add up with no high part. Past this, their drift would near the rounding of a half
/// result.
pub const MAX_TENSOR_CORE_TERMS: usize = 1 << 15;

/// The hardware that a [`TileSizes`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Hardware {
    /// A CPU.
    Cpu,
    /// Any GPU, with its tensor cores if it has them.
    Gpu,
    /// A GPU of the Hopper generation, whose `dot` is then `wgmma`. It is unproven.
    Hopper,
}

/// One choice of tile sizes. [`cuts!`](crate::cuts) makes a list of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TileSizes {
    /// What they are for.
    pub hardware: Hardware,
    /// The rows of a tile.
    pub rows: usize,
    /// Its columns. With none, a tile has whole rows.
    pub cols: usize,
    /// The length of a step, such as the K of one `dot`.
    pub depth: usize,
    /// On a GPU, the number of steps whose loads are in shared memory or on their way, if there is room for so many.
    pub stages: usize,
    /// On a GPU, the units in a cube, in 32s.
    pub warps: usize,
    /// How many of those lie side by side, where there is a `depth`. The squarer a warp's part of a product, the less it reads.
    /// With 1, a warp has whole rows, so a row's reduction and a product of a product stay in its registers.
    pub warps_across: usize,
}

impl TileSizes {
    /// What a list leaves out.
    pub const DEFAULT: Self = Self {
        hardware: Hardware::Gpu,
        rows: 1,
        cols: 0,
        depth: 0,
        stages: 2,
        warps: CUBE_UNITS / WARP,
        warps_across: 1,
    };

    /// The sizes for the transpose of the result.
    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, warps_across: self.warps / self.warps_across, ..self }
    }

    /// The plan that shares out `tasks` tiles, if `device` can run these sizes.
    pub fn plan(self, tasks: usize, device: &Device) -> Option<Plan<Self>> {
        let units = self.warps.saturating_mul(WARP);
        let (grid, scratch) = match (self.hardware, device.kind) {
            (Hardware::Cpu, DeviceKind::Cpu(cpu)) => {
                (Grid { cubes: 1, units: cpu.cores }, cpu.cores * WORKSPACE)
            }
            (Hardware::Gpu, DeviceKind::Gpu(gpu)) if units <= gpu.max_units => {
                (Grid { units, ..cube_grid(tasks) }, 0)
            }
            (Hardware::Hopper, DeviceKind::Gpu(gpu)) if gpu.has_wgmma() => {
                (Grid { units, ..cube_grid(tasks) }, 0)
            }
            _ => return None,
        };
        Some(Plan { variant: self, grid, lanes: device.lanes(), scratch })
    }

    /// The same for the tiles of `output`.
    pub fn plan_for(self, output: &Output, device: &Device) -> Option<Plan<Self>> {
        let mut lens = output.shape.iter().rev().copied();
        let across = lens.next().map_or(1, |cols| if self.cols == 0 { 1 } else { cols.div_ceil(self.cols) });
        let down = lens.next().map_or(1, |rows| rows.div_ceil(self.rows.max(1)));
        let suits = self.hardware != Hardware::Hopper || MmaInput::exact(output.dtype).is_some();
        self.plan(across * down * lens.product::<usize>(), device).filter(|_| suits)
    }

    /// The launch argument of a [`Cut`]. Its sums are compensated if a dimension of an input is long enough to need that.
    pub fn cut(self, launch: &Launch) -> Result<CutArg> {
        self.cut_for(launch, launch.longest_input())
    }

    /// The same, where no sum over steps has more than `terms`.
    pub fn cut_for(self, launch: &Launch, terms: usize) -> Result<CutArg> {
        let device = launch.device();
        let (target, scratch, plain) = match device.kind {
            DeviceKind::Cpu(cpu) => {
                let target = Target::Cpu { registers: cpu.registers, width: device.vector_width };
                (target, Some(launch.scratch()?), PLAIN_SLICES * self.depth.max(1))
            }
            DeviceKind::Gpu(gpu) => {
                let lanes =
                    launch.outputs().first().map_or(device.lanes(), |out| device.lanes_of(out.dtype()));
                let (lanes, shared_bytes) = (lanes.clamp(4, 8).min(device.max_lanes), device.shared_bytes);
                (Target::Gpu(Multiprocessor::of(gpu, lanes, shared_bytes)), None, PLAIN_TERMS)
            }
        };
        let sums = match terms {
            _ if terms <= plain => Sums::Plain,
            ..=MAX_TENSOR_CORE_TERMS => Sums::Long,
            _ => Sums::LongOnTensorCores,
        };
        Ok(CutArg { class: Class { sizes: self, target, sums }, scratch })
    }
}

/// Declares the [`Variant`](kiln_launch::Variant) of an operator that is written in blocks: a list of [`TileSizes`] for
/// each kind of hardware, with the best guess first. The tuner searches them.
///
/// ```
/// kiln_tile::cuts! { Cuts:
///     cpu { rows: 264, cols: 512, depth: 128 }
///     gpu { rows: 128, cols: 64, depth: 32, stages: 3 } { rows: 64, cols: 64, depth: 32 }
///     hopper { rows: 128, cols: 128, depth: 64, stages: 4, warps: 8 }
/// }
/// # use kiln_launch::Variant;
/// assert_eq!(Cuts::NAMES[..2], ["cpu_264_512_128", "gpu_128_64_32_3"]);
/// ```
#[macro_export]
macro_rules! cuts {
    ($name:ident: cpu $($cpu:tt)*) => { $crate::cuts!(@list $name [] [] Cpu "cpu" $($cpu)*); };
    (@list $name:ident $all:tt $unproven:tt $was:ident $prefix:literal gpu $($rest:tt)*) => {
        $crate::cuts!(@list $name $all $unproven Gpu "gpu" $($rest)*);
    };
    (@list $name:ident $all:tt $unproven:tt $was:ident $prefix:literal hopper $($rest:tt)*) => {
        $crate::cuts!(@list $name $all $unproven Hopper "hopper" $($rest)*);
    };
    (@list $name:ident [$($all:tt)*] [$($unproven:tt)*] Hopper $prefix:literal
        { $($field:ident: $value:literal),+ } $($rest:tt)*) => {
        $crate::cuts!(@list $name [$($all)* (Hopper $prefix $($field $value)+)]
            [$($unproven)* concat!($prefix $(, "_", $value)+),] Hopper $prefix $($rest)*);
    };
    (@list $name:ident [$($all:tt)*] $unproven:tt $hardware:ident $prefix:literal
        { $($field:ident: $value:literal),+ } $($rest:tt)*) => {
        $crate::cuts!(@list $name [$($all)* ($hardware $prefix $($field $value)+)] $unproven $hardware $prefix $($rest)*);
    };
    (@list $name:ident [$(($hardware:ident $prefix:literal $($field:ident $value:literal)+))+] [$($unproven:tt)*]
        $last:ident $last_prefix:literal) => {
        /// The tile sizes that the tuner searches.
        #[derive(Clone, Copy, Debug, PartialEq, $crate::kiln_launch::serde::Serialize, $crate::kiln_launch::serde::Deserialize)]
        #[serde(crate = "kiln_launch::serde")]
        pub struct $name($crate::lang::TileSizes);

        impl $name {
            #[allow(clippy::needless_update, reason = "a list may give every field")]
            const ALL: &[$crate::lang::TileSizes] = &[$($crate::lang::TileSizes {
                hardware: $crate::lang::Hardware::$hardware, $($field: $value,)+ ..$crate::lang::TileSizes::DEFAULT
            }),+];

            /// The launch argument of the kernel's `Cut`.
            pub fn cut(self, launch: &$crate::kiln_launch::Launch) -> $crate::kiln_launch::Result<$crate::lang::CutArg> {
                self.0.cut(launch)
            }
        }

        impl $crate::kiln_launch::Variant for $name {
            const NAMES: &[&str] = &[$(concat!($prefix $(, "_", $value)+)),+];
            const UNPROVEN: &[&str] = &[$($unproven)*];

            fn name(&self) -> &'static str {
                Self::ALL.iter().zip(Self::NAMES).find(|(sizes, _)| **sizes == self.0).map_or("", |(_, name)| name)
            }

            fn default_plans(
                output: &$crate::kiln_launch::Output,
                device: &$crate::kiln_launch::Device,
            ) -> Vec<$crate::kiln_launch::Plan<Self>> {
                Self::ALL.iter().filter_map(|sizes| Some(sizes.plan_for(output, device)?.map(Self))).collect()
            }
        }
    };
}

/// What a kernel in blocks is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub(super) sizes: TileSizes,
    pub(super) target: Target,
    pub(super) sums: Sums,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Target {
    /// With so many vector registers, of so many `f32`.
    Cpu {
        registers: usize,
        width: usize,
    },
    Gpu(Multiprocessor),
}

/// What the lowering needs to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Multiprocessor {
    pub plane: Option<PlaneSize>,
    pub capability: Option<u32>,
    pub fragments: [Option<kiln_launch::Fragment>; 4],
    /// The widest vector that a unit stores.
    pub lanes: usize,
    pub shared_bytes: usize,
}

impl Multiprocessor {
    fn of(gpu: Gpu, lanes: usize, shared_bytes: usize) -> Self {
        let fragments =
            [MmaInput::F16, MmaInput::BF16, MmaInput::TF32, MmaInput::I8].map(|input| gpu.fragment(input));
        Self { plane: gpu.plane, capability: gpu.capability, fragments, lanes, shared_bytes }
    }
}

/// Which sums over steps get high parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Sums {
    Plain,
    /// All but those on tensor cores.
    Long,
    LongOnTensorCores,
}

/// The tile sizes of a kernel, and the memory that its blocks live in. Every kernel in blocks takes one.
#[derive(CubeType)]
pub struct Cut {
    /// The sizes, at compile time.
    #[cube(comptime)]
    pub sizes: TileSizes,
}

/// The launch argument of a [`Cut`].
pub struct CutArg {
    class: Class,
    scratch: Option<ScratchArg>,
}

impl CutArg {
    /// Whether `dot` may use tensor cores. Without them it multiplies in `f32`.
    pub fn tensor_cores(mut self, allowed: bool) -> Self {
        if let (Target::Gpu(gpu), false) = (&mut self.class.target, allowed) {
            gpu.fragments = [None; 4];
        }
        self
    }
}

impl LaunchArg for Cut {
    type RuntimeArg = CutArg;
    type CompilationArg = (Class, Option<<Scratch as LaunchArg>::CompilationArg>);

    fn register(CutArg { class, scratch }: CutArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        let (units, sizes) = (launcher.settings.cube_dim.num_elems() as usize, class.sizes);
        let fits = match &scratch {
            Some(scratch) => scratch.values() >= units * WORKSPACE,
            None => units == sizes.warps * WARP && units.is_power_of_two(),
        };
        if !fits {
            refuse("must run with the grid and the scratch memory of its sizes' plan, and `warps` be a power of two".into());
        } else if sizes.rows == 0 || sizes.stages == 0 {
            refuse("has tile sizes with no `rows` or no `stages`".into());
        } else if sizes.warps_across == 0 || !sizes.warps.is_multiple_of(sizes.warps_across) {
            refuse("has tile sizes whose `warps` are no multiple of their `warps_across`".into());
        }
        (class, scratch.map(|scratch| Scratch::register(scratch, launcher)))
    }

    fn expand((class, scratch): &Self::CompilationArg, builder: &mut KernelBuilder) -> CutExpand {
        let scratch = scratch.as_ref().map(|scratch| Scratch::expand(scratch, builder));
        let scope: &Scope = &builder.scope;
        within(scope, || {
            Kernel::begin(*class, scratch.as_ref().map(|own| own.__expand_buffer_method(scope)))
        });
        CutExpand { sizes: class.sizes }
    }
}
