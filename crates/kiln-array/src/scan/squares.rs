//! The recurrence on a CPU, for many lines that each run along memory. A core loads a vector from each of as many lines,
//! and transposes that square in registers, so that its lanes walk a line each.

use cubecl::prelude::*;
use kiln_launch::{AnyView, AnyViewMut, Device, DeviceKind, Launch, Result, Tensor, launch};
use kiln_tile::{
    expr::Fused,
    spread::{Spread, share},
    square::transpose,
};

use super::kernels::{Recurrence, advance};

impl Recurrence<'_> {
    /// Whether the lines of `out` fill a square for each core.
    pub(super) fn suits_squares(&self, device: &Device, out: &Tensor) -> bool {
        let (DeviceKind::Cpu(cpu), side, len) = (device.kind, device.vector_width, out.shape()[self.dim])
        else {
            return false;
        };
        out.layout().strides()[self.dim] == 1 && len >= side && out.numel() / len >= side * cpu.cores
    }

    /// `all` are the result, the formula's tensors and the initial state if there is one, in one shape.
    pub(super) fn launch_squares(&self, launch: &mut Launch, all: &[Tensor]) -> Result<()> {
        let all =
            all.iter().map(|tensor| tensor.transpose(self.dim as isize, -1)).collect::<Result<Vec<_>>>()?;
        let (out, tensors, lanes) = (&all[0], self.formula.tensors().len(), launch.device().vector_width);
        let lines = kiln_tile::elementwise::row_count(out);
        Spread::tasks(launch, lines.div_ceil(lanes), out.numel(), lanes)?;
        let views = all[1..=tensors].iter().map(|tensor| launch.any_rows(tensor)).collect::<Result<_>>()?;
        let initial = all.get(1 + tensors).map(|state| launch.any_rows_of(state, 1)).transpose()?;
        let elem = launch.device().storage_type(self.arithmetic)?;
        // SAFETY: all tensors have the lines of `out`.
        unsafe {
            launch!(
                launch,
                squares_kernel::launch_unchecked,
                lanes,
                self.formula.fused(views, self.arithmetic),
                initial.map(|state| state.scalar()).into(),
                launch.any_rows_mut_of(out, lanes)?,
                lines,
                self.is_reversed,
                self.is_product,
                elem,
            );
        }
        Ok(())
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn squares_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    initial: &ComptimeOption<AnyView>,
    out: &mut AnyViewMut,
    lines: usize,
    #[comptime] is_reversed: bool,
    #[comptime] is_product: bool,
    #[define(T)] _elem: ElemType,
) {
    let (side, len, tensors) = (N::value(), out.cols(), fused.starts(0usize).len());
    let (mut factors, mut terms) = (Array::<Vector<T, N>>::new(side), Array::<Vector<T, N>>::new(side));
    let (mut origins, mut targets) =
        (Array::<usize>::new(comptime!(side * tensors.max(1))), Array::<usize>::new(side));
    let (tasks, squares) = (share(lines.div_ceil(side), Spread::Cores), len.div_ceil(side));
    for task in tasks.start..tasks.end {
        let (top, mut high, mut low) =
            (task * side, Vector::new(T::from_int(0)), Vector::new(T::from_int(0)));
        for lane in 0..side {
            let line = min(top + lane, lines - 1);
            let starts = fused.starts(line);
            #[unroll]
            for tensor in 0..tensors {
                origins[lane * tensors + tensor] = starts[tensor];
            }
            targets[lane] = out.start(line);
        }
        #[comptime]
        if let ComptimeOption::Some(initial) = initial {
            #[unroll]
            for lane in 0..side {
                high.insert(lane, initial.get::<T>(initial.start(min(top + lane, lines - 1)), 0usize));
            }
        }
        for square in 0..squares {
            let col = side * if comptime!(is_reversed) { squares - 1 - square } else { square };
            for lane in 0..side {
                let mut starts = Sequence::<usize>::new();
                #[unroll]
                for tensor in 0..tensors {
                    starts.push(origins[lane * tensors + tensor]);
                }
                let results = fused.results::<T, N>(&starts, col);
                factors[lane] = results[0usize];
                terms[lane] = results[1usize];
            }
            transpose::<T, N>(&mut factors);
            if comptime!(!is_product) {
                transpose::<T, N>(&mut terms);
            }
            let steps = min(side.runtime(), len - col);
            for step in 0..steps {
                let at = if comptime!(is_reversed) { steps - 1 - step } else { step };
                factors[at] = advance::<T, N>(factors[at], terms[at], &mut high, &mut low, is_product);
            }
            transpose::<T, N>(&mut factors);
            for lane in 0..min(side.runtime(), lines - top) {
                out.store::<T, N>(targets[lane], col, factors[lane]);
            }
        }
    }
}
