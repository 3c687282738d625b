//! The program, on short sequences.

use std::process::{Command, Output};

use serde_json::Value;

fn train(arguments: &[&str]) -> (Output, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("short.txt"), "too short").unwrap();
    let program = env!("CARGO_BIN_EXE_kiln-train");
    let output = Command::new(program).current_dir(&folder).args(arguments).output().unwrap();
    (output, std::fs::read_to_string(folder.path().join("loss.svg")).unwrap_or_default())
}

#[test]
fn kilns_losses_fall_as_burns_do() {
    let (output, plot) =
        train(&["--with", "kiln,flex", "--steps", "30", "--length", "40", "--batch", "3", "--json"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let loss = |run: usize, step: usize| report["runs"][run]["losses"][step].as_f64().unwrap();
    assert!((0..30).all(|step| (loss(0, step) / loss(1, step) - 1.0).abs() < 1e-3), "{report}");
    assert!(loss(0, 29) < 0.75 * loss(0, 0), "{report}");
    // Each run has a curve with a point for each step.
    assert_eq!(
        plot.lines().filter(|line| line.starts_with("<polyline") && line.matches(',').count() == 30).count(),
        2
    );
}

#[test]
fn bad_input_is_refused_before_training() {
    let cases = [
        (&["missing.txt"][..], "missing.txt: No such file"),
        (&["short.txt"], "the text has 9 bytes"),
        (&["--length", "8000", "--batch", "9"], "try `--with kiln`"),
        (&["--plot", "nowhere/loss.svg"], "cannot write nowhere/loss.svg"),
    ];
    for (arguments, cause) in cases {
        let (output, _) = train(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(cause), "{message}");
    }
}
