//! Everyday views, and writing through them.

use kiln::{DType, Error, Result, Tensor};

use crate::SESSIONS;

fn contents(view: Result<Tensor>) -> (Vec<usize>, Vec<i32>) {
    let view = view.unwrap();
    (view.shape().to_vec(), view.to_vec().unwrap())
}

#[test]
fn views_have_pytorchs_shapes_and_elements() -> Result<()> {
    let x = SESSIONS[0].tensor(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [2, 1, 5])?;
    assert_eq!(contents(x.select(-1, -2)), (vec![2, 1], vec![3, 8]));
    assert_eq!(contents(x.select(0, 1)?.squeeze(0)?.select(0, 0)), (vec![], vec![5]));
    assert_eq!([x.squeeze(1)?, x.squeeze(0)?].map(|view| view.rank()), [2, 3]);
    let scalar = x.select(0, 1)?.squeeze(0)?.select(0, 0)?;
    assert_eq!(
        [0, -1, 1].map(|dim| scalar.squeeze(dim).map(|view| view.rank()).ok()),
        [Some(0), Some(0), None]
    );
    assert_eq!(contents(x.select(2, 1)?.unsqueeze(-1)), (vec![2, 1, 1], vec![1, 6]));
    assert_eq!(x.transpose(0, 2)?.unsqueeze(1)?.shape(), [5, 1, 1, 2]);
    let lengths =
        |x: &Tensor, chunks| x.chunk(chunks, -1).unwrap().iter().map(|part| part.shape()[2]).collect();
    let all: [Vec<_>; 4] = [lengths(&x, 2), lengths(&x, 4), lengths(&x, 9), lengths(&x.slice(2, 0..0)?, 2)];
    assert_eq!(all, [vec![3, 2], vec![2, 2, 1], vec![1; 5], vec![0, 0]]);
    assert_eq!(x.chunk(2, 2)?[1].to_vec::<i32>()?, [3, 4, 8, 9]);
    for refused in
        [x.select(0, 2), x.select(0, -3), x.select(3, 0), x.squeeze(3), x.unsqueeze(4), x.unsqueeze(-5)]
    {
        assert!(matches!(refused, Err(Error::Shape { .. })), "{refused:?}");
    }
    assert!(x.chunk(0, 0).unwrap_err().to_string().contains("at least 1"));
    Ok(())
}

#[test]
fn contiguous_copies_only_what_is_not_and_keeps_every_bit() -> Result<()> {
    for s in SESSIONS.iter() {
        for dtype in [DType::F32, DType::BF16, DType::I64, DType::Bool] {
            let bytes = (0..3 * 9001 * dtype.size()).map(|at| (at * at % 251) as u8).collect();
            let x = s.tensor_from_bytes(bytes, [3, 9001], dtype)?;
            assert!(x.contiguous()?.is(&x));
            for view in [x.transpose(0, 1)?, x.slice(1, 1..9000)?, x.slice(1, 5..6)?.broadcast_to([2, 3, 4])?]
            {
                let copy = view.contiguous()?;
                assert!(copy.layout().is_contiguous() && copy.to_bytes()? == view.to_bytes()?, "{view:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_write_to_a_view_changes_only_its_elements_and_keeps_its_turn() -> Result<()> {
    for s in SESSIONS.iter() {
        let x = s.tensor(&[0; 6], [2, 3])?;
        x.select(0, 1)?.write(&[1, 2, 3])?;
        let before = s.add(&x, &x)?;
        x.slice(1, 1..3)?.transpose(0, 1)?.write(&[4, 5, 6, 7])?;
        assert_eq!([before.to_vec::<i32>()?, x.to_vec()?], [[0, 0, 0, 2, 4, 6], [0, 4, 6, 1, 5, 7]]);
        let repeated = x.select(1, 0)?.broadcast_to([2, 2])?;
        assert!(repeated.write(&[0; 4]).unwrap_err().to_string().contains("overlaps itself"));
    }
    Ok(())
}

#[test]
fn a_large_copy_between_any_two_orders_of_dimensions_keeps_every_element() -> kiln::Result<()> {
    let shapes = [[3, 141, 5, 19], [47, 41, 3, 3], [1, 2053, 1, 9]];
    for (s, shape) in SESSIONS.iter().flat_map(|s| shapes.map(|shape| (s, shape))) {
        let values: Vec<_> = (0..shape.iter().product()).map(|at: usize| (at % 2039) as f32).collect();
        let x = s.tensor(&values, shape)?;
        for (order, dtype) in [
            ([0, 2, 3, 1], kiln::DType::F32),
            ([3, 0, 1, 2], kiln::DType::F32),
            ([2, 3, 0, 1], kiln::DType::F16),
        ] {
            let (view, back) = (x.permute(order)?, s.empty(shape, dtype)?);
            let copy = s.cast(&view, dtype)?;
            assert_eq!(copy.to_f64()?, view.to_f64()?);
            s.copy_into(&copy, &back.permute(order)?)?;
            assert_eq!(back.to_f64()?, x.to_f64()?);
        }
    }
    Ok(())
}
