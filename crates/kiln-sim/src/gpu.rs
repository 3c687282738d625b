//! The simulated GPUs. Their limits are those of the CUDA programming guide's table of compute capabilities.

/// A GPU with its real limits, but only [`MULTIPROCESSORS`](Self::MULTIPROCESSORS).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its name in options.
    pub name: &'static str,
    /// Its compute capability, times ten.
    pub capability: u32,
    /// The most shared memory of a block, in bytes.
    pub shared_bytes: usize,
    pub(crate) product: &'static str,
    pub(crate) memory_bytes: usize,
    pub(crate) l2_bytes: usize,
}

#[allow(missing_docs)]
impl Gpu {
    pub const H100: Self = Self::new("h100", "NVIDIA H100", 90, 227, 80, 50);
    pub const A100: Self = Self::new("a100", "NVIDIA A100", 80, 163, 40, 40);
    pub const RTX4090: Self = Self::new("rtx4090", "NVIDIA GeForce RTX 4090", 89, 99, 24, 72);
    pub const T4: Self = Self::new("t4", "Tesla T4", 75, 64, 16, 4);
    pub const ALL: [Self; 4] = [Self::H100, Self::A100, Self::RTX4090, Self::T4];

    /// So few that persistent kernels wrap around at small sizes.
    pub const MULTIPROCESSORS: usize = 4;
    pub(crate) const MAX_THREADS: u32 = 1024;
    pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
    pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
    pub(crate) const MAX_CLUSTER: u32 = 8;
    pub(crate) const REGISTERS: u32 = 65_536;

    const fn new(
        name: &'static str,
        product: &'static str,
        capability: u32,
        shared_kib: usize,
        memory_gib: usize,
        l2_mib: usize,
    ) -> Self {
        let (shared_bytes, memory_bytes, l2_bytes) = (shared_kib << 10, memory_gib << 30, l2_mib << 20);
        Self { name, product, capability, shared_bytes, memory_bytes, l2_bytes }
    }
}

impl std::str::FromStr for Gpu {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|gpu| gpu.name == name).ok_or_else(|| {
            let names = Self::ALL.map(|gpu| gpu.name).join(", ");
            format!("there is no simulated GPU `{name}`; choose from {names}")
        })
    }
}
