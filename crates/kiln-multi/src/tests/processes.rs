//! Each test runs this binary again under `mpirun`, with itself as the only test.

#[cfg(not(feature = "mpi"))]
#[test]
fn mpi_is_linked() {
    assert!(std::env::var_os("CI").is_none(), "CI must build with the feature `mpi`");
    kiln_check::say("NOT RUN: the collectives among processes, which need the feature `mpi`");
}

#[cfg(feature = "mpi")]
mod linked {
    use std::process::Output;

    use kiln::Session;

    use crate::{
        Communicator, ReduceOp, mpirun,
        tests::{collectives::*, refused},
    };

    fn start(test: &str, ranks: usize) -> Output {
        let mut command = mpirun(ranks, std::env::current_exe().unwrap());
        command.env("MPIEXEC_TIMEOUT", "900").args([
            "--exact",
            "--nocapture",
            &format!("tests::processes::linked::{test}"),
        ]);
        command.output().expect("`mpirun` is missing")
    }

    /// The last rank has another backend, if there is one.
    fn join() -> Communicator {
        let [rank, size] =
            ["RANK", "SIZE"].map(|name| std::env::var(format!("OMPI_COMM_WORLD_{name}")).unwrap());
        let other = (size == "3" && rank == "2").then(|| Session::named("wgpu").ok()).flatten();
        Communicator::mpi(&other.unwrap_or_else(|| Session::named("cpu").unwrap())).unwrap()
    }

    #[test]
    fn two_and_three_processes_are_ranks() {
        if Communicator::is_under_mpi() {
            let rank = join();
            refused(Communicator::mpi(rank.session()), "has been started");
            every_collective_gives_its_values(&rank);
            half_types_are_reduced_in_f32(&rank);
            a_clash_is_an_error_on_all_ranks_and_they_go_on(&rank);
            return a_rank_that_leaves_fails_the_others(rank);
        }
        for ranks in [2, 3] {
            let Output { status, stdout, stderr } = start("two_and_three_processes_are_ranks", ranks);
            let [stdout, stderr] = [&stdout, &stderr].map(|text| String::from_utf8_lossy(text));
            assert!(status.success() && stdout.matches("1 passed").count() == ranks, "{stdout}{stderr}");
        }
    }

    #[test]
    fn a_dead_rank_ends_the_job_with_an_error() {
        if Communicator::is_under_mpi() {
            let rank = join();
            if rank.rank() == 1 {
                std::process::abort();
            }
            return rank.all_reduce(&rank.session().tensor(&[1.0f32], [1]).unwrap(), ReduceOp::Sum).unwrap();
        }
        let Output { status, stderr, stdout } = start("a_dead_rank_ends_the_job_with_an_error", 2);
        let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        // Open MPI 5 wraps the message, at a place that depends on the host's name.
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(!status.success() && text.contains("process rank 1") && text.contains("signal 6"), "{text}");
    }
}
