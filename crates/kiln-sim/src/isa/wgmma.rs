//! `wgmma`. Each warp multiplies its 16 rows when it issues the instruction. Until it has waited for the group, its
//! operands in shared memory count as being read, and its operands in registers carry a tag that makes their use a fault. The tag
//! lies in the upper half of a register, so it follows the moves that an assembler would coalesce.

use super::{
    fragment::{Fragment, a_layout, accumulator_layout, multiply_add, shape, value},
    from_bytes,
    mma::{collective, element},
};
use crate::{
    fault::{Result, ensure},
    machine::{Groups, SharedAddress, SharedRange, Step, Store},
    ptx::{Action, Instruction, Operands, Register, Type},
    tensor_map::swizzle,
};

/// A tag is this, plus the number of a group.
const TAG: u32 = 0x5a00_0000;

/// What a warp has in flight.
#[derive(Default)]
pub(crate) struct Wgmma {
    groups: Groups<Store>,
    committed: u32,
    finished: u32,
    has_fenced: bool,
    /// For each register, the lanes that have used it since the last `wgmma.fence`.
    unfenced: Vec<u32>,
}

impl Wgmma {
    /// Checks and notes another instruction's use of `wgmma`'s registers.
    pub fn watch(instruction: &Instruction, step: &mut Step) -> Result<()> {
        let (lanes, in_flight) =
            (step.lanes, TAG + step.warp.wgmma.finished..=TAG + step.warp.wgmma.committed);
        let is_in_flight = |&register: &Register| {
            lanes.iter().any(|lane| in_flight.contains(&((step.get(register, lane) >> 32) as u32)))
        };
        ensure!(
            instruction.is_move || !instruction.reads.iter().chain(&instruction.writes).any(is_in_flight),
            Race,
            "an accumulator or a fragment of A is used before `wgmma.wait_group`"
        );
        let unfenced = &mut step.warp.wgmma.unfenced;
        unfenced.resize(step.warp.registers.len(), 0);
        if instruction.is_move {
            let (from, to) = (instruction.reads[0].0 as usize, instruction.writes[0].0 as usize);
            unfenced[to] = unfenced[to] & !lanes.0 | unfenced[from] & lanes.0;
        } else {
            instruction
                .reads
                .iter()
                .chain(&instruction.writes)
                .for_each(|register| unfenced[register.0 as usize] |= lanes.0);
        }
        Ok(())
    }
}

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    ensure!(op.kernel().capability == 90, Unknown, "only sm_90a has `wgmma`");
    match op.one_of(&["fence", "commit_group", "wait_group", "mma_async"]) {
        Some("fence") => collective(op, |step| {
            step.warp.wgmma.has_fenced = true;
            step.warp.wgmma.unfenced.fill(0);
            Ok(())
        }),
        Some("commit_group") => collective(op, |step| {
            step.warp.wgmma.committed += 1;
            step.warp.wgmma.groups.commit();
            Ok(())
        }),
        Some("wait_group") => {
            let pending = op.immediate()? as usize;
            collective(op, move |step| {
                step.warp.wgmma.finished += step.warp.wgmma.groups.due(pending) as u32;
                for mut reads in step.warp.wgmma.groups.take_due(pending) {
                    step.cluster.finish_reads(&mut reads, step.thread(0));
                }
                // Every lane knows that the reads have ended.
                step.cluster.clocks.synchronize(step.members());
                Ok(())
            })
        }
        Some(_) => multiply(op),
        None => Err(op.unknown()),
    }
}

/// An operand in shared memory.
#[derive(Clone, Copy)]
struct Described {
    descriptor: Register,
    element: Type,
    is_mn_major: bool,
}

