//! Kernels that are written in PTX: the instructions that kiln's own do not use, and each class of fault.

use half::f16;
use kiln_sim::{Fault, FaultKind, Gpu, Kernel, Launch, Memory, Traffic};

/// Runs `body` in `blocks` blocks of `threads`, on a buffer that holds `words`, and gives them afterwards.
///
/// `%t` is the thread's number, `%g` the buffer, `%s` the shared memory, and `%own` and `%mine` its word of each.
fn run(body: &str, grid: [u32; 2], words: &[u32], seed: u64) -> Result<Vec<u32>, Fault> {
    run_counting(body, grid, words, seed, None)
}

fn run_counting(
    body: &str,
    [blocks, threads]: [u32; 2],
    words: &[u32],
    seed: u64,
    traffic: Option<&mut Traffic>,
) -> Result<Vec<u32>, Fault> {
    let kernel = Kernel::parse(&format!(
        ".version 9.0\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 tile[];\n\
         .visible .entry test(.param .u64 buffer) {{\n\
         .reg .b32 %r<64>, %t, %s, %mine; .reg .b64 %rd<8>, %g, %own; .reg .pred %p<4>;\n\
         mov.u32 %t, %tid.x; ld.param.u64 %g, [buffer]; mov.u32 %s, tile;\n\
         mad.wide.u32 %own, %t, 4, %g; mad.lo.u32 %mine, %t, 4, %s;\n{body}\n}}"
    ))?;
    let (mut memory, bytes) =
        (Memory::default(), words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    let buffer = memory.allocate(bytes.len()).unwrap();
    memory.bytes(buffer, bytes.len()).unwrap().copy_from_slice(&bytes);
    let launch = Launch {
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        shared_bytes: 8192,
        parameters: vec![buffer.to_le_bytes().into()],
    };
    kernel.run_counting(Gpu::H100, &launch, &mut memory, seed, traffic)?;
    Ok(memory
        .bytes(buffer, bytes.len())
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word))
        .collect())
}

#[track_caller]
fn fails(body: &str, threads: u32, kind: FaultKind, words: &str) {
    for seed in 0..8 {
        let fault = run(body, [1, threads], &vec![0; 256], seed).unwrap_err();
        assert!(fault.kind == kind && fault.reason.contains(words), "{fault}");
    }
}

fn halves(values: impl Iterator<Item = f32>) -> Vec<u32> {
    let bits: Vec<_> = values.map(|value| u32::from(f16::from_f32(value).to_bits())).collect();
    bits.chunks(2).map(|pair| pair[0] | pair[1] << 16).collect()
}

fn a(row: usize, k: usize) -> f32 {
    ((row * 7 + k * k) % 13) as f32 - 6.0
}

fn b(k: usize, col: usize) -> f32 {
    ((k * 5 + col * col * 3) % 11) as f32 - 5.0
}

fn product(row: usize, col: usize) -> u32 {
    (0..16).map(|k| a(row, k) * b(k, col)).sum::<f32>().to_bits()
}

#[test]
fn lanes_warps_and_blocks_take_turns_in_the_order_of_the_seed() {
    let body = "mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 64, %t; atom.global.add.u32 %r2, [%g], 1;
                mad.wide.u32 %rd1, %r2, 4, %g; st.global.u32 [%rd1+4], %r1;";
    let order = |seed| run(body, [9, 64], &[0; 577], seed).unwrap().split_off(1);
    let firsts = |part: fn(u32) -> u32| {
        (0..16).map(|seed| part(order(seed)[0])).collect::<std::collections::HashSet<_>>().len()
    };
    assert!(firsts(|id| id % 32) > 4 && firsts(|id| id / 32 % 2) == 2 && firsts(|id| id / 64) > 4);
    let mut all = order(3);
    assert_eq!(all, order(3));
    all.sort_unstable();
    assert_eq!(all, (0..576).collect::<Vec<_>>());
}

#[test]
fn an_unknown_instruction_or_modifier_is_an_error_even_if_it_is_never_reached() {
    fails("ret; tcgen05.fence::before_thread_sync;", 1, FaultKind::Unknown, "`tcgen05`");
    fails("add.sat.s32 %r1, %r1, 1;", 1, FaultKind::Unknown, "the modifier .sat in line 9, `add.sat.s32");
    fails("mov.u32 %r1, %smid;", 1, FaultKind::Unknown, "`%smid`");
}

