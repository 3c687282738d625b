//! kiln as a guest in a process: its memory, its threads, and `fork`. Each test has a process of its own.
#![cfg(all(feature = "cpu", target_os = "linux"))]

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use kiln::{
    Backend, DType, Error, Result, Session, Tensor,
    ops::{Add, Cast, Expr, Map},
    sparse::Csr,
};

use crate::process::{child, role, succeed};

const MB: usize = 1_000_000;

/// Runs `test` with a session on the CPU, in a new process.
fn alone(test: impl FnOnce(Session) -> Result<()>) {
    match role() {
        None => drop(succeed(child("alone").env_remove("KILN_THREADS"))),
        Some(_) => test(Session::open(Backend::Cpu).unwrap()).unwrap(),
    }
}

/// A number from the `status` file in `folder`.
fn status(folder: &str, field: &str) -> usize {
    let text = fs::read_to_string(format!("{folder}/status")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn resident() -> usize {
    status("/proc/self", "VmRSS") << 10
}

/// The folders of the threads whose names start with `prefix`.
fn threads(prefix: &str) -> Vec<String> {
    let all =
        fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path().display().to_string());
    all.filter(|folder| {
        fs::read_to_string(format!("{folder}/comm")).is_ok_and(|name| name.starts_with(prefix))
    })
    .collect()
}

fn ones(s: &Session, bytes: usize) -> Result<Tensor> {
    s.run(&Map::new(1.0).shape([bytes / 4]))
}

fn eventually(holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() && start.elapsed() < Duration::from_secs(60) {
        thread::sleep(Duration::from_millis(20));
    }
    holds()
}

#[test]
fn small_results_pin_none_of_the_large_requests_around_them() {
    alone(|s| {
        let request = |size: usize| {
            let kept = s.run(&Cast::new(&ones(&s, size * MB)?.slice(0, 0..1 << 15)?, DType::F32))?;
            kept.wait().map(|()| kept)
        };
        let (mut kept, before) = (vec![request(2)?], resident());
        for size in (4..=160).step_by(2) {
            kept.push(request(size)?);
            assert!(resident() < before + 2 * 160 * MB, "{} bytes after {size} MB", resident());
        }
        assert!(kept.iter().all(|kept| kept.to_vec::<f32>() == Ok(vec![1.0; 1 << 15])));
        Ok(())
    });
}

#[test]
fn weights_take_their_own_size_and_give_it_back() {
    alone(|s| {
        let values = vec![1.0f32; 5 * MB];
        let (sizes, before) = ([5 * MB, 590_000, 280_000, 1000].repeat(20), resident());
        let weights = sizes.iter().map(|&len| s.tensor(&values[..len], [len])).collect::<Result<Vec<_>>>()?;
        let bytes = 4 * sizes.iter().sum::<usize>();
        assert_eq!(s.memory_usage()?.bytes_in_use, bytes as u64);
        assert!(resident() < before + bytes / 100 * 105, "{} bytes for {bytes}", resident() - before);
        drop(weights);
        assert!(eventually(|| resident() < before + 150 * MB && threads("kiln-memory").is_empty()));
        Ok(())
    });
}

#[test]
fn a_lack_of_memory_is_an_error_and_the_session_goes_on() {
    alone(|s| {
        let (len, one) = (100 * MB, s.tensor(&[1.0f32], [1])?);
        let (values, large, indices) =
            (vec![0.0f32; len], s.empty([len], DType::F32)?, s.empty([len], DType::I32)?);
        let (starts, snapshot) = (s.tensor(&[0, len as i32], [2])?, large.as_slice::<f32>()?);
        let (wide, sum) = (one.broadcast_to([len])?, s.tensor(&[5.0f32], [1])?);
        let hungry = |len| crate::recordings::Hungry(one.clone(), len);
        let warm = [s.add(&wide.slice(0, 0..1 << 20)?, &one)?, s.run(&hungry(1))?, s.add(&one, &one)?];
        warm.iter().try_for_each(Tensor::wait)?;
        let huge = one.broadcast_to([1 << 38])?.to_vec::<f32>();
        assert_eq!(huge, Err(Error::OutOfMemory { op: "to_vec", bytes: 1 << 40 }));

        // The program's allocator may have reserved much that it has not used.
        let limit = (status("/proc/self", "VmSize") << 10) as u64 + 200 * MB as u64;
        // SAFETY: the pointer is to a limit.
        let refused =
            unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: limit, rlim_max: limit }) };
        assert_eq!(refused, 0);
        let hoard: Vec<_> =
            std::iter::from_fn(|| kiln_launch::runtime::try_vec::<u8>("hoard", 300 * MB).ok()).collect();
        let outcomes = [
            ("tensor", s.tensor(&values, [len]).map(drop)),
            ("write", large.write(&values)),
            ("to_vec", large.to_vec::<f32>().map(drop)),
            ("add", s.add(&wide, &one)?.wait()),
            ("hungry", s.run(&hungry(len))?.wait()),
        ];
        let matrix = Csr::new(&starts, &indices, &large, 1).map(drop);
        assert_eq!(matrix, Err(Error::OutOfMemory { op: "csr", bytes: 8 * len }));
        for (op, outcome) in outcomes {
            assert_eq!(outcome, Err(Error::OutOfMemory { op, bytes: 4 * len }));
        }
        drop((hoard, snapshot));
        s.run_into(&Add::new(&sum, &one), &sum)?;
        assert_eq!((sum.to_vec::<f32>()?, large.slice(0, 0..1)?.to_vec::<f32>()?), (vec![6.0], vec![0.0]));
        Ok(())
    });
}

