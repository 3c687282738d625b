//! Instructions of processors that LLVM does not pick by itself. Each has a portable fallback, which runs on
//! other devices, and without the feature `cpu`.

#[cfg(feature = "cpu")]
mod lowering;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::LazyLock,
};

use cubecl::{
    frontend::comptime::hardware_properties,
    intrinsic,
    ir::{
        interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
        prelude::{Context, Op, Operation, Value, op_interface_impl, pliron_op},
    },
    prelude::*,
};
use kiln_launch::ByteDot;
use pliron::{builtin::attributes::StringAttr, opts::dce::SideEffects, r#type::Typed};

/// The size of a cache line, in bytes.
pub const LINE: usize = 64;

/// A hash of the code that lowers a [`CpuOp`]. Each carries it, so that a change there is a change to the kernel, and
/// the cache cannot give it old code.
static LOWERING: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    [include_str!("mod.rs"), include_str!("lowering.rs")].hash(&mut hasher);
    format!("{:x}", hasher.finish())
});

/// One of LLVM's intrinsics, with its signature. See [`Intrinsic`].
#[pliron_op(
    name = "kiln.cpu",
    format,
    attributes = (kiln_cpu_intrinsic: StringAttr, kiln_cpu_lowering: StringAttr),
    verifier = "succ"
)]
struct CpuOp;

#[op_interface_impl]
impl SideEffects for CpuOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        self.get_operation().deref(ctx).get_num_results() == 0
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for CpuOp {
    fn memory_effects(&self, _: &Context) -> Vec<MemoryEffect> {
        Vec::new()
    }
}

/// What a [`CpuOp`] does. All but the prefetches take vectors of words, and give one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Intrinsic {
    PrefetchOnce,
    PrefetchNear,
    PrefetchFar,
    /// `vpdpbusd`: adds four products of an unsigned and a signed byte to each word.
    DotBytes,
    /// `pmaddubsw`: two such products in each half word.
    MultiplyBytes,
    /// `pmaddwd`: two products of half words in each word.
    MultiplyHalves,
    /// `psignb`: each byte times the sign of another.
    SignBytes,
    /// `pshufb`: for each byte, the one of that number among the sixteen of its 128 bits.
    ShuffleBytes,
}

impl Intrinsic {
    fn add(self, scope: &Scope, operands: Vec<Value>, has_result: bool) -> Option<Value> {
        let results = has_result.then(|| operands[0].get_type(scope.ctx())).into_iter().collect();
        let op = Operation::new(scope.ctx_mut(), CpuOp::get_concrete_op_info(), results, operands, vec![], 0);
        CpuOp { op }.set_attr_kiln_cpu_intrinsic(scope.ctx_mut(), format!("{self:?}").into());
        CpuOp { op }.set_attr_kiln_cpu_lowering(scope.ctx_mut(), LOWERING.clone().into());
        scope.register(&CpuOp { op });
        op.deref(scope.ctx()).results().next()
    }
}

/// Whether the kernel is compiled for the host, by a build that has the lowering.
#[cube]
fn is_native() -> comptime_type!(bool) {
    let hardware = hardware_properties();
    comptime!(cfg!(feature = "cpu") && hardware.num_cpu_cores.is_some())
}

/// The cache that a prefetch fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cache {
    /// The first level and no other, for a stream that would push out what is read again.
    Once,
    /// The first level, for what is read within some hundred cycles.
    Near,
    /// The second, which can wait for many more lines of memory at once.
    Far,
}

