//! A box means the same on every backend, for any view.

use kiln::{
    DType, Error, Session, Tensor,
    cubecl::{self, prelude::*},
};
use kiln_launch::{
    Context, Cost, Device, Op, OpLaunch, Output, Plan, Result, TensorMapBuilder, TileMap, TileMapMut,
    ViewMut, launch,
    tensor_map::{Slide, Swizzle, Transfer},
};
use kiln_tile::{
    team::{self, Team, Tiling},
    tile::Tile,
};

use crate::SESSIONS;

/// A view whose elements are their own positions plus one, modulo a prime that bf16 can count to.
pub fn counted(context: &Context, dtype: DType, shape: &[usize], strides: &[usize], offset: usize) -> Tensor {
    let len = offset + 1 + shape.iter().zip(strides).map(|(len, stride)| (len - 1) * stride).sum::<usize>();
    let values: Vec<_> = (0..len).map(|at| (at % 251 + 1) as f64).collect();
    context.tensor_from_f64(&values, &[len], dtype).unwrap().as_strided(shape, strides, offset).unwrap()
}

/// The digits of `index` in the mixed radix `shape`.
fn digits(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut digits = vec![0; shape.len()];
    for (digit, len) in digits.iter_mut().zip(shape).rev() {
        (*digit, index) = (index % len, index / len);
    }
    digits
}

/// The row-major position of the element at `at`, if there is one.
fn flat(shape: &[usize], at: impl Iterator<Item = i32>) -> Option<usize> {
    at.zip(shape)
        .try_fold(0, |index, (at, &len)| Some(index * len + usize::try_from(at).ok().filter(|&at| at < len)?))
}

/// The positions of the elements of the box of `sides` at `at`.
fn box_at(shape: &[usize], sides: &[usize], at: &[i32]) -> Vec<Option<usize>> {
    let element =
        |index| flat(shape, digits(index, sides).iter().zip(at).map(|(&by, at)| at.wrapping_add(by as i32)));
    (0..sides.iter().product()).map(element).collect()
}

fn gather(tensor: &Tensor, positions: impl IntoIterator<Item = Option<usize>>) -> Vec<f64> {
    let values = tensor.to_f64().unwrap();
    positions.into_iter().map(|at| at.map_or(0.0, |at| values[at])).collect()
}

fn loaded(x: &Tensor, map: TensorMapBuilder, len: usize, at: &[i32], memory_order: bool) -> Result<Vec<f64>> {
    let op = Probe { x: x.clone(), job: Job::Load { map, memory_order }, shape: vec![len], at: at.into() };
    x.context().run(&op, None, None)?.to_f64()
}

