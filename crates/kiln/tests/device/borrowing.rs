//! Tensors in a framework's own memory.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
};

use kiln::{DType, Error, Layout, Result, Session, ops::Add};

use crate::SESSIONS;

fn is_cpu(s: &Session) -> bool {
    s.backend() == "cpu"
}

#[test]
fn a_scope_reads_and_writes_slices_and_its_tensors_then_fail() -> Result<()> {
    for s in SESSIONS.iter() {
        let (input, mut output) = ([9.0f32, 1.0, 2.0, 3.0], [0.0f32; 5]);
        let (x, y, result) = s.scope(|scope| {
            let (x, y) = (scope.borrow(&input[1..], [3])?, scope.borrow_mut(&mut output[1..4], [3])?);
            assert!(s.run_into(&Add::new(&y, &y), &x).unwrap_err().to_string().contains("read-only"));
            assert_eq!(scope.borrow::<f32>(&[], [0, 2])?.to_vec::<f32>()?, [0.0; 0]);
            s.run_into(&Add::new(&x, &x), &y)?;
            let result = s.add(&x, &y)?;
            Ok((x, y, result))
        })?;
        assert_eq!((output, result.to_vec::<f32>()?), ([0.0, 2.0, 4.0, 6.0, 0.0], vec![3.0, 6.0, 9.0]));
        s.copy_into(&result, &y)?;
        y.write(&[7.0f32; 3])?;
        for late in [s.add(&x, &x)?, x, y] {
            assert!(late.to_vec::<f32>().unwrap_err().to_string().contains("after the scope"));
        }
        assert_eq!(output, [0.0, 2.0, 4.0, 6.0, 0.0]);
    }
    Ok(())
}

