//! All that depends on CubeCL's insides, so that an upgrade has one place to look. The CPU's compiler is the
//! exception: see `cpu/jit`.

pub mod checked;
pub mod fingerprint;
mod guard;
#[cfg(feature = "cpu")]
pub(crate) mod host;
mod packed;
mod packer;
mod passes;
mod recording_client;
#[cfg(any(feature = "metal", target_vendor = "apple"))]
mod safe_math;
pub(crate) mod signs;
mod stored_id;
mod streams;
mod transfer;

pub use self::{
    packed::{BufferRef, KernelFn, name_argument, note_compile, refuse},
    recording_client::{RecordedLaunch, RecordingClient},
    transfer::GRANULE,
};
pub(crate) use self::{
    packed::{Launches, Packed, Unpacked, compiles},
    packer::Packers,
    streams::{STREAM_SLOTS, StreamOrder, Streams, Uses},
    transfer::{allocate_dedicated, download, to_bytes},
};
#[cfg(feature = "cpu")]
pub(crate) use packed::SharedKernel;
