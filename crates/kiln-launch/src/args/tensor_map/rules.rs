//! The rules of TMA, as `cuda.h` gives them for `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`.
//!
//! Its limits of 2^32 elements in a dimension and of 2^40 bytes in a stride are checked too, by the
//! builder's stricter one and here. Interleaving and NaN fill are not offered.

use super::form::{CHUNK, Form, Slide, Swizzle};
use crate::{Device, Layout, MAX_RANK};

const MAX_TMA_RANK: usize = 5;
const MAX_SIDE: usize = 256;
const MAX_PIXELS: usize = 1024;
const MAX_WINDOW_STRIDE: usize = 8;
const MAX_STRIDE_BYTES: u64 = 1 << 40;
/// From this compute capability on, drivers before 13.2 encode the map of a smaller tensor wrongly. CUTLASS and Triton
/// clear a bit in it, which CubeCL does not.
const BLACKWELL: u32 = 100;
const MIN_BLACKWELL_SPAN: usize = 128 << 10;

/// A tensor as TMA is told of it: outermost dimension first, in elements.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Descriptor {
    pub order: [usize; MAX_RANK],
    pub repeated: [bool; MAX_RANK],
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

fn rule(holds: bool, broken: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(broken()) }
}

/// The descriptor of `layout` for boxes of `form`, or the rule that they break.
pub(super) fn describe(layout: &Layout, form: &Form, device: &Device) -> Result<Descriptor, String> {
    let (rank, size, last) = (form.rank, form.size, form.rank - 1);
    rule(rank <= MAX_TMA_RANK, || format!("the rank must be at most {MAX_TMA_RANK}, but is {rank}"))?;
    rule(layout.numel() > 0, || format!("no dimension may be empty, but the shape is {:?}", layout.shape()))?;
    let (len, step) = (layout.shape()[last], layout.strides()[last]);
    rule(len == 1 || step == 1, || format!("the innermost stride must be 1, but is {step}"))?;
    in_chunks("the offset", layout.offset() * size)?;
    check_box(form)?;
    if let Some(window) = form.window {
        check_window(&window[..rank - 2], form.lines)?;
    }
    if form.writable {
        // These two are not in `cuda.h`: they keep a store's whole chunks inside what it was given.
        in_chunks("a row that is stored to", len * size)?;
        rule(form.pitch == form.width, || "a box that is stored must have no padding".into())?;
    }
    let span = (layout.span().len() - 1) * size;
    rule(device.capability().is_none_or(|own| own < BLACKWELL) || span >= MIN_BLACKWELL_SPAN, || {
        format!("on Blackwell a tensor must span {MIN_BLACKWELL_SPAN} bytes, but spans {span}")
    })?;
    arrange(layout, form)
}

fn in_chunks(what: &str, bytes: usize) -> Result<(), String> {
    rule(bytes.is_multiple_of(CHUNK), || {
        format!("{what} must be a multiple of {CHUNK} bytes, but is {bytes}")
    })
}

fn check_box(form: &Form) -> Result<(), String> {
    let (last, inner) = (form.rank - 1, form.pitch * form.size);
    let widest = form.sides[..last].iter().fold(form.pitch, |widest, &side| widest.max(side));
    rule(widest <= MAX_SIDE, || format!("a side of the box must be at most {MAX_SIDE}, but is {widest}"))?;
    in_chunks("the box's inner side", inner)?;
    in_chunks("the step between the starts of boxes", form.grains[last] * form.size)?;
    // `cuda.h` allows a narrower one too, but does not say how far apart its lines then lie.
    let span = form.swizzle.span();
    rule(form.swizzle == Swizzle::None || inner == span, || {
        format!("the box's inner side must be the swizzle's {span} bytes, but is {inner}")
    })
}

fn check_window(window: &[Slide], pixels: usize) -> Result<(), String> {
    rule(pixels <= MAX_PIXELS, || format!("a box must have at most {MAX_PIXELS} pixels, but has {pixels}"))?;
    // Corners are signed, and the offsets of taps unsigned, numbers of this many bits.
    let bits = 16 / window.len();
    let corners = -(1 << (bits - 1))..=(1 << (bits - 1)) - 1;
    window.iter().try_for_each(|slide| {
        let (stride, reach) = (slide.stride, slide.reach());
        rule(stride <= MAX_WINDOW_STRIDE, || {
            format!("a window's stride must be at most {MAX_WINDOW_STRIDE}, but is {stride}")
        })?;
        for corner in self::corners(*slide) {
            rule(corners.contains(&corner), || format!("a corner must be in {corners:?}, but is {corner}"))?;
        }
        rule(reach < 1 << bits, || format!("a tap's offset must be below {}, but is {reach}", 1 << bits))
    })
}

/// How far the first tap's first and last positions lie from the tensor's two ends.
pub(super) fn corners(slide: Slide) -> [i32; 2] {
    [-(slide.padding as i32), slide.padding as i32 - slide.reach() as i32]
}

/// Orders the dimensions so that each stride includes the one before. Only those along which the box
/// has one element can move, or the box would lie differently in its tile.
fn arrange(layout: &Layout, form: &Form) -> Result<Descriptor, String> {
    let last = form.rank - 1;
    let (shape, strides) = (layout.shape(), layout.strides());
    let moves = |dim: usize| form.window.is_none() && form.sides[dim] == 1;
    let repeated = std::array::from_fn(|dim| dim < last && shape[dim] > 1 && strides[dim] == 0 && moves(dim));
    let single = |dim: usize| shape[dim] == 1 || repeated[dim];

    // A dimension of one element has no stride of its own, and stays next to its inner neighbour.
    let mut keys = [0; MAX_RANK];
    for dim in (0..last).rev() {
        keys[dim] = if single(dim) { keys[dim + 1] } else { strides[dim] };
    }
    let mut order: [usize; MAX_RANK] = std::array::from_fn(|dim| dim);
    order[..last].sort_by_key(|&dim| std::cmp::Reverse(keys[dim]));
    let unordered = || format!("each stride must span the dimensions inside it, but the view has {layout:?}");
    rule(order[..last].iter().filter(|&&dim| !moves(dim)).is_sorted(), unordered)?;

    let mut descriptor = Descriptor { order, repeated, shape: vec![shape[last]], strides: vec![1] };
    for &dim in order[..last].iter().rev() {
        let inside = descriptor.shape[0] * descriptor.strides[0];
        let (len, stride) = match single(dim) {
            true => (1, inside.next_multiple_of(CHUNK / form.size)),
            false => (shape[dim], strides[dim]),
        };
        let bytes = stride * form.size;
        in_chunks("a stride", bytes)?;
        rule((bytes as u64) < MAX_STRIDE_BYTES, || {
            format!("a stride must be below 2^40 bytes, but is {bytes}")
        })?;
        rule(stride >= inside, unordered)?;
        descriptor.shape.insert(0, len);
        descriptor.strides.insert(0, stride);
    }
    Ok(descriptor)
}
