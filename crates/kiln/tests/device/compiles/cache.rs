//! What one process leaves for the next.

use std::{fs, path::PathBuf, process::Stdio};

use kiln::ops::Rope;
use tempfile::TempDir;

use super::*;

/// A child's number of compiles, and the bits of its result.
type Outcome = (u64, u32);

const SIX: u32 = 6f32.to_bits();

struct Folder(TempDir);

impl Folder {
    /// A new cache. A child process gets none, and instead computes 2 times 3 on the backend that its role names.
    fn new() -> Option<Self> {
        let Some(backend) = role() else { return Some(Self(TempDir::new().unwrap())) };
        let s = Session::named(&backend).unwrap();
        let counters = (backend != "cpu").then(|| s.counters(kiln::tune::Timing::Sampled).unwrap());
        let bits = read(&scale(&s, &number(&s, 2.0), 3.0)).to_bits();
        let compiles = counters.map_or(kernel_cache::statistics().compiles, |counters| {
            counters.report().unwrap().operators[0].compiles
        });
        println!("\noutcome [{compiles}, {bits}]");
        None
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("kiln")
    }

    fn child(&self, backend: &str) -> Command {
        let mut command = child(backend);
        command
            .env("KILN_CACHE_DIR", self.path())
            .env_remove("KILN_KERNEL_CACHE_MB")
            .env("KILN_GPU_CACHE", "1");
        command
    }

    fn run(&self, variables: &[(&str, &str)]) -> Outcome {
        outcome(&succeed(self.child("cpu").envs(variables.iter().copied())))
    }

    fn entries(&self, name: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path().join(name))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }
}

fn outcome(output: &Output) -> Outcome {
    let text = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(text.lines().find_map(|line| line.strip_prefix("outcome ")).expect(&text)).unwrap()
}

#[test]
fn a_second_process_compiles_nothing_even_if_the_folder_has_moved() {
    let Some(folder) = Folder::new() else { return };
    assert_eq!([folder.run(&[]), folder.run(&[])], [(1, SIX), (0, SIX)]);
    assert_eq!(folder.entries("cubecl"), Vec::<PathBuf>::new(), "the CPU has opened the GPUs' database");
    let shipped = Folder(TempDir::new().unwrap());
    fs::rename(folder.path(), shipped.path()).unwrap();
    assert_eq!(shipped.run(&[]), (0, SIX));
}

#[test]
fn a_kernel_that_changes_under_the_same_name_gets_new_code() {
    let Some(folder) = Folder::new() else { return };
    let edited = |addend: f32| folder.run(&[(EDIT, &addend.to_bits().to_string())]);
    let nans = [0x7fc0_0001, 0x7fc0_0002].map(f32::from_bits);
    assert_eq!([10.0, 10f32.next_up(), nans[0], nans[1]].map(|addend| edited(addend).0), [1; 4]);
    assert_eq!([edited(1.0), edited(10.0)], [(1, 7f32.to_bits()), (0, 16f32.to_bits())]);
    // So does one that is compiled with other options.
    let modes = ["chain", "accumulators"].map(|mode| folder.run(&[("CUBECL_CPU_F16_EVAL", mode)]));
    assert_eq!(modes, [(1, SIX); 2]);
}

#[test]
fn a_damaged_entry_is_compiled_again_and_repaired() {
    let Some(folder) = Folder::new() else { return };
    folder.run(&[]);
    for entry in folder.entries("kernels") {
        let mut bytes = fs::read(&entry).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 0x40;
        fs::write(entry, bytes).unwrap();
    }
    assert_eq!([folder.run(&[]), folder.run(&[])], [(1, SIX), (0, SIX)]);
}

#[test]
fn processes_that_start_together_all_succeed() {
    let Some(folder) = Folder::new() else { return };
    let children = [(); 4].map(|()| folder.child("cpu").stdout(Stdio::piped()).spawn().unwrap());
    assert_eq!(children.map(|child| outcome(&child.wait_with_output().unwrap()).1), [SIX; 4]);
    assert_eq!((folder.entries("kernels").len(), folder.run(&[])), (1, (0, SIX)));
}

#[test]
fn a_size_of_zero_turns_the_cache_off_and_a_bad_one_is_refused() {
    let Some(folder) = Folder::new() else { return };
    let off = [("KILN_KERNEL_CACHE_MB", "0")];
    assert_eq!((folder.run(&off), folder.path().exists()), ((1, SIX), false));
    assert_eq!([folder.run(&[]), folder.run(&off)], [(1, SIX); 2]);
    let output = folder.child("cpu").env("KILN_KERNEL_CACHE_MB", "lots").output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("`lots` is not a whole number of MiB"),
        "{output:?}"
    );
}

