use kiln::{DType, Session, Tensor, ops::Spmm, sparse::Csr};

use super::{SESSIONS, group, numbers, pretending, refused};
use crate::{Cost, DeviceGroup, Sharded, ShardedMatmul, ShardedSpmv, Shares, Split};

const WEIGHTS: [[f64; 3]; 4] = [[1.0, 2.0, 4.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0], [50.0, 1.0, 50.0]];

fn upload(session: &Session, shape: &[usize], dtype: DType) -> Tensor {
    session.context().tensor_from_f64(&numbers(shape.iter().product(), shape[0]), shape, dtype).unwrap()
}

#[test]
fn a_tensor_is_cut_mapped_and_gathered() {
    let (group, x) = (group(), upload(&SESSIONS[1], &[3, 14], DType::F32));
    let sharded = Sharded::new(&group, &x, -1, &Shares::new(&[2.0, 0.0, 5.0]).unwrap()).unwrap();
    let places: Vec<_> =
        sharded.shards().iter().map(|shard| (group.device_of(&shard.tensor), shard.range.clone())).collect();
    assert_eq!(places, [(Ok(0), 0..4), (Ok(2), 4..14)]);
    let doubled = sharded.map(|session, shard| session.add(&shard.tensor, &shard.tensor)).unwrap();
    assert_eq!(doubled.gather(2).unwrap().to_f64(), SESSIONS[1].add(&x, &x).unwrap().to_f64());
    refused(sharded.map(|_, shard| shard.tensor.slice(1, 0..1)), "must keep 4 in dimension 1");
    refused(Sharded::new(&group, &x, 0, &Shares::new(&[1.0]).unwrap()), "1 of them, for 3 devices");
    for weights in [&[][..], &[0.0], &[2.0, -1.0], &[f64::NAN], &[f64::INFINITY]] {
        refused(Shares::new(weights), "weights");
    }
}

#[test]
fn every_split_of_a_product_gives_that_of_one_device() {
    let (group, session) = (group(), &SESSIONS[0]);
    let problems = [([21, 700, 14], DType::F32), ([21, 700, 14], DType::BF16), ([7, 21, 7], DType::I8)];
    let small = [[1, 2, 1], [0, 3, 2], [2, 0, 2]].map(|shape| (shape, DType::F32));
    for ([m, k, n], dtype) in problems.into_iter().chain(small) {
        let (a, b) = (upload(session, &[m, k], dtype), upload(session, &[k, n], dtype));
        let want = session.matmul(&a, &b).unwrap();
        for (split, weights) in [Split::Rows, Split::Columns, Split::Inner]
            .into_iter()
            .flat_map(|split| WEIGHTS.map(|weights| (split, weights)))
        {
            let product =
                ShardedMatmul::with_shares(&group, &b, split, Shares::new(&weights).unwrap()).unwrap();
            let got = product.run(&a).unwrap();
            assert_eq!(
                (got.shape(), got.dtype(), got.to_f64()),
                (want.shape(), want.dtype(), want.to_f64()),
                "{split:?} {weights:?}"
            );
            assert_eq!(group.device_of(&got), Ok(0));
            refused(product.run(&upload(session, &[m, k + 1], dtype)), "`a` has shape");
        }
    }
}

#[test]
fn the_largest_group_joins_all_its_parts() {
    let open = |_| Session::named(SESSIONS[0].backend()).unwrap();
    let (group, even) = (DeviceGroup::new((0..64).map(open)).unwrap(), Shares::new(&[1.0; 64]).unwrap());
    let session = group.session(0).unwrap();
    let x = upload(session, &[64, 64], DType::F32);
    let sharded = Sharded::new(&group, &x, 0, &even).unwrap();
    assert_eq!(sharded.gather(63).unwrap().to_f64(), x.to_f64());
    let product = ShardedMatmul::with_shares(&group, &x, Split::Columns, even).unwrap();
    assert_eq!(product.run(&x).unwrap().to_f64(), session.matmul(&x, &x).unwrap().to_f64());
    let wholes = group.on_ranks(|ranks| ranks.all_gather(&sharded.shards()[ranks.rank()].tensor)?.to_f64());
    assert_eq!(wholes.unwrap(), vec![x.to_f64(); 64]);
}

#[test]
fn a_sparse_product_is_cut_inside_its_rows() {
    let (group, session) = (group(), &SESSIONS[0]);
    for (starts, dtype) in [
        (vec![0, 0, 3, 3, 900, 901, 901, 910, 910], DType::F32),
        (vec![0, 1, 1, 3, 3, 7], DType::F32),
        (vec![0, 1400], DType::BF16),
        (vec![0, 0, 0], DType::F32),
    ] {
        let entries = starts[starts.len() - 1];
        let columns: Vec<i32> = (0..entries).map(|at| at * 7 % 12).collect();
        let [row_ptr, col_idx] = [&starts, &columns].map(|list| session.tensor(list, [list.len()]).unwrap());
        let a = Csr::new(&row_ptr, &col_idx, &upload(session, &[columns.len()], dtype), 12).unwrap();
        let x = upload(session, &[12], dtype);
        let want = session.run(&Spmm::new(&a, &x)).unwrap();
        for weights in WEIGHTS {
            let got = ShardedSpmv::with_shares(&group, &a, Shares::new(&weights).unwrap())
                .unwrap()
                .run(&x)
                .unwrap();
            assert_eq!((got.dtype(), got.to_f64()), (dtype, want.to_f64()), "{starts:?} {weights:?}");
        }
        let alone = pretending([100.0; 3]);
        assert_eq!(ShardedSpmv::new(&alone, &a).unwrap().shares().fractions(), [1.0, 0.0, 0.0]);
    }
}

#[test]
fn shares_follow_speed_and_leave_out_a_device_that_would_slow_the_job() {
    let percent =
        |shares: &Shares| shares.fractions().iter().map(|share| (share * 100.0).round()).collect::<Vec<_>>();
    let (mut group, cost) = (pretending([100.0, 300.0, 100.0]), Cost { flops: 1 << 40, bytes: 0 });
    assert_eq!(percent(&Shares::measured(&group, cost).unwrap()), [20.0, 60.0, 20.0]);
    assert_eq!(percent(&Shares::measured(&pretending([100.0, 2.0, 2.0]), cost).unwrap()), [100.0, 0.0, 0.0]);

    let b = SESSIONS[0].empty([1024, 1024], DType::F32).unwrap();
    let planned =
        |group: &_, rows| percent(ShardedMatmul::new(group, &b, rows, Split::Columns).unwrap().shares());
    assert_eq!(planned(&group, 4), [100.0, 0.0, 0.0]);
    let large = planned(&group, 100_000);
    assert!(large[1] > large[0] && large[0] > large[2] && large[2] > 10.0, "{large:?}");

    group.members[..2].iter_mut().for_each(|member| member.runs_on_host = true);
    assert_eq!(percent(&Shares::measured(&group, cost).unwrap()), [0.0, 75.0, 25.0]);
}
