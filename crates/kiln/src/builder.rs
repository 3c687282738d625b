//! The options of a session.

use std::any::TypeId;

use cubecl::client::Client;
use cubecl_runtime::runtime::Runtime;
use kiln_launch::{Check, Error, MAX_THREADS, Result, runtime};
use kiln_tune::{Cache, Policy};

use crate::{Backend, Session, devices};

const THREADS_VARIABLE: &str = "KILN_THREADS";

/// Opens sessions with options. Each of its ways to open one is like [`Session`]'s of the same name.
///
/// ```
/// let session = kiln::Session::builder().threads(2).auto()?;
/// # Ok::<(), kiln::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct SessionBuilder {
    threads: Option<usize>,
}

impl SessionBuilder {
    /// Runs each kernel on the CPU on up to `threads` threads, the caller's included: from 1 to 1,024. The default is
    /// `KILN_THREADS`, or else the number of cores that the process may use. A GPU ignores it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The number of threads that was asked for, here or in the environment.
    pub(crate) fn asked_threads(&self) -> Result<Option<usize>> {
        let text = std::env::var_os(THREADS_VARIABLE).filter(|text| !text.is_empty());
        let (name, threads) = match (self.threads, text) {
            (Some(threads), _) => ("threads", threads),
            (None, None) => return Ok(None),
            (None, Some(text)) => {
                let text = text.to_string_lossy();
                let refusal = |_| Error::Argument {
                    op: THREADS_VARIABLE,
                    reason: format!("`{text}` is not a number of threads"),
                };
                (THREADS_VARIABLE, text.trim().parse().map_err(refusal)?)
            }
        };
        Check(name).argument((1..=MAX_THREADS).contains(&threads), || {
            format!("it is {threads}, but must be from 1 to {MAX_THREADS}")
        })?;
        Ok(Some(threads))
    }

    /// [`Session::open`].
    pub fn open(&self, backend: Backend) -> Result<Session> {
        self.open_nth(backend, 0)
    }

    /// [`Session::open_nth`].
    pub fn open_nth(&self, backend: Backend, n: usize) -> Result<Session> {
        let (policy, mut found) = (Policy::from_env()?, devices::list(backend, self.asked_threads()?)?);
        let real = found.iter().take_while(|candidate| !candidate.software).count();
        let chosen = found.swap_remove(n % real.max(1));
        Session::new((chosen.open)()?, chosen.identity, policy, Cache::from_env())
    }

    /// [`Session::named`].
    pub fn named(&self, name: &str) -> Result<Session> {
        if name == "auto" { self.auto() } else { self.open(name.parse()?) }
    }

    /// [`Session::on`].
    pub fn on<R: Runtime>(&self, device: &R::Device) -> Result<Session> {
        let cpu = cfg_select! { feature = "cpu" => Some(TypeId::of::<cubecl::cpu::CpuRuntime>()), _ => None };
        if cpu == Some(TypeId::of::<R>()) {
            return self.open(Backend::Cpu);
        }
        self.on_client(std::any::type_name::<R>(), || runtime::Backend::of(&R::client(device)))
    }

    /// [`Session::from_client`].
    pub fn from_client(&self, client: &Client) -> Result<Session> {
        self.on_client(client.name(), || runtime::Backend::inside(client))
    }

    fn on_client(&self, label: &str, backend: impl FnOnce() -> runtime::Backend) -> Result<Session> {
        let policy = Policy::from_env()?;
        let (context, identity) = devices::open(label, self.asked_threads()?, backend)?;
        Session::new(context, identity, policy, Cache::from_env())
    }
}
