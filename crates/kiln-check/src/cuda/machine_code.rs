//! What a compiled kernel uses, and what counts as a fault.

use super::Arch;

/// The instructions of tensor cores.
const TENSOR_CORES: [&str; 3] = ["HMMA", "IMMA", "HGMMA"];

/// A kernel, compiled.
#[derive(Clone, Debug, Default)]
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
    /// Reads what `ptxas -v` said.
    pub(super) fn read(
        log: &str,
        listing: String,
        source: String,
        shared_bytes: usize,
    ) -> Result<Self, String> {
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
            listing,
        })
    }

    /// The number of instructions called `name`. Modifiers such as `.128` may follow, in any order.
    pub fn count(&self, name: &str) -> usize {
        let opcodes = self.listing.lines().filter_map(|line| {
            line.split_once("*/")?.1.split_whitespace().find(|word| !word.starts_with('@'))
        });
        let matches = |opcode: &&str| {
            let (mut has, mut wanted) = (opcode.trim_end_matches(';').split('.'), name.split('.'));
            has.next() == wanted.next() && wanted.all(|modifier| has.clone().any(|other| other == modifier))
        };
        opcodes.filter(matches).count()
    }
}

/// All that is wrong with the kernels of a variant that claims the instructions `claims`.
pub(super) fn faults(kernels: &[MachineCode], claims: &[&str], arch: Arch) -> Vec<String> {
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
        MachineCode::read(&log, listing, String::new(), shared_bytes).unwrap()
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
        assert!(faults(&[kernel("", 8, "FFMA", 0)], &[], Arch::Sm80).is_empty());
    }
}
