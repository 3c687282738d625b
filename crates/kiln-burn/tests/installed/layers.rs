//! The layers that Burn lacks, against its dense operators.

use burn::tensor::{DType, Device, Tensor, TensorData, module::attention, ops::AttentionModuleOptions};
use kiln_burn::{
    PagedCache, Quantization, QuantizedWeight, Sequence, SparsePattern, quantized_linear, sddmm, spmm,
};

use crate::{assert_close, devices, values};

/// The result of `function`, and its inputs' gradients, in one row.
fn both_ways<const A: usize, const B: usize, const D: usize>(
    device: &Device,
    shapes: ([usize; A], [usize; B]),
    function: impl Fn(Tensor<A>, Tensor<B>) -> Tensor<D>,
) -> Tensor<1> {
    let device = device.clone().autodiff();
    let (a, b) = (values(shapes.0, 0, &device).require_grad(), values(shapes.1, 1, &device).require_grad());
    let result = function(a.clone(), b.clone());
    let grads = (result.clone() * values(result.dims(), 2, &device)).sum().backward();
    let parts = [
        result.inner().reshape([-1]),
        a.grad(&grads).unwrap().reshape([-1]),
        b.grad(&grads).unwrap().reshape([-1]),
    ];
    Tensor::cat(parts.into(), 0)
}

#[test]
fn a_gguf_weight_acts_as_its_values_on_any_thread() {
    // A block of Q8_0 is an f16 scale, here 1/16, and 32 bytes.
    let whole = |at: usize| ((at * 37) % 255) as i32 - 127;
    let block =
        |row: usize| [0x00, 0x2c].into_iter().chain((0..32).map(move |at| whole(32 * row + at) as u8));
    let (blocks, floats): (Vec<_>, Vec<_>) =
        ((0..10).flat_map(block).collect(), (0..320).map(|at| whole(at) as f32 / 16.0).collect());
    let want = both_ways(&Device::flex(), ([3, 64], [5]), |x, bias| {
        x.clone()
            .matmul(Tensor::<2>::from_data(TensorData::new(floats.clone(), [5, 64]), &x.device()).transpose())
            + bias.unsqueeze()
    });
    for device in devices().iter() {
        let weight = QuantizedWeight::new(&blocks, Quantization::Q8_0, [5, 64], device).unwrap();
        let check = || {
            assert_close(
                both_ways(device, ([3, 64], [5]), |x, bias| {
                    quantized_linear(x, &weight, Some(bias)).unwrap()
                }),
                want.clone(),
            )
        };
        check();
        std::thread::scope(|scope| scope.spawn(check).join()).unwrap();
        let refusal = QuantizedWeight::new(&blocks[1..], Quantization::Q8_0, [5, 64], device).unwrap_err();
        assert!(refusal.to_string().contains("takes 340 bytes"), "{refusal}");
    }
}

#[test]
fn sparse_products_agree_with_dense_ones() {
    let (row_ptr, col_idx) = ([0, 2, 2, 5], [3, 0, 1, 1, 2]);
    // It takes each entry to its place in the matrix of 3 by 4.
    let places = |device: &Device| {
        let is_at = |at: usize| f32::from([3, 0, 9, 9, 10][at / 12] == at % 12);
        Tensor::<2>::from_data(TensorData::new((0..60).map(is_at).collect(), [5, 12]), device)
    };
    let product = both_ways(&Device::flex(), ([5], [4, 6]), |values, dense| {
        values.unsqueeze::<2>().matmul(places(&dense.device())).reshape([3, 4]).matmul(dense)
    });
    let samples = both_ways(&Device::flex(), ([3, 6], [6, 4]), |a, b| {
        places(&a.device()).matmul(a.matmul(b).reshape([12, 1])).reshape([5])
    });
    for device in devices().iter() {
        let pattern = SparsePattern::new(&row_ptr, &col_idx, 4, device).unwrap();
        assert_close(
            both_ways(device, ([5], [4, 6]), |values, dense| spmm(&pattern, values, dense).unwrap()),
            product.clone(),
        );
        assert_close(
            both_ways(device, ([3, 6], [6, 4]), |a, b| sddmm(&pattern, a, b).unwrap()),
            samples.clone(),
        );
        assert!(SparsePattern::new(&row_ptr, &col_idx, 3, device).is_err());
        assert!(spmm(&pattern, values([4], 0, device), values([4, 6], 0, device)).is_err());
    }
}

#[test]
fn paged_attention_agrees_with_causal_attention_over_each_sequence() {
    let tokens = |device: &Device, sequence: usize| {
        [4, 2, 2].map(|heads| values([7, heads, 8], 3 * sequence + heads, device))
    };
    let whole = |sequence: usize| {
        let [q, k, v] = tokens(&Device::flex(), sequence).map(|x| x.swap_dims(0, 1).unsqueeze::<4>());
        attention(q, k, v, None, None, AttentionModuleOptions { is_causal: true, ..Default::default() })
            .squeeze_dim::<3>(0)
            .swap_dims(0, 1)
    };
    for device in devices().iter() {
        let (mut cache, pages) =
            (PagedCache::new([5, 2, 4, 8], DType::F32, device).unwrap(), [[3, 0], [1, 4]]);
        for step in [[(0, 6), (0, 2)], [(6, 1), (2, 3)]] {
            let joined = |of: &dyn Fn(usize) -> Tensor<3>| {
                Tensor::cat((0..2).map(|at| of(at).narrow(0, step[at].0, step[at].1)).collect(), 0)
            };
            let [q, k, v] = [0, 1, 2].map(|part| joined(&|at| tokens(device, at)[part].clone()));
            let sequences =
                [0, 1].map(|at| Sequence { pages: &pages[at], cached: step[at].0, new: step[at].1 });
            for (pages, cause) in [(&[3, 5][..], "page 5, but there are 5"), (&[3], "its pages hold 4")] {
                let refusal = cache.attend(
                    q.clone(),
                    v.clone(),
                    k.clone(),
                    &[Sequence { pages, ..sequences[0] }, sequences[1]],
                );
                assert!(refusal.is_err_and(|error| error.to_string().contains(cause)));
            }
            assert_close(cache.attend(q, k, v, &sequences).unwrap(), joined(&whole));
        }
    }
}