#[test]
fn a_stray_or_misaligned_access_is_out_of_bounds() {
    fails(
        "ld.global.u32 %r1, [%own+900];",
        32,
        FaultKind::OutOfBounds,
        "4 bytes at 1024 in an allocation of 1024",
    );
    fails("st.global.u32 [%own+-4], 0;", 32, FaultKind::OutOfBounds, "no allocation");
    fails("st.shared.u32 [%mine+8068], 0;", 32, FaultKind::OutOfBounds, "4 bytes at 8192 in 8192 of shared");
    fails("ld.shared.v2.u32 {%r1, %r2}, [%mine];", 32, FaultKind::OutOfBounds, "no multiple of 8");
    fails(
        ".local .align 4 .b8 own[8]; ld.local.u32 %r1, [own+8];",
        1,
        FaultKind::OutOfBounds,
        "local memory",
    );
}

#[test]
fn a_race_is_reported_under_every_schedule_and_a_barrier_cures_it() {
    let exchange = |distance: u32, between: &str, after: &str| {
        format!(
            "st.shared.u32 [%mine], %t; {between} xor.b32 %r1, %mine, {}; ld.shared.u32 %r2, [%r1]; {after}
             st.shared.u32 [%mine], 0; st.global.u32 [%own], %r2;",
            4 * distance
        )
    };
    let (warp, block) = ("bar.warp.sync -1;", "bar.sync 0;");
    for (distance, between, after) in [(1, "", warp), (1, warp, ""), (32, warp, block), (32, block, warp)] {
        fails(&exchange(distance, between, after), 64, FaultKind::Race, "no barrier orders");
    }
    for (distance, barrier) in [(1, warp), (32, block)] {
        let expected: Vec<_> = (0..64).map(|thread| thread ^ distance).collect();
        (0..8).for_each(|seed| {
            assert_eq!(run(&exchange(distance, barrier, barrier), [1, 64], &[0; 64], seed).unwrap(), expected)
        });
    }
    // Neighbouring bytes are no conflict.
    run("add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t; ld.shared.u8 %r2, [%r1];", [1, 64], &[], 0).unwrap();
}

#[test]
fn atomic_accesses_do_not_race_with_each_other_and_an_mbarrier_is_no_plain_memory() {
    let counted =
        |load| format!("st.volatile.shared.u32 [%s], 0; atom.shared.add.u32 %r1, [%s], 1; {load} %r2, [%s];");
    run(&counted("ld.volatile.shared.u32"), [1, 64], &[], 0).unwrap();
    fails(&counted("ld.shared.u32"), 64, FaultKind::Race, "no barrier orders");
    let reused = |between| format!("mbarrier.init.shared.b64 [%s], 1; {between} st.shared.u32 [%s+4], 0;");
    run(&reused("mbarrier.inval.shared.b64 [%s];"), [1, 1], &[], 0).unwrap();
    fails(&reused(""), 1, FaultKind::Race, "an mbarrier");
    let published = |fence| {
        format!(
            "setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s], 64; {fence}
             barrier.cluster.arrive.relaxed; barrier.cluster.wait; mbarrier.arrive.shared.b64 _, [%s];"
        )
    };
    run(&published("fence.mbarrier_init.release.cluster;"), [1, 64], &[], 0).unwrap();
    fails(&published(""), 64, FaultKind::Race, "`mbarrier.init`");
}

#[test]
fn carries_vector_atomics_and_matches_have_their_values() {
    let body = "add.cc.u32 %r1, -1, 2; addc.u32 %r2, 5, 6; sub.cc.u32 %r3, 1, 2; subc.u32 %r4, 9, 3;
                mad.lo.cc.u32 %r5, 0x10000, 0x18000, 0x80000001; madc.hi.u32 %r6, 0x10000, 0x18000, 4;
                st.global.v4.u32 [%g], {%r1, %r2, %r3, %r4}; st.global.v2.u32 [%g+16], {%r5, %r6};
                red.global.add.v2.f32 [%g+24], {1.0, 2.0}; and.b32 %r7, %t, 1; match.any.sync.b32 %r8, %r7, 7; st.global.u32 [%own+32], %r8;";
    assert_eq!(
        run(body, [1, 3], &[0; 11], 0).unwrap(),
        [1, 12, u32::MAX, 5, 1, 6, 3f32.to_bits(), 6f32.to_bits(), 5, 2, 5]
    );
}

