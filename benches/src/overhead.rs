//! The rows of kiln's own overhead, beside CubeCL used directly.

use anyhow::{Result, ensure};
use cubecl::{future::block_on, prelude::*};
use kiln::{DType, Session, ops::Add};
use kiln_launch::Cost;

use crate::{
    report::{Label, Row},
    timing::local,
};

/// The elements of the sum that is launched: too few for its work to count.
const LEN: usize = 32;

/// The launches in one timed call, and in a recording.
const LAUNCHES: usize = 100;

const LENT_BYTES: usize = 64 << 20;

/// Something that kiln does on top of CubeCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overhead {
    /// Launches by `Session::run_into`.
    Session,
    /// Launches through a `KernelHandle`.
    Handle,
    /// Launches from a `Recording`.
    Recording,
    /// The start of a loan.
    Lend,
}

impl Overhead {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Session, Self::Handle, Self::Recording, Self::Lend];

    /// The label of its row.
    pub fn label(self) -> Label {
        let launch = |by| ("launch", format!("by={by} count={LAUNCHES}"));
        let (op, problem) = match self {
            Self::Session => launch("session"),
            Self::Handle => launch("handle"),
            Self::Recording => launch("recording"),
            Self::Lend => ("lend", format!("bytes={LENT_BYTES}")),
        };
        Label { op, problem, dtype: DType::F32 }
    }

    /// Checks it, and times it beside CubeCL.
    pub fn measure(self, session: &Session) -> Result<Row> {
        if self == Self::Lend { self.lend(session) } else { self.launches(session) }
    }

    fn launches(self, session: &Session) -> Result<Row> {
        let ones = [1.0f32; LEN];
        let [a, b, out] = [(); 3].map(|()| session.tensor(&ones, [LEN]));
        let (a, b, out) = (a?, b?, out?);
        let add = Add::new(&a, &b);
        let (handle, mut recording) = (session.prepare(&add)?, session.recording());
        (0..LAUNCHES).try_for_each(|_| recording.push(add.clone(), &out))?;
        let ours = || match self {
            Self::Recording => Ok(recording.replay()?),
            Self::Handle => Ok((0..LAUNCHES).try_for_each(|_| handle.run_into(&add, &out))?),
            _ => Ok((0..LAUNCHES).try_for_each(|_| session.run_into(&add, &out))?),
        };

        let client = session.client();
        let [x, y, raw_out] = [(); 3].map(|()| client.create_from_slice(f32::as_bytes(&ones)));
        let theirs = || {
            for _ in 0..LAUNCHES {
                // SAFETY: the three buffers have `LEN` values.
                unsafe {
                    let [x, y, out] =
                        [&x, &y, &raw_out].map(|handle| BufferArg::from_raw_parts(handle.clone(), LEN));
                    add_kernel::launch_unchecked(
                        &client,
                        CubeCount::new_single(),
                        CubeDim::new_single(),
                        x,
                        y,
                        out,
                    );
                }
            }
            Ok(())
        };
        // On the CPU, launches from another thread fight the workers for the cores.
        let on_its_thread = || client.exclusive(theirs)?;
        let finish = || Ok(block_on(client.sync())?);
        let peers =
            vec![("cubecl", local(theirs, finish)), ("cubecl-exclusive", local(on_its_thread, finish))];
        let cost = Cost { flops: LAUNCHES * LEN, bytes: LAUNCHES * 3 * out.bytes() };
        let ours = local(ours, || Ok(session.sync()?));
        let row = Row::measure(self.label(), session, handle.variant(), cost, ours, peers)?;
        ensure!(
            out.to_vec::<f32>()? == [2.0; LEN]
                && f32::from_bytes(&client.read_one(raw_out.clone())?) == [2.0; LEN],
            "the result is wrong"
        );
        Ok(row)
    }

    fn lend(self, session: &Session) -> Result<Row> {
        let (context, client) = (session.context(), session.context().client());
        let values: Vec<f32> = (0..LENT_BYTES / size_of::<f32>()).map(|at| at as f32).collect();
        let mut returned = values.clone();
        context.lend_mut(&mut returned)?.end()?;
        ensure!(returned == values, "the result is wrong");

        let ours = || {
            let _loan = context.lend_ref(&values)?;
            Ok(session.sync()?)
        };
        let theirs = || {
            let _buffer = client.create_from_slice(f32::as_bytes(&values));
            Ok(block_on(client.sync())?)
        };
        let (cost, peers) =
            (Cost { flops: 0, bytes: LENT_BYTES }, vec![("cubecl", local(theirs, || Ok(())))]);
        Row::measure(self.label(), session, "default", cost, local(ours, || Ok(session.sync()?)), peers)
    }
}

#[cube(launch_unchecked)]
fn add_kernel(x: &[f32], y: &[f32], out: &mut [f32]) {
    for at in 0..LEN {
        out[at] = x[at] + y[at];
    }
}
