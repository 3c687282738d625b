//! The trial by which a new group decides whether to use NCCL.

use std::{
    sync::{atomic::Ordering::Relaxed, mpsc},
    thread,
    time::Duration,
};

use kiln::{Backend, Result, Session, Tensor};
use kiln_launch::{catch_panic, runtime::cache::folder::warn_once};

use super::{BROKEN, Clique, Collective, copy, failed, joins};

/// The longest that it may take. NCCL's first call sets up its transports, which takes seconds.
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Whether some of `sessions` are joined, and NCCL gives the right values among them. If they are CUDA devices that go
/// through the host, a warning says why. A trial that hangs is an error, since it holds its devices for good.
pub(crate) fn passes(sessions: &[Session], limit: Duration) -> Result<bool> {
    let gpus: Vec<_> = sessions.iter().filter(|session| session.backend() == Backend::Cuda.name()).collect();
    let differs = |other: &&&Session| other.client().service_id() != gpus[0].client().service_id();
    let Some(pair) = gpus.iter().find(differs).map(|&other| [gpus[0].clone(), other.clone()]) else {
        return Ok(false);
    };
    let outcome = if joins(pair[0].context(), pair[1].context()) {
        let ((sender, outcome), sessions) = (mpsc::channel(), sessions.to_vec());
        let trial =
            move || drop(sender.send(catch_panic(|| run(&pair, &sessions)).map_err(failed).flatten()));
        thread::Builder::new().name("kiln-nccl".into()).spawn(trial).map_err(failed)?;
        outcome.recv_timeout(limit).map_err(|_| {
            BROKEN.store(true, Relaxed);
            failed(format!(
                "its trial has not ended after {limit:?}, and the devices are stuck in it; NCCL_DEBUG=INFO shows why, \
                 and `DeviceGroup::through_host` does without NCCL"
            ))
        })?
    } else {
        Err(failed("libnccl.so.2 did not load when the devices were opened, or an earlier call has failed"))
    };
    Ok(outcome
        .inspect_err(|error| warn_once(&format!("copies among CUDA devices go through the host: {error}")))
        .is_ok())
}

/// A copy and each collective, at a size that is no multiple of a buffer's padding.
fn run([from, to]: &[Session; 2], sessions: &[Session]) -> Result<()> {
    let (ranks, chunk) = (sessions.len(), 1001);
    let values = |rank: usize| (0..ranks * chunk).map(move |at| (at + rank) as f32);
    let upload = |session: &Session, rank| session.tensor(&values(rank).collect::<Vec<_>>(), [ranks * chunk]);
    let expect = |what: &dyn std::fmt::Debug, got: &Tensor, want: Vec<f32>| match got.to_vec::<f32>()? == want
    {
        true => Ok(()),
        false => Err(failed(format!("{what:?} gives wrong values"))),
    };
    expect(&"a copy", &copy(&upload(from, 0)?, to)?, values(0).collect())?;
    let Some(clique) = Clique::of(sessions) else { return Ok(()) };
    let sums = || values(0).map(|value| value * ranks as f32 + (ranks * (ranks - 1) / 2) as f32);
    for collective in
        [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather, Collective::Broadcast(1)]
    {
        let own = |(rank, session)| collective.buffers(session, &upload(session, rank)?, rank, ranks);
        let buffers = sessions.iter().enumerate().map(own).collect::<Result<Vec<_>>>()?;
        clique.run(collective, &buffers)?;
        for (rank, [_, got]) in buffers.iter().enumerate() {
            let want = match collective {
                Collective::AllReduce => sums().collect(),
                Collective::ReduceScatter => sums().skip(rank * chunk).take(chunk).collect(),
                Collective::AllGather => (0..ranks).flat_map(values).collect(),
                Collective::Broadcast(root) => values(root).collect(),
            };
            expect(&collective, got, want)?;
        }
    }
    Ok(())
}
