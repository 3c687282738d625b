//! Boxes by TMA, and the barriers that count their bytes. Addresses are those of shared memory.

use cubecl::{intrinsic, prelude::*, seq};
use kiln_launch::tensor_map::{Route, RouteExpand, TileMap};

use super::place::{corner, described, pixel};
use crate::cuda::{asm, instruction, ptx, statement, words};

/// The longest that a unit waits at a barrier before it ends the kernel with an error, in nanoseconds.
const TIMEOUT_NS: u64 = 10_000_000_000;

/// Makes a barrier whose phases each take `arrivals`. The cube must sync before it is used.
#[cube]
pub fn init_barrier(barrier: u32, arrivals: u32) {
    ptx(comptime!("mbarrier.init.shared::cta.b64 [%0], %1;".to_string()), seq![barrier, arrivals]);
    instruction("fence.mbarrier_init.release.cluster;");
    show_to_tma();
}

/// Orders this unit's uses of shared memory before those of TMA.
#[cube]
pub fn show_to_tma() {
    instruction("fence.proxy.async.shared::cta;");
}

/// Arrives at `barrier`, and makes it wait for `bytes` too.
#[cube]
pub fn expect(barrier: u32, #[comptime] bytes: usize) {
    ptx(comptime!(format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {bytes};")), seq![barrier]);
}

/// Waits until `barrier` has finished a phase of this parity. It never hangs: after ten seconds the kernel
/// traps, which CUDA reports as an error.
#[cube]
pub fn wait_for(barrier: u32, parity: u32) {
    let text = comptime! {
        let attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;";
        format!(
            ".reg .pred p; .reg .u64 start, now; {attempt} mov.u64 start, %%globaltimer; AGAIN: {attempt} \
             mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.s64 p, now, {TIMEOUT_NS}; \
             @p bra AGAIN; trap; DONE:"
        )
    };
    ptx(text, seq![barrier, parity]);
}

/// One unit starts to load the box at `at` to the address `to`, and its bytes count towards `barrier`. If
/// `cubes` is above 1, that happens in each of the first so many of the cluster.
#[cube]
pub fn tma_load<E: Numeric>(
    map: &TileMap<E>,
    at: &Sequence<i32>,
    to: u32,
    barrier: u32,
    #[comptime] cubes: usize,
) {
    let rank = comptime!(map.form.rank);
    let text = comptime!(load_text(rank, map.form.window.is_some(), cubes));
    let mut operands = seq![to, barrier];
    #[comptime]
    match &map.route {
        Route::Tiled(from) => {
            push_innermost_first(&mut operands, &described::<E>(map, &corner(at, comptime!(map.form))));
            with_map::<E, Tiled>(text, from, operands);
        }
        Route::Im2col(from) => {
            let first = pixel::<E>(map, at, 0usize);
            push_innermost_first(&mut operands, &first.base);
            #[unroll]
            for back in 0..comptime!(rank - 2) {
                operands.push(first.offsets[comptime!(rank - 3 - back)]);
            }
            with_map::<E, Im2col>(text, from, operands);
        }
        Route::Copy(_memory) => panic!("this map's boxes do not travel by TMA"),
    }
}

/// One unit starts to store from the address `from` to the box at `at`, in its open group.
#[cube]
pub fn tma_store<E: Numeric>(map: &TileMap<E>, at: &Sequence<i32>, from: u32) {
    let rank = comptime!(map.form.rank);
    let mut operands = seq![from];
    push_innermost_first(&mut operands, &described::<E>(map, &corner(at, comptime!(map.form))));
    let text = comptime!(format!(
        "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {}], [%1];",
        list("%", 2..2 + rank)
    ));
    #[comptime]
    match &map.route {
        Route::Tiled(to) => with_map::<E, Tiled>(text, to, operands),
        _ => panic!("this map's boxes are not stored by TMA"),
    }
}

fn list(prefix: &str, numbers: std::ops::Range<usize>) -> String {
    format!("{{{}}}", numbers.map(|number| format!("{prefix}{number}")).collect::<Vec<_>>().join(", "))
}

/// The operands are the map, the box's address, the barrier, the coordinate and a tap's offsets.
fn load_text(rank: usize, im2col: bool, cubes: usize) -> String {
    let (mut before, mut after) = (String::new(), String::new());
    if im2col {
        before += ".reg .u16 tap<3>; ";
        (0..rank - 2).for_each(|dim| before += &format!("cvt.u16.u32 tap{dim}, %{}; ", 3 + rank + dim));
        after += &format!(", {}", list("tap", 0..rank - 2));
    }
    if cubes > 1 {
        before += &format!(".reg .b16 mask; mov.b16 mask, {}; ", (1 << cubes) - 1);
        after += ", mask";
    }
    let (mode, multicast) =
        (if im2col { ".im2col" } else { "" }, if cubes > 1 { ".multicast::cluster" } else { "" });
    format!(
        "{before}cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes{multicast} \
         [%1], [%0, {}], [%2]{after};",
        list("%", 3..3 + rank)
    )
}

#[cube]
fn push_innermost_first(operands: &mut Sequence<u32>, coordinate: &Sequence<i32>) {
    let rank = coordinate.len();
    #[unroll]
    for back in 0..rank {
        operands.push(coordinate[comptime!(rank - 1 - back)] as u32);
    }
}

/// Runs the PTX `text`, in which `%0` is the address of `map` and the rest are `operands`.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn with_map<E: Numeric, K: TensorMapKind>(
    #[comptime] text: String,
    map: &TensorMap<E, K>,
    operands: Sequence<u32>,
) {
    intrinsic!(|scope| {
        let read = [vec![r#""l"(&$0)"#.to_string()], words(1..1 + operands.len())].concat();
        let values = operands.iter_cloned().map(|operand| operand.read_value(scope));
        statement(scope, asm(&text, &[], &read), [map.value(scope)].into_iter().chain(values).collect())
    })
}
