//! What one rank does and expects, whatever links it to the others.

use kiln::{DType, Tensor};

use super::{group, numbers, refused, spoilt};
use crate::{
    Communicator,
    ReduceOp::{Mean, Sum},
};

fn upload(rank: &Communicator, values: &[f64], shape: &[usize], dtype: DType) -> Tensor {
    rank.session().context().tensor_from_f64(values, shape, dtype).unwrap()
}

pub fn every_collective_gives_its_values(rank: &Communicator) {
    let (own, size) = (rank.rank(), rank.size());
    let large = (vec![6, 50_001], DType::F32);
    let small =
        [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64].map(|dtype| (vec![6, 5], dtype));
    for (shape, dtype) in small.into_iter().chain([large, (vec![6, 0], DType::F32)]) {
        let (count, of) = (shape[0] * shape[1], |rank| numbers(shape[0] * shape[1], rank));
        let (mine, all) = (|| upload(rank, &of(own), &shape, dtype), (0..size).map(of).collect::<Vec<_>>());
        let sums: Vec<f64> = (0..count).map(|at| all.iter().map(|values| values[at]).sum()).collect();

        let tensor = mine();
        assert_eq!(rank.all_gather(&tensor).unwrap().to_f64().unwrap(), all.concat());
        let part = rank.reduce_scatter(&tensor, Sum).unwrap();
        assert_eq!((part.shape(), part.dtype()), (&[6 / size, shape[1]][..], dtype));
        assert_eq!(part.to_f64().unwrap(), sums[own * count / size..(own + 1) * count / size]);
        assert_eq!(tensor.to_f64().unwrap(), all[own]);
        rank.all_reduce(&tensor, Sum).unwrap();
        assert_eq!(tensor.to_f64().unwrap(), sums);

        let tensor = mine();
        rank.broadcast(&tensor, size - 1).unwrap();
        assert_eq!(tensor.to_f64().unwrap(), all[size - 1]);
    }
    // Views are written where they lie.
    let whole = upload(rank, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2], DType::F32);
    rank.all_reduce(&whole.slice(0, 2..3).unwrap(), Sum).unwrap();
    rank.all_reduce(&whole.slice(1, 0..1).unwrap(), Sum).unwrap();
    let times = size as f64;
    assert_eq!(whole.to_f64().unwrap(), [times, 2.0, 3.0 * times, 4.0, 5.0 * times * times, 6.0 * times]);
    rank.barrier().unwrap();
}

pub fn half_types_are_reduced_in_f32(rank: &Communicator) {
    // In bf16, 256 + 1 is 256. In f16 the sum below is infinite.
    let small = upload(rank, &[if rank.rank() == 0 { 256.0 } else { 1.0 }], &[], DType::BF16);
    rank.all_reduce(&small, Sum).unwrap();
    assert_eq!(small.to_f64().unwrap(), [if rank.size() == 3 { 258.0 } else { 256.0 }]);
    let large = upload(rank, &[60_000.0; 6], &[6], DType::F16);
    assert!(
        rank.reduce_scatter(&large, Mean).unwrap().to_f64().unwrap().iter().all(|&mean| mean == 60_000.0)
    );
    rank.all_reduce(&large, Mean).unwrap();
    assert_eq!(large.to_f64().unwrap(), [60_000.0; 6]);
}

pub fn a_clash_is_an_error_on_all_ranks_and_they_go_on(rank: &Communicator) {
    let is_odd = rank.rank() == 1;
    let ones = |shape: &[usize], dtype| upload(rank, &vec![1.0; shape.iter().product()], shape, dtype);
    let plain = ones(&[2], DType::F32);
    let shaped = ones(if is_odd { &[3, 2] } else { &[2, 3] }, DType::F32);
    refused(rank.all_reduce(&shaped, Sum), "of f32 [2, 3], and rank 1 all_reduce (Sum) of f32 [3, 2]");
    refused(rank.all_reduce(&ones(&[2], if is_odd { DType::F16 } else { DType::F32 }), Sum), "f16 [2]");
    refused(rank.all_reduce(&plain, if is_odd { Mean } else { Sum }), "(Mean)");
    refused(rank.broadcast(&plain, usize::from(is_odd)), "from rank 1");
    refused(if is_odd { rank.barrier() } else { rank.all_gather(&plain).map(drop) }, "rank 1 barrier");
    refused(rank.broadcast(&plain, 3), "no rank 3");
    refused(rank.reduce_scatter(&ones(&[5], DType::F32), Sum), "does not part evenly");
    refused(rank.all_gather(&ones(&[], DType::F32)), "out of range");
    refused(rank.all_reduce(&ones(&[2], DType::I32), Mean), "is i32");
    let odd = |tensor: Tensor| if is_odd { tensor } else { plain.clone() };
    refused(rank.all_reduce(&odd(ones(&[2], DType::F32).freeze()), Sum), "read-only");
    refused(rank.all_reduce(&odd(spoilt(rank.session()).unwrap()), Sum), "out of the range");
    rank.all_reduce(&plain, Sum).unwrap();
    assert_eq!(
        (plain.to_f64().unwrap(), shaped.to_f64().unwrap()),
        (vec![rank.size() as f64; 2], vec![1.0; 6])
    );
}

pub fn a_rank_that_leaves_fails_the_others(rank: Communicator) {
    let tensor = upload(&rank, &[1.0], &[1], DType::F32);
    if rank.rank() != 1 {
        refused(rank.all_reduce(&tensor, Sum), "rank 1 has left");
        refused(rank.barrier(), "rank 1 has left");
    }
}

#[test]
fn devices_of_different_backends_are_ranks() {
    let work = |rank: Communicator| {
        every_collective_gives_its_values(&rank);
        half_types_are_reduced_in_f32(&rank);
        a_clash_is_an_error_on_all_ranks_and_they_go_on(&rank);
        a_rank_that_leaves_fails_the_others(rank);
    };
    group().on_ranks(work).unwrap();
}

#[test]
fn one_device_alone_is_a_rank() {
    let alone = crate::DeviceGroup::new([super::SESSIONS[0].clone()]).unwrap();
    alone.on_ranks(|rank| every_collective_gives_its_values(&rank)).unwrap();
}

#[test]
fn a_rank_that_panics_is_an_error_and_holds_up_no_other() {
    let work = |rank: Communicator| {
        assert_ne!(rank.rank(), 2, "on purpose");
        refused(rank.barrier(), "rank 2 has left");
    };
    refused(group().on_ranks(work), "on purpose");
}
