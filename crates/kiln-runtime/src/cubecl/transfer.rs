//! Allocating a GPU's buffers, and copying to and from them.

use std::ops::Range;

use cubecl::{bytes::Bytes, client::Client, server::Handle};
use cubecl_environment::stream::StreamId;

/// Buffers are padded to this many bytes, and reads start at a multiple of it: wgpu copies whole words only.
pub const GRANULE: usize = 16;

/// The size from which a long-lived buffer stays out of CubeCL's pool. The pool sizes its pages by the largest
/// buffer it has seen and keeps them, so weights would inflate it for good.
const UNPOOLED_BYTES: usize = 1 << 20;

/// `contents`, cut or padded to `size`. Give it that capacity, or it is copied.
pub(crate) fn to_bytes(mut contents: Vec<u8>, size: usize) -> Bytes {
    contents.resize(size, 0);
    Bytes::from_bytes_vec(contents)
}

/// A long-lived buffer of `size` bytes on `stream`, which is that of `client`.
pub(crate) fn allocate_dedicated(
    client: &Client,
    stream: StreamId,
    size: usize,
    contents: Option<Vec<u8>>,
) -> Handle {
    let create = |contents: Option<Vec<u8>>| match contents {
        Some(contents) => client.create(to_bytes(contents, size)),
        None => client.empty(size),
    };
    match size < UNPOOLED_BYTES {
        true => create(contents),
        // CubeCL sets the mode of the calling thread's stream, and not of the client's.
        false => stream.executes(|| client.memory_dedicated_allocation(contents, create)),
    }
}

/// Calls `read` with the bytes of `handle` in `span`.
pub(crate) fn download<T>(
    client: &Client,
    handle: Handle,
    span: Range<usize>,
    read: impl FnOnce(&[u8]) -> T,
) -> Result<T, String> {
    let skipped = span.start / GRANULE * GRANULE;
    let unread = handle.size_in_used().saturating_sub(span.end.next_multiple_of(GRANULE) as u64);
    let handle = handle.offset_start(skipped as u64).offset_end(unread);
    let bytes = client.read_one(handle).map_err(|error| error.to_string())?;
    Ok(read(&bytes[span.start - skipped..span.end - skipped]))
}
