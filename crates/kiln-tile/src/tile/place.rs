//! Where a box's elements lie, in the tensor and in a tile. TMA and the copy both go by this.

use cubecl::prelude::*;
use kiln_launch::tensor_map::{Form, Slide, Swizzle, TileMap};

/// The position in a tile of the element at `row` and `col` of a box.
#[cube]
pub fn position(row: usize, col: usize, #[comptime] form: Form) -> usize {
    let plain = if comptime!(form.transposed) { col * form.pitch + row } else { row * form.pitch + col };
    swizzled(plain, comptime!(form.swizzle), comptime!(form.size))
}

/// Where a swizzle moves element number `plain`, of `size` bytes: the bits of its byte address from
/// bit 7 up flip those from bit 4 up.
#[cube]
pub fn swizzled(plain: usize, #[comptime] swizzle: Swizzle, #[comptime] size: usize) -> usize {
    plain ^ ((plain >> 3) & comptime!((swizzle.span() - 16) / size))
}

/// The coordinate of a box's first element in the tensor's memory order, rounded.
#[cube]
pub fn corner(at: &Sequence<i32>, #[comptime] form: Form) -> Sequence<i32> {
    let rank = at.len();
    comptime!(assert!(rank == form.rank, "a coordinate has one number for each dimension of its map"));
    let mut corner = Sequence::<i32>::new();
    #[unroll]
    for dim in 0..rank {
        let given = comptime!(if form.transposed && dim + 2 >= rank { 2 * rank - 3 - dim } else { dim });
        corner.push(at[given] & comptime!(-(form.grains[dim] as i32)));
    }
    corner
}

/// An element's coordinate as TMA takes it: in the descriptor's order, and along a broadcast dimension 0
/// or out of range.
#[cube]
pub fn described<E: Numeric>(map: &TileMap<E>, element: &Sequence<i32>) -> Sequence<i32> {
    let mut described = Sequence::<i32>::new();
    #[unroll]
    for place in 0..comptime!(map.form.rank) {
        let dim = comptime!(map.form.order[place]);
        if comptime!(map.form.repeated[dim]) {
            described.push(i32::cast_from(!is_inside(element[dim], map.shape[dim])));
        } else {
            described.push(element[dim]);
        }
    }
    described
}

#[cube]
pub fn is_inside(coordinate: i32, len: usize) -> bool {
    (coordinate as u32) < len as u32
}

#[cube]
pub fn starts_inside(at: &Sequence<i32>) -> bool {
    let mut signs = 0i32;
    #[unroll]
    for dim in 0..at.len() {
        signs |= at[dim];
    }
    signs >= 0
}

/// A pixel of an im2col box, as TMA takes it.
#[derive(CubeType)]
pub struct Pixel {
    /// The coordinate of the window's first tap.
    pub base: Sequence<i32>,
    /// How far from there the box's tap lies, along each spatial dimension.
    pub offsets: Sequence<u32>,
}

/// Pixel number `line` of the box at `at`.
#[cube]
pub fn pixel<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, line: usize) -> Pixel {
    let given = at.len();
    comptime!(assert!(given == 3, "an im2col coordinate is (pixel, tap, channel)"));
    let form = comptime!(map.form);
    let mut window =
        window_at(&map.shape, max(at[0], 0i32) as u32 + line as u32, at[1] as u32, at[0] >= 0, form);
    window.base.push(at[2] & comptime!(-(form.grains[form.rank - 1] as i32)));
    window
}

/// [`Pixel`], with no channel.
#[cube]
fn window_at(shape: &Sequence<usize>, pixel: u32, tap: u32, exists: bool, #[comptime] form: Form) -> Pixel {
    let (mut base, mut offsets) = (Sequence::<i32>::new(), Sequence::<u32>::new());
    let mut position = pixel;
    let mut tap = tap;
    #[unroll]
    for back in 0..comptime!(form.rank - 2) {
        let dim = comptime!(form.rank - 2 - back);
        let slide = comptime!(form.window.map_or(Slide::new(1), |window| window[dim - 1]));
        let (stride, taps) = comptime!((slide.stride as u32, slide.taps as u32));
        let padded = shape[dim] as u32 + comptime!(2 * slide.padding as u32);
        let positions = (padded - comptime!(slide.reach() as u32)).div_ceil(stride);
        base.push((position % positions * stride) as i32 - comptime!(slide.padding as i32));
        offsets.push(tap % taps * comptime!(slide.dilation as u32));
        position /= positions;
        tap /= taps;
    }
    // A box that does not exist is sent past the last image.
    let image = select(exists && tap == 0, position, shape[0] as u32);
    base.push(image as i32);
    Pixel { base: base.reversed(), offsets: offsets.reversed() }
}

/// The image and the place that `tap` of window number `pixel` meets, in an im2col map of `shape`. Where there is no such
/// element, one of the numbers is past its dimension.
#[cube]
pub fn pixel_of(shape: &Sequence<usize>, pixel: u32, tap: u32, #[comptime] form: Form) -> Sequence<u32> {
    let window = window_at(shape, pixel, tap, true, form);
    let (base, offsets) = (&window.base, &window.offsets);
    let mut met = Sequence::<u32>::new();
    met.push(base[0usize] as u32);
    #[unroll]
    for dim in 0..offsets.len() {
        met.push(base[comptime!(dim + 1)] as u32 + offsets[dim]);
    }
    met
}

/// The coordinate in the tensor of the first element in `line` of the box at `at`.
#[cube]
pub fn line_start<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, line: usize) -> Sequence<i32> {
    let form = comptime!(map.form);
    let mut start = Sequence::<i32>::new();
    if comptime!(form.window.is_some()) {
        let pixel = pixel::<E>(map, at, line);
        #[unroll]
        for dim in 0..comptime!(form.rank) {
            if comptime!(dim == 0 || dim == form.rank - 1) {
                start.push(pixel.base[dim]);
            } else {
                start.push(moved(pixel.base[dim], pixel.offsets[comptime!(dim - 1)] as usize));
            }
        }
    } else {
        let corner = corner(at, form);
        #[unroll]
        for dim in 0..comptime!(form.rank - 1) {
            let inner = comptime!(form.sides[dim + 1..form.rank - 1].iter().product::<usize>());
            start.push(moved(corner[dim], line / inner % comptime!(form.sides[dim])));
        }
        start.push(corner[comptime!(form.rank - 1)]);
    }
    start
}

/// `coordinate + by`. Past 2^31 it wraps to a negative number, which is out of range too.
#[cube]
pub fn moved(coordinate: i32, by: usize) -> i32 {
    (coordinate as u32 + by as u32) as i32
}
