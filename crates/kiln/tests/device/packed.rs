//! Attention on packed sequences, against each sequence alone.

use kiln::{
    Error, Result,
    ops::{Attention, RaggedAttention},
};

use crate::{
    SESSIONS,
    attention::{assert_near, waves},
};

#[test]
fn a_sequence_beside_nan_gets_the_results_and_gradients_that_it_gets_alone() -> Result<()> {
    for s in SESSIONS.iter() {
        let [q, k, v, grad] = [0.7, 1.3, 2.9, 0.4].map(|step| waves(s, &[90, 2, 32], step));
        for (tensor, rows) in
            [&q, &k, &v, &grad].into_iter().flat_map(|tensor| [(tensor, 0..7), (tensor, 81..90)])
        {
            let part = tensor.slice(0, rows)?;
            part.write(&vec![f32::NAN; part.numel()])?;
        }
        let (offsets, sinks) = (s.tensor(&[0, 7, 81, 90], [4])?, s.tensor(&[1.0f32, -2.0], [2])?);
        let own = |all: &kiln::Tensor| all.slice(0, 7..81)?.transpose(0, 1)?.unsqueeze(0);
        let packed =
            RaggedAttention::new(&q, &k, &v, &offsets, &offsets).causal(true).sinks(&sinks).log_sum_exp();
        let alone = Attention::new(&own(&q)?, &own(&k)?, &own(&v)?).causal(true).sinks(&sinks).log_sum_exp();
        let [ours, theirs] = [s.run_all(&packed, &[])?, s.run_all(&alone, &[])?];
        assert_near(&own(ours.first())?, theirs.first());
        assert_near(&ours.get("lse")?.slice(1, 7..81)?, theirs.get("lse")?);

        let alone = alone.backward(&own(&grad)?);
        let (wanted, packed) = (s.run_all(&alone, &[])?, packed.backward(&grad));
        let from_saved = s.run_all(&alone.saved(theirs.first(), theirs.get("lse")?), &[])?;
        wanted.iter().zip(from_saved.iter()).for_each(|((_, wanted), (_, got))| assert_near(got, wanted));
        for op in [packed.clone(), packed.saved(ours.first(), ours.get("lse")?)] {
            let grads = s.run_all(&op, &[])?;
            for name in ["grad_q", "grad_k", "grad_v"] {
                assert_near(&own(grads.get(name)?)?, wanted.get(name)?);
            }
        }
    }
    Ok(())
}

#[test]
fn an_offset_out_of_range_or_out_of_order_is_reported() -> Result<()> {
    for s in SESSIONS.iter() {
        let x = waves(s, &[90, 2, 32], 0.7);
        let bad = [
            ([0, 50, 40, 90], [0, 1, 2, 3], ("query_offsets", 2)),
            ([0, 1, 2, 3], [0, 1, 2, 91], ("key_offsets", 3)),
            ([-1, 1, 2, 3], [0, 1, 2, 3], ("query_offsets", 0)),
        ];
        for (queries, keys, culprit) in bad {
            let op = RaggedAttention::new(&x, &x, &x, &s.tensor(&queries, [4])?, &s.tensor(&keys, [4])?);
            for result in [s.run(&op)?, s.run(&op.backward(&x))?] {
                match result.to_vec::<f32>() {
                    Err(Error::IndexOutOfRange { argument, position, .. }) => {
                        assert_eq!((argument, position), culprit)
                    }
                    other => panic!("{other:?}"),
                }
            }
        }
    }
    Ok(())
}
