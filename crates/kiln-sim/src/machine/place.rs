//! A thread's place in its grid, and the special registers that tell it.

use super::LANES;
use crate::ptx::Preset;

pub(crate) struct Place {
    /// The thread's number in its block.
    pub thread: u32,
    pub block_dim: [u32; 3],
    pub block: [u32; 3],
    pub grid: [u32; 3],
    pub cluster_dim: [u32; 3],
    /// The block's number in its cluster.
    pub rank: u32,
}

/// The coordinates of item number `index` of a box, of which x varies fastest.
pub(super) fn unflatten(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

pub(crate) fn special_register(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
    let read: fn(&Place, usize) -> u32 = match name {
        "%tid" => |place, axis| unflatten(place.thread.into(), place.block_dim)[axis],
        "%ntid" => |place, axis| place.block_dim[axis],
        "%ctaid" => |place, axis| place.block[axis],
        "%nctaid" => |place, axis| place.grid[axis],
        "%clusterid" => |place, axis| place.block[axis] / place.cluster_dim[axis],
        "%nclusterid" => |place, axis| place.grid[axis] / place.cluster_dim[axis],
        "%cluster_ctaid" => |place, axis| place.block[axis] % place.cluster_dim[axis],
        "%cluster_nctaid" => |place, axis| place.cluster_dim[axis],
        "%cluster_ctarank" => |place, _| place.rank,
        "%cluster_nctarank" => |place, _| place.cluster_dim.iter().product(),
        "%laneid" => |place, _| place.thread % LANES as u32,
        "%lanemask_lt" => |place, _| (1 << (place.thread % LANES as u32)) - 1,
        "WARP_SZ" => |_, _| LANES as u32,
        _ => return None,
    };
    Some(Preset::Special(read, ["x", "y", "z"].iter().position(|&known| known == axis)?))
}
