//! The recurrence `h = a * h + b`, in linear work.
//!
//! A unit walks a chunk of some lines, whose states it keeps in two parts, so that rounding does not add up. Where lines
//! are too few, each is cut into chunks. A first pass then finds what each chunk does to a state: a factor, as a mantissa
//! and an exponent since it may be out of range, and a term. A second walks those, and a third the chunks again.

use cubecl::prelude::*;
use kiln_launch::{AnyView, AnyViewMut, DType, DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    axis::as_lines,
    expr::{Formula, Fused},
    scaled,
    spread::{Spread, share},
    sum::{joined, multiply, multiply_add},
};

/// The vectors of lines that a core takes at once, so that it reads long stretches.
const CORE_BLOCK: usize = 16;

/// The lines in a vector, where they do not lie side by side. More would share too few sets of the cache.
const SCATTERED_LANES: usize = 8;

/// The fewest steps in a chunk.
const LEAST_CHUNK: usize = 32;

/// The rows that a chunk has in the temporary: the factor's mantissa and exponent, the term, and its first state.
const RECORD: usize = 4;
const STATE: usize = 3;

/// A recurrence along `dim` of `out`, whose `a` and `b` are the results of `formula`.
pub(super) struct Recurrence<'a> {
    pub formula: &'a Formula,
    /// It broadcasts to `out` without `dim`.
    pub initial: Option<&'a Tensor>,
    pub dim: usize,
    pub is_reversed: bool,
    /// Whether `b` is zero.
    pub is_product: bool,
    pub arithmetic: DType,
}

