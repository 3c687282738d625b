//! An operator from outside kiln, whose kernel has no loop and no `unsafe`.

use kiln::{
    DType, Device, Op, Result, Tensor,
    cubecl::{self, prelude::*},
};
use kiln_launch::{Cost, Grid, OpLaunch, Output, Plan, ViewMut, launch};
use kiln_tile::spread::Spread;

use crate::SESSIONS;

#[test]
fn a_grid_past_the_limit_of_one_dimension_is_folded() {
    let len = 2 * 65_535 + 2;
    for s in SESSIONS.iter() {
        let numbers = s.run(&Numbering { len, broken: false }).unwrap().to_vec::<f32>().unwrap();
        assert!(numbers.into_iter().eq((0..len).map(|at| at as f32)));
    }
}

/// The numbers up to `len`, from a cube each. If it is `broken`, its kernel panics when compiled.
pub struct Numbering {
    pub len: usize,
    pub broken: bool,
}

impl Op for Numbering {
    const NAME: &str = "numbering";
    type Problem = usize;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Vec::new()
    }

    fn problem(&self) -> Result<usize> {
        Ok(self.len)
    }

    fn output(&len: &usize) -> Output {
        Output { shape: vec![len], dtype: DType::F32 }
    }

    fn plans(&cubes: &usize, _: &Device) -> Vec<Plan<Spread>> {
        vec![Plan { variant: Spread::Units, grid: Grid { cubes, units: 1 }, lanes: 1, scratch: 0 }]
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &usize, _: &Spread, out: &Tensor) -> Result<()> {
        launch!(launch, numbering_kernel::launch, launch.rows_mut(out)?, self.broken);
        Ok(())
    }

    fn cost(len: &usize) -> Cost {
        Cost { flops: 0, bytes: 4 * len }
    }

    fn reference(&self, &len: &usize) -> Result<Vec<f64>> {
        Ok((0..len).map(|at| at as f64).collect())
    }
}

#[cube(launch, address_type = "dynamic")]
fn numbering_kernel(out: &mut ViewMut<f32>, #[comptime] broken: bool) {
    comptime!(assert!(!broken, "this kernel fails on purpose"));
    if CUBE_POS < out.len {
        out.set::<f32>(out.start(0usize), CUBE_POS, f32::cast_from(ABSOLUTE_POS));
    }
}
