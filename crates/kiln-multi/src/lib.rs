//! Spreads kiln's work over the devices of a machine, whatever their backends, and over MPI.
//!
//! A [`DeviceGroup`] runs a [`Graph`] of tasks, and holds [`Sharded`] tensors and operators. A [`Communicator`] has
//! the collectives, among those devices or, with the feature `mpi`, among processes.
//!
//! ```
//! use kiln_multi::{DeviceGroup, Graph, Task};
//!
//! let group = DeviceGroup::all()?;
//! let a = group.session(0)?.tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
//! let mut graph = Graph::new();
//! let a = graph.input(&a);
//! let square = graph.add(Task::new([a], |session, x| session.matmul(&x[0], &x[0])));
//! let sum = graph.add(Task::new([a, square], |session, x| session.add(&x[0], &x[1])));
//! assert_eq!(group.run(graph)?.get(sum)?.to_vec::<f32>()?, [8.0, 12.0, 18.0, 26.0]);
//! # Ok::<(), kiln::Error>(())
//! ```

mod collective;
mod copy;
mod group;
#[cfg(feature = "mpi")]
mod launcher;
mod nccl;
mod sharded;
mod speed;
mod tasks;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use collective::{Communicator, ReduceOp};
pub use group::{DeviceGroup, Load};
pub use kiln_launch::Cost;
#[cfg(feature = "mpi")]
pub use launcher::mpirun;
pub use sharded::{Shard, Sharded, ShardedMatmul, ShardedSpmv, Shares, Split};
pub use tasks::{Graph, Results, Task, TaskId};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