/// Asks for the `bytes` that start at byte `at` of `buffer`. They need not lie inside it.
#[cube]
pub fn prefetch<E: Numeric>(buffer: &[E], at: usize, #[comptime] bytes: usize, #[comptime] cache: Cache) {
    let native = is_native();
    if comptime!(native) {
        #[unroll]
        for line in 0..comptime!(bytes.div_ceil(LINE)) {
            prefetch_line::<E>(buffer, at + line * LINE, cache);
        }
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn prefetch_line<E: Numeric>(buffer: &[E], at: usize, #[comptime] cache: Cache) {
    intrinsic!(|scope| prefetch_from(scope, crate::cuda::pointer(scope, buffer), at.read_value(scope), cache))
}

/// Adds a prefetch of the line at `bytes` after `pointer`, to a kernel for the host.
pub(crate) fn prefetch_from(scope: &Scope, pointer: Value, bytes: Value, cache: Cache) {
    let intrinsic = match cache {
        Cache::Once => Intrinsic::PrefetchOnce,
        Cache::Near => Intrinsic::PrefetchNear,
        Cache::Far => Intrinsic::PrefetchFar,
    };
    if cfg!(feature = "cpu") {
        intrinsic.add(scope, vec![pointer, bytes], false);
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn call<N: Size>(#[comptime] which: Intrinsic, operands: Sequence<Vector<u32, N>>) -> Vector<u32, N> {
    intrinsic!(|scope| {
        let operands = operands.iter_cloned().map(|operand| operand.read_value(scope)).collect();
        which.add(scope, operands, true).expect("it has a result").into()
    })
}

#[cube]
fn binary<N: Size>(#[comptime] which: Intrinsic, a: Vector<u32, N>, b: Vector<u32, N>) -> Vector<u32, N> {
    let mut operands = Sequence::<Vector<u32, N>>::new();
    operands.push(a);
    operands.push(b);
    call::<N>(which, operands)
}

/// Whether [`shuffle_bytes()`] may be used, on vectors of `N` words.
#[cube]
pub(crate) fn shuffles_bytes<N: Size>() -> comptime_type!(bool) {
    let (native, lanes) = (is_native(), N::value());
    comptime!(native && lanes >= 8 && ByteDot::of_host() != ByteDot::Widened)
}

/// For each byte of `indices`, which is below 16, the byte of that number in `table`.
#[cube]
pub(crate) fn shuffle_bytes<N: Size>(#[comptime] table: [u32; 4], indices: Vector<u32, N>) -> Vector<u32, N> {
    let mut words = Vector::<u32, N>::empty();
    #[unroll]
    for lane in 0..N::value() {
        words.insert(lane, comptime!(table[lane % 4]));
    }
    binary::<N>(Intrinsic::ShuffleBytes, words, indices)
}

/// What [`dot_bytes()`] takes from each unsigned byte of `bits` bits before it multiplies.
pub fn byte_bias(how: ByteDot, bits: usize) -> i32 {
    // Two products of whole bytes overflow 16 bits, unless both sides are signed.
    if how == ByteDot::Avx2 && bits == 8 { 128 } else { 0 }
}

/// Adds to each of `sums`, which wrap, the four products of the bytes of a word of `unsigned`, less
/// [`byte_bias`], with those of `signed`. The first have `bits` bits, and none of the second is -128.
///
/// # Safety
///
/// `how` must be [`ByteDot::of_host`], or less than that. `N` is two registers of 128 bits or more.
#[cube]
pub unsafe fn dot_bytes<N: Size>(
    sums: Vector<u32, N>,
    unsigned: Vector<u32, N>,
    signed: Vector<u32, N>,
    #[comptime] bits: usize,
    #[comptime] how: ByteDot,
) -> Vector<u32, N> {
    let native = is_native();
    if comptime!(native && how == ByteDot::Vnni) {
        let mut operands = Sequence::<Vector<u32, N>>::new();
        operands.push(sums);
        operands.push(unsigned);
        operands.push(signed);
        call::<N>(Intrinsic::DotBytes, operands)
    } else if comptime!(native && how == ByteDot::Avx2) {
        let pairs = if comptime!(bits == 8) {
            let centred = unsigned ^ Vector::new(0x8080_8080u32);
            let sizes = binary::<N>(Intrinsic::SignBytes, centred, centred);
            binary::<N>(Intrinsic::MultiplyBytes, sizes, binary::<N>(Intrinsic::SignBytes, signed, centred))
        } else {
            binary::<N>(Intrinsic::MultiplyBytes, unsigned, signed)
        };
        sums + binary::<N>(Intrinsic::MultiplyHalves, pairs, Vector::new(0x0001_0001u32))
    } else {
        let (mask, half) = (Vector::new(0xffu32), Vector::new(0x80u32));
        let mut total = sums;
        #[unroll]
        for byte in 0..4u32 {
            let shift = Vector::new(8 * byte);
            let left = ((unsigned >> shift) & mask) - Vector::new(comptime!(byte_bias(how, bits) as u32));
            total += left * ((((signed >> shift) & mask) ^ half) - half);
        }
        total
    }
}

/// [`dot_bytes()`] of each word of `unsigned` with the same one of `signed`, all added to `sums`. Where the processor
/// multiplies pairs, it is faster than one after another.
///
/// # Safety
///
/// As for [`dot_bytes()`].
#[cube]
pub unsafe fn dot_many_bytes<N: Size>(
    sums: Vector<u32, N>,
    unsigned: &Sequence<Vector<u32, N>>,
    signed: &Sequence<Vector<u32, N>>,
    #[comptime] bits: usize,
    #[comptime] how: ByteDot,
) -> Vector<u32, N> {
    let (native, lanes, words) = (is_native(), N::value(), unsigned.len());
    let mut total = sums;
    if comptime!(native && how == ByteDot::Avx2 && bits < 8) {
        // So many pairs of products add up in 16 bits before they are widened.
        let together = comptime!(i16::MAX as usize / (2 * 127 * ((1 << bits) - 1)));
        let size!(Halves) = comptime!(2 * lanes);
        #[unroll]
        for batch in 0..comptime!(words.div_ceil(together)) {
            let mut halves = Vector::<u16, Halves>::new(0u16);
            #[unroll]
            for word in comptime!(batch * together)..comptime!(words.min((batch + 1) * together)) {
                let pairs = binary::<N>(Intrinsic::MultiplyBytes, unsigned[word], signed[word]);
                halves += Vector::<u16, Halves>::reinterpret(pairs);
            }
            let pairs = Vector::<u32, N>::reinterpret(halves);
            total += binary::<N>(Intrinsic::MultiplyHalves, pairs, Vector::new(0x0001_0001u32));
        }
    } else {
        #[unroll]
        for word in 0..words {
            // SAFETY: the caller promises the same.
            total = unsafe { dot_bytes::<N>(total, unsigned[word], signed[word], bits, how) };
        }
    }
    total
}
