//! The replay and benchmark programs, as users run them.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Writes a case whose tensors are flat `f32`.
fn case(folder: &Path, name: &str, op: &str, [attrs, views]: [Value; 2], tensors: &[(&str, &[f32])]) {
    let bytes: Vec<Vec<u8>> =
        tensors.iter().map(|(_, values)| values.iter().flat_map(|x| x.to_le_bytes()).collect()).collect();
    let view = |bytes| TensorView::new(Dtype::F32, vec![<[u8]>::len(bytes) / 4], bytes).unwrap();
    let tensors = tensors.iter().zip(&bytes).map(|((name, _), bytes)| (name, view(bytes)));
    let metadata = [("op", op.into()), ("attrs", attrs.to_string()), ("views", views.to_string())];
    let metadata = metadata.into_iter().map(|(key, value)| (key.into(), value)).collect();
    safetensors::serialize_to_file(tensors, Some(metadata), &folder.join(format!("{name}.safetensors")))
        .unwrap();
}

fn replay(options: &[&str], cases: &Path, results: &Path) -> Output {
    Command::new(env!("CARGO_BIN_EXE_kiln-replay")).args(options).args([cases, results]).output().unwrap()
}

fn bench(options: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_kiln-bench")).args(options).output().unwrap()
}

#[track_caller]
fn refused(output: Output, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(words), "{message}");
}

