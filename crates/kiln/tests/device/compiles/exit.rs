//! A process that ends while a kernel compiles.

use std::{thread, time::Duration};

use kiln::ops::Matmul;

use super::*;

/// A child ends so many milliseconds after its event, which spans a compile.
const DELAYS: [u64; 6] = [0, 15, 40, 80, 130, 200];

#[test]
fn a_process_ends_cleanly_with_an_event_pending() {
    let Some(role) = role() else {
        for backend in crate::SESSIONS.iter().map(Session::backend) {
            for (way, delay) in
                ["return", "exit"].into_iter().flat_map(|way| DELAYS.map(|delay| (way, delay)))
            {
                let mut command = child(&format!("{backend} {way} {delay}"));
                let output = succeed(
                    command.env("KILN_KERNEL_CACHE_MB", "0").env("MESA_SHADER_CACHE_DISABLE", "true"),
                );
                assert!(!String::from_utf8_lossy(&output.stderr).contains("LLVM"), "{output:?}");
            }
        }
        return;
    };
    let [backend, way, delay] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
    let s = Session::named(backend).unwrap();
    let x = s.tensor(&[1.0f32; 6400], [80, 80]).unwrap();
    s.softmax(&s.run(&Matmul::new(&x, &x)).unwrap(), 1).unwrap();
    let _pending = s.event();
    thread::sleep(Duration::from_millis(delay.parse().unwrap()));
    if way == "exit" {
        std::process::exit(0);
    }
}

/// The child's compile is let go only once the process has begun to end, and must still finish.
#[test]
fn the_end_of_a_process_waits_for_a_compile_in_progress() {
    let Some(way) = role() else {
        for way in ["return", "exit"] {
            let folder = tempfile::TempDir::new().unwrap();
            succeed(
                child(way)
                    .env("KILN_CACHE_DIR", folder.path().join("kiln"))
                    .env_remove("KILN_KERNEL_CACHE_MB"),
            );
            assert_eq!(std::fs::read_dir(folder.path().join("kiln/kernels")).unwrap().count(), 1);
        }
        return;
    };
    let (s, gate) = (cpu(), hold(401.0));
    scale(&s, &number(&s, 1.0), 401.0);
    let _pending = s.event();
    while !is_being_compiled(401.0) {
        thread::yield_now();
    }
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(300));
        drop(gate);
    });
    if way == "exit" {
        std::process::exit(0);
    }
}
