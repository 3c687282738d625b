//! Looking bytes up in a table of sixteen, four to a word.

#![allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]

use cubecl::{intrinsic, prelude::*};

use crate::{
    cpu::{shuffle_bytes, shuffles_bytes},
    cuda::{capability, expression},
};

const ONES: u32 = 0x0101_0101;

/// For each byte of `indices`, which is below 16, the entry of that number in `table`.
#[cube]
pub fn look_up<N: Size>(#[comptime] table: [u8; 16], indices: Vector<u32, N>) -> Vector<u32, N> {
    let words = comptime!(std::array::from_fn::<_, 4, _>(|at| u32::from_le_bytes(table.as_chunks().0[at])));
    let (shuffles, permutes) = (shuffles_bytes::<N>(), is_cuda());
    if comptime!(shuffles) {
        shuffle_bytes::<N>(words, indices)
    } else if comptime!(permutes) {
        let mut entries = indices;
        #[unroll]
        for lane in 0..N::value() {
            // `prmt` takes its four selectors as nibbles, and chooses among eight bytes.
            let own = indices.extract(lane);
            let nibbles = permute(own | (own >> 4), 0u32, 0x20u32);
            let low = permute(comptime!(words[0]), comptime!(words[1]), nibbles & 0x7777);
            let high = permute(comptime!(words[2]), comptime!(words[3]), nibbles & 0x7777);
            entries.insert(lane, permute(low, high, ((nibbles >> 1) & 0x4444) | 0x3210));
        }
        entries
    } else {
        // Each bit of the indices halves the candidates.
        let mut candidates = Sequence::<Vector<u32, N>>::new();
        #[unroll]
        for at in 0..16usize {
            candidates.push(Vector::new(comptime!(u32::from(table[at]) * ONES).runtime()));
        }
        #[unroll]
        for pair in 0..15usize {
            let bit = comptime!((16 - pair as u32 - 1).leading_zeros() - 28);
            let mask = ((indices >> Vector::new(bit)) & Vector::new(ONES)) * Vector::new(0xffu32);
            let (even, odd) = (candidates[comptime!(2 * pair)], candidates[comptime!(2 * pair + 1)]);
            candidates.push(even ^ (mask & (even ^ odd)));
        }
        candidates[30usize]
    }
}

#[cube]
fn is_cuda() -> comptime_type!(bool) {
    intrinsic!(|scope| capability(scope).is_some())
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn permute(low: u32, high: u32, selectors: u32) -> u32 {
    intrinsic!(|scope| {
        let operands = [low, high, selectors].map(|operand| operand.read_value(scope));
        expression::<u32>(scope, "__byte_perm($0, $1, $2)", operands.into())
    })
}