impl Recurrence<'_> {
    pub fn launch(&self, launch: &mut Launch, out: &Tensor) -> Result<()> {
        let (device, shape, &Self { dim, arithmetic, .. }) = (launch.device().clone(), out.shape(), self);
        let mut all = vec![out.clone()];
        let broadcast = self.formula.tensors().iter().map(|tensor| tensor.broadcast_to(shape));
        let kept = [&shape[..dim], &shape[dim + 1..]].concat();
        let initial =
            self.initial.map(|state| state.broadcast_to(&kept)?.unsqueeze(dim as isize)?.broadcast_to(shape));
        all.extend(broadcast.chain(initial).collect::<Result<Vec<_>>>()?);
        if self.suits_squares(&device, out) {
            return self.launch_squares(launch, &all);
        }
        let all = as_lines(&all, dim)?;
        let [len, cols] = [2, 1].map(|back| all[0].shape()[all[0].rank() - back]);
        let is_dense = cols > 1 && all[0].layout().strides().last() == Some(&1);
        let (lanes, block) = match device.kind {
            DeviceKind::Cpu(_) if is_dense && cols > 2 * SCATTERED_LANES => (device.lanes(), CORE_BLOCK),
            DeviceKind::Cpu(_) if is_dense && cols > SCATTERED_LANES => (2 * SCATTERED_LANES, 1),
            // A product waits less for its last step, so half as many keep it busy.
            DeviceKind::Cpu(_) if cols > 1 => {
                (SCATTERED_LANES >> usize::from(self.is_product && !is_dense), 1)
            }
            DeviceKind::Gpu(_) if is_dense => (device.lanes(), 1),
            _ => (1, 1),
        };
        let matrices = out.numel() / (len * cols);
        let lines = matrices * cols.div_ceil(block * lanes);
        // Chunks double the work, so two of them gain nothing.
        let chunks =
            Some((Spread::enough(&device) / 4 / lines).min(len.isqrt())).filter(|&chunks| chunks > 2);
        let chunk = len.div_ceil(chunks.unwrap_or(1)).max(LEAST_CHUNK);
        let chunks = len.div_ceil(chunk);
        let records = (chunks > 1)
            .then(|| launch.temporary(&[matrices, chunks * RECORD, cols], arithmetic))
            .transpose()?;
        let (elem, tensors) = (device.storage_type(arithmetic)?, self.formula.tensors().len());
        let initial = all.get(1 + tensors).map(|state| state.select(-2, 0)).transpose()?;
        let pass = |launch: &mut Launch, records: Option<&Tensor>, to: &Tensor, summarizes: bool| {
            let spread = Spread::tasks(launch, lines * chunks, out.numel(), lanes)?;
            let views =
                all[1..=tensors].iter().map(|tensor| launch.any_rows(tensor)).collect::<Result<_>>()?;
            let first = match records {
                Some(records) => Some(launch.any_rows(
                    &records.reshape([matrices * chunks, RECORD, cols])?.select(1, STATE as isize)?,
                )?),
                None => initial
                    .as_ref()
                    .filter(|_| !summarizes)
                    .map(|state| launch.any_rows(state))
                    .transpose()?,
            };
            // SAFETY: all tensors have the lines of `out`, and the records have a place for each chunk of those.
            unsafe {
                launch!(
                    launch,
                    scan_kernel::launch_unchecked,
                    lanes,
                    self.formula.fused(views, arithmetic),
                    first.into(),
                    launch.any_rows_mut_of(to, lanes)?,
                    matrices,
                    len,
                    chunk,
                    Walk {
                        block,
                        is_reversed: self.is_reversed,
                        is_product: self.is_product && !summarizes,
                        summarizes,
                        spread
                    },
                    elem,
                );
            }
            Ok::<_, kiln_launch::Error>(())
        };
        if let Some(records) = &records {
            pass(launch, None, records, true)?;
            let spread = Spread::tasks(launch, matrices * cols.div_ceil(lanes), records.numel(), lanes)?;
            let initial = initial.as_ref().map(|state| launch.any_rows(state)).transpose()?;
            // SAFETY: both have the same lines.
            unsafe {
                launch!(
                    launch,
                    link_kernel::launch_unchecked,
                    lanes,
                    initial.into(),
                    launch.matrices_mut(records)?,
                    matrices,
                    chunks,
                    spread,
                    elem
                );
            }
        }
        pass(launch, records.as_ref(), &all[0], false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Walk {
    /// The vectors of lines in a task.
    block: usize,
    is_reversed: bool,
    is_product: bool,
    /// Whether the result is each chunk's record, and not the states.
    summarizes: bool,
    spread: Spread,
}

/// The product of a mantissa and its exponent with `factor`, in the same form. An integer is its own mantissa.
#[cube]
fn scale<T: Numeric, N: Size>(
    mantissa: Vector<T, N>,
    exponent: Vector<T, N>,
    factor: Vector<T, N>,
) -> (Vector<T, N>, Vector<T, N>) {
    let elem = elem_type_of::<T>();
    if comptime!(matches!(elem, ElemType::Float(_))) {
        let (own, shift) = scaled::split::<T, N>(factor);
        let (product, carried) = scaled::split::<T, N>(mantissa * own);
        (product, exponent + shift + carried)
    } else {
        (mantissa * factor, exponent)
    }
}

/// Takes one step from the state `high + low`, and gives the new one.
#[cube]
pub(super) fn advance<T: Numeric, N: Size>(
    factor: Vector<T, N>,
    term: Vector<T, N>,
    high: &mut Vector<T, N>,
    low: &mut Vector<T, N>,
    #[comptime] is_product: bool,
) -> Vector<T, N> {
    let (own, lost) = if comptime!(is_product) {
        multiply::<T, N>(factor, *high, *low)
    } else {
        multiply_add::<T, N>(factor, *high, *low, term)
    };
    *high = own;
    *low = lost;
    if comptime!(is_product) { joined::<T, N>(own, lost) } else { own }
}

/// `first` has a row for the first state of each chunk.
#[cube(launch_unchecked, address_type = "dynamic")]
fn scan_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    first: &ComptimeOption<AnyView>,
    out: &mut AnyViewMut,
    matrices: usize,
    len: usize,
    chunk: usize,
    #[comptime] walk: Walk,
    #[define(T)] _elem: ElemType,
) {
    let (lanes, block, zero) = (N::value(), comptime!(walk.block), Vector::new(T::from_int(0)));
    let (blocks, chunks) = (out.cols().div_ceil(block * lanes), len.div_ceil(chunk));
    let (mut highs, mut lows) = (Array::<Vector<T, N>>::new(block), Array::<Vector<T, N>>::new(block));
    let (mut mantissas, mut exponents) =
        (Array::<Vector<T, N>>::new(block), Array::<Vector<T, N>>::new(block));
    let tasks = share(matrices * chunks * blocks, comptime!(walk.spread));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (left, number) = (task % blocks * block * lanes, task / blocks);
        let count = if comptime!(block == 1) {
            1usize.runtime()
        } else {
            min(block.runtime(), (out.cols() - left).div_ceil(lanes))
        };
        for at in 0..count {
            highs[at] = zero;
            #[comptime]
            if let ComptimeOption::Some(first) = first {
                highs[at] = first.load::<T, N>(first.start(number), left + at * lanes);
            }
            lows[at] = zero;
            mantissas[at] = Vector::new(T::from_int(1));
            exponents[at] = zero;
        }
        // All addresses are those of the line's first step, plus a multiple of the distance to its second.
        let (top, second) = (number / chunks * len, min(1usize, len - 1));
        let (origins, seconds) = (fused.starts(top), fused.starts(top + second));
        let (mut target, mut pitch) = (0usize.runtime(), 0usize.runtime());
        if comptime!(!walk.summarizes) {
            target = out.start(top);
            pitch = out.start(top + second) - target;
        }
        for step in number % chunks * chunk..min((number % chunks + 1) * chunk, len) {
            let row = if comptime!(walk.is_reversed) { len - 1 - step } else { step };
            let mut starts = Sequence::<usize>::new();
            #[unroll]
            for tensor in 0..origins.len() {
                starts.push(origins[tensor] + row * (seconds[tensor] - origins[tensor]));
            }
            for at in 0..count {
                let results = fused.results::<T, N>(&starts, left + at * lanes);
                let (mut high, mut low) = (highs[at], lows[at]);
                let state = advance::<T, N>(
                    results[0usize],
                    results[1usize],
                    &mut high,
                    &mut low,
                    comptime!(walk.is_product),
                );
                highs[at] = high;
                lows[at] = low;
                if comptime!(walk.summarizes) {
                    let (mantissa, exponent) = scale::<T, N>(mantissas[at], exponents[at], results[0usize]);
                    mantissas[at] = mantissa;
                    exponents[at] = exponent;
                } else {
                    out.store::<T, N>(target + row * pitch, left + at * lanes, state);
                }
            }
        }
        if comptime!(walk.summarizes) {
            for at in 0..count {
                let (factor, shift, term) = (
                    out.start(number * RECORD),
                    out.start(number * RECORD + 1),
                    out.start(number * RECORD + 2),
                );
                out.store::<T, N>(factor, left + at * lanes, mantissas[at]);
                out.store::<T, N>(shift, left + at * lanes, exponents[at]);
                out.store::<T, N>(term, left + at * lanes, highs[at]);
            }
        }
    }
}

