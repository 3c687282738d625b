//! Starts the ranks of one machine, with options that Open MPI 4 and 5 both take.
//!
//! Open MPI's own binding counts from the machine's first core, whatever the caller's affinity mask. So it is turned
//! off, and each rank starts through `taskset` with its part of that mask.

use std::{env, ffi::OsStr, process::Command, thread};

/// The command that runs `program` as `ranks` processes on this machine, under Open MPI. They exchange data through
/// shared memory. On Linux they divide the CPUs of the calling thread's affinity mask, and use no others.
pub fn mpirun(ranks: usize, program: impl AsRef<OsStr>) -> Command {
    let parallelism = thread::available_parallelism().map_or(1, usize::from);
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", &ranks.to_string()]);
    command.args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
    // Open MPI would decide this by the machine's cores, and not by those that the ranks may use.
    command.args(["--mca", "mpi_yield_when_idle", if ranks > parallelism { "1" } else { "0" }]);
    if let Some(cpus) = allowed_cpus() {
        let branch = |rank| {
            let list: Vec<_> = part(&cpus, parallelism, rank, ranks).iter().map(usize::to_string).collect();
            format!("{rank}) cpus={};; ", list.join(","))
        };
        let branches: String = (0..ranks).map(branch).collect();
        let script = format!(r#"case $OMPI_COMM_WORLD_RANK in {branches}esac; exec taskset -c $cpus "$@""#);
        command.args(["sh", "-c", &script, "sh"]);
        // At start-up, hwloc's x86 backend moves each process to every CPU in turn. Linux tells it the same topology.
        command.env("HWLOC_COMPONENTS", env::var_os("HWLOC_COMPONENTS").unwrap_or_else(|| "-x86".into()));
    }
    command.arg(program);
    command
}

/// The CPUs of one rank. A cgroup's quota may put `parallelism` below the number of `cpus`.
fn part(cpus: &[usize], parallelism: usize, rank: usize, ranks: usize) -> &[usize] {
    &cpus[rank * cpus.len() / ranks..][..(parallelism.min(cpus.len()) / ranks).max(1)]
}

/// The calling thread's affinity mask, ordered by socket and core, so that a rank gets whole cores of one socket.
#[cfg(target_os = "linux")]
fn allowed_cpus() -> Option<Vec<usize>> {
    // SAFETY: a set is plain integers, and the call writes no more than the size that it is given.
    let mask = unsafe {
        let mut mask: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&mask), &mut mask) == 0).then_some(mask)?
    };
    // SAFETY: each number is that of one of the set's bits.
    let is_allowed = |&cpu: &usize| unsafe { libc::CPU_ISSET(cpu, &mask) };
    let mut cpus: Vec<_> = (0..8 * size_of_val(&mask)).filter(is_allowed).collect();
    cpus.sort_by_cached_key(|cpu| {
        ["physical_package_id", "core_id"].map(|level| {
            let id = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{level}"));
            id.ok()?.trim().parse::<u32>().ok()
        })
    });
    Some(cpus)
}

#[cfg(not(target_os = "linux"))]
fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

#[cfg(test)]
mod tests {
    use super::part;

    #[test]
    fn ranks_get_equal_parts_of_the_mask_and_share_cpus_only_if_they_must() {
        let parts = |parallelism, ranks| -> Vec<_> {
            (0..ranks).map(|rank| part(&[2, 3, 8, 9, 12], parallelism, rank, ranks)).collect()
        };
        assert_eq!(parts(5, 1), [[2, 3, 8, 9, 12]]);
        assert_eq!(parts(5, 2), [[2, 3], [8, 9]]);
        assert_eq!(parts(2, 2), [[2], [8]]);
        assert_eq!(parts(5, 6), [[2], [2], [3], [8], [9], [12]]);
    }
}