/// A shape, its strides, an offset and a box.
type Boxed = (&'static [usize], &'static [usize], usize, &'static [usize]);

/// The first few suit TMA, and the rest each break a rule.
pub const VIEWS: &[Boxed] = &[
    (&[50], &[1], 8, &[32]),
    (&[9, 24], &[32, 1], 0, &[4, 16]),
    (&[3, 5, 7, 13], &[560, 16, 80, 1], 16, &[1, 1, 4, 8]),
    (&[4, 1, 6, 16], &[0, 0, 16, 1], 0, &[1, 2, 3, 8]),
    (&[2, 3, 2, 3, 8], &[144, 48, 24, 8, 1], 0, &[2, 2, 1, 2, 8]),
    (&[9, 24], &[32, 1], 1, &[4, 16]),
    (&[9, 13], &[13, 1], 0, &[4, 8]),
    (&[9, 13], &[1, 9], 0, &[3, 5]),
    (&[3, 5, 8], &[8, 24, 1], 0, &[2, 2, 8]),
    (&[2, 2, 2, 2, 2, 8], &[512, 200, 64, 24, 8, 1], 0, &[1, 2, 1, 2, 2, 8]),
];

#[test]
fn a_box_has_the_elements_at_its_coordinate_and_zeros_past_the_edges() {
    for s in SESSIONS.iter() {
        for (index, &(shape, strides, offset, sides)) in VIEWS.iter().enumerate() {
            let x = counted(s.context(), DType::FLOATS[index % 3], shape, strides, offset);
            let map = TensorMapBuilder::tiled(&x, sides);
            assert_eq!(map.suits_hardware(), index < 5, "{x:?}");
            for (outer, inner) in [(0, 0), (1, 8), (-1, -8), (2, 0), (4, 8), (i32::MAX, 0), (0, i32::MIN)] {
                let at = [vec![outer; shape.len() - 1], vec![inner]].concat();
                let want = gather(&x, box_at(shape, sides, &at));
                assert_eq!(
                    loaded(&x, map.clone(), want.len(), &at, false).unwrap(),
                    want,
                    "{s:?} {x:?} {at:?}"
                );
            }
        }
    }
}

#[test]
fn a_box_starts_at_a_whole_chunk_unless_its_map_is_unaligned() {
    for s in SESSIONS.iter() {
        let x = counted(s.context(), DType::F32, &[16], &[1], 0);
        let map = TensorMapBuilder::tiled(&x, [4]);
        assert_eq!(loaded(&x, map.clone(), 4, &[6], false).unwrap(), [5.0, 6.0, 7.0, 8.0]);
        assert_eq!(loaded(&x, map.clone().unaligned(), 4, &[6], false).unwrap(), [7.0, 8.0, 9.0, 10.0]);
        assert_eq!(loaded(&x, map.unaligned(), 4, &[-1], false).unwrap(), [0.0, 1.0, 2.0, 3.0]);
    }
}

#[test]
fn a_double_tile_keeps_its_box_until_the_next_lands() {
    for s in SESSIONS.iter() {
        let x = counted(s.context(), DType::F32, &[8, 8], &[8, 1], 0);
        let job = Job::Overlap { map: TensorMapBuilder::tiled(&x, [4, 8]) };
        let got = s.run(&Probe { x, job, shape: vec![2, 32], at: vec![4, 0] }).unwrap();
        let want: Vec<_> = (33..=64).chain(1..=8).chain([0; 24]).map(f64::from).collect();
        assert_eq!(got.to_f64().unwrap(), want, "{s:?}");
    }
}

/// The PTX ISA draws these patterns as rows of 128 bytes, in which chunk `c` of row `r` is at `c ^ r`,
/// with `r` counted modulo the number of chunks in the swizzle's span.
#[test]
fn swizzled_tiles_lie_in_memory_as_tma_lays_them() {
    for s in SESSIONS.iter() {
        for (swizzle, dtype) in
            [(Swizzle::B32, DType::F32), (Swizzle::B64, DType::F16), (Swizzle::B128, DType::BF16)]
        {
            let (width, chunk) = (swizzle.span() / dtype.size(), 16 / dtype.size());
            let x = counted(s.context(), dtype, &[32, width], &[width, 1], 0);
            let map = TensorMapBuilder::tiled(&x, [32, width]).swizzle(swizzle);
            let source = |at: usize| {
                let (row, place) = (at / chunk / 8, at / chunk % 8);
                Some((row * 8 + (place ^ (row % (width / chunk)))) * chunk + at % chunk)
            };
            let want = gather(&x, (0..x.numel()).map(source));
            assert_eq!(loaded(&x, map.clone(), want.len(), &[0, 0], true).unwrap(), want);
            assert_eq!(loaded(&x, map, want.len(), &[0, 0], false), x.to_f64());
        }
    }
}

#[test]
fn im2col_gives_one_tap_of_each_window() {
    let slide = |taps, stride, padding, dilation| Slide { taps, stride, padding, dilation };
    let windows: [(&[usize], &[Slide]); 3] = [
        (&[3, 11, 12], &[slide(3, 2, 2, 2)]),
        (&[2, 5, 6, 8], &[slide(3, 1, 1, 1), slide(2, 3, 0, 2)]),
        (&[2, 3, 4, 3, 5], &[slide(2, 1, 1, 1), Slide::new(3), slide(1, 2, 0, 1)]),
    ];
    for (s, (shape, window)) in SESSIONS.iter().flat_map(|s| windows.map(|window| (s, window))) {
        let len = shape.iter().product();
        let x = counted(s.context(), DType::F32, &[len], &[1], 0).reshape(shape).unwrap();
        let positions = window
            .iter()
            .zip(&shape[1..])
            .map(|(w, len)| (len + 2 * w.padding - w.dilation * (w.taps - 1) - 1) / w.stride + 1);
        let pixels: Vec<_> = [usize::MAX].into_iter().chain(positions).collect();
        let taps: Vec<_> = window.iter().map(|slide| slide.taps).collect();
        let load = |at: [i32; 3]| loaded(&x, TensorMapBuilder::im2col(&x, window, [16, 8]), 128, &at, false);
        let count: usize = taps.iter().product();
        for (first, tap, channel) in (0..count).map(|tap| (tap * 3, tap, tap % 2 * 4)) {
            let element = |index: usize| {
                let (pixel, tap) = (digits(first + index / 8, &pixels), digits(tap, &taps));
                let spatial = window.iter().enumerate().map(|(dim, w)| {
                    (pixel[dim + 1] * w.stride + tap[dim] * w.dilation) as i32 - w.padding as i32
                });
                flat(
                    shape,
                    [pixel[0] as i32].into_iter().chain(spatial).chain([(channel + index % 8) as i32]),
                )
            };
            let want = gather(&x, (0..128).map(element));
            assert_eq!(
                load([first, tap, channel].map(|at| at as i32)).unwrap(),
                want,
                "{s:?} {shape:?} {tap}"
            );
        }
        for nowhere in [[-1, 0, 0], [0, -1, 0], [0, count as i32, 0], [i32::MAX, 0, 0]] {
            assert_eq!(load(nowhere).unwrap(), [0.0; 128]);
        }
    }
}

#[test]
fn a_store_writes_the_part_of_its_box_that_is_inside_and_nothing_else() {
    for s in SESSIONS.iter() {
        for index in [0, 1, 2, 4, 6, 7] {
            let (shape, strides, offset, sides) = VIEWS[index];
            for (outer, inner) in [(0, 0), (2, 8), (1, 0), (0, -8), (-1, 8)] {
                let out = counted(s.context(), DType::FLOATS[index % 3], shape, strides, offset);
                let whole = out.as_strided([out.layout().span().end], [1], 0).unwrap();
                let (mut want, places) =
                    (whole.to_f64().unwrap(), out.layout().positions().collect::<Vec<_>>());
                let at = [vec![outer; shape.len() - 1], vec![inner]].concat();
                for (number, place) in box_at(shape, sides, &at).into_iter().enumerate() {
                    if let Some(place) = place.filter(|_| at.iter().all(|&at| at >= 0)) {
                        want[places[place]] = -(number as f64);
                    }
                }
                let x = s.empty([0], out.dtype()).unwrap();
                let op = Probe { x, job: Job::Store { sides: sides.into() }, shape: shape.into(), at };
                s.run_into(&op, &out).unwrap();
                assert_eq!(whole.to_f64().unwrap(), want, "{s:?} {out:?} {:?}", op.at);
            }
        }
    }
}

fn refusal(x: &Tensor, map: TensorMapBuilder) -> Error {
    loaded(x, map, 1, &[], false).unwrap_err()
}

#[test]
fn hardware_only_names_the_rule_and_the_value() {
    let s: &Session = &SESSIONS[0];
    let broken = |x: &Tensor, map: TensorMapBuilder, words: [&str; 2]| {
        let error = refusal(x, map.transfer(Transfer::Hardware));
        let message = error.to_string();
        assert!(
            matches!(error, Error::Tma { .. }) && words.iter().all(|word| message.contains(word)),
            "{message}"
        );
    };
    let rules = [
        ["offset", "is 4"],
        ["a stride", "is 52"],
        ["innermost stride", "is 9"],
        ["span", "[8, 24, 1]"],
        ["rank", "is 6"],
    ];
    for (&(shape, strides, offset, sides), words) in VIEWS[5..].iter().zip(rules) {
        let x = counted(s.context(), DType::F32, shape, strides, offset);
        broken(&x, TensorMapBuilder::tiled(&x, sides), words);
    }
    let x = s.empty([2, 300, 40, 4], DType::F32).unwrap();
    let tiled = |sides: [usize; 4]| TensorMapBuilder::tiled(&x, sides);
    broken(&x, tiled([1, 257, 1, 4]), ["at most 256", "is 257"]);
    broken(&x, tiled([1, 1, 1, 3]), ["inner side", "is 12"]);
    broken(&x, tiled([1, 1, 1, 32]).swizzle(Swizzle::B64), ["swizzle's 64", "is 128"]);
    broken(&x, tiled([1, 1, 1, 4]).unaligned(), ["starts of boxes", "is 4"]);
    let im2col = |slide, pixels| TensorMapBuilder::im2col(&x, [slide, Slide::new(1)], [pixels, 4]);
    broken(&x, im2col(Slide::new(1), 1025), ["1024 pixels", "1025"]);
    broken(&x, im2col(Slide { stride: 9, ..Slide::new(1) }, 8), ["at most 8", "is 9"]);
    broken(&x, im2col(Slide { padding: 129, ..Slide::new(9) }, 8), ["-128..=127", "is -129"]);
    broken(&x, im2col(Slide { padding: 128, ..Slide::new(257) }, 8), ["below 256", "is 256"]);
    let overlapping = x.as_strided([4, 8], [4, 1], 0).unwrap();
    broken(&x, TensorMapBuilder::tiled(&overlapping, [1, 4]), ["span", "[4, 1]"]);
    broken(&x, TensorMapBuilder::tiled(&x.slice(0, 0..0).unwrap(), [1, 1, 1, 4]), ["empty", "[0, 300"]);
    if !s.device().has_tma() {
        broken(&x, tiled([1, 1, 1, 4]), [&s.device().name, "has none"]);
    }
}

#[test]
fn a_map_that_makes_no_sense_is_refused() {
    let x = SESSIONS[0].empty([2, 5, 4], DType::F32).unwrap();
    let maps = [
        (TensorMapBuilder::tiled(&x, [4, 4]), "a side for each dimension"),
        (TensorMapBuilder::tiled(&x, [1, 0, 4]), "empty"),
        (TensorMapBuilder::tiled(&x, [usize::MAX; 3]), "past the limit"),
        (TensorMapBuilder::matrices(&x.reshape([40]).unwrap(), [4, 4]), "two dimensions"),
        (TensorMapBuilder::im2col(&x, [Slide::new(1); 2], [4, 4]), "1 slides"),
        (TensorMapBuilder::im2col(&x, [Slide::new(6)], [4, 4]), "no position"),
        (
            TensorMapBuilder::im2col(&x, [Slide { padding: usize::MAX, ..Slide::new(1) }], [4, 4]),
            "past the limit",
        ),
    ];
    for (map, words) in maps {
        let message = refusal(&x, map).to_string();
        assert!(message.contains(words), "{message}");
    }
}

/// One load from `x` or one store, at `at`, with a result of `shape`.
pub struct Probe {
    pub x: Tensor,
    pub job: Job,
    pub shape: Vec<usize>,
    pub at: Vec<i32>,
}

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Job {
    /// The result is the box.
    Load { map: TensorMapBuilder, memory_order: bool },
    /// The result is the box, while the one at the origin is on its way, and then the first row of that one.
    Overlap { map: TensorMapBuilder },
    /// A box of 0, -1, ... goes into the result.
    Store { sides: Vec<usize> },
}

impl Op for Probe {
    const NAME: &str = "probe";
    type Problem = Output;
    type Variant = Tiling;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Output> {
        Output::new(self.shape.clone(), self.x.dtype())
    }

    fn output(output: &Output) -> Output {
        output.clone()
    }

    fn plans(_: &Output, device: &Device) -> Vec<Plan<Tiling>> {
        Tiling::plans(1, device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        _: &Output,
        &Tiling(team): &Tiling,
        out: &Tensor,
    ) -> Result<()> {
        let (at, elem) = (self.at.iter().copied().collect(), launch.elem(out)?);
        match &self.job {
            Job::Load { map, memory_order } => {
                let (map, out) = (map.build(launch)?, launch.rows_mut_of(out, 1)?);
                launch!(launch, load_kernel::launch, map, out, at, *memory_order, team, elem)
            }
            Job::Overlap { map } => {
                let (map, out) = (map.build(launch)?, launch.rows_mut_of(out, 1)?);
                launch!(launch, overlap_kernel::launch, map, out, at, team, elem)
            }
            Job::Store { sides } => {
                let map = TensorMapBuilder::tiled(out, sides.clone()).build_mut(launch)?;
                launch!(launch, store_kernel::launch, map, at, team, elem)
            }
        }
        Ok(())
    }

    fn cost(output: &Output) -> Cost {
        Cost { flops: 0, bytes: output.bytes() }
    }

    fn reference(&self, _: &Output) -> Result<Vec<f64>> {
        Err(Error::Argument { op: Self::NAME, reason: "each test has its own reference".into() })
    }
}

#[cube(launch, address_type = "dynamic")]
fn load_kernel<E: Numeric>(
    map: &TileMap<E>,
    out: &mut ViewMut<E>,
    at: Sequence<i32>,
    #[comptime] memory_order: bool,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let mut tile = Tile::<E>::new(map, team);
    tile.load(map, at);
    let own = team::columns::<Const<1>>(out.len, team);
    for index in range_stepped(own.start, own.end, own.step) {
        let value = if comptime!(memory_order) {
            tile.contents()[index]
        } else {
            tile.get::<E>(index / tile.cols(), index % tile.cols())
        };
        out.set::<E>(out.start(0usize), index, value);
    }
}

#[cube(launch, address_type = "dynamic")]
fn overlap_kernel<E: Numeric>(
    map: &TileMap<E>,
    out: &mut ViewMut<E>,
    at: Sequence<i32>,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let (mut tile, mut origin) = (Tile::<E>::double(map, team), Sequence::<i32>::new());
    origin.push(0i32.runtime());
    origin.push(0i32.runtime());
    let (own, cols) = (team::columns::<Const<1>>(out.len, team), tile.cols());
    tile.load(map, at);
    tile.fetch(map, origin);
    for index in range_stepped(own.start, own.end, own.step) {
        out.set::<E>(out.start(0usize), index, tile.get::<E>(index / cols, index % cols));
    }
    tile.land();
    team::sync(team);
    tile.clear_from(1usize);
    for index in range_stepped(own.start, own.end, own.step) {
        out.set::<E>(out.start(1usize), index, tile.get::<E>(index / cols, index % cols));
    }
}

#[cube(launch, address_type = "dynamic")]
fn store_kernel<E: Numeric>(
    map: &mut TileMapMut<E>,
    at: Sequence<i32>,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let mut tile = Tile::<E>::new(&*map, team);
    let (rows, cols) = (tile.rows(), tile.cols());
    let own = team::columns::<Const<1>>(comptime!(rows * cols).runtime(), team);
    for index in range_stepped(own.start, own.end, own.step) {
        tile.set::<f32>(index / cols, index % cols, -f32::cast_from(index));
    }
    tile.store(map, at);
}
