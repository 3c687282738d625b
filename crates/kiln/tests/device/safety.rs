//! Kernels with no `unsafe` that do what they must not.

#![forbid(unsafe_code)]

use kiln::{
    DType, Error, Result, Session, Tensor, bf16,
    cubecl::{self, prelude::*},
};
use kiln_launch::{
    Grid, Lend, Op, OpLaunch, Output, Plan, Scratch, Steps, Summary, TensorMapBuilder, TileMap, View,
    ViewMut, launch,
};
use kiln_tile::{
    team::{Team, Tiling},
    tile::Tile,
};

use crate::SESSIONS;

const ONE: Grid = Grid { cubes: 1, units: 1 };

#[derive(Lend)]
struct Pair {
    first: Vec<i32>,
    second: Vec<i32>,
    grid: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Deed {
    Write,
    Read,
    WriteToPart,
    WriteVector,
    WriteTensor,
    LocalArray,
    SharedMemory,
    Lane,
    Divide,
    Remainder,
    HugeArray,
}

#[cube(launch, address_type = "dynamic")]
fn misbehave(pair: &mut PairLent, at: i32, #[comptime] deed: Deed) {
    let index = at as usize;
    match deed {
        Deed::Write => pair.first[index] = 7,
        Deed::Read => pair.second[0usize] = pair.first[index],
        Deed::WriteToPart => {
            let part = &mut pair.first[2usize..100usize];
            part[index] = 7;
        }
        Deed::WriteVector => {
            let vectors = pair.first.as_vectorized_mut().with_vector_size_mut::<Const<1>>();
            vectors[index] = Vector::new(7i32);
        }
        Deed::WriteTensor => pair.grid.set::<i32>(0usize, index, 7i32),
        Deed::LocalArray => {
            let mut own = Array::<i32>::new(4usize);
            own[index] = 7;
            pair.second[0usize] = own[3usize];
        }
        Deed::SharedMemory => {
            let mut shared = Shared::<[i32]>::new_slice(4usize);
            shared[3usize] = 0;
            shared[index] = 7;
            pair.second[0usize] = shared[3usize];
        }
        Deed::Lane => pair.second[0usize] = Vector::<i32, Const<4>>::new(7i32).extract_dynamic(index),
        Deed::Divide => pair.second[0usize] = pair.first[0usize] / at,
        Deed::Remainder => pair.second[0usize] = (pair.first.len() % index) as i32,
        Deed::HugeArray => {
            let mut own = Array::<i32>::new(comptime!(1usize << 24));
            own[index] = 7;
            pair.second[0usize] = own[3usize];
        }
    }
}

/// The slices after the deed, if it succeeds. Whatever it does, nothing beside its tensor may change.
fn commit(s: &Session, deed: Deed, at: i32) -> Result<[Vec<i32>; 2]> {
    let (all, neighbour) = (s.tensor(&[1; 8], [8])?, s.tensor(&[2; 64], [64])?);
    let mut pair = Pair { first: vec![i32::MIN, 1, 2, 3], second: vec![5; 64], grid: all.slice(0, 0..4)? };
    let loan = s.lend_mut(&mut pair)?;
    s.launch_on("deed", ONE, |launch| {
        launch!(launch, misbehave::launch, launch.lent_mut(&loan)?, at, deed);
        Ok(())
    })?;
    let outcome = loan.end();
    assert_eq!((all.slice(0, 4..8)?.to_vec::<i32>()?, neighbour.to_vec::<i32>()?), (vec![1; 4], vec![2; 64]));
    outcome.map(|()| [pair.first, pair.second])
}

#[test]
fn an_access_out_of_bounds_names_the_kernel_and_the_argument() -> Result<()> {
    let deeds = [
        (Deed::Write, "`first`", 3),
        (Deed::Read, "`first`", 3),
        (Deed::WriteToPart, "`first`", 1),
        (Deed::WriteVector, "`first`", 3),
        (Deed::WriteTensor, "`grid`", 3),
        (Deed::LocalArray, "a local array", 3),
        (Deed::SharedMemory, "shared memory", 3),
        (Deed::Lane, "a vector's lanes", 3),
    ];
    for s in SESSIONS.iter() {
        for (deed, place, last) in deeds {
            let error = Error::OutOfBounds { op: "deed", kernel: "misbehave".into(), place: place.into() };
            for at in [last + 1, 16, i32::MAX, -3] {
                assert_eq!(commit(s, deed, at), Err(error.clone()), "{deed:?} at {at} on {}", s.backend());
            }
            let [first, second] = commit(s, deed, last)?;
            let want = match deed {
                Deed::Write | Deed::WriteToPart | Deed::WriteVector => (7, 5),
                Deed::Read => (3, 3),
                Deed::WriteTensor => (3, 5),
                _ => (3, 7),
            };
            assert_eq!((first[3], second[0]), want, "{deed:?} on {}", s.backend());
        }
    }
    Ok(())
}

#[test]
fn an_integer_division_that_has_no_result_is_an_error() -> Result<()> {
    let error = Error::Division { op: "deed", kernel: "misbehave".into() };
    for s in SESSIONS.iter() {
        for (deed, by) in [(Deed::Divide, 0), (Deed::Divide, -1), (Deed::Remainder, 0)] {
            assert_eq!(commit(s, deed, by), Err(error.clone()), "{deed:?} by {by} on {}", s.backend());
        }
        assert_eq!([commit(s, Deed::Divide, -2)?[1][0], commit(s, Deed::Remainder, 3)?[1][0]], [1 << 30, 1]);
    }
    Ok(())
}

#[test]
fn an_array_that_would_overflow_the_stack_is_refused() {
    for s in SESSIONS.iter() {
        let error = commit(s, Deed::HugeArray, 0).unwrap_err().to_string();
        assert!(error.contains("use the plan's scratch memory"), "{error}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Target {
    Input,
    Output,
    Scratch,
    Tile,
}

/// Copies element (0, 0) of `x` to `out`, but uses `place` in the target.
struct Poke {
    x: Tensor,
    target: Target,
    place: [usize; 2],
}

impl Op for Poke {
    const NAME: &str = "poke";
    type Problem = Summary;
    type Variant = Tiling;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Output::new(self.x.shape().to_vec(), DType::F32)?.into())
    }

    fn plans(_: &Summary, device: &kiln::Device) -> Vec<Plan<Tiling>> {
        vec![Plan { scratch: 4, ..Tiling::plans(1, device).remove(0) }]
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, team: &Tiling, out: &Tensor) -> Result<()> {
        let (x, out) = (launch.matrices(&self.x).scalar(), launch.matrices_mut(out)?.scalar());
        let (map, [row, col]) = (TensorMapBuilder::matrices(&self.x, [2, 4]).build(launch)?, self.place);
        launch!(launch, poke::launch, x, map, out, launch.scratch()?, row, col, self.target, team.0);
        Ok(())
    }
}

#[cube(launch, address_type = "dynamic")]
fn poke(
    x: &View<f32>,
    map: &TileMap<f32>,
    out: &mut ViewMut<f32>,
    scratch: &mut Scratch,
    row: usize,
    col: usize,
    #[comptime] target: Target,
    #[comptime] team: Team,
) {
    let mut tile = Tile::<f32>::new(map, team);
    tile.load(map, map.matrix(0usize, 0usize, 0usize));
    if UNIT_POS == 0 {
        let (from, to) = (x.start(0usize), out.start(0usize));
        match target {
            Target::Input => out.set::<f32>(to, 0usize, x.get::<f32>(from + row * x.pitch, col)),
            Target::Output => out.set::<f32>(to + row * out.pitch, col, 9.0f32),
            Target::Scratch => scratch.set(row * 4 + col, 9.0f32),
            Target::Tile => out.set::<f32>(to, 0usize, tile.get::<f32>(row, col)),
        }
    }
}

#[test]
fn views_scratch_and_tiles_are_checked_to_their_own_edges() -> Result<()> {
    let targets = [
        (Target::Input, "`x`"),
        (Target::Output, "`out`"),
        (Target::Scratch, "`scratch`"),
        (Target::Tile, "a tile of `x`"),
    ];
    for s in SESSIONS.iter() {
        // Each view has neighbours in its buffer: after its rows, and after each of its matrices.
        let view = |all: &Tensor| all.slice(1, 0..2)?.slice(2, 0..4);
        let x = view(&s.tensor(&[1.0f32; 48], [2, 3, 8])?)?;
        for (target, place) in targets {
            let error = Error::OutOfBounds { op: "poke", kernel: "poke".into(), place: place.into() };
            for at in [[0, 4], [2, 0], [1 << 20, 0], [0, i32::MAX as usize]] {
                let all = s.tensor(&[0.0f32; 48], [2, 3, 8])?;
                s.run_into(&Poke { x: x.clone(), target, place: at }, &view(&all)?)?;
                assert_eq!(view(&all)?.to_vec::<f32>(), Err(error.clone()), "{at:?} on {}", s.backend());
                assert_eq!(all.slice(1, 2..3)?.to_vec::<f32>()?, [0.0; 16]);
                assert_eq!(all.slice(2, 4..8)?.to_vec::<f32>()?, [0.0; 24]);
            }
            s.run(&Poke { x: x.clone(), target, place: [0, 3] })?.to_vec::<f32>()?;
        }
    }
    Ok(())
}

#[test]
fn a_tensor_of_another_type_is_refused() -> Result<()> {
    let s = &SESSIONS[0];
    let x = s.tensor(&[bf16::ONE; 8], [2, 4])?;
    let error = s.run(&Poke { x, target: Target::Tile, place: [0, 0] })?.to_vec::<f32>().unwrap_err();
    assert!(
        error.to_string().starts_with("poke: the kernel `poke` takes `x` as f32, but it is bf16"),
        "{error}"
    );
    Ok(())
}

/// Tries to get write access to its input.
struct Vandal(Tensor, fn(&mut OpLaunch<Self>, &Tensor) -> Result<()>);

impl Op for Vandal {
    const NAME: &str = "vandal";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.0)]
    }

    fn problem(&self) -> Result<Summary> {
        Ok(Output::like(&self.0).into())
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        self.1(launch, &self.0)
    }
}

#[test]
fn an_input_cannot_be_given_to_what_writes() -> Result<()> {
    let x = SESSIONS[0].tensor(&[1.0f32; 4], [2, 2])?;
    let attempts = [
        Vandal(x.clone(), |launch, x| launch.rows_mut(x).map(drop)),
        Vandal(x.clone(), |launch, x| launch.matrices_mut(&x.transpose(0, 1)?).map(drop)),
        Vandal(x.clone(), |launch, x| TensorMapBuilder::matrices(x, [2, 2]).build_mut(launch).map(drop)),
        Vandal(x.clone(), |launch, x| launch.run(&kiln::ops::Map::like(0, x), &[x]).map(drop)),
    ];
    for attempt in attempts {
        let error = SESSIONS[0].run(&attempt).unwrap_err().to_string();
        assert!(error.contains("may write only results and temporaries, and `x` is neither"), "{error}");
    }
    assert_eq!(x.to_vec::<f32>()?, [1.0; 4]);
    Ok(())
}