#[test]
fn a_fragment_of_a_may_not_change_while_wgmma_reads_it() {
    let body = |wait| {
        format!(
            "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r20, %r21, %r22, %r23}}, {{%r1, %r2, %r3, %r4}}, 64, 0, 1, 1, 0;
             wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {wait}; add.u32 %r3, %t, 1;"
        )
    };
    run(&body(0), [1, 128], &[], 0).unwrap();
    fails(&body(1), 128, FaultKind::Race, "before `wgmma.wait_group`");
}

#[test]
fn the_read_only_cache_gives_poison_for_what_the_kernel_has_written() {
    let body = "st.global.u32 [%g], 1; ld.global.nc.u32 %r1, [%g]; ld.global.nc.u32 %r2, [%g+4]; st.global.v2.u32 [%g+8], {%r1, %r2};";
    assert_eq!(run(body, [1, 1], &[5; 4], 0).unwrap(), [1, 5, u32::MAX, 5]);
}

#[test]
fn threads_that_wait_for_each_other_are_a_deadlock() {
    fails(
        "setp.lt.u32 %p1, %t, 32; @%p1 bar.sync 0;\n@!%p1 bar.sync 1;",
        64,
        FaultKind::Deadlock,
        "32 threads at line 10",
    );
    let starved = "mbarrier.init.shared.b64 [%s], 2; mbarrier.arrive.shared.b64 _, [%s];
                   WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [%s], 0; @!%p1 bra WAIT;";
    fails(starved, 1, FaultKind::Deadlock, "try_wait");
    assert!(run("AGAIN: bra AGAIN;", [1, 1], &[], 0).unwrap_err().reason.contains("the kernel spins"));
}

#[test]
fn a_long_loop_that_only_copies_does_not_spin() {
    // Each of the two turns takes 9/16 of the instructions after which a kernel is taken to hang.
    let body = "mov.u32 %r1, 0;
                TURN: cp.async.ca.shared.global [%mine], [%own], 4; cp.async.wait_all; mov.u32 %r2, 0;
                WORK: add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 0x3000000; @%p1 bra WORK;
                add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 2; @%p1 bra TURN;
                st.global.u32 [%own], %r1;";
    assert_eq!(run(body, [1, 1], &[0], 0).unwrap(), [2]);
}

#[test]
fn lanes_that_parted_do_not_rejoin_by_themselves() {
    let body = |sync| {
        format!(
            "and.b32 %r1, %t, 1; setp.eq.u32 %p1, %r1, 1; @%p1 bra ON; add.u32 %r1, %r1, 1; ON: {sync} activemask.b32 %r2; st.global.u32 [%own], %r2;"
        )
    };
    assert_eq!(run(&body(""), [1, 32], &[0; 32], 0).unwrap()[..2], [0x5555_5555, 0xaaaa_aaaa]);
    assert_eq!(run(&body("bar.warp.sync -1;"), [1, 32], &[0; 32], 0).unwrap(), [u32::MAX; 32]);
}

#[test]
fn shuffles_keep_within_their_segments() {
    for (mode, clamp, source) in [
        ("up", "0x1800", (|lane| if lane % 8 < 3 { lane } else { lane - 3 }) as fn(u32) -> u32),
        ("down", "0x181f", |lane| if lane % 8 > 4 { lane } else { lane + 3 }),
        ("bfly", "0x1f", |lane| lane ^ 3),
        ("idx", "0x181f", |lane| lane / 8 * 8 + 3),
    ] {
        let body = format!("shfl.sync.{mode}.b32 %r1, %t, 3, {clamp}, -1; st.global.u32 [%own], %r1;");
        assert_eq!(
            run(&body, [1, 32], &[0; 32], 0).unwrap(),
            (0..32).map(source).collect::<Vec<_>>(),
            "{mode}"
        );
    }
}

