//! A kernel that does nothing but read and multiply-add.
//!
//! Each unit adds up its share of `x`, `rounds` times over, in independent chains held in registers. A core
//! takes one unbroken run; on a GPU neighbouring units take neighbouring vectors. Every element of `x` is
//! one, so that the sums are exact and show that no work was skipped.

use cubecl::prelude::*;
use kiln_launch::{
    Context, Cost, DType, Device, DeviceKind, Error, Grid, Op, OpLaunch, Output, Plan, Result, Tensor,
    Variant, View, ViewMut, launch,
};
use serde::{Deserialize, Serialize};

/// The independent sums of a unit: enough to fill two pipes, and few enough for 16 registers.
const CHAINS: usize = 6;

pub(crate) struct Probe {
    x: Tensor,
    out: Tensor,
    pub rounds: usize,
    grid: Grid,
}

impl Probe {
    /// The most rounds whose sums stay exact.
    pub const MOST_ROUNDS: usize = 1 << 20;

    /// A probe that fills the device, over about `bytes`, or as few as give each unit some work.
    pub fn full(context: &Context, bytes: usize) -> Result<Self> {
        let grid = match context.device().kind {
            DeviceKind::Cpu(cpu) => Grid { cubes: 1, units: cpu.cores },
            DeviceKind::Gpu(_) => Grid { cubes: 2048, units: 128 },
        };
        Self::new(context, grid, bytes)
    }

    /// A probe of one unit, with too little work to count.
    pub fn tiny(context: &Context) -> Result<Self> {
        Self::new(context, Grid { cubes: 1, units: 1 }, 0)
    }

    fn new(context: &Context, grid: Grid, bytes: usize) -> Result<Self> {
        let sums = grid.cubes * grid.units * context.device().lanes();
        let len = (bytes / size_of::<f32>() / (sums * CHAINS)).max(1) * sums * CHAINS;
        let x = context.tensor_from_bytes(1f32.to_ne_bytes().repeat(len), &[len], DType::F32)?;
        Ok(Self { x, out: context.empty(&[sums], DType::F32)?, rounds: 1, grid })
    }

    /// The work of one launch.
    pub fn work(&self) -> Cost {
        Cost { flops: 2 * self.x.numel() * self.rounds, bytes: self.x.bytes() }
    }

    pub fn queue(&self) -> Result<()> {
        self.x.context().run(self, Some(&self.out), None).map(drop)
    }

    /// Requires the last launch to have done all its work.
    pub fn check(&self) -> Result<()> {
        let want = self.reference(&self.problem()?)?;
        match self.out.to_f64()?.iter().zip(&want).find(|(got, want)| got != want) {
            Some((got, want)) => {
                Err(Error::Device { op: Self::NAME, reason: format!("a sum is {got}, not {want}") })
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Shape {
    Cores,
    Units,
}

impl Variant for Shape {
    const NAMES: &[&str] = &["cores", "units"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

impl Op for Probe {
    const NAME: &str = "probe";
    type Problem = (Grid, Output, Cost);
    type Variant = Shape;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Self::Problem> {
        Ok((self.grid, Output::like(&self.out), self.work()))
    }

    fn output((_, output, _): &Self::Problem) -> Output {
        output.clone()
    }

    fn plans(&(grid, ..): &Self::Problem, device: &Device) -> Vec<Plan<Shape>> {
        let variant = if let DeviceKind::Cpu(_) = device.kind { Shape::Cores } else { Shape::Units };
        vec![Plan { variant, grid, lanes: device.lanes(), scratch: 0 }]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        _: &Self::Problem,
        shape: &Shape,
        out: &Tensor,
    ) -> Result<()> {
        let groups = self.x.numel() / (out.numel() * CHAINS);
        // SAFETY: `x` holds `groups` groups of vectors for each unit of the grid, and `out` one vector.
        unsafe {
            launch!(
                launch,
                probe_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&self.x),
                launch.rows_mut(out)?,
                groups,
                self.rounds,
                *shape
            );
        }
        Ok(())
    }

    fn cost(&(.., cost): &Self::Problem) -> Cost {
        cost
    }

    fn reference(&self, _: &Self::Problem) -> Result<Vec<f64>> {
        Ok(vec![(self.x.numel() / self.out.numel() * self.rounds) as f64; self.out.numel()])
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn probe_kernel<N: Size>(
    x: &View<f32>,
    out: &mut ViewMut<f32>,
    groups: usize,
    rounds: usize,
    #[comptime] shape: Shape,
) {
    let (unit, lanes) = (ABSOLUTE_POS, N::value());
    let mut first = unit;
    let mut step = CUBE_COUNT * CUBE_DIM as usize;
    if comptime!(shape == Shape::Cores) {
        first = unit * groups * CHAINS;
        step = 1usize;
    }
    let mut sums = Array::<Vector<f32, N>>::new(CHAINS);
    #[unroll]
    for chain in 0..CHAINS {
        sums[chain] = Vector::new(0.0f32);
    }
    for group in 0..groups {
        let mut one = Vector::new(0.0f32);
        #[unroll]
        for chain in 0..CHAINS {
            one = x.load::<N>(x.start(0usize), (first + (group * CHAINS + chain) * step) * lanes);
            sums[chain] = fma(sums[chain], one, one);
        }
        // The other rounds share one value: with one for each chain, 16 registers would spill.
        for _ in 1..rounds {
            #[unroll]
            for chain in 0..CHAINS {
                sums[chain] = fma(sums[chain], one, one);
            }
        }
    }
    #[unroll]
    for chain in 1..CHAINS {
        let sum = sums[chain];
        sums[0] += sum;
    }
    out.store::<f32, N>(out.start(0usize), unit * lanes, sums[0]);
}
