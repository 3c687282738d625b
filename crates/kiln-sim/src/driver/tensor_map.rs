//! Encoding tensor maps. Interleaved layouts and packed types are not simulated.

use std::slice;

use super::{Out, Status, call, refuse, symbols};
use crate::tensor_map::{AccessMode, BYTES, TensorMap};

symbols![cuTensorMapEncodeTiled, cuTensorMapEncodeIm2col];

/// The arguments that both modes have.
struct Tensor {
    data_type: u32,
    rank: usize,
    address: u64,
    dims: *const u64,
    strides: *const u64,
    traversal_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    fill: u32,
}

/// # Safety
///
/// The arrays of `tensor` must be as long as `cuda.h` asks.
unsafe fn encode(
    out: Out<[u8; BYTES]>,
    tensor: Tensor,
    least_rank: usize,
    mode: impl FnOnce() -> AccessMode,
) -> Status {
    call(|driver| {
        let Tensor { data_type, rank, address, interleave, swizzle, fill, .. } = tensor;
        // From `UINT8` to `BFLOAT16`. The floats start at 6.
        let element_bytes =
            [1, 2, 4, 4, 8, 8, 2, 4, 8, 2].get(data_type as usize).filter(|_| fill == 0 || data_type >= 6);
        let is_valid = driver.setup.gpu.capability >= 90
            && out.as_ptr().addr().is_multiple_of(64)
            && (least_rank..=5).contains(&rank);
        let Some(&element_bytes) = element_bytes.filter(|_| is_valid && interleave == 0 && swizzle <= 3)
        else {
            return Err(refuse(format_args!(
                "a tensor map of type {data_type}, rank {rank}, interleave {interleave} and swizzle {swizzle}"
            )));
        };
        // SAFETY: the caller's promise.
        let (dims, strides, traversal_strides) = unsafe {
            let strides = slice::from_raw_parts(tensor.strides, rank - 1).to_vec();
            (
                slice::from_raw_parts(tensor.dims, rank).to_vec(),
                strides,
                slice::from_raw_parts(tensor.traversal_strides, rank).to_vec(),
            )
        };
        let (swizzle_span, fills_with_nan) = (16 << swizzle, fill == 1);
        let map = TensorMap {
            address,
            element_bytes,
            dims,
            strides,
            traversal_strides,
            mode: mode(),
            swizzle_span,
            fills_with_nan,
        };
        Ok(_ = out.write(map.encode().map_err(refuse)?))
    })
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    out: Out<[u8; BYTES]>,
    data_type: u32,
    rank: u32,
    address: u64,
    dims: *const u64,
    strides: *const u64,
    box_dims: *const u32,
    traversal_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    let rank = rank as usize;
    let tensor =
        Tensor { data_type, rank, address, dims, strides, traversal_strides, interleave, swizzle, fill };
    // SAFETY: `cuda.h` gives the lengths of the arrays.
    unsafe {
        encode(out, tensor, 1, || AccessMode::Tiled {
            box_dims: slice::from_raw_parts(box_dims, rank).to_vec(),
        })
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn cuTensorMapEncodeIm2col(
    out: Out<[u8; BYTES]>,
    data_type: u32,
    rank: u32,
    address: u64,
    dims: *const u64,
    strides: *const u64,
    lower: *const i32,
    upper: *const i32,
    channels: u32,
    pixels: u32,
    traversal_strides: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    let rank = rank as usize;
    let tensor =
        Tensor { data_type, rank, address, dims, strides, traversal_strides, interleave, swizzle, fill };
    // SAFETY: `cuda.h` gives the lengths of the arrays.
    unsafe {
        let corner = |corner| slice::from_raw_parts(corner, rank - 2).to_vec();
        encode(out, tensor, 3, || AccessMode::Im2col {
            lower: corner(lower),
            upper: corner(upper),
            channels,
            pixels,
        })
    }
}
