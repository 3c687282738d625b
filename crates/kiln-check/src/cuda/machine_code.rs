//! What a compiled kernel uses, and what counts as a fault.

use std::ops::RangeInclusive;

use super::Arch;

/// The instructions of tensor cores.
const TENSOR_CORES: [&str; 3] = ["HMMA", "IMMA", "HGMMA"];

/// The registers of each unit from which a producer's 40 and two consumers' 232 add up.
const POOLED_REGISTERS: usize = 168;

/// A kernel, compiled.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MachineCode {
    /// Its name.
    pub name: String,
    /// The registers of each unit.
    pub registers: usize,
    /// Its shared memory, in bytes.
    pub shared_bytes: usize,
    /// The bytes that each unit stores for lack of registers.
    pub spilled_bytes: usize,
    /// Each unit's stack, in bytes: spills, and arrays that are indexed at run time.
    pub stack_bytes: usize,
    /// Whether ptxas had to wait for each `wgmma` before the next.
    pub serialized: bool,
    /// Its CUDA C++.
    pub source: String,
    /// Its SASS.
    pub listing: String,
}

impl MachineCode {
    /// Reads what `ptxas -v` said. The listing is left empty.
    pub(super) fn read(log: &str, source: String, shared_bytes: usize) -> Result<Self, String> {
        let missing = |words: &str| format!("ptxas did not report `{words}`: {log}");
        let before = |words: &str| {
            let number =
                log.split_once(words).and_then(|(start, _)| start.split_whitespace().last()?.parse().ok());
            number.ok_or_else(|| missing(words))
        };
        let name = log.split_once("entry function '").and_then(|(_, rest)| rest.split('\'').next());
        Ok(Self {
            name: name.ok_or_else(|| missing("entry function"))?.to_string(),
            registers: before(" registers, ")?,
            shared_bytes: shared_bytes + before("bytes smem").unwrap_or(0),
            spilled_bytes: before("bytes spill stores")?,
            stack_bytes: before("bytes stack frame")?,
            serialized: log.contains("serialized"),
            source,
            listing: String::new(),
        })
    }

    /// The number of instructions called `name`. Modifiers such as `.128` may follow, in any order.
    pub fn count(&self, name: &str) -> usize {
        let opcodes = self.instructions().map(|(opcode, _)| opcode);
        let matches = |opcode: &&str| {
            let (mut has, mut wanted) = (opcode.split('.'), name.split('.'));
            has.next() == wanted.next() && wanted.all(|modifier| has.clone().any(|other| other == modifier))
        };
        opcodes.filter(matches).count()
    }

    /// Each opcode, and its operands.
    fn instructions(&self) -> impl Iterator<Item = (&str, &str)> {
        self.listing.lines().filter_map(parse).map(|(_, opcode, operands)| (opcode, operands))
    }

    /// The number of its instructions.
    pub fn size(&self) -> usize {
        self.instructions().count()
    }

    /// Its main loops: the innermost ones that use tensor cores. Each is a listing from a backward branch's target to that.
    pub fn main_loops(&self) -> Vec<Self> {
        let all = || self.listing.lines().filter_map(|line| Some((line, parse(line)?)));
        let multiplies = |range: &RangeInclusive<u64>| {
            all().any(|(_, (at, opcode, _))| {
                range.contains(&at) && TENSOR_CORES.iter().any(|name| opcode.starts_with(name))
            })
        };
        let back = |(_, (at, opcode, operands)): (_, (u64, &str, &str))| {
            let target = u64::from_str_radix(operands.rsplit_once("0x")?.1.trim(), 16).ok()?;
            (opcode.starts_with("BRA") && target < at).then_some(target..=at)
        };
        // A wait that is placed after the kernel's end branches back too.
        let end = all()
            .filter(|(_, (_, opcode, _))| *opcode == "EXIT")
            .map(|(_, (at, ..))| at)
            .max()
            .unwrap_or(u64::MAX);
        let loops: Vec<_> =
            all().filter_map(back).filter(|range| *range.end() < end && multiplies(range)).collect();
        let is_innermost = |outer: &&RangeInclusive<u64>| {
            loops.iter().all(|other| {
                other == *outer || !(outer.contains(other.start()) && outer.contains(other.end()))
            })
        };
        let listing = |range: &RangeInclusive<u64>| {
            all().filter(|(_, (at, ..))| range.contains(at)).flat_map(|(line, _)| [line, "\n"]).collect()
        };
        loops
            .iter()
            .filter(is_innermost)
            .map(|range| Self { listing: listing(range), ..Self::default() })
            .collect()
    }