#[test]
#[cfg(unix)]
fn a_folder_that_others_may_write_is_not_used_and_the_user_is_told_once() {
    let Some(folder) = Folder::new() else { return };
    folder.run(&[]);
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let output = succeed(&mut folder.child("cpu"));
    let warnings = String::from_utf8_lossy(&output.stderr).matches("can be written by other users").count();
    assert_eq!((outcome(&output), warnings), ((1, SIX), 1));
}

#[test]
fn a_gpus_kernels_are_kept_too_and_a_ruined_database_is_a_miss() {
    let Some(folder) = Folder::new() else { return };
    for backend in crate::SESSIONS.iter().map(Session::backend).filter(|&backend| backend != "cpu") {
        let run = || outcome(&succeed(&mut folder.child(backend)));
        assert_eq!([run(), run()], [(1, SIX), (0, SIX)]);
        folder.entries("cubecl").into_iter().for_each(|file| fs::write(file, [0x55; 9000]).unwrap());
        assert_eq!(run(), (1, SIX));
        fs::remove_dir_all(folder.path()).unwrap();
    }
}

#[test]
fn a_gpus_kernels_are_not_kept_unless_that_is_asked_for() {
    let Some(folder) = Folder::new() else { return };
    for backend in crate::SESSIONS.iter().map(Session::backend).filter(|&backend| backend != "cpu") {
        let run = || outcome(&succeed(folder.child(backend).env_remove("KILN_GPU_CACHE")));
        assert_eq!([run(), run()], [(1, SIX); 2]);
    }
}

/// RoPE's kernels with a cache and without differ only in whether a `ComptimeOption<usize>` is given.
#[test]
fn kernels_that_differ_in_an_optional_argument_never_get_each_others_code() {
    if let Some(backend) = role() {
        let s = Session::named(&backend).unwrap();
        let filled =
            |value: f32, shape: &[usize]| s.tensor(&vec![value; shape.iter().product()], shape).unwrap();
        let (x, position) = (filled(1.0, &[1, 2, 1, 64]), s.tensor(&[2i32], [1, 1]).unwrap());
        let plain = Rope::new(&x, &filled(1.0, &[3, 32]), &filled(0.0, &[3, 32]), &position);
        let cached = plain.clone().cache(&filled(0.0, &[1, 2, 3, 64]));
        for (rope, rows) in [(plain, &[1.0, 1.0][..]), (cached, &[0.0, 0.0, 1.0, 0.0, 0.0, 1.0])] {
            let want: Vec<f32> = rows.iter().flat_map(|&row| [row; 64]).collect();
            assert_eq!(s.run(&rope).unwrap().to_vec::<f32>().unwrap(), want);
            assert_eq!(s.prepare(&rope).unwrap().run(&rope).unwrap().to_vec::<f32>().unwrap(), want);
        }
        return;
    }
    let folder = Folder(TempDir::new().unwrap());
    let own = "[compilation]\ncache = true\n";
    fs::write(folder.0.path().join("cubecl.toml"), own).unwrap();
    for backend in crate::SESSIONS.iter().map(Session::backend) {
        for _ in 0..2 {
            succeed(&mut folder.child(backend));
            // CubeCL's own settings turn its cache on.
            let mut child = folder.child(backend);
            succeed(
                child
                    .env_remove("KILN_GPU_CACHE")
                    .env("XDG_CACHE_HOME", folder.0.path())
                    .current_dir(&folder.0),
            );
        }
    }
}

#[test]
fn kernels_run_with_cubecls_log_on() {
    let Some(folder) = Folder::new() else { return };
    let log = folder.0.path().join("cubecl.log");
    for backend in crate::SESSIONS.iter().map(Session::backend) {
        assert_eq!(outcome(&succeed(folder.child(backend).env("CUBECL_DEBUG_LOG", &log))).1, SIX);
    }
}

#[test]
fn settings_cannot_change_once_a_session_is_open() {
    drop(cpu());
    let mut settings = kernel_cache::Settings::current().unwrap().clone();
    settings.clone().install().unwrap();
    settings.max_bytes += 1;
    assert!(settings.install().unwrap_err().to_string().contains("already runs"));
}