#[test]
fn a_scope_reports_a_failed_write_and_ends_its_borrows_in_a_panic() -> Result<()> {
    for s in SESSIONS.iter() {
        let (mut sum, mut kept) = ([1.0f32], None);
        let failed = s.index_select(&s.tensor(&[1.0f32], [1])?, 0, &s.tensor(&[1], [1])?)?;
        let outcome = s.scope(|scope| {
            let sum = scope.borrow_mut(&mut sum, [1])?;
            s.run_into(&Add::new(&sum, &sum), &sum)?;
            s.run_into(&Add::new(&sum, &failed), &sum)
        });
        assert!(matches!(outcome, Err(Error::IndexOutOfRange { .. })) && sum == [2.0]);

        let work = || {
            s.scope::<()>(|scope| {
                kept = Some(scope.borrow_mut(&mut sum, [1])?);
                std::panic::resume_unwind(Box::new(()))
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
        assert!(kept.unwrap().to_vec::<f32>().is_err());
    }
    Ok(())
}

/// A file whose `drop` panics.
struct Brittle(Vec<u8>);

impl AsRef<[u8]> for Brittle {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new(()))
    }
}

#[test]
fn an_owner_that_panics_as_a_scope_ends_leaves_no_borrow_alive() {
    for s in SESSIONS.iter().filter(|s| is_cpu(s)) {
        let (s, mut slice, mut kept) = (Session::named(s.backend()).unwrap(), [1.0f32], Vec::new());
        let work = || {
            s.scope(|scope| {
                kept.extend([scope.borrow(&[1.0f32], [1])?, scope.borrow_mut(&mut slice, [1])?]);
                s.add(&kept[0], &s.tensor_from_mapped(&Arc::new(Brittle(vec![0; 4])), 0, [1], DType::F32)?)
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
        assert!(kept.iter().all(|late| late.to_vec::<f32>().is_err()));
    }
}

#[test]
fn queued_calls_do_not_pile_up_the_memory_that_they_adopt() -> Result<()> {
    for s in SESSIONS.iter().filter(|s| is_cpu(s)) {
        let (s, owners) = (Session::named(s.backend())?, Arc::new(()));
        let (sum, layout) = (s.tensor(&[0.0f32; 4096], [4096])?, Layout::contiguous(&[4096])?);
        for round in 0..8 {
            let mut values = vec![1.0f32; 4096];
            // SAFETY: the owner holds the values, and nothing else touches them.
            let x = unsafe {
                s.tensor_from_raw_parts(
                    values.as_mut_ptr().cast(),
                    DType::F32,
                    &layout,
                    (values, owners.clone()),
                )
            };
            s.run_into(&Add::new(&sum, &x?), &sum)?;
            // Only a call that waits for its compile stays queued.
            if round == 0 {
                s.sync()?;
            }
            assert!(Arc::strong_count(&owners) <= 2);
        }
    }
    Ok(())
}

#[test]
fn a_vector_is_taken_over_and_a_slice_of_it_never_changes() -> Result<()> {
    for s in SESSIONS.iter() {
        let values = vec![1, 2, 3, 4];
        let (address, x) = (values.as_ptr(), s.tensor_from_vec(values, [2, 2])?);
        s.run_into(&Add::new(&x, &x), &x)?;
        let row = x.select(0, 1)?.as_slice::<i32>()?;
        assert_eq!(row.as_ptr() == address.wrapping_add(2), is_cpu(s));
        s.run_into(&Add::new(&x, &x), &x)?;
        assert_eq!(*x.transpose(0, 1)?.as_slice::<i32>()?, [4, 12, 8, 16]);
        drop(x);
        assert_eq!(*row, [6, 8]);
        assert!(s.tensor_from_vec(vec![1, 2, 3], [2]).is_err());
    }
    Ok(())
}

#[test]
fn a_mapped_file_is_read_in_place_if_it_is_aligned() -> Result<()> {
    for s in SESSIONS.iter() {
        let file = Arc::new(
            [vec![9; 4], DType::F32.encode([1.0, 2.0]), vec![9], DType::F32.encode([3.0, 4.0])].concat(),
        );
        let [aligned, odd] =
            [4, 13].map(|offset| s.tensor_from_mapped(&file, offset, [2], DType::F32).unwrap());
        assert_eq!(s.add(&aligned, &odd)?.to_vec::<f32>()?, [4.0, 6.0]);
        assert_eq!(aligned.as_slice::<f32>()?.as_ptr().cast() == &raw const file[4], is_cpu(s));
        assert!(aligned.write(&[0.0f32; 2]).is_err() && odd.write(&[0.0f32; 2]).is_err());
        assert_eq!(s.tensor_from_mapped(&file, 3, [2], DType::Bool)?.to_bytes()?, [1, 0]);
        for offset in [14, usize::MAX] {
            assert!(
                s.tensor_from_mapped(&file, offset, [2], DType::F32)
                    .unwrap_err()
                    .to_string()
                    .contains("21 bytes")
            );
        }
        drop(aligned);
        assert_eq!(Arc::strong_count(&file), 1);
    }
    Ok(())
}

/// Memory whose `drop` uses the session, and then hands the memory back.
struct Owner(Vec<i32>, Session, mpsc::Sender<Vec<i32>>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.sync().unwrap();
        self.2.send(std::mem::take(&mut self.0)).unwrap();
    }
}

#[test]
fn a_pointers_owner_lives_until_the_last_queued_call() -> Result<()> {
    for s in SESSIONS.iter() {
        let ((sender, returned), mut values) = (mpsc::channel(), vec![1, 2, 3, 4, 5]);
        let (start, layout) = (values.as_mut_ptr().cast::<u8>(), Layout::new(&[2], &[2], 1)?);
        // SAFETY: the owner holds the five values, and nothing else touches them. The first call reads nothing.
        let x = unsafe {
            assert!(s.tensor_from_raw_parts(start.add(1), DType::I32, &layout, ()).is_err());
            s.tensor_from_raw_parts(start, DType::I32, &layout, Owner(values, s.clone(), sender))
        };
        assert_eq!(x.is_ok(), is_cpu(s));
        let Ok(x) = x else { continue };
        s.run_into(&Add::new(&x, &x), &x)?;
        drop(x);
        s.sync()?;
        assert_eq!(returned.recv(), Ok(vec![1, 4, 3, 8, 5]));
    }
    Ok(())
}

#[cfg(all(feature = "cpu", unix))]
mod at_the_end_of_a_mapping {
    use kiln::{Backend, Output, Tensor, ops};

    use super::*;

    struct Mapping(usize, usize);

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: `place` mapped just this.
            unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(self.0), self.1) };
        }
    }

    /// A tensor of `bytes`, which end `gap` elements before a page that cannot be touched.
    fn place(s: &Session, Output { shape, dtype }: &Output, bytes: &[u8], gap: usize) -> Tensor {
        const GUARD: usize = 1 << 16;
        let used = bytes.len() + gap * dtype.size();
        let (open, kind) = (used.next_multiple_of(GUARD), libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the bytes lie in the open part of a new mapping, which the tensor owns.
        unsafe {
            let base = libc::mmap(std::ptr::null_mut(), open + GUARD, libc::PROT_NONE, kind, -1, 0);
            assert_eq!(libc::mprotect(base, open, libc::PROT_READ | libc::PROT_WRITE), 0);
            let (start, owner) =
                (base.cast::<u8>().add(open - used), Mapping(base.expose_provenance(), open + GUARD));
            start.copy_from(bytes.as_ptr(), bytes.len());
            s.tensor_from_raw_parts(start, *dtype, &Layout::contiguous(shape).unwrap(), owner).unwrap()
        }
    }

    /// With no gap, a kernel that reads past a tensor ends the process. With one, whole vectors are misaligned.
    #[test]
    fn every_operator_gives_the_same_bits() -> Result<()> {
        let (_cores, s) = (crate::CORES.lock(), Session::open(Backend::Cpu)?);
        for operator in ops::ALL {
            let cases = DType::FLOATS.iter().flat_map(|&dtype| (operator.cases)(dtype));
            for case in cases.take(crate::fixed_cases().unwrap_or(usize::MAX)) {
                let inputs = kiln_check::dense_inputs(&s, &case, 0)?;
                let call = operator.call(inputs.clone(), case.attrs.clone())?;
                for (variant, gap) in
                    call.variants(s.device()).into_iter().flat_map(|variant| [(variant, 0), (variant, 1)])
                {
                    let want = call.run(&s, &[], Some(variant))?;
                    let moved = |x: &Tensor| place(&s, &Output::like(x), &x.to_bytes().unwrap(), gap);
                    let blank = |(_, x): (_, &Tensor)| place(&s, &Output::like(x), &vec![0; x.bytes()], gap);
                    let outs: Vec<_> = want.iter().map(blank).collect();
                    let inputs = inputs.iter().map(|(name, x)| (name.clone(), moved(x))).collect();
                    operator.call(inputs, case.attrs.clone())?.run(
                        &s,
                        &outs.iter().collect::<Vec<_>>(),
                        Some(variant),
                    )?;
                    for ((_, want), got) in want.iter().zip(&outs) {
                        assert!(want.to_bytes()? == got.to_bytes()?, "{} {case} on {variant}", operator.name);
                    }
                }
            }
        }
        Ok(())
    }
}