    /// The first instruction, in the listing's order, that touches the sums of a `wgmma` before the wait
    /// for its batch. ptxas 13.0 has been seen to move a conversion there.
    fn early_use(&self) -> Option<String> {
        let registers = |operands: &str| -> Vec<usize> {
            let words = operands.split(|c: char| !c.is_ascii_alphanumeric());
            words.filter_map(|word| word.strip_prefix('R')?.parse().ok()).collect()
        };
        // The last batch is open, until an instruction names the scoreboard.
        let mut batches = vec![Vec::new()];
        for (opcode, operands) in self.instructions() {
            if let Some(shape) = opcode.strip_prefix("HGMMA.64x") {
                let columns: usize = shape.split('x').next()?.parse().ok()?;
                batches
                    .last_mut()?
                    .extend(registers(operands).first().map(|&first| first..first + columns / 2));
                batches.extend(operands.contains("gsb0").then(Vec::new));
            } else if opcode.starts_with("WARPGROUP.DEPBAR") {
                let pending: usize = operands.trim().rsplit_once("0x")?.1.parse().ok()?;
                batches.drain(..batches.len().saturating_sub(pending + 1));
            } else if registers(operands)
                .iter()
                .any(|register| batches.iter().flatten().any(|sums| sums.contains(register)))
            {
                return Some(format!("{opcode} {}", operands.trim()));
            }
        }
        None
    }
}

/// The address, the opcode and the operands in a line of a listing.
fn parse(line: &str) -> Option<(u64, &str, &str)> {
    let (address, rest) = line.trim_start().strip_prefix("/*")?.split_once("*/")?;
    let text = rest.split_once(';')?.0.trim();
    let text = if text.starts_with('@') { text.split_once(' ')?.1.trim() } else { text };
    let (opcode, operands) = text.split_once(' ').unwrap_or((text, ""));
    Some((u64::from_str_radix(address, 16).ok()?, opcode, operands))
}

/// What the main loops of the kernels with `mma.sync` lack, for a case whose inputs are aligned and not empty.
pub fn main_loop_faults(kernels: &[MachineCode], arch: Arch) -> Vec<String> {
    let wanted = &["LDGSTS", "LDSM", "HMMA"][usize::from(arch == Arch::Sm75)..];
    let mut faults = Vec::new();
    for kernel in kernels.iter().filter(|kernel| kernel.source.contains("mma.sync.aligned.m16n8")) {
        let loops = kernel.main_loops();
        let lacking =
            wanted.iter().filter(|name| loops.is_empty() || loops.iter().any(|body| body.count(name) == 0));
        faults.extend(lacking.map(|name| format!("{} has no {name} in its main loop", kernel.name)));
    }
    faults
}

