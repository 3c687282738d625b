//! A paged cache whose table is wrong.

use kiln::{
    Error,
    ops::{PageTable, PagedAppend, PagedAttention},
};

use crate::SESSIONS;

#[test]
fn tokens_are_appended_and_attended_to_and_a_bad_table_is_reported() {
    for s in SESSIONS.iter() {
        let step = |pages: [i32; 2], offsets: [i32; 3], lengths: [i32; 2]| {
            let table = PageTable::new(
                &s.tensor(&pages, [2, 1])?,
                &s.tensor(&offsets, [3])?,
                &s.tensor(&lengths, [2])?,
            );
            let (keys, values) = (
                s.tensor(&[0.0f32; 4], [2, 1, 2, 1])?,
                s.tensor(&[f32::NAN, f32::NAN, 1.0, f32::NAN], [2, 1, 2, 1])?,
            );
            let (zeros, new) = (s.tensor(&[0.0f32; 2], [2, 1, 1])?, s.tensor(&[3.0f32, 5.0], [2, 1, 1])?);
            let unwritten =
                s.run(&PagedAttention::new(&zeros, &keys, &values, &table))?.to_vec::<f32>().map(drop);
            s.run_all(&PagedAppend::new(&zeros, &new, &keys, &values, &table), &[&keys, &values])?;
            assert_eq!(unwritten.is_ok(), values.to_vec::<f32>().is_ok());
            s.run(&PagedAttention::new(&zeros, &keys, &values, &table))?.to_vec::<f32>()
        };
        assert_eq!(step([1, 0], [0, 1, 2], [2, 1]), Ok(vec![2.0, 5.0]));
        let culprit = |outcome| match outcome {
            Err(Error::IndexOutOfRange { argument, position, .. }) => (argument, position),
            other => panic!("{other:?}"),
        };
        assert_eq!(culprit(step([1, 2], [0, 1, 2], [2, 1])), ("block_table", 1));
        assert_eq!(culprit(step([1, 0], [0, 2, 1], [2, 1])), ("query_offsets", 2));
        assert_eq!(culprit(step([1, 0], [0, 1, 3], [2, 1])), ("query_offsets", 2));
        assert_eq!(culprit(step([1, 0], [0, 1, 2], [3, 1])), ("lengths", 0));
    }
}