fn multiply(op: &mut Operands) -> Result<Action> {
    let [_, n, k] =
        op.find(shape).filter(|[m, n, _]| *m == 64 && n.is_multiple_of(8)).ok_or_else(|| op.unknown())?;
    let [d_type, a_type, b_type] = [element(op)?, element(op)?, element(op)?];
    let d = Fragment::new(op.wgmma_fragment()?, d_type, accumulator_layout(n));
    let a_fragment = op
        .is_list()
        .then(|| op.wgmma_fragment())
        .transpose()?
        .map(|a| Fragment::new(a, a_type, a_layout(a_type, k)));
    let a_descriptor = a_fragment.is_none().then(|| op.source(Type::U64)).transpose()?;
    let (b_descriptor, adds) = (op.source(Type::U64)?, op.source(Type::PREDICATE)?);
    let fits = d.places.len() == 16 * n && a_fragment.as_ref().is_none_or(|a| a.registers.len() == 4);
    ensure!(fits && k * a_type.bytes() == 32, Unknown, "these registers for this shape");
    let mut next = |default: i64| if op.remaining() > 0 { op.immediate() } else { Ok(default) };
    let sign = (next(1)? * next(1)?) as f64;
    let mut described = |descriptor, element| {
        next(0).map(|is_transposed| Described { descriptor, element, is_mn_major: is_transposed == 1 })
    };
    let (a, b) = (a_descriptor.map(|a| described(a, a_type)).transpose()?, described(b_descriptor, b_type)?);
    collective(op, move |step| {
        let state = &step.warp.wgmma;
        let mut registers = d.registers.iter().chain(a_fragment.iter().flat_map(|a| &a.registers));
        let is_fenced =
            registers.all(|register| state.unfenced.get(register.0 as usize).is_none_or(|&lanes| lanes == 0));
        ensure!(
            state.has_fenced && is_fenced,
            Race,
            "no `wgmma.fence` follows the last use of its registers"
        );

        let (mut from, top) = (Vec::new(), step.warp.index % 4 * 16);
        let mut a_values = a_fragment.as_ref().map_or_else(|| vec![0.0; 16 * k], |a| a.read(step, 16 * k));
        let mut b_values = vec![0.0; k * n];
        a.map(|a| {
            a.read(step, top..top + 16, &mut from, |row, at, value| a_values[(row - top) * k + at] = value)
        })
        .transpose()?;
        b.read(step, 0..n, &mut from, |col, at, value| b_values[at * n + col] = sign * value)?;
        let mut sums = if step.uniform(adds, 1)? == 1 { d.read(step, 16 * n) } else { vec![0.0; 16 * n] };
        multiply_add(&mut sums, &a_values, &b_values, n);
        let tag = TAG + step.warp.wgmma.committed;
        d.write(step, tag, &sums);
        for &register in a_fragment.iter().flat_map(|a| &a.registers) {
            step.set_row(
                register,
                &step.row(register).map(|bits| u64::from(tag) << 32 | u64::from(bits as u32)),
            );
        }
        step.warp.wgmma.groups.open().push(Store { from, runs: Vec::new(), pc: step.pc });
        Ok(())
    })
}

impl Described {
    /// Starts to read the rows of A or the columns of B in `across`, and calls `put` with each element's place among
    /// them, its place along K, and its value.
    ///
    /// The addresses are the ISA's canonical layouts, in chunks of 16 bytes.
    fn read(
        self,
        step: &mut Step,
        across: std::ops::Range<usize>,
        ranges: &mut Vec<SharedRange>,
        mut put: impl FnMut(usize, usize, f64),
    ) -> Result<()> {
        let descriptor = step.uniform(self.descriptor, u64::MAX)?;
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3fff) as usize * 16);
        let span = [16, 128, 64, 32][(descriptor >> 62) as usize];
        ensure!(descriptor >> 49 & 7 == 0, Unknown, "a descriptor with a base offset");
        let (size, per_span) = (self.element.bytes(), span / 16);
        let per_chunk = 16 / size;
        let (major, minor) = match self.is_mn_major {
            true => (across.start / per_chunk..across.end / per_chunk, 0..32 / size),
            false => (0..2, across),
        };
        for (chunk, line) in minor.flat_map(|line| major.clone().map(move |chunk| (chunk, line))) {
            let offset = match (self.is_mn_major, span) {
                (true, 16) => chunk * stride + line % 8 * 16 + line / 8 * leading,
                (true, _) => {
                    chunk % per_span * 16 + chunk / per_span * leading + line % 8 * span + line / 8 * stride
                }
                (false, 16) => line % 8 * 16 + line / 8 * stride + chunk * leading,
                (false, _) => line % 8 * span + line / 8 * stride + chunk * 16,
            };
            let range = step.cluster.range(
                SharedAddress { rank: step.warp.rank, offset: swizzle(start + offset, span) },
                16,
                16,
            )?;
            for (at, bytes) in
                step.cluster.start_read(&range, step.thread(0), step.pc)?.chunks_exact(size).enumerate()
            {
                let (along, value) = (chunk * per_chunk + at, value(self.element, from_bytes(bytes)));
                if self.is_mn_major { put(along, line, value) } else { put(line, along, value) }
            }
            ranges.push(range);
        }
        Ok(())
    }
}
