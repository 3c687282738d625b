//! Boxes by an ordinary copy. A box is cut into vectors of up to 16 bytes, and neighbouring units take
//! neighbouring vectors.

#![allow(
    clippy::needless_range_loop,
    clippy::collapsible_if,
    reason = "`#[cube]` takes neither iterators nor let chains"
)]

use cubecl::{intrinsic, prelude::*};
use kiln_launch::tensor_map::{Form, Route, RouteExpand, Strided, TileMap, TileMapMut};

use super::place::{described, is_inside, line_start, moved, swizzled};
use crate::{
    spread::Span,
    team::{self, Team, cube_units},
};

/// Where a vector of a box lies in the tensor.
#[derive(CubeType)]
struct Spot {
    row: usize,
    col: usize,
    inside: bool,
}

#[cube]
fn spot<E: Numeric>(map: &TileMap<E>, memory: &Strided<E>, at: &Sequence<i32>, vector: usize) -> Spot {
    let form = comptime!(map.form);
    let (last, in_line) = comptime!((form.rank - 1, form.width / form.lanes));
    let start = line_start::<E>(map, at, vector / in_line);
    let col = moved(start[last], vector % in_line * comptime!(form.lanes));
    let steps = described::<E>(map, &start);
    let mut row = memory.row.start(0usize);
    let mut inside = is_inside(col, map.shape[last]);
    #[unroll]
    for dim in 0..last {
        row += steps[dim] as usize * memory.strides[dim];
        inside = inside && is_inside(start[dim], map.shape[dim]);
    }
    Spot { row, col: col as usize, inside }
}

/// Vector number `vector` of the box at `at`.
#[cube]
fn read<E: Numeric, N: Size>(map: &TileMap<E>, at: &Sequence<i32>, vector: usize) -> Vector<E, N> {
    let mut value = Vector::<E, N>::new(E::from_int(0));
    #[comptime]
    if let Route::Copy(memory) = &map.route {
        let spot = spot::<E>(map, memory, at, vector);
        if spot.inside {
            value = memory.row.load_or::<E, N>(spot.row, spot.col, E::from_int(0));
        }
    }
    value
}

/// Where vector number `vector` starts in a tile. It is a product, so that compilers see its alignment.
#[cube]
fn offset(vector: usize, #[comptime] form: Form) -> usize {
    let (in_line, pitch) = comptime!((form.width / form.lanes, form.pitch / form.lanes));
    let plain = vector / in_line * pitch + vector % in_line;
    swizzled(plain, comptime!(form.swizzle), comptime!(form.size * form.lanes)) * comptime!(form.lanes)
}

#[cube]
fn put<E: Numeric, N: Size>(to: &mut [E], vector: usize, value: Vector<E, N>, #[comptime] form: Form) {
    let offset = offset(vector, form);
    #[unroll]
    for lane in 0..N::value() {
        // SAFETY: `to` holds a box of this form, and `vector` is one of its vectors.
        unsafe { *to.get_unchecked_mut(offset + lane) = value.extract(lane) };
    }
}

/// The number of vectors in a box.
pub fn vectors(form: Form) -> usize {
    form.lines * form.width / form.lanes
}

/// Copies the box at `at` into `to`.
#[cube]
pub fn copy_in<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, to: &mut [E], #[comptime] team: Team) {
    let form = comptime!(map.form);
    let size!(N) = comptime!(form.lanes);
    let own = team::columns::<Const<1>>(comptime!(vectors(form)).runtime(), team);
    for vector in range_stepped(own.start, own.end, own.step) {
        put::<E, N>(to, vector, read::<E, N>(map, at, vector), form);
    }
}

/// Copies the vectors `own` of `from` to the box at `at`.
#[cube]
pub fn copy_out<E: Numeric>(map: &mut TileMapMut<E>, at: &Sequence<i32>, from: &[E], own: Span) {
    let form = comptime!(map.form);
    let size!(N) = comptime!(form.lanes);
    for vector in range_stepped(own.start, own.end, own.step) {
        let mut value = Vector::<E, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            // SAFETY: `from` holds a box of this form, and `vector` is one of its vectors.
            value.insert(lane, unsafe { *from.get_unchecked(offset(vector, form) + lane) });
        }
        let mut row = 0usize;
        let mut col = 0usize;
        let mut inside = false;
        #[comptime]
        if let Route::Copy(memory) = &map.route {
            let spot = spot::<E>(&*map, memory, at, vector);
            row = spot.row;
            col = spot.col;
            inside = spot.inside;
        }
        #[comptime]
        if let ComptimeOption::Some(memory) = &mut map.row {
            if inside {
                memory.store::<E, N>(row, col, value);
            }
        }
    }
}

/// Registers for a unit's part of a box. They hold vectors, whatever their type says.
#[cube]
pub fn staging<E: Numeric>(#[comptime] form: Form, #[comptime] team: Team) -> Box<[E]> {
    let size!(N) = comptime!(form.lanes);
    let units = cube_units();
    let used = comptime!(team == Team::Cube && !form.hardware);
    disguise::<E, N>(Array::new(comptime!(if used { vectors(form).div_ceil(units) } else { 1 })))
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
fn disguise<E: Numeric, N: Size>(vectors: Array<Vector<E, N>>) -> Box<[E]> {
    intrinsic!(|_| vectors.expand.into())
}

/// Reads this unit's part of the box at `at`. Nothing waits for the reads until [`unstage`].
#[cube]
pub fn stage<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, staged: &mut [E]) {
    let form = comptime!(map.form);
    let size!(N) = comptime!(form.lanes);
    // SAFETY: `staging` declared these vectors.
    let staged = unsafe { staged.downcast_mut_unchecked::<Vector<E, N>>() };
    let units = cube_units();
    #[unroll]
    for round in 0..comptime!(vectors(form).div_ceil(units)) {
        // Past the last vector, a unit reads what it will not use.
        staged[round] = read::<E, N>(map, at, round * units + UNIT_POS as usize);
    }
}

/// Writes this unit's part of a box into `to`.
#[cube]
pub fn unstage<E: Numeric>(staged: &[E], to: &mut [E], #[comptime] form: Form) {
    let size!(N) = comptime!(form.lanes);
    // SAFETY: `staging` declared these vectors.
    let staged = unsafe { staged.downcast_unchecked::<Vector<E, N>>() };
    let (units, count) = (cube_units(), comptime!(vectors(form)));
    #[unroll]
    for round in 0..comptime!(count.div_ceil(units)) {
        let vector = round * units + UNIT_POS as usize;
        let whole = comptime!((round + 1) * units <= count);
        if vector < count || whole {
            put::<E, N>(to, vector, staged[round], form);
        }
    }
}