#[test]
fn every_case_gets_its_result_or_its_error() {
    let (cases, results) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (cases, results) = (cases.path(), results.path());
    let pair: [(&str, &[f32]); 2] = [("a", &[1.0, 2.0, 3.0]), ("b", &[10.0])];
    let views = json!({
        "a": { "offset": 0, "shape": [2], "strides": [2] },
        "out": { "offset": 1, "shape": [2], "strides": [1] },
    });
    case(cases, "v1.views", "add", [json!({}), views], &[pair[0], pair[1], ("out", &[7.0; 4])]);
    case(cases, "op", "levitate", [json!({}), json!({})], &pair);
    case(cases, "attr", "add", [json!({ "alpha": 2 }), json!({})], &pair);
    case(cases, "stray", "add", [json!({}), json!({ "c": { "shape": [], "strides": [] } })], &pair);
    case(cases, "outside", "add", [json!({}), json!({ "a": { "shape": [4], "strides": [1] } })], &pair);
    fs::write(cases.join("cut.safetensors"), [9, 0, 0]).unwrap();
    fs::write(results.join("v1.views.error"), "from an earlier run").unwrap();

    assert!(replay(&[], cases, results).status.success());
    let bytes = fs::read(results.join("v1.views.safetensors")).unwrap();
    let expected = [7.0f32, 11.0, 13.0, 7.0].map(f32::to_le_bytes).concat();
    assert_eq!(SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap().data(), expected);
    let errors = [
        ("op", "`levitate`"),
        ("attr", "`alpha`"),
        ("stray", "`c`"),
        ("outside", "out of range"),
        ("cut", "safetensors"),
    ];
    for (name, words) in errors {
        let message = fs::read_to_string(results.join(format!("{name}.error"))).unwrap();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(fs::read_dir(results).unwrap().count(), 6);

    assert!(replay(&["--variant", "tiles"], cases, results).status.success());
    assert!(results.join("v1.views.unsupported").exists() && !results.join("v1.views.safetensors").exists());
    refused(replay(&["--variant", "fastest"], cases, results), "`fastest`");
    refused(replay(&[], cases, &cases.join(".")), "overwrite the cases");
    refused(replay(&[], &cases.join("absent"), results), "absent");
}

#[test]
fn the_benchmark_writes_the_rows_that_its_filter_names() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("rows.json");
    let output = bench(&[
        "--filter",
        "matmul a=256x256",
        "--json",
        file.to_str().unwrap(),
        "--charts",
        folder.path().to_str().unwrap(),
    ]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let rows: Vec<Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let [row] = &rows[..] else { panic!("{rows:?}") };
    let fields = ["op", "problem", "dtype", "flops", "peers"].map(|field| &row[field]);
    assert_eq!(json!(fields), json!(["matmul", "a=256x256 b=256x256", "f32", 1 << 25, {}]));
    assert!(row["backend"].is_string() && row["variant"].is_string() && row["seconds"].is_f64());
    let chart = fs::read_to_string(folder.path().join("roofline.svg")).unwrap();
    assert!(chart.starts_with("<svg") && chart.contains("matmul") && chart.contains("<circle"), "{chart}");
    refused(bench(&["--filter", "levitate"]), "no row matches");
}

/// `kiln-probe`, with its cache in `cache`.
fn probe(cache: &Path, options: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kiln-probe"));
    command.args(options).env("KILN_CACHE_DIR", cache);
    command
}

#[track_caller]
fn printed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[test]
fn the_list_of_devices_has_figures_and_a_reason_and_obeys_the_environment() {
    let cache = TempDir::new().unwrap();
    let devices = || probe(cache.path(), &["devices", "--json"]);
    let survey: Value = serde_json::from_str(&printed(&mut devices())).unwrap();
    let found = survey["devices"].as_array().unwrap();
    assert!(survey["choice"].is_u64() && survey["reason"].is_string(), "{survey}");
    for device in found {
        assert!(device["figures"]["flops"].as_f64().unwrap() > 0.0, "{survey}");
        let named: Value = serde_json::from_str(&printed(
            devices().env("KILN_BACKEND", device["backend"].as_str().unwrap()),
        ))
        .unwrap();
        assert_eq!(
            named["devices"][named["choice"].as_u64().unwrap() as usize]["backend"],
            device["backend"]
        );
        // The second run takes the figures from the cache.
        assert!(named["devices"].as_array().unwrap().contains(device), "{named} {survey}");
    }
    refused(devices().env("KILN_BACKEND", "tpu").output().unwrap(), "`tpu`: KILN_BACKEND names it");
    refused(probe(cache.path(), &["variants"]).env("KILN_TUNE", "fast").output().unwrap(), "choose from hot");
}

#[test]
fn tuning_ahead_fills_the_cache_once() {
    let cache = TempDir::new().unwrap();
    let options = ["tune", "--backend", "cpu", "--filter", "matmul a=2x576"];
    assert!(printed(&mut probe(cache.path(), &options)).contains("Tuned 2 problems"));
    assert!(printed(&mut probe(cache.path(), &options)).contains("Tuned 0 problems"));
    refused(probe(&cache.path().join("tuning.json/below"), &options).output().unwrap(), "cannot write");
    refused(probe(cache.path(), &["tune", "--budget", "NaN"]).output().unwrap(), "--budget");
}

/// Lavapipe's folder has a newer libgcc than many systems, whose functions a kernel must not come to need.
#[test]
fn casts_on_the_cpu_need_no_library_beyond_the_systems() {
    let mut probe = Command::new(env!("CARGO_BIN_EXE_kiln-probe"));
    probe.args(["self-test", "--backend", "cpu", "copy", "cores"]).env_remove("LD_LIBRARY_PATH");
    let output = probe.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && report["passed"].as_u64() > Some(0), "{report}");
}