#[test]
fn an_asynchronous_copy_lands_only_when_its_group_or_its_mbarrier_is_waited_for() {
    let copies = |wait: &str, offset: u32| {
        format!(
            "cp.async.ca.shared.global [%mine], [%own], 4; cp.async.commit_group;
             cp.async.ca.shared.global [%mine+128], [%own], 4, 1; cp.async.commit_group;
             {wait} ld.shared.u32 %r1, [%mine+{offset}]; st.global.u32 [%own], %r1;"
        )
    };
    let tracked = "mad.lo.u32 %r2, %t, 8, %s; mbarrier.init.shared.b64 [%r2+512], 1; cp.async.mbarrier.arrive.shared.b64 [%r2+512];
                   mbarrier.arrive.shared.b64 %rd1, [%r2+512]; WAIT: mbarrier.test_wait.shared.b64 %p1, [%r2+512], %rd1; @!%p1 bra WAIT;";
    for (wait, offset, expected) in
        [("cp.async.wait_group 1;", 0, 0x1234), ("cp.async.wait_all;", 128, 0x34), (tracked, 128, 0x34)]
    {
        assert_eq!(run(&copies(wait, offset), [1, 32], &[0x1234; 32], 0).unwrap(), [expected; 32]);
    }
    fails(&copies("cp.async.wait_group 1;", 128), 32, FaultKind::Race, "that nothing has waited for");
}

#[test]
fn a_bulk_stores_target_is_poison_until_it_is_waited_for() {
    let body = |wait| {
        format!(
            "st.shared.v4.u32 [%s], {{7, 7, 7, 7}}; fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%g], [%s], 16;
             cp.async.bulk.commit_group; {wait} 0; ld.global.u32 %r1, [%g]; st.global.u32 [%g+16], %r1;"
        )
    };
    assert_eq!(
        run(&body("cp.async.bulk.wait_group.read"), [1, 1], &[0; 5], 0).unwrap(),
        [7, 7, 7, 7, u32::MAX]
    );
    assert_eq!(run(&body("cp.async.bulk.wait_group"), [1, 1], &[0; 5], 0).unwrap(), [7; 5]);
}

/// The usual idiom: `ldmatrix` reads row-major tiles, and with `.trans` makes B's fragment of one.
#[test]
fn ldmatrix_and_mma_multiply_row_major_tiles() {
    let body = "mad.wide.u32 %rd1, %t, 32, %g; mad.lo.u32 %r1, %t, 32, %s;
        cp.async.cg.shared.global [%r1], [%rd1], 16; cp.async.cg.shared.global [%r1+16], [%rd1+16], 16;
        cp.async.wait_all; bar.warp.sync -1;
        and.b32 %r2, %t, 15; and.b32 %r3, %t, 16; mad.lo.u32 %r4, %r2, 32, %r3; add.u32 %r4, %r4, %s;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r10, %r11, %r12, %r13}, [%r4];
        mad.lo.u32 %r5, %r2, 16, %s; ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r14, %r15}, [%r5+512];
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r20, %r21, %r22, %r23}, {%r10, %r11, %r12, %r13}, {%r14, %r15}, {0.0, 0.0, 0.0, 0.0};
        mad.wide.u32 %rd2, %t, 8, %g; st.global.v2.f32 [%rd2], {%r20, %r21}; st.global.v2.f32 [%rd2+256], {%r22, %r23};";
    let words = halves((0..256).map(|at| a(at / 16, at % 16)).chain((0..256).map(|at| b(at / 8, at % 8))));
    assert_eq!(
        run(body, [1, 32], &words, 0).unwrap()[..128],
        (0..128).map(|at| product(at / 8, at % 8)).collect::<Vec<_>>()
    );
}

