//! Stands for the module in a build without the feature `cpu`. Every launch then goes through CubeCL's queue.

use cubecl::client::Client;

use crate::{
    job::{Job, Loading},
    meter::Launched,
    packed::Buffers,
    storage::Storage,
};

pub(crate) enum Cores {}

pub(crate) enum Program {}

impl Cores {
    pub fn of(_: &Client) -> Option<&'static Self> {
        None
    }

    pub fn address(&self, _: &Client, _: &Storage) -> Result<usize, String> {
        match *self {}
    }

    pub fn load(&self, _: &mut Job) {
        match *self {}
    }

    pub fn launch(&self, _: &Client, _: &Loading, _: Buffers, _: &mut Launched) -> Result<(), String> {
        match *self {}
    }
}

impl Program {
    pub fn is_ready(&self) -> bool {
        match *self {}
    }

    pub fn wait(&self) {
        match *self {}
    }
}
