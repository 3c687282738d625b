//! The rows of several devices, and of several processes.

#[cfg(feature = "mpi")]
mod ranks;

use anyhow::{Result, ensure};
use kiln::{
    DType, Session, Tensor,
    ops::{Expr, Map},
};
use kiln_launch::Cost;
use kiln_multi::{DeviceGroup, Graph, ShardedMatmul, Split, Task};

use crate::{
    report::{Label, Row},
    timing::local,
};

/// The side of the sharded product.
const SIDE: usize = 1024;

/// Something that takes several devices or processes.
#[derive(Clone, Copy)]
pub enum Job {
    /// A product over all devices, beside each alone.
    Matmul(Split),
    /// A graph of so many tasks that do nothing.
    Tasks(usize),
    /// An all-reduce of so many bytes between two processes, beside MPI's call.
    AllReduce(usize),
}

impl Job {
    /// Every row.
    pub fn all() -> impl Iterator<Item = Self> {
        let products = [Split::Rows, Split::Columns, Split::Inner].map(Self::Matmul);
        products
            .into_iter()
            .chain([1000, 100_000].map(Self::Tasks))
            .chain([4096, 64_000_000].map(Self::AllReduce))
    }

    /// The label of its row.
    pub fn label(self) -> Label {
        let (op, problem) = match self {
            Self::Matmul(split) => ("sharded", format!("multi side={SIDE} split={split:?}").to_lowercase()),
            Self::Tasks(count) => ("graph", format!("multi tasks={count}")),
            Self::AllReduce(bytes) => ("all_reduce", format!("multi ranks=2 bytes={bytes}")),
        };
        Label { op, problem, dtype: DType::F32 }
    }

    /// Checks and times it, or says why it cannot run.
    pub fn measure(self, session: &Session) -> Result<Option<Row>> {
        let not_run = |reason| {
            eprintln!("NOT RUN: {}: {reason}", self.label());
            Ok(None)
        };
        let group = || {
            let others =
                Session::all()?.into_iter().filter(|other| other.device().name != session.device().name);
            DeviceGroup::new([session.clone()].into_iter().chain(others))
        };
        match self {
            Self::Matmul(split) => match group()? {
                group if group.sessions().len() == 1 => not_run("there is no second device"),
                group => self.matmul(session, &group, split).map(Some),
            },
            Self::Tasks(count) => self.tasks(session, &group()?, count).map(Some),
            #[cfg(feature = "mpi")]
            Self::AllReduce(bytes) => ranks::measure(self.label(), session, bytes).map(Some),
            #[cfg(not(feature = "mpi"))]
            Self::AllReduce(_) => not_run("the build lacks the feature `mpi`"),
        }
    }

    fn matmul(self, session: &Session, group: &DeviceGroup, split: Split) -> Result<Row> {
        // Small whole numbers, whose sums are exact on any device.
        let random = |seed| {
            session
                .run(&Map::new(Expr::uniform(seed).lt(0.5) * 2.0 - 1.0).shape([SIDE, SIDE]).dtype(DType::F32))
        };
        let (a, b) = (random(1)?, random(2)?);
        let product = ShardedMatmul::new(group, &b, SIDE, split)?;
        ensure!(product.run(&a)?.to_bytes()? == session.matmul(&a, &b)?.to_bytes()?, "the result is wrong");
        let alone = |(device, session): (usize, &Session)| {
            let (a, b, own) = (group.copy(&a, device)?, group.copy(&b, device)?, session.clone());
            anyhow::Ok((session.backend(), local(move || Ok(own.matmul(&a, &b)?.wait()?), || Ok(()))))
        };
        let peers = group.sessions().enumerate().map(alone).collect::<Result<_>>()?;
        let sharing = product.shares().fractions().iter().filter(|&&share| share > 0.0).count();
        let (cost, ours) =
            (Cost { flops: 2 * SIDE.pow(3), bytes: 3 * b.bytes() }, || Ok(product.run(&a)?.wait()?));
        Row::measure(
            self.label(),
            session,
            if sharing == 1 { "alone" } else { "shared" },
            cost,
            local(ours, || Ok(())),
            peers,
        )
    }

    /// Each task reads two earlier ones. The time takes in building the graph.
    fn tasks(self, session: &Session, group: &DeviceGroup, count: usize) -> Result<Row> {
        let value = session.tensor(&[7.0f32], [1])?;
        let run = || {
            let mut graph = Graph::new();
            let mut tasks = vec![graph.input(&value)];
            for at in 0..count {
                let task = Task::new([tasks[at / 2], tasks[at * 7 / 8]], |_, inputs: &[Tensor]| {
                    Ok(inputs[1].clone())
                });
                tasks.push(graph.add(task.priority(at as i32 % 5)));
            }
            ensure!(group.run(graph)?.get(tasks[count])?.to_vec::<f32>()? == [7.0], "the result is wrong");
            Ok(())
        };
        Row::measure(self.label(), session, "default", Cost::default(), local(run, || Ok(())), Vec::new())
    }
}

/// If this process is a rank of a row, plays that part.
pub fn serve() -> Option<Result<()>> {
    #[cfg(feature = "mpi")]
    return ranks::serve();
    #[cfg(not(feature = "mpi"))]
    None
}
