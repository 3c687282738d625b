//! Boxes by TMA. One unit calls these.

use cubecl::prelude::{barrier::Barrier, *};
use kiln_launch::tensor_map::{Route, RouteExpand, TileMap};

use super::place::{corner, described, pixel};

/// Starts to load the box at `at` into `to`. Its bytes count towards `barrier`.
#[cube]
pub fn tma_load<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, barrier: &Barrier, to: &mut [E]) {
    let rank = comptime!(map.form.rank);
    #[comptime]
    match &map.route {
        Route::Tiled(from) => {
            let c = described::<E>(map, &corner(at, comptime!(map.form)));
            if comptime!(rank == 1) {
                barrier.tma_load_1d(from, to, c[0]);
            } else if comptime!(rank == 2) {
                barrier.tma_load_2d(from, to, c[0], c[1]);
            } else if comptime!(rank == 3) {
                barrier.tma_load_3d(from, to, c[0], c[1], c[2]);
            } else if comptime!(rank == 4) {
                barrier.tma_load_4d(from, to, c[0], c[1], c[2], c[3]);
            } else {
                barrier.tma_load_5d(from, to, c[0], c[1], c[2], c[3], c[4]);
            }
        }
        Route::Im2col(from) => {
            let first = pixel::<E>(map, at, 0usize);
            let (c, o) = (first.base, first.offsets);
            if comptime!(rank == 3) {
                barrier.tma_load_im2col_3d(from, to, c[0], c[1], c[2], o[0] as u16);
            } else if comptime!(rank == 4) {
                barrier.tma_load_im2col_4d(from, to, c[0], c[1], c[2], c[3], o[0] as u16, o[1] as u16);
            } else {
                let (depth, height, width) = (o[0] as u16, o[1] as u16, o[2] as u16);
                barrier.tma_load_im2col_5d(from, to, c[0], c[1], c[2], c[3], c[4], depth, height, width);
            }
        }
        Route::Copy(_memory) => panic!("this map's boxes do not travel by TMA"),
    }
}

/// Starts to store `from` to the box at `at`, in the unit's open group.
#[cube]
pub fn tma_store<E: Numeric>(map: &mut TileMap<E>, at: &Sequence<i32>, from: &[E]) {
    let rank = comptime!(map.form.rank);
    let c = described::<E>(&*map, &corner(at, comptime!(map.form)));
    #[comptime]
    match &mut map.route {
        Route::Tiled(to) => {
            if comptime!(rank == 1) {
                tma_store_1d(from, to, c[0]);
            } else if comptime!(rank == 2) {
                tma_store_2d(from, to, c[0], c[1]);
            } else if comptime!(rank == 3) {
                tma_store_3d(from, to, c[0], c[1], c[2]);
            } else if comptime!(rank == 4) {
                tma_store_4d(from, to, c[0], c[1], c[2], c[3]);
            } else {
                tma_store_5d(from, to, c[0], c[1], c[2], c[3], c[4]);
            }
        }
        _ => panic!("this map's boxes are not stored by TMA"),
    }
}