#[test]
fn an_idle_process_wakes_no_thread() {
    alone(|s| {
        let x = ones(&s, MB)?.reshape([500, 500])?;
        s.matmul(&x, &x)?;
        s.event().wait()?;
        let own = fs::read_link("/proc/thread-self").unwrap();
        let switches = || {
            let others = threads("")
                .into_iter()
                .filter(|folder| !folder.ends_with(own.file_name().unwrap().to_str().unwrap()));
            others
                .map(|folder| {
                    status(&folder, "voluntary_ctxt_switches") + status(&folder, "nonvoluntary_ctxt_switches")
                })
                .sum::<usize>()
        };
        thread::sleep(Duration::from_millis(500));
        assert!(eventually(|| {
            let before = switches();
            thread::sleep(Duration::from_millis(1500));
            switches() == before
        }));
        Ok(())
    });
}

#[test]
fn a_session_has_the_threads_that_it_is_given() {
    alone(|_| {
        let sum = |threads| {
            let s = Session::builder().threads(threads).open(Backend::Cpu)?;
            let x = s.run(&Map::new(Expr::normal(1)).shape([300, 1000]))?;
            s.softmax(&s.matmul(&x, &x.transpose(0, 1)?)?, 1)?.to_bytes()
        };
        assert!(sum(1).is_ok() && threads("kiln-worker").is_empty());
        let first = sum(3)?;
        assert!((0..5).all(|_| sum(3).as_ref() == Ok(&first)));
        assert_eq!(threads("kiln-worker").len() + 1, thread::available_parallelism().unwrap().get().min(3));
        assert!(
            [0, 1025].iter().all(|&threads| sum(threads).unwrap_err().to_string().contains("from 1 to 1024"))
        );
        Ok(())
    });
}

#[test]
fn the_environment_gives_the_default_number_of_threads() {
    let Some(want) = role() else {
        for (text, want) in [(" 5", "cores: 5"), ("many", "KILN_THREADS"), ("0", "KILN_THREADS")] {
            succeed(child(want).env("KILN_THREADS", text));
        }
        return;
    };
    let opened = Session::open(Backend::Cpu).map(|s| s.device().kind);
    assert!(format!("{opened:?}").contains(&want), "{opened:?}");
    assert!(Session::builder().threads(1).open(Backend::Cpu).is_ok());
}

#[test]
fn a_small_call_overtakes_the_batch_of_another_session_or_stream() {
    alone(|s| {
        let (x, out) = (ones(&s, MB)?.reshape([500, 500])?, s.empty([500, 500], DType::F32)?);
        for other in [Session::open(Backend::Cpu)?, s.stream()] {
            let small = || other.tensor(&[1], [1]).and_then(|one| other.add(&one, &one)?.to_vec::<i32>());
            small()?;
            s.matmul_into(&x, &x, &out).and_then(|()| s.sync())?;
            (0..1000).try_for_each(|_| s.matmul_into(&x, &x, &out))?;
            let done = s.event();
            thread::sleep(Duration::from_millis(20));
            assert_eq!((small()?, done.is_done()), (vec![2], false));
            done.wait()?;
        }
        Ok(())
    });
}

#[test]
fn a_forked_child_opens_a_session_and_cannot_use_its_parents() {
    alone(|s| {
        let work = |s: &Session| {
            let x = ones(s, MB)?.reshape([500, 500])?;
            s.matmul(&x, &x)?.select(0, 0)?.to_vec::<f32>()
        };
        let (x, event, is_over) = (s.tensor(&[1.0f32], [1])?, s.event(), AtomicBool::new(false));
        let in_child = || {
            let uses = [
                x.wait(),
                s.add(&x, &x).map(drop),
                s.sync(),
                event.wait(),
                s.event().wait(),
                work(&s).map(drop),
            ];
            uses.iter().all(|outcome| matches!(outcome, Err(Error::Forked { .. })))
                && Session::open(Backend::Cpu).and_then(|new| work(&new)) == Ok(vec![500.0; 500])
        };
        thread::scope(|scope| {
            // The forks meet compiles, and then kernels, with their locks held.
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    assert_eq!(work(&s), Ok(vec![500.0; 500]))
                }
            });
            // SAFETY: the child runs only kiln, and ends at once.
            let fork = |_| unsafe {
                let (child, mut status) = (libc::fork(), 0);
                if child == 0 {
                    libc::alarm(120);
                    libc::_exit(i32::from(!in_child()));
                }
                libc::waitpid(child, &mut status, 0);
                status
            };
            let statuses: Vec<_> = (0..8).map(fork).collect();
            is_over.store(true, Relaxed);
            assert_eq!(statuses, [0; 8]);
        });
        Ok(())
    });
}
