//! Opening the best device.

use kiln_launch::{Context, Error, Op, Result, Tolerance, compare, runtime::cache::folder::warn_once};
use kiln_tune::{Cache, Depth, Policy, Survey, Workload};

use crate::{
    Backend, Session, SessionBuilder, devices,
    ops::{Matmul, Softmax},
    passed_over::{self, Present},
};

/// Names the one backend whose devices are considered.
const OVERRIDE: &str = "KILN_BACKEND";

impl Session {
    /// Opens the device that is fastest for a mix of work, among those of the linked backends that pass a
    /// self-test. A software adapter is the last resort. `KILN_BACKEND` names one backend to look at.
    /// Otherwise, if it passes over a GPU, it warns once with the reason.
    ///
    /// Testing and measuring a device takes a second or two, once; the tuning cache keeps the outcome.
    pub fn auto() -> Result<Self> {
        Self::auto_for(&Workload::new())
    }

    /// Like [`auto`](Self::auto), for this work. A device that cannot hold its types or tensors is dropped.
    pub fn auto_for(workload: &Workload) -> Result<Self> {
        Self::builder().auto_for(workload)
    }

    /// Opens every device of the linked backends that passes a self-test; [`survey`](Self::survey) says why another
    /// does not. A GPU that both CUDA and wgpu reach is opened once, through CUDA.
    pub fn all() -> Result<Vec<Self>> {
        Self::builder().all()
    }

    /// Every device, with the one that [`auto_for`](Self::auto_for) takes and the reason.
    pub fn survey(workload: &Workload, depth: Depth) -> Result<Survey> {
        look(workload, &Cache::from_env(), depth, Self::builder().asked_threads()?).map(|(survey, _)| survey)
    }
}

impl SessionBuilder {
    /// [`Session::auto`].
    pub fn auto(&self) -> Result<Session> {
        self.auto_for(&Workload::new())
    }

    /// [`Session::auto_for`].
    pub fn auto_for(&self, workload: &Workload) -> Result<Session> {
        let (policy, cache) = (Policy::from_env()?, Cache::from_env());
        let depth = if policy == Policy::Deterministic { Depth::First } else { Depth::Choice };
        let (mut survey, context) = look(workload, &cache, depth, self.asked_threads()?)?;
        if let (Some(context), Some(at)) = (context, survey.choice) {
            if named_backend().is_none() {
                passed_over::reasons(&survey, &Present::here()).iter().for_each(|reason| warn_once(reason));
            }
            return Session::new(context, survey.devices.swap_remove(at).identity, policy, cache);
        }
        let dropped =
            survey.devices.iter().filter_map(|found| Some(format!("{found}: {}", found.dropped.as_ref()?)));
        let absent = survey.absent.iter().map(|(backend, reason)| format!("{backend}: {reason}"));
        Err(Error::Backend {
            backend: "auto".into(),
            reason: dropped.chain(absent).collect::<Vec<_>>().join("; "),
        })
    }

    /// [`Session::all`].
    pub fn all(&self) -> Result<Vec<Session>> {
        let threads = self.asked_threads()?;
        let (policy, mut sessions) = (Policy::from_env()?, Vec::<Session>::new());
        for found in Backend::ALL.iter().filter_map(|&backend| devices::list(backend, threads).ok()).flatten()
        {
            let is_same = |open: &Session| {
                open.backend() != found.identity.backend && open.device().name == found.identity.device
            };
            if !sessions.iter().any(is_same)
                && let Ok(context) = (found.open)().and_then(|context| self_test(&context).map(|()| context))
            {
                sessions.push(Session::new(context, found.identity, policy, Cache::from_env())?);
            }
        }
        Ok(sessions)
    }
}

fn named_backend() -> Option<std::ffi::OsString> {
    std::env::var_os(OVERRIDE).filter(|name| !name.is_empty() && name != "auto")
}

fn look(
    workload: &Workload,
    cache: &Cache,
    depth: Depth,
    threads: Option<usize>,
) -> Result<(Survey, Option<Context>)> {
    let named = named_backend();
    let (mut candidates, mut absent) = (Vec::new(), Vec::new());
    match &named {
        Some(name) => {
            candidates =
                name.to_string_lossy().parse().and_then(|backend| devices::list(backend, threads)).map_err(
                    |error| match error {
                        Error::Backend { backend, reason } => {
                            Error::Backend { backend, reason: format!("{OVERRIDE} names it, but {reason}") }
                        }
                        other => other,
                    },
                )?;
        }
        None => {
            for &backend in Backend::ALL {
                match devices::list(backend, threads) {
                    Ok(found) => candidates.extend(found),
                    Err(Error::Backend { backend, reason }) => absent.push((backend, reason)),
                    Err(other) => return Err(other),
                }
            }
        }
    }
    let (mut survey, context) = kiln_tune::survey(&candidates, self_test, workload, cache, depth)?;
    survey.absent = absent;
    if named.is_some() {
        survey.reason = format!("{OVERRIDE} names the backend, and there {}", survey.reason);
    }
    Ok((survey, context))
}

/// Two operators with ragged sizes. On a GPU they use shared memory, barriers and plane operations, which is
/// where drivers go wrong.
fn self_test(context: &Context) -> Result<()> {
    let values: Vec<f32> = (0..70 * 150).map(|at| (at as f32 * 0.37).sin()).collect();
    let (a, b) = (context.tensor(&values, &[70, 150])?, context.tensor(&values, &[150, 70])?);
    check(context, &Matmul::new(&a, &b))?;
    check(context, &Softmax::new(&a, 1))
}

fn check<O: Op>(context: &Context, op: &O) -> Result<()> {
    let (got, want) = (context.run(op, None, None)?, op.reference(&op.problem()?)?);
    compare(&got.to_f64()?, &want, got.dtype(), Tolerance { floor: O::ERROR_FLOOR, extra_tolerance: 0.0 })
        .map_err(|reason| Error::Device { op: O::NAME, reason })
}
