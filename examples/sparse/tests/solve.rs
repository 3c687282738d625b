//! The program, as a user runs it.

use std::{fs, process::Command};

use kiln::sparse::market;
use serde_json::Value;

/// Its JSON or its error, for a file with this end of a banner, if there is one.
fn solve(file: Option<&str>, options: &[&str]) -> Result<Value, String> {
    let (folder, mut program) =
        (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_kiln-solve")));
    if let Some(text) = file {
        let path = folder.path().join("a.mtx");
        fs::write(&path, format!("%%MatrixMarket matrix coordinate real {text}")).unwrap();
        program.arg(path);
    }
    let output = program.args(["--json", "--backend", "cpu"]).args(options).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

#[test]
fn the_poisson_problem_has_its_known_solution() {
    // Each corner of a cube of two has three neighbours, so every unknown is a third.
    let report = solve(None, &["--side", "2"]).unwrap();
    assert_eq!([&report["rows"], &report["entries"], &report["iterations"]], [8, 32, 1]);
    assert!((report["solution_norm"].as_f64().unwrap() - 8f64.sqrt() / 3.0).abs() < 1e-12, "{report}");
    assert!(report["residual"].as_f64().unwrap() < 1e-12);
}

#[test]
fn an_indefinite_matrix_with_a_zero_on_its_diagonal_is_solved_and_written() {
    let out = tempfile::NamedTempFile::new().unwrap();
    let file = "symmetric\n3 3 3\n2 1 2\n2 2 -4\n3 3 -5\n";
    let report = solve(Some(file), &["--out", out.path().to_str().unwrap()]).unwrap();
    assert_eq!([&report["method"], &report["preconditioner"]], ["bicgstab", "none"]);
    let x = market::read(out).unwrap().matrix;
    assert_eq!(x.shape, [3, 1]);
    assert!(x.entries.iter().zip([1.5, 0.5, -0.2]).all(|(got, want)| (got.2 - want).abs() < 1e-7), "{x:?}");
}

#[test]
fn each_failure_names_its_cause() {
    let failures: [(_, &[&str], _); 9] = [
        (Some("general\n2 2 2\n1 1 1\n3 1 1\n"), &[], "a.mtx: line 4: the row is `3`"),
        (Some("general\n2 3 0\n"), &[], "2 by 3"),
        (Some("general\n1000000000 1000000000 1\n1 1 1\n"), &[], "row 2 has no entry"),
        (Some("general\n1 1 1\n1 1 1e300\n"), &["--dtype", "f32"], "f32 cannot hold 1e300"),
        (Some("general\n1 1 1\n1 1 1e-42\n"), &["--dtype", "f32"], "f32 cannot hold row 1"),
        (Some("general\n1 1 1\n1 1 1e-310\n"), &[], "too large for its type"),
        (Some("general\n2 2 2\n1 1 1\n2 1 1\n"), &["--preconditioner", "ilu0"], "zero pivot in row 2"),
        (
            Some("general\n2 2 2\n1 1 1\n2 2 -2\n"),
            &["--method", "cg", "--preconditioner", "none"],
            "breakdown",
        ),
        (None, &["--side", "9", "--max-iterations", "2"], "no convergence"),
    ];
    for (file, options, cause) in failures {
        let error = solve(file, options).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_matrix_that_memory_cannot_hold_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    // Each line is two entries. Under the cap of 1 GB the first file can be read but not solved, and the second not read.
    for (lines, cause) in [(10_000_000, "out of memory for a matrix"), (33_000_000, "out of memory after")] {
        let script = format!(
            "ulimit -v 1000000; (echo %%MatrixMarket matrix coordinate pattern symmetric; echo 2 2 {lines}; \
             yes 2 1 | head -n {lines}) | \"$0\" --backend cpu /dev/stdin"
        );
        let mut shell = Command::new("sh");
        // Each of glibc's arenas counts 64 MB against the cap, and there may be one for each thread.
        shell.env("MALLOC_ARENA_MAX", "2").env("KILN_CACHE_DIR", folder.path());
        let output = shell.args(["-c", &script, env!("CARGO_BIN_EXE_kiln-solve")]).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(cause), "{output:?}");
    }
}
