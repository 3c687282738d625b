//! Faults that only a kernel can see, such as a bad index.

// The derives below generate public items without docs.
#![allow(missing_docs)]

use cubecl::prelude::*;
use kiln_runtime::BufferRef;

/// Where a kernel reports an index that is out of range, or a row that is at fault. Get one from
/// [`Launch::index_fault`](crate::Launch::index_fault) or [`pivot_fault`](crate::Launch::pivot_fault).
#[derive(CubeType)]
pub struct IndexFault {
    flag: Box<[u32]>,
    bound: usize,
}

#[cube]
impl IndexFault {
    /// Gives `index` if it is in range. Otherwise reports `position`, its place in the index
    /// tensor as it is broadcast, and gives 0. Positions saturate at 2^32 - 2.
    pub fn checked<I: Numeric>(&mut self, index: I, position: usize) -> usize {
        // Either type may be the narrower.
        let at = usize::cast_from(index);
        let valid = index >= I::from_int(0) && I::cast_from(at) == index && at < self.bound;
        if !valid {
            self.flag[0usize] = min(position, 0xffff_fffeusize) as u32 + 1;
        }
        select(valid, at, 0usize)
    }

    /// Reports `row`, unless an earlier step has reported one.
    pub fn raise(&mut self, row: usize) {
        if self.flag[0usize] == 0 {
            self.flag[0usize] = row as u32 + 1;
        }
    }
}

/// The launch argument of an [`IndexFault`]. Its clones share the flag, among the kernels of one call.
#[derive(Clone)]
pub struct IndexFaultArg {
    pub(super) flag: BufferRef,
    pub(super) bound: usize,
}

impl LaunchArg for IndexFault {
    type RuntimeArg = IndexFaultArg;
    type CompilationArg = BufferCompilationArg;

    fn register(arg: IndexFaultArg, launcher: &mut KernelLauncher) -> BufferCompilationArg {
        // SAFETY: a flag has a word.
        let flag = unsafe { BufferArg::from_raw_parts(arg.flag.placeholder(), 1) };
        <usize as LaunchArg>::register(arg.bound, launcher);
        <[u32]>::register(flag, launcher)
    }

    fn expand(arg: &BufferCompilationArg, builder: &mut KernelBuilder) -> IndexFaultExpand {
        IndexFaultExpand {
            bound: <usize as LaunchArg>::expand(&(), builder),
            flag: <Box<[u32]> as LaunchArg>::expand(arg, builder),
        }
    }
}
