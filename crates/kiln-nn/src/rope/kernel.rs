//! The kernel of a rotary position embedding.

use cubecl::prelude::*;
use kiln_launch::{IndexFault, View, ViewMut};
use kiln_tile::{
    elementwise::{piece, pieces},
    spread::Spread,
};

/// What `places` holds for a token, if they are given.
#[cube]
fn place<I: Numeric>(
    places: &ComptimeOption<View<I>>,
    fault: &mut ComptimeOption<IndexFault>,
    sequence: usize,
    token: usize,
    otherwise: usize,
) -> usize {
    let mut result = otherwise;
    #[comptime]
    if let ComptimeOption::Some(places) = places {
        #[comptime]
        if let ComptimeOption::Some(fault) = fault {
            result = fault
                .checked::<I>(places.get::<I>(places.start(sequence), token), sequence * places.len + token);
        }
    }
    result
}

/// Elementwise over the first features of the pairs; each lane also rotates its partner.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn rope_kernel<E: Numeric, T: Numeric, I: Numeric, N: Size>(
    x: &View<E>,
    cos: &View<T>,
    sin: &View<T>,
    positions: &ComptimeOption<View<I>>,
    slots: &ComptimeOption<View<I>>,
    out: &mut ViewMut<E>,
    bad_position: &mut ComptimeOption<IndexFault>,
    bad_slot: &mut ComptimeOption<IndexFault>,
    rows: usize,
    length: usize,
    heads: usize,
    turned_heads: usize,
    capacity: ComptimeOption<usize>,
    x_partner: usize,
    out_partner: usize,
    direction: f32,
    #[comptime] spread: Spread,
    #[define(E, T, I)] _elems: [ElemType; 3],
) {
    let items = pieces::<N>(rows, x.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, x.len, spread);
        let (sequence, token) = (piece.row / (heads * length), piece.row % length);
        let position = place::<I>(positions, bad_position, sequence, token, token);
        let slot = place::<I>(slots, bad_slot, sequence, token, position);
        let (cos_row, sin_row) = (cos.start(position), sin.start(position));
        let mut out_row = piece.row;
        #[comptime]
        if let ComptimeOption::Some(capacity) = capacity {
            out_row = piece.row / length * capacity + slot;
        }
        let (from, to) = (x.start(piece.row), out.start(out_row));
        let rotates = piece.row / length % heads < turned_heads;
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let (a, b) = (x.load::<N>(from, col), x.load::<N>(from + x_partner, col));
            let (cos, sin) =
                (cos.load::<N>(cos_row, col), sin.load::<N>(sin_row, col) * Vector::new(direction));
            out.store::<f32, N>(to, col, select(rotates, a * cos - b * sin, a));
            out.store::<f32, N>(to + out_partner, col, select(rotates, b * cos + a * sin, b));
        }
    }
}
