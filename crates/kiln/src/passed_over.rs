//! Why [`Session::auto`](crate::Session::auto) did not take a GPU that is there.

use std::path::Path;

use kiln_tune::{Finding, Survey};

use crate::Backend;

/// The GPUs that the system shows, whether or not a backend reaches them.
pub(crate) struct Present {
    nvidia: bool,
    any: bool,
}

impl Present {
    pub fn here() -> Self {
        let is_hidden =
            std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
        let nvidia = !is_hidden
            && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"]
                .iter()
                .any(|path| Path::new(path).exists());
        Self {
            nvidia,
            any: nvidia || cfg!(target_vendor = "apple") || Path::new("/dev/dri/renderD128").exists(),
        }
    }
}

/// A sentence for each such GPU.
pub(crate) fn reasons(survey: &Survey, present: &Present) -> Vec<String> {
    let is_gpu = |found: &&Finding| !found.software && found.identity.backend != Backend::Cpu.name();
    let Some(choice) = survey.choice.map(|at| &survey.devices[at]) else { return Vec::new() };
    let (gpus, takes_gpu) = (survey.devices.iter().filter(is_gpu), is_gpu(&choice));
    let devices = gpus.clone().filter_map(|found| match &found.dropped {
        Some(reason) => Some(format!("kiln takes {choice}, and not {found}: {reason}")),
        None => {
            (!takes_gpu).then(|| format!("kiln passes over {found}, and takes {choice}: {}", survey.reason))
        }
    });
    let is_missed = |backend: &str| match backend.parse() {
        Ok(Backend::Cuda) => present.nvidia,
        _ => present.any && gpus.clone().next().is_none() && backend == Backend::Wgpu.name(),
    };
    let absent = survey.absent.iter().filter(|(backend, _)| is_missed(backend));
    let backends = absent.map(|(backend, reason)| {
        format!("kiln takes {choice}, and cannot use this machine's GPU through {backend}: {reason}")
    });
    devices.chain(backends).collect()
}

#[cfg(test)]
mod tests {
    use kiln_tune::{Cache, Candidate, Depth, Identity, Workload};

    use super::*;

    /// A survey of devices that all fail to open, in which the last is then taken.
    fn survey(devices: &[(&str, &str)], absent: &[&str]) -> Survey {
        let candidate = |&(backend, name): &(&str, &str)| Candidate {
            identity: Identity::new(backend, name, ""),
            software: name == "llvmpipe",
            open: Box::new(|| Err(Backend::Wgpu.error("it is lost"))),
        };
        let candidates: Vec<_> = devices.iter().map(candidate).collect();
        let (mut survey, _) =
            kiln_tune::survey(&candidates, |_| Ok(()), &Workload::new(), &Cache::in_memory(), Depth::First)
                .unwrap();
        survey.devices.last_mut().unwrap().dropped = None;
        (survey.choice, survey.reason) = (Some(devices.len() - 1), "it is faster".into());
        survey.absent =
            absent.iter().map(|backend| (backend.to_string(), "it lacks a part".into())).collect();
        survey
    }

    #[test]
    fn a_gpu_that_is_not_taken_gets_its_reason_and_no_other_device_does() {
        let [none, other, nvidia] =
            [(false, false), (false, true), (true, true)].map(|(nvidia, any)| Present { nvidia, any });
        let plain = survey(&[("wgpu", "llvmpipe"), ("cpu", "Zen")], &["cuda"]);
        assert_eq!(reasons(&plain, &none), [""; 0]);
        assert_eq!(
            reasons(&plain, &nvidia),
            ["kiln takes cpu on Zen, and cannot use this machine's GPU through cuda: it lacks a part"]
        );
        assert_eq!(reasons(&survey(&[("wgpu", "T4")], &["cuda", "cpu"]), &nvidia).len(), 1);
        let unlinked = reasons(&survey(&[("cpu", "Zen")], &["cuda", "wgpu"]), &other);
        assert!(matches!(&unlinked[..], [only] if only.contains("through wgpu")), "{unlinked:?}");

        let mut lost = survey(&[("wgpu", "Arc"), ("cpu", "Zen")], &[]);
        assert!(
            matches!(&reasons(&lost, &none)[..], [only] if only.contains("not wgpu on Arc") && only.contains("it is lost"))
        );
        lost.devices[0].dropped = None;
        assert_eq!(
            reasons(&lost, &none),
            ["kiln passes over wgpu on Arc, and takes cpu on Zen: it is faster"]
        );
    }
}
