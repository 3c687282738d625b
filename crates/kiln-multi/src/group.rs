//! The devices that share work.

use std::{
    fmt,
    panic::resume_unwind,
    sync::{Mutex, OnceLock},
    thread,
    time::Duration,
};

use kiln::{Error, Event, Result, Session, Tensor, tune::Figures};
use kiln_launch::{Check, catch_panic};

use crate::{
    Communicator, collective,
    copy::{Parcel, Route},
    lock,
    nccl::trial,
    speed,
};

/// Up to 64 devices of one machine, numbered from 0.
pub struct DeviceGroup {
    pub(crate) members: Vec<Member>,
    pub(crate) route: Route,
}

pub(crate) struct Member {
    pub session: Session,
    /// Copies arrive on a stream of their own, so that they do not wait for its kernels.
    pub uploads: Session,
    pub runs_on_host: bool,
    pub figures: OnceLock<Figures>,
    pub load: Mutex<Load>,
}

/// Some devices of a group.
#[derive(Clone, Copy)]
pub(crate) struct Devices(u64);

impl Devices {
    pub const ALL: Self = Self(u64::MAX);

    pub fn has(self, device: usize) -> bool {
        self.0 >> device & 1 == 1
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// What a device holds, and what its group has had it do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// The bytes in all of this process's live buffers there.
    pub bytes_in_use: u64,
    /// The bytes that CubeCL has taken from the device, for those and for later ones.
    pub bytes_reserved: u64,
    /// The bytes that copies and graphs have brought to it.
    pub bytes_received: u64,
    /// The tasks that it has run.
    pub tasks: u64,
    /// The time that it spent in graphs, less what it waited there for other devices.
    pub busy: Duration,
}

impl DeviceGroup {
    /// The group of [`Session::all`].
    pub fn all() -> Result<Self> {
        Self::new(Session::all()?)
    }

    /// The group of these devices, in this order. Several CUDA devices try NCCL first, for at most a minute.
    pub fn new(sessions: impl IntoIterator<Item = Session>) -> Result<Self> {
        let group = Self::through_host(sessions)?;
        let is_direct = trial::passes(&group.sessions().cloned().collect::<Vec<_>>(), trial::TIME_LIMIT)?;
        Ok(Self { route: if is_direct { Route::Direct } else { Route::Host }, ..group })
    }

    /// Like [`new`](Self::new), but it never uses NCCL.
    pub fn through_host(sessions: impl IntoIterator<Item = Session>) -> Result<Self> {
        let member = |session: Session| Member {
            uploads: session.stream(),
            runs_on_host: session.runs_on_host(),
            session,
            figures: OnceLock::new(),
            load: Mutex::default(),
        };
        let members: Vec<_> = sessions.into_iter().map(member).collect();
        Check("group").argument(!members.is_empty(), || "it needs a device".into())?;
        Check("group")
            .limit(members.len(), u64::BITS as usize, || format!("a group of {} devices", members.len()))?;
        Ok(Self { members, route: Route::Host })
    }

    /// The session of each device.
    pub fn sessions(&self) -> impl ExactSizeIterator<Item = &Session> {
        self.members.iter().map(|member| &member.session)
    }

    /// The session of one.
    pub fn session(&self, device: usize) -> Result<&Session> {
        self.member(device).map(|member| &member.session)
    }

    /// The device that `tensor` is on.
    pub fn device_of(&self, tensor: &Tensor) -> Result<usize> {
        self.home("group", "tensor", tensor)
    }

    /// A row-major copy of `tensor` on `device`. It waits for `tensor`, and gives its failure.
    pub fn copy(&self, tensor: &Tensor, device: usize) -> Result<Tensor> {
        self.member(device)?.receive(&Parcel::Tensor(tensor.clone()), self.route)
    }

    /// Puts the later work of `device` after `event`, which may be any device's. No driver waits for another's
    /// events, so this thread does; the tasks of a [`Graph`](crate::Graph) wait without holding up the caller's others.
    pub fn wait(&self, device: usize, event: &Event) -> Result<()> {
        self.session(device)?.wait(event)
    }

    /// Waits until every device has run what its session has queued.
    pub fn barrier(&self) -> Result<()> {
        // An event sets its device going, so that they finish side by side.
        self.sessions().for_each(|session| drop(session.event()));
        self.members.iter().try_for_each(|member| member.uploads.sync().and(member.session.sync()))
    }

    /// The speed of `device`, by which work is placed. The first call measures it, which takes a few seconds.
    pub fn figures(&self, device: usize) -> Result<Figures> {
        let member = self.member(device)?;
        if let Some(figures) = member.figures.get() {
            return Ok(*figures);
        }
        speed::measure(&member.session).map(|figures| *member.figures.get_or_init(|| figures))
    }

    /// The memory and the load of `device`.
    pub fn load(&self, device: usize) -> Result<Load> {
        let member = self.member(device)?;
        let usage = member.session.memory_usage()?;
        Ok(Load {
            bytes_in_use: usage.bytes_in_use,
            bytes_reserved: usage.bytes_reserved,
            ..*lock(&member.load)
        })
    }

    /// Runs `work` as a rank for each device, all at once on threads of their own, and gives what each returned. A rank
    /// that ends early, or panics, fails the collectives of the others.
    pub fn on_ranks<T: Send>(&self, work: impl Fn(Communicator) -> T + Sync) -> Result<Vec<T>> {
        thread::scope(|scope| {
            let start = |rank| {
                thread::Builder::new()
                    .name("kiln-rank".into())
                    .spawn_scoped(scope, || catch_panic(|| work(rank)))
            };
            let threads = collective::among(self).into_iter().map(start).collect::<Result<Vec<_>, _>>();
            let threads = threads.map_err(|error| Error::Ranks {
                op: "on_ranks",
                reason: format!("cannot start a thread: {error}"),
            })?;
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| resume_unwind(panic))
            };
            threads
                .into_iter()
                .map(join)
                .collect::<Result<_, _>>()
                .map_err(|message| Error::Panic { message })
        })
    }

    /// The devices that could hold `tensor`.
    pub(crate) fn holders(&self, tensor: &Tensor) -> Devices {
        let holds = |session: &Session| {
            session.device().storage_type(tensor.dtype()).is_ok()
                && tensor.bytes() <= session.device().max_buffer_bytes
        };
        Devices(
            (0..)
                .zip(self.sessions())
                .map(|(device, session)| {
                    u64::from(holds(session) || session.context().owns(tensor)) << device
                })
                .sum(),
        )
    }

    pub(crate) fn member(&self, device: usize) -> Result<&Member> {
        let count = self.members.len();
        Check("group").argument(device < count, || format!("there is no device {device} among {count}"))?;
        Ok(&self.members[device])
    }

    pub(crate) fn home(&self, op: &'static str, argument: &'static str, tensor: &Tensor) -> Result<usize> {
        self.sessions()
            .position(|session| session.context().owns(tensor))
            .ok_or(Error::ForeignTensor { op, argument })
    }
}

impl Member {
    pub fn receive(&self, parcel: &Parcel, route: Route) -> Result<Tensor> {
        let tensor = parcel.deliver(&self.uploads, route)?;
        lock(&self.load).bytes_received += tensor.bytes() as u64;
        Ok(tensor)
    }
}

impl fmt::Debug for DeviceGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sessions()).finish()
    }
}
