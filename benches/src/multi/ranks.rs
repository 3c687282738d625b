//! An all-reduce beside MPI's own call. Two processes take the samples in turns, and the first prints them.

use std::{env, time::Instant};

use anyhow::{Result, ensure};
use kiln::Session;
use kiln_launch::Cost;
use kiln_multi::{Communicator, ReduceOp, mpirun};
use mpi::{collective::SystemOperation, topology::SimpleCommunicator, traits::CommunicatorCollectives};

use crate::{
    child,
    report::{Label, Row},
    timing::Timing,
};

/// Holds the backend and the bytes, for a rank.
const VARIABLE: &str = "KILN_BENCH_ALL_REDUCE";

const ROUNDS: usize = 15;

pub(super) fn measure(label: Label, session: &Session, bytes: usize) -> Result<Row> {
    let mut command = mpirun(2, env::current_exe()?);
    command.env(VARIABLE, format!("{} {bytes}", session.backend()));
    let [ours, bare] = child::report::<[Vec<f64>; 2]>(&mut command)?.map(Timing::of);
    let mut row = Row::new(label, session, "default", Cost { flops: bytes / 4, bytes }, ours);
    row.peers.insert("mpi", bare.median);
    Ok(row)
}

pub(super) fn serve() -> Option<Result<()>> {
    let order = env::var(VARIABLE).ok()?;
    order
        .split_once(' ')
        .map(|(backend, bytes)| sample(&Session::named(backend)?, bytes.parse::<usize>()? / 4))
}

fn sample(session: &Session, len: usize) -> Result<()> {
    let (ranks, calls) = (Communicator::mpi(session)?, (50_000_000 / len).clamp(1, 1000));
    let (values, mut sums) = (vec![ranks.rank() as f32 + 1.0; len], vec![0.0f32; len]);
    let (tensor, world) = (session.tensor(&values, [len])?, SimpleCommunicator::world());
    let time = |call: &mut dyn FnMut() -> kiln::Result<()>| {
        ranks.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call()).and_then(|()| session.sync())?;
        anyhow::Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    let mut bare = || {
        world.all_reduce_into(&values[..], &mut sums[..], SystemOperation::sum());
        Ok(())
    };
    let mut ours = || ranks.all_reduce(&tensor, ReduceOp::Sum);
    bare().and_then(|()| ours())?;
    let first = tensor.to_vec::<f32>()?;
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        samples[0].push(time(&mut ours)?);
        samples[1].push(time(&mut bare)?);
    }
    ensure!(first == sums && sums.iter().all(|&sum| sum == 3.0), "the result is wrong");
    if ranks.rank() == 0 {
        println!("{}", serde_json::to_string(&samples)?);
    }
    Ok(())
}