#[test]
#[cfg(unix)]
fn the_pack_script_reports_each_variant_and_ends_one_at_its_limit() {
    if Command::new("python3").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "python3 is missing");
        return kiln_check::say("\nNOT RUN, the pack's script: python3 is missing");
    }
    let folder = TempDir::new().unwrap();
    let script = folder.path().join("run.py");
    fs::write(&script, include_str!("../../xtask/pack/run.py")).unwrap();
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_kiln-probe"), folder.path().join("kiln-probe")).unwrap();
    let run = |part: &str, limit| {
        let mut command = Command::new("python3");
        command.arg(&script).args([part, "--backend", "cpu", "--filter", "index_select", "--limit", limit]);
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let succeeded =
            command.arg("--out").arg(folder.path()).env("PATH", path).output().unwrap().status.success();
        let report: Value =
            serde_json::from_slice(&fs::read(folder.path().join(format!("{part}.json"))).unwrap()).unwrap();
        let mut results = report["results"].as_array().unwrap().clone();
        results.sort_by_key(|result| [&result["tool"], &result["variant"]].map(Value::to_string));
        (succeeded, results.iter().map(|result| result["status"].clone()).collect::<Value>())
    };
    assert_eq!(run("self-test", "400"), (true, json!(["passed", "no plan"])));
    assert_eq!(run("self-test", "0.001"), (false, json!(["timed out", "timed out"])));

    // NVIDIA's sanitizer needs its driver. This one passes, finds a fault, or never starts the program.
    let sanitizer = folder.path().join("compute-sanitizer");
    let text =
        "#!/bin/sh\ntool=$2; shift 8\ncase $tool in memcheck) \"$@\";; synccheck) \"$@\"; exit 9;; esac\n";
    fs::write(&sanitizer, text).unwrap();
    fs::set_permissions(&sanitizer, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert_eq!(
        run("sanitize", "400"),
        (false, json!(["passed", "no plan", "failed", "failed", "failed", "failed"]))
    );

    // One command runs every stage in its order, though each of these fails.
    fs::remove_file(folder.path().join("kiln-probe")).unwrap();
    let broken = format!(
        "#!/bin/sh\n[ $1 = variants ] && exec '{}' \"$@\"\nkill -9 $$\n",
        env!("CARGO_BIN_EXE_kiln-probe")
    );
    fs::write(&sanitizer, broken)
        .and_then(|()| fs::rename(&sanitizer, folder.path().join("kiln-probe")))
        .unwrap();
    let mut command = Command::new("python3");
    let output = command
        .arg(&script)
        .args(["--filter", "matmul p", "--backend", "cpu"])
        .current_dir(&folder)
        .output()
        .unwrap();
    let report: Value =
        serde_json::from_slice(&fs::read(folder.path().join("report.json")).unwrap()).unwrap();
    let results = report["results"].as_array().unwrap();
    let mut stages: Vec<_> =
        results.iter().filter(|result| result["status"] == "failed").map(|result| &result["stage"]).collect();
    stages.dedup();
    let expected =
        json!(["default variants", "unproven variants", "model", "default rows", "unproven rows", "tuning"]);
    assert_eq!(
        (output.status.code(), json!(stages), &results.last().unwrap()["stage"]),
        (Some(1), expected, &json!("sanitizer"))
    );
}

#[test]
fn a_model_and_a_case_file_run_on_a_simulated_gpu() {
    if !kiln_check::simulator::is_available(kiln::Backend::Cuda.is_linked()) {
        return assert!(std::env::var_os("CI").is_none(), "the simulator cannot run");
    }
    let (cases, results) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let streams = printed(&mut probe(cases.path(), &["model-test", "--simulate", "rtx4090", "streams"]));
    assert_eq!(streams, "{\"passed\":2}\n");
    case(cases.path(), "sum", "add", [json!({}), json!({})], &[("a", &[1.0, 2.0]), ("b", &[10.0])]);
    assert!(
        replay(&["--backend", "cuda", "--simulate", "t4"], cases.path(), results.path()).status.success()
    );
    let bytes = fs::read(results.path().join("sum.safetensors")).unwrap();
    assert_eq!(
        SafeTensors::deserialize(&bytes).unwrap().tensor("out").unwrap().data(),
        [11f32, 12.0].map(f32::to_le_bytes).concat()
    );
    refused(replay(&["--backend", "cpu", "--simulate", "t4"], cases.path(), results.path()), "not cpu");
}