/// Gives each record its first state.
#[cube(launch_unchecked, address_type = "dynamic")]
fn link_kernel<T: Numeric, N: Size>(
    initial: &ComptimeOption<AnyView>,
    records: &mut ViewMut<T>,
    matrices: usize,
    chunks: usize,
    #[comptime] spread: Spread,
    #[define(T)] _elem: ElemType,
) {
    let (vectors, zero, elem) =
        (records.len.div_ceil(N::value()), Vector::new(T::from_int(0)), elem_type_of::<T>());
    let tasks = share(matrices * vectors, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, col) = (task / vectors, task % vectors * N::value());
        let (mut high, mut low) = (zero, zero);
        #[comptime]
        if let ComptimeOption::Some(initial) = initial {
            high = initial.load::<T, N>(initial.start(matrix), col);
        }
        for number in 0..chunks {
            let top = records.start(matrix) + number * RECORD * records.pitch;
            let state = top + STATE * records.pitch;
            records.store::<T, N>(state, col, high);
            let (mantissa, exponent) =
                (field::<T, N>(records, top, 0usize, col), field::<T, N>(records, top, 1usize, col));
            let (mut factor, mut before) = (mantissa, high);
            if comptime!(matches!(elem, ElemType::Float(_))) {
                // A factor that is far from 1 is applied in one step, and what was lost before no longer matters.
                let is_plain = exponent.equal(&zero);
                let (product, shift) = scale::<T, N>(mantissa, exponent, high);
                factor = select_many(is_plain, mantissa, Vector::new(T::from_int(1)));
                before = select_many(is_plain, high, scaled::join::<T, N>(product, shift));
                low = select_many(is_plain, low, zero);
            }
            let (sum, lost) =
                multiply_add::<T, N>(factor, before, low, field::<T, N>(records, top, 2usize, col));
            high = sum;
            low = lost;
        }
    }
}

#[cube]
fn field<T: Numeric, N: Size>(
    records: &View<T>,
    top: usize,
    #[comptime] row: usize,
    col: usize,
) -> Vector<T, N> {
    records.load_or::<T, N>(top + row * records.pitch, col, T::from_int(0))
}