/// All that is wrong with the kernels of a variant that claims the instructions `claims`.
pub fn faults(kernels: &[MachineCode], claims: &[&str], arch: Arch) -> Vec<String> {
    let mut faults = Vec::new();
    for kernel @ MachineCode { name, spilled_bytes, shared_bytes, .. } in kernels {
        if *spilled_bytes > 0 && TENSOR_CORES.iter().any(|instruction| kernel.count(instruction) > 0) {
            faults.push(format!("{name} spills {spilled_bytes} bytes"));
        }
        if *shared_bytes > arch.shared_bytes() {
            faults.push(format!(
                "{name} needs {shared_bytes} bytes of shared memory, of {}",
                arch.shared_bytes()
            ));
        }
        if let Some(instruction) = kernel.early_use() {
            faults.push(format!("{name} uses the sums of an unfinished wgmma in `{instruction}`"));
        }
        if kernel.count("USETMAXREG") > 0 && kernel.registers != POOLED_REGISTERS {
            faults.push(format!(
                "{name} has {} registers, so its consumers would wait for more for good",
                kernel.registers
            ));
        }
        if kernel.source.contains("__activemask") {
            faults.push(format!("{name} exchanges values among the lanes that happen to run together"));
        }
        if kernel.serialized {
            faults.push(format!("{name} has its wgmma serialized"));
        }
    }
    let lacking = claims.iter().filter(|claim| kernels.iter().all(|kernel| kernel.count(claim) == 0));
    faults.extend(lacking.map(|claim| format!("it claims {claim}, but has none")));
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(remark: &str, spills: usize, instruction: &str, shared_bytes: usize) -> MachineCode {
        let log = format!(
            "{remark}\nptxas info    : Compiling entry function 'k' for 'sm_90a'\n    16 bytes stack frame, \
             {spills} bytes spill stores, 4 bytes spill loads\nptxas info    : Used 168 registers, used 1 barriers"
        );
        let listing = format!("  /*0010*/  @!P0 {instruction} R4, R8 ;  /* 0x00 */\n     /* 0x01 */");
        MachineCode { listing, ..MachineCode::read(&log, String::new(), shared_bytes).unwrap() }
    }

    #[test]
    fn only_the_innermost_loop_with_tensor_cores_is_the_main_one() {
        let faults = |lines: [&str; 6], arch| {
            let listing = lines
                .iter()
                .enumerate()
                .map(|(at, line)| format!("/*{:04x}*/ {line} ;\n", 16 * at))
                .collect();
            let source = "mma.sync.aligned.m16n8k16".into();
            main_loop_faults(&[MachineCode { listing, source, name: "k".into(), ..Default::default() }], arch)
                .join("; ")
        };
        let lines = |back| ["LDGSTS.E", "LDSM.16", "HMMA.16816", back, "@P1 BRA 0x0", "EXIT"];
        assert_eq!(faults(lines("NOP"), Arch::Sm80), "");
        assert_eq!(faults(lines("@!P0 BRA 0x10"), Arch::Sm80), "k has no LDGSTS in its main loop");
        assert_eq!(faults(lines("@!P0 BRA 0x10"), Arch::Sm75), "");
        assert_eq!(faults(lines("BRA.U UP0, 0x20"), Arch::Sm75), "k has no LDSM in its main loop");
    }

    #[test]
    fn each_kind_of_fault_is_found() {
        let judge = |kernel| faults(&[kernel], &["HGMMA.BF16"], Arch::Sm90a).join("; ");
        let good = kernel("", 0, "HGMMA.64x256x16.F32.BF16", 227 * 1024);
        assert_eq!((good.registers, good.stack_bytes, judge(good.clone())), (168, 16, String::new()));
        assert_eq!(judge(kernel("", 8, "HGMMA.BF16", 0)), "k spills 8 bytes");
        assert!(judge(kernel("", 0, "HGMMA.BF16", 227 * 1024 + 1)).contains("232449 bytes of shared"));
        assert!(
            judge(kernel("wgmma.mma_async instructions are serialized", 0, "HGMMA.BF16", 0))
                .contains("serialized")
        );
        for other in ["HGMMA.F32", "HMMA.BF16", "FFMA"] {
            assert_eq!(judge(kernel("", 0, other, 0)), "it claims HGMMA.BF16, but has none");
        }
        assert!(
            judge(MachineCode { registers: 160, ..kernel("", 0, "USETMAXREG", 0) }).contains("160 registers")
        );
        let after = |lines: [&str; 2]| {
            let listing = ["HGMMA.64x128x16.F32.BF16 R24, gdesc[UR16], R24, gsb0", lines[0], lines[1]];
            judge(MachineCode {
                listing: listing.map(|line| format!("/*0*/ {line} ;\n")).concat(),
                ..good.clone()
            })
        };
        assert!(after(["WARPGROUP.DEPBAR.LE gsb0, 0x1", "F2FP R4, R87, R2"]).contains("`F2FP R4, R87, R2`"));
        assert_eq!(after(["WARPGROUP.DEPBAR.LE gsb0, 0x0", "F2FP R4, R87, R2"]), "");
        assert_eq!(
            after([
                "HGMMA.64x8x16.F32.BF16 R88, gdesc[UR16], R88, gsb0 ;\n/*0*/ WARPGROUP.DEPBAR.LE gsb0, 0x1",
                "F2FP R4, R87, R2"
            ]),
            ""
        );
        assert_eq!(after(["IADD3 R88, R23, UR30", "NOP"]), "");
        assert!(faults(&[kernel("", 8, "FFMA", 0)], &[], Arch::Sm80).is_empty());
    }
}
