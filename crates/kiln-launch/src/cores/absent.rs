//! Stands for the module in a build without the feature `cpu`. Every launch then goes through CubeCL's queue.

use cubecl::client::Client;

use crate::{
    job::Kernels,
    meter::Launched,
    packed::{Buffers, Packed},
    storage::Storage,
};

pub(crate) enum Cores {}

impl Cores {
    pub fn of(_: &Client) -> Option<&'static Self> {
        None
    }

    pub fn address(&self, _: &Client, _: &Storage) -> Result<usize, String> {
        match *self {}
    }

    pub fn launch(&self, _: &Client, _: Kernels, _: Buffers, _: &mut Launched) -> Result<(), String> {
        match *self {}
    }

    pub fn compile<'a>(&self, _: impl Iterator<Item = &'a Packed>) {
        match *self {}
    }
}
