//! The state of a running kernel, and the order in which its threads take turns.

mod barrier;
mod clocks;
mod cluster;
mod global;
mod launch;
mod mbarrier;
mod place;
mod shared;
mod step;
mod traffic;
mod warp;

pub(crate) use cluster::{Cluster, Load, SharedAddress, SharedRange, Store};
pub use global::Memory;
pub use launch::Launch;
pub(crate) use place::{Place, special_register};
pub(crate) use shared::Mode;
pub(crate) use step::{CONSTANT_WINDOW, LOCAL_WINDOW, SHARED_WINDOW, Space, Step};
pub use traffic::Traffic;
pub(crate) use warp::{Groups, LANES, Lanes, Row, WarpState};

/// The byte of memory that holds no value yet. It makes a NaN in every float type.
pub(crate) const POISON: u8 = 0xff;