/// kiln's kernels use only the swizzle of 128 bytes. These are the ISA's examples of no swizzle: core matrices of 8 by 16
/// bytes, of which A's lie along K first, and B's are transposed.
#[test]
fn wgmma_reads_core_matrices_by_the_offsets_of_its_descriptors() {
    let body = "mad.wide.u32 %rd1, %t, 32, %g; mad.lo.u32 %r1, %t, 32, %s;
        cp.async.cg.shared.global [%r1], [%rd1], 16; cp.async.cg.shared.global [%r1+16], [%rd1+16], 16;
        cp.async.wait_all; fence.proxy.async; bar.sync 0;
        shr.u32 %r2, %s, 4; add.u32 %r3, %r2, 0x80000; add.u32 %r4, %r2, 0x80080; mov.b64 %rd2, {%r3, 16}; mov.b64 %rd3, {%r4, 0};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r20, %r21, %r22, %r23}, %rd2, %rd3, 0, 1, 1, 0, 1;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; bar.sync 0;
        and.b32 %r5, %t, 96; add.u32 %r5, %r5, %t; mad.wide.u32 %rd4, %r5, 8, %g;
        st.global.v2.f32 [%rd4], {%r20, %r21}; st.global.v2.f32 [%rd4+256], {%r22, %r23};";
    let of_a = (0..1024).map(|at| a(at / 128 * 8 + at / 8 % 8, at / 64 % 2 * 8 + at % 8));
    let words = halves(of_a.chain((0..1024).map(|at| b(at / 8, at % 8))));
    assert_eq!(
        run(body, [1, 128], &words, 0).unwrap()[..512],
        (0..512).map(|at| product(at / 8, at % 8)).collect::<Vec<_>>()
    );
}

#[test]
fn a_call_passes_its_arguments_and_a_table_keeps_its_values() {
    let ptx = ".version 9.0\n.target sm_75\n.global .align 4 .b8 table[8] = {1, 0, 0, 0, 0, 1};\n\
        .func (.param .b32 out) entry_of(.param .b32 at) { .reg .b32 %r<3>; .reg .b64 %rd<2>;\n\
        ld.param.u32 %r1, [at]; mad.wide.u32 %rd1, %r1, 4, table; ld.global.nc.u32 %r2, [%rd1]; st.param.b32 [out+0], %r2; ret; }\n\
        .entry test(.param .u64 buffer) { .reg .b32 %r<2>; .reg .b64 %rd<2>; ld.param.u64 %rd1, [buffer];\n\
        { .param .b32 param0; .param .b32 retval0; st.param.b32 [param0+0], 1; call.uni (retval0), entry_of, (param0);\n\
        ld.param.b32 %r1, [retval0+0]; } st.global.u32 [%rd1], %r1; ret; }";
    let mut memory = Memory::default();
    let buffer = memory.allocate(4).unwrap();
    let mut launch = Launch {
        grid: [1; 3],
        block: [1; 3],
        shared_bytes: 64 << 10,
        parameters: vec![buffer.to_le_bytes().into()],
    };
    let kernel = Kernel::parse(ptx).unwrap();
    kernel.run(Gpu::T4, &launch, &mut memory, 0).unwrap();
    assert_eq!(memory.bytes(buffer, 4).unwrap(), 256u32.to_le_bytes());
    launch.shared_bytes += 1;
    assert_eq!(kernel.run(Gpu::T4, &launch, &mut memory, 0).unwrap_err().kind, FaultKind::Invalid);
}

#[test]
fn bank_conflicts_and_uncoalesced_loads_are_counted_as_the_guide_defines_them() {
    let counts = |instruction: &str, apart: u32| {
        let body = format!(
            "mad.lo.u32 %r9, %t, {apart}, %s; mad.wide.u32 %rd1, %t, {apart}, %g; {instruction}; ret;"
        );
        let mut traffic = Traffic::default();
        run_counting(&body, [1, 32], &[0; 1024], 0, Some(&mut traffic)).unwrap();
        [traffic.shared_accesses, traffic.bank_conflicts, traffic.global_loads, traffic.uncoalesced_loads]
    };
    let (word, vector) = ("ld.shared.u32 %r1, [%r9]", "st.shared.v4.u32 [%r9], {%t, %t, %t, %t}");
    assert_eq!([0, 4, 8, 12, 128].map(|apart| counts(word, apart)[1]), [0, 0, 1, 0, 31]);
    assert_eq!([16, 32, 144].map(|apart| counts(vector, apart)[1]), [0, 4, 0]);
    let squares = "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r9]";
    assert_eq!([16, 64, 80, 128].map(|apart| counts(squares, apart)[1]), [0, 6, 0, 14]);
    assert_eq!(
        [0, 4, 8].map(|apart| counts("ld.global.u32 %r1, [%rd1]", apart)),
        [[0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    );
    let copy = "cp.async.cg.shared.global [%r9], [%rd1], 16; cp.async.wait_all";
    assert_eq!([16, 32].map(|apart| counts(copy, apart)), [[1, 0, 1, 0], [1, 4, 1, 1]]);
}
