//! The texts of CubeCL's that kiln matches. An upgrade can change one without a compile error.

use std::{fs, path::Path, process::Command};

use kiln::Backend;
use serde_json::Value;

use crate::SESSIONS;

#[test]
fn a_runtimes_name_starts_with_its_backends() {
    for &backend in Backend::ALL {
        assert!(kiln::Session::open(backend).into_iter().all(|session| session.backend() == backend.name()));
    }
    assert!(!SESSIONS.is_empty());
}

#[test]
#[cfg(feature = "cpu")]
fn the_cpus_fingerprint_tells_how_f16_is_evaluated() {
    use cubecl_runtime::config::compilation::F16Evaluation::*;
    use kiln_launch::runtime::fingerprint::f16_evaluation;

    let mut properties = kiln::Session::open(Backend::Cpu).unwrap().client().properties().clone();
    assert!(f16_evaluation(&properties).is_some());
    for mode in [PerOperation, Chain, Accumulators] {
        properties.identity.fingerprint = kiln::cubecl::cpu::runtime::host_device_fingerprint(mode);
        assert_eq!(f16_evaluation(&properties), Some(mode));
    }
}

/// A tuning cache that the release wrote applies only if the driver's text is the same.
#[test]
#[cfg(feature = "cpu")]
fn the_cpu_has_the_identity_that_stored_tuning_caches_know() {
    use kiln::tune::{Depth, Workload};

    let survey = kiln::Session::survey(&Workload::new(), Depth::Choice).unwrap();
    let driver =
        &survey.devices.iter().find(|found| found.identity.backend == "cpu").unwrap().identity.driver;
    let width = kiln::Session::open(Backend::Cpu).unwrap().client().properties().hardware.load_width;
    let rest = driver.strip_prefix(&format!("cpu_{}_load-{width}_f16-", std::env::consts::ARCH));
    assert!(
        matches!(rest.and_then(|rest| rest.split(", ").next()), Some("chain" | "per-operation")),
        "{driver}"
    );
}

/// With no GPU to ask, this reads the source.
#[test]
#[cfg(feature = "cuda")]
fn cuda_has_the_name_and_the_fingerprint_that_kiln_expects() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--filter-platform=host-tuple", "--features=cuda"]);
    let output = cargo.env_remove("LD_LIBRARY_PATH").output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let package =
        metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "cubecl-cuda");
    let manifest = Path::new(package.unwrap()["manifest_path"].as_str().unwrap());
    let source = fs::read_to_string(manifest.with_file_name("src/runtime.rs")).unwrap();
    assert!(
        source.contains(r#"fingerprint = format!("ptx_sm{arch_version}")"#) && source.contains(r#""cuda","#)
    );
}
