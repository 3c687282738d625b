//! The rows on the runtime under a framework's load.

mod footprint;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use footprint::{serve, status};
use kiln::{DType, Session, Tensor, ops::Cast};
use kiln_launch::Cost;
use serde_json::json;

use crate::{
    peers::{NamedCandidate, Peers, Task},
    report::{Label, Row},
    timing::{Candidate, local},
};

/// The elements of a small call: too few for its work to count.
const LEN: usize = 32;

const LIVE_TENSORS: usize = 30_000;
const THREADS: usize = 8;
const BORROWED_BYTES: usize = 16 << 20;

/// The matmuls of a long batch, and their side.
const MATMULS: usize = 1000;
const SIDE: usize = 512;

/// A kind of load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    /// A small `add` into a new tensor.
    Call,
    /// The same beside many live tensors.
    LiveTensors,
    /// Threads with a session each, which upload, run three small operators and read.
    Sessions,
    /// A small request, while another session runs a long batch.
    Latency,
    /// A slice that is copied into another by a kernel.
    Borrow,
    /// What a process of its own holds, and what it does while idle.
    Footprint,
}

impl Load {
    /// Every kind.
    pub const ALL: [Self; 6] =
        [Self::Call, Self::LiveTensors, Self::Sessions, Self::Latency, Self::Borrow, Self::Footprint];

    /// The label of its row, or what those of its rows start with.
    pub fn label(self) -> Label {
        let problem = match self {
            Self::Call => format!("add length={LEN}"),
            Self::LiveTensors => format!("add length={LEN} live-tensors={LIVE_TENSORS}"),
            Self::Sessions => format!("request sessions={THREADS}"),
            Self::Latency => format!("request beside-matmuls={MATMULS}"),
            Self::Borrow => format!("borrow bytes={BORROWED_BYTES}"),
            Self::Footprint => "footprint".into(),
        };
        Label { op: "runtime", problem, dtype: DType::F32 }
    }

    /// Its rows.
    pub fn measure(self, session: &Session, peers: &Peers) -> Result<Vec<Row>> {
        let x = session.tensor(&[1.0f32; LEN], [LEN])?;
        let add = || local(|| Ok(session.add(&x, &x).map(drop)?), || Ok(session.sync()?));
        let (ours, rivals): (Candidate, Vec<NamedCandidate>) = match self {
            Self::Call => {
                let inputs = ["a", "b"].map(|name| (name.to_string(), x.clone())).into();
                (
                    add(),
                    peers.enter(&Task {
                        op: "add",
                        attrs: json!({}),
                        inputs,
                        expected: session.add(&x, &x)?,
                    })?,
                )
            }
            Self::LiveTensors => {
                let crowded = |calls| {
                    let live =
                        (0..LIVE_TENSORS).map(|_| session.add(&x, &x)).collect::<kiln::Result<Vec<_>>>()?;
                    live[LIVE_TENSORS - 1].wait()?;
                    add()(calls)
                };
                (Box::new(crowded), vec![("none-live", add())])
            }
            Self::Sessions => {
                let own = (0..THREADS).map(|_| another(session)).collect::<Result<_>>()?;
                (together(own), vec![("one-session", together(vec![session.clone(); THREADS]))])
            }
            Self::Latency => latency(session)?,
            Self::Borrow => borrow(session),
            Self::Footprint => return footprint::measure(session, &self.label()),
        };
        Ok(vec![Row::measure(self.label(), session, "default", Cost::default(), ours, rivals)?])
    }
}

fn another(session: &Session) -> Result<Session> {
    let other = Session::named(session.backend())?;
    other.tuner().set_policy(session.tuner().policy());
    Ok(other)
}

fn request(session: &Session) -> Result<()> {
    let x = session.tensor(&[1.0f32; LEN], [1, LEN])?;
    let shares = session.softmax(&session.add(&x, &x)?, 1)?;
    ensure!(
        session.add(&shares, &shares)?.to_vec::<f32>()? == [2.0 / LEN as f32; LEN],
        "the result is wrong"
    );
    Ok(())
}

/// The candidate whose requests are shared among a thread for each of `sessions`.
fn together<'a>(sessions: Vec<Session>) -> Candidate<'a> {
    Box::new(move |calls| {
        let (start, each) = (Instant::now(), calls.div_ceil(sessions.len()));
        thread::scope(|scope| {
            let serve = |session| scope.spawn(move || (0..each).try_for_each(|_| request(session)));
            let threads: Vec<_> = sessions.iter().map(serve).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a request does not panic"))
        })?;
        Ok(start.elapsed().as_secs_f64() * calls as f64 / (each * sessions.len()) as f64)
    })
}

/// The mean time of requests that are spread over another session's batch, beside one matmul of that.
fn latency(session: &Session) -> Result<(Candidate<'_>, Vec<NamedCandidate<'_>>)> {
    let busy = another(session)?;
    let [x, out] = [(); 2].map(|()| busy.tensor(&vec![1.0f32; SIDE * SIDE], [SIDE, SIDE]));
    let (x, out): (Tensor, Tensor) = (x?, out?);
    let (waiter, multiply) = (busy.clone(), move || busy.matmul_into(&x, &x, &out));
    let (batch, queue) = (waiter.clone(), multiply.clone());
    let ours = move |calls| {
        (0..MATMULS).try_for_each(|_| queue())?;
        let (done, mut times) = (batch.event(), Vec::new());
        while times.is_empty() || !done.is_done() {
            thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            request(session)?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok(times.iter().sum::<f64>() / times.len() as f64 * calls as f64)
    };
    Ok((Box::new(ours), vec![("one-matmul", local(move || Ok(multiply()?), move || Ok(waiter.sync()?)))]))
}

/// There and back through borrowed slices, beside an upload and a read.
fn borrow(session: &Session) -> (Candidate<'_>, Vec<NamedCandidate<'_>>) {
    const COUNT: usize = BORROWED_BYTES / size_of::<f32>();
    let [source, mut target, copied] = [1.0f32, 0.0, 1.0].map(|value| vec![value; COUNT]);
    let borrowing = move || {
        target[COUNT - 1] = 0.0;
        session.scope(|scope| {
            session.copy_into(&scope.borrow(&source, [COUNT])?, &scope.borrow_mut(&mut target, [COUNT])?)
        })?;
        ensure!(target[COUNT - 1] == 1.0, "the result is wrong");
        Ok(())
    };
    let copying = move || {
        Ok(session
            .run(&Cast::new(&session.tensor(&copied, [COUNT])?, DType::F32))?
            .to_vec::<f32>()
            .map(drop)?)
    };
    (local(borrowing, || Ok(())), vec![("upload-and-read", local(copying, || Ok(())))])
}
