//! Buffers that belong to another framework, and tensors as text.

use kiln::{
    DType, Error, Layout, Session, Tensor,
    cubecl::{bytes::Bytes, server::Handle},
    ops::{Cast, Expr, IndexSelect, Map},
};

use crate::SESSIONS;

/// A session inside each backend's client, and a buffer of that client's with the numbers from 0 up to 7.
fn hosts() -> impl Iterator<Item = (Session, Handle)> {
    SESSIONS.iter().map(|outer| {
        let handle = outer.client().create_from_slice(&DType::F32.encode((0..7).map(f64::from)));
        (Session::from_client(&outer.client()).unwrap(), handle)
    })
}

fn row(session: &Session, handle: &Handle, dtype: DType, len: usize) -> kiln::Result<Tensor> {
    session.import(handle, dtype, &Layout::contiguous(&[len])?)
}

#[test]
fn each_side_sees_the_others_writes_in_the_same_memory() {
    for (first, handle) in hosts() {
        for s in [first.clone(), first.stream()] {
            first.client().write(&handle, Bytes::from_bytes_vec(DType::F32.encode((0..7).map(f64::from))));
            let layout = Layout::new(&[2, 2], &[1, 3], 1).unwrap();
            let x = s.import(&handle.clone().offset_start(4), DType::F32, &layout).unwrap();
            s.run_into(&Map::new(Expr::from(&x) * 10.0), &x).unwrap();
            let exported = x.export().unwrap();
            assert_eq!(exported.binding().memory.id(), handle.clone().binding().memory.id());
            let want = DType::F32.encode([0.0, 1.0, 20.0, 30.0, 4.0, 50.0, 60.0]);
            assert_eq!(first.client().read_one(handle.clone()).unwrap().to_vec(), want);
            assert_eq!(x.to_vec::<f32>().unwrap(), [20.0, 50.0, 30.0, 60.0]);
        }
    }
}

#[test]
fn a_result_of_kilns_can_be_read_by_cubecl_alone() {
    for (s, handle) in hosts() {
        let x = row(&s, &handle, DType::F32, 4).unwrap();
        let bytes = s.client().read_one(s.add(&x, &x).unwrap().export().unwrap()).unwrap();
        assert_eq!(bytes[..16], DType::F32.encode([0.0, 2.0, 4.0, 6.0]));
    }
}

#[test]
fn two_imports_of_one_buffer_are_seen_to_overlap() {
    for (s, handle) in hosts() {
        let floats = row(&s, &handle, DType::F32, 3).unwrap();
        let own = s.tensor(&[1.0f32; 4], [4]).unwrap();
        let again = row(&s, &own.export().unwrap().offset_start(4), DType::F32, 3).unwrap();
        let pairs = [
            (floats.clone(), row(&s, &handle.clone().offset_start(8), DType::F32, 3).unwrap()),
            (floats.clone(), row(&s, &handle.clone().offset_start(10), DType::F16, 3).unwrap()),
            (floats.clone(), row(&s, &handle, DType::F16, 3).unwrap()),
            (own.slice(0, 0..3).unwrap(), again),
        ];
        for (x, out) in pairs {
            assert!(matches!(s.run_into(&Map::like(&x, &out), &out), Err(Error::Aliasing { .. })), "{out:?}");
        }
        let apart = row(&s, &handle.clone().offset_start(12), DType::F16, 3).unwrap();
        s.run_into(&Cast::new(&floats, DType::F16), &apart).unwrap();
        assert_eq!(apart.to_f64().unwrap(), [0.0, 1.0, 2.0]);
    }
}

#[test]
fn a_buffer_that_does_not_fit_is_refused() {
    let hosts: Vec<_> = hosts().collect();
    for (at, (s, handle)) in hosts.iter().enumerate() {
        let refusal = |handle: &Handle, len| row(s, handle, DType::F32, len).unwrap_err().to_string();
        assert!(refusal(handle, 8).contains("a buffer of 7 elements"));
        assert!(refusal(&handle.clone().offset_end(8), 6).contains("a buffer of 5 elements"));
        assert!(refusal(&handle.clone().offset_start(99), 1).contains("a buffer of 0 elements"));
        assert!(refusal(&handle.clone().offset_start(2), 1).contains("starts at byte 2"));
        hosts[..at].iter().for_each(|(_, other)| assert!(refusal(other, 1).contains("another device")));
    }
}

#[test]
fn a_failed_tensor_is_not_exported_and_prints_its_error() {
    for (s, handle) in hosts() {
        let x = row(&s, &handle, DType::F32, 7).unwrap();
        let picked = s.index_select(&x, 0, &s.tensor(&[7], [1]).unwrap()).unwrap();
        let error = picked.export().unwrap_err();
        assert!(matches!(error, Error::IndexOutOfRange { bound: 7, .. }));
        assert_eq!(picked.to_string(), format!("<{error}>"));

        let (out, source) = (x, s.tensor(&[5.0f32], [1]).unwrap());
        for (index, fails) in [(1, true), (0, false)] {
            s.run_into(&IndexSelect::new(&source, 0, &s.tensor(&[index; 7], [7]).unwrap()), &out).unwrap();
            assert_eq!(out.export().is_err(), fails);
        }
    }
}

#[test]
#[cfg(feature = "ndarray")]
fn a_tensor_prints_like_an_ndarray() {
    let s = &SESSIONS[0];
    for shape in [&[][..], &[3], &[2, 0, 3], &[2, 3], &[2, 1, 2, 2], &[499], &[500], &[11, 50], &[7, 12, 12]]
    {
        let x = s.run(&Map::new(Expr::position() * 0.25).shape(shape)).unwrap();
        let x = x.permute((0..shape.len()).rev().collect::<Vec<_>>()).unwrap();
        let array = kiln::convert::to_ndarray::<f32>(&x).unwrap();
        assert_eq!(format!("{x} {x:6.1} {x:#}"), format!("{array} {array:6.1} {array:#}"));
    }
    assert_eq!(s.tensor(&[i64::MAX, -1], [2]).unwrap().to_string(), "[9223372036854775807, -1]");
    assert_eq!(s.tensor(&[true, false], [2, 1]).unwrap().to_string(), "[[true],\n [false]]");
}
