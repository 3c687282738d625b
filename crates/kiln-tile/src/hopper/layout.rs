//! The arithmetic of `wgmma`: its matrix descriptors, and where its accumulators lie in registers.
//!
//! The rules are those of the PTX ISA, under "Asynchronous Warpgroup Level Matrix Instructions".

use cubecl::prelude::*;

use super::SIDE;

/// The bytes in a box.
pub const BOX_BYTES: u32 = (SIDE * SIDE * 2) as u32;

/// K of one instruction.
pub const STEP: usize = 16;

/// The upper half of every descriptor: 1024 bytes between groups of eight lines, and the 128-byte swizzle.
pub const UPPER: u32 = (1024 >> 4) | (1 << 30);

/// Which way the lines of an operand's boxes run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Major {
    /// Along K of the product.
    Depth,
    /// Along its rows or its columns.
    Across,
}

/// The lower half of the descriptor of step number `step` through the boxes from `address` on, which
/// lie side by side across the product.
#[cube]
pub fn descriptor(address: u32, #[comptime] step: usize, #[comptime] major: Major) -> u32 {
    let line_bytes = comptime!(if major == Major::Depth { 2 } else { 2 * SIDE });
    let leading = comptime!(if major == Major::Depth { 16 } else { BOX_BYTES });
    ((address & 0x3_ffff) >> 4) + comptime!(((step * STEP * line_bytes) as u32 >> 4) | (leading >> 4 << 16))
}

/// The row of sum number `index` of a consumer's unit number `unit`.
#[cube]
pub fn sum_row(unit: usize, index: usize) -> usize {
    unit / 32 * 16 + unit % 32 / 4 + index / 2 % 2 * 8
}

/// Its column.
#[cube]
pub fn sum_col(unit: usize, index: usize) -> usize {
    index / 4 * 8 + unit % 4 * 2 + index % 2
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use kiln_launch::tensor_map::{Form, Swizzle};

    use super::*;
    use crate::{hopper::GROUP, tile::position};

    /// Address in bits 0 to 13, leading offset in 16 to 29, stride offset in 32 to 45, all in units of 16
    /// bytes; base offset 0 in 49 to 51; and mode 1, the 128-byte swizzle, in 62 and 63.
    #[test]
    fn descriptors_have_their_fields_where_the_isa_puts_them() {
        let whole = |lower: u32| u64::from(UPPER) << 32 | u64::from(lower);
        assert_eq!(whole(descriptor(0x400, 0, Major::Depth)), 0x4000_0040_0001_0040);
        assert_eq!(whole(descriptor(0x400, 3, Major::Depth)), 0x4000_0040_0001_0046);
        assert_eq!(whole(descriptor(0x3_6000, 1, Major::Across)), 0x4000_0040_0200_3680);
        // In a cluster, the upper bits of an address name the cube.
        assert_eq!(descriptor(0x100_0400, 0, Major::Depth), descriptor(0x400, 0, Major::Depth));
    }

    #[test]
    fn a_swizzled_or_padded_column_has_no_bank_conflict() {
        let mut swizzled = Form::padded(SIDE, SIDE, 2);
        (swizzled.pitch, swizzled.swizzle) = (SIDE, Swizzle::B128);
        let padded =
            [(32, 2), (64, 2), (128, 2), (16, 4), (32, 1)].map(|(width, size)| Form::padded(8, width, size));
        for form in padded.into_iter().chain([swizzled]) {
            // Tensor cores read 16 bytes from each of eight lines at once.
            for col in (0..form.width).step_by(16 / form.size) {
                let banks: HashSet<_> =
                    (0..8).map(|line| position(line, col, form) * form.size / 16 % 8).collect();
                assert_eq!(banks.len(), 8, "{form:?}");
            }
        }
    }

    #[test]
    fn sums_lie_in_registers_as_the_isa_draws_them() {
        let place = |unit, index| (sum_row(unit, index), sum_col(unit, index));
        assert_eq!([0, 1, 2, 3, 4].map(|index| place(0, index)), [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8)]);
        assert_eq!(
            [1, 3, 4, 31, 32, 127].map(|unit| place(unit, 0)),
            [(0, 2), (0, 6), (1, 0), (7, 6), (16, 0), (55, 6)]
        );
        let all: HashSet<_> =
            (0..GROUP).flat_map(|unit| (0..128).map(move |index| place(unit, index))).collect();
        assert!(all.len() == 64 * 256 && all.iter().all(|&(row, col)| row < 64 && col < 256));
    }
}
