//! Running jobs, on the device's thread, and keeping track of what failed.

use std::{
    ops::Range,
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::{
    bytes::Bytes,
    client::{Client, Graph},
    prelude::{AddressType, CubeDim, ExecutionMode, KernelLauncher, KernelSettings},
};

use crate::{
    Error, Result, catch_panic,
    cores::Cores,
    faults::{Faults, Kept, Slots, set_of},
    job::{Effect, Job, Kernels},
    lanes::Lanes,
    meter::{Launched, Meter},
    packed::{Buffers, pack},
    storage::{GRANULE, Health, Storage},
    stored_id,
    stream::Track,
};

/// Jobs as a device graph. It keeps all their buffers alive.
pub(crate) struct Captured {
    graph: Graph,
    effects: Vec<(Effect, Slots)>,
    flags: Kept,
}

pub(crate) struct Runner {
    pub lanes: Lanes,
    /// What runs the kernels, if not CubeCL.
    pub cores: Option<&'static Cores>,
    /// Whether it packs every job: the CPU to load its code, and a GPU to give its kernels a [`stored_id`].
    pub packs: bool,
    faults: Faults,
    /// The stream that jobs belong to.
    track: Arc<Track>,
    /// An empty buffer that gathers the health of that stream's jobs since it was last taken.
    pub summary: Arc<Storage>,
    pub meter: Option<Meter>,
}

impl Runner {
    pub fn new(lanes: Lanes, track: Arc<Track>) -> Self {
        let summary = track.summary().clone();
        let cores = Cores::of(lanes.client());
        let packs = cores.is_some() || stored_id::is_needed(lanes.client());
        Self { cores, packs, lanes, faults: Faults::new(), track, summary, meter: None }
    }

    /// The client of the current stream.
    pub fn client(&self) -> &Client {
        self.lanes.client()
    }

    /// Makes the jobs that follow belong to the stream of `track`.
    pub fn switch_to(&mut self, track: &Arc<Track>) {
        if Arc::ptr_eq(&self.track, track) {
            return;
        }
        // A stream's work must not wait for that stream's next batch.
        let _ = self.client().flush();
        let summary = std::mem::replace(&mut self.summary, track.summary().clone());
        *self.track.summary() = summary;
        // Every lane may raise flags, so they are cleared before there is a second.
        self.faults.prepare(self.lanes.client());
        self.lanes.switch_to(track.lane);
        self.track = track.clone();
    }

    /// Packs `job` if it [`packs`](Self::packs), and for the CPU starts to load or compile its kernels.
    pub fn load(&self, job: &mut Job) {
        if let Some(cores) = self.cores {
            cores.load(job);
        } else if self.packs {
            job.pack_in_place(|effect, watches, kernels| pack(self.client(), effect, watches, kernels));
        }
    }

    /// Launches a job's kernels, unless an input has failed, and says whether all went well.
    pub fn run(&mut self, mut job: Job) -> bool {
        self.load(&mut job);
        let Job { effect, watches, kernels } = job;
        self.make_room();
        self.lanes.order(&effect.inputs, &effect.outputs);
        let slots: Vec<_> = watches.into_iter().map(|watch| self.faults.watch(watch)).collect();
        let _span = tracing::trace_span!("launch", op = effect.op, variant = effect.note.variant).entered();
        let mut meter = self.meter.take();
        let ran = self.record(&effect, set_of(&slots), |runner| {
            let launch = || runner.launch(&effect, &slots, kernels);
            match &mut meter {
                Some(meter) => meter.measure(runner.client(), &effect, runner.track.lane, launch),
                None => launch().map(drop),
            }
        });
        self.meter = meter;
        ran
    }

    /// Calls `work`, and gives the failure of the jobs that it runs in place of showing it to events.
    pub fn aside<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> (T, Option<Error>) {
        let kept = std::mem::replace(&mut self.summary, Storage::new(0));
        let outcome = work(self);
        (outcome, std::mem::replace(&mut self.summary, kept).health().failure.clone())
    }

    /// Runs `jobs` unseen, with the device to themselves, and gives the time that they took.
    pub fn rehearse(&mut self, op: &'static str, jobs: Vec<Job>) -> Result<Duration> {
        self.lanes.join();
        self.sync(op)?;
        let (meter, start) = (self.meter.take(), Instant::now());
        let (_, failure) = self.aside(|runner| jobs.into_iter().all(|job| runner.run(job)));
        self.meter = meter;
        self.sync(op)?;
        failure.map_or(Ok(start.elapsed()), Err)
    }

    /// Waits for the current stream's work.
    pub fn sync(&self, op: &'static str) -> Result<()> {
        guarded(op, || cubecl::future::block_on(self.client().sync()).map_err(|error| failed(op, error)))
    }

    /// Runs `jobs`, and makes a graph of `twins`, which are the same again, if the device can.
    pub fn capture(&mut self, jobs: Vec<Job>, mut twins: Vec<Job>) -> Option<Captured> {
        let prepared = self.client().graph_prepare().is_ok();
        let failures = jobs.into_iter().map(|job| self.run(job)).filter(|ran| !ran).count();
        if !prepared {
            return None;
        }
        twins.iter_mut().for_each(|twin| self.load(twin));
        // CUDA cannot capture a launch on a buffer that another stream allocated.
        let own = |job: &Job| {
            let flags = (!job.watches.is_empty()).then(|| self.faults.flags());
            job.effect.buffers().chain(flags).all(|storage| self.lanes.allocated(storage))
        };
        let started = failures == 0 && twins.iter().all(own) && self.client().start_capture().is_ok();
        let all: Vec<_> = twins.iter().filter(|_| started).map(|job| job.effect.again()).collect();
        let mut flags = Kept::default();
        let record = |Job { effect, watches, kernels }| {
            let slots: Vec<_> = watches
                .into_iter()
                .map(|watch| self.faults.keep(watch, &mut flags))
                .collect::<Option<_>>()?;
            self.launch(&effect, &slots, kernels).ok().map(|_| (effect, set_of(&slots)))
        };
        let effects: Option<Vec<_>> = started.then(|| twins.into_iter().map(record).collect()).flatten();
        // This also ends a capture that was only prepared.
        match self.client().stop_capture() {
            Ok(graph) => Some(Captured { graph, effects: effects?, flags }),
            Err(error) => {
                // CubeCL now counts all that the twins would have written as failed.
                for effect in &all {
                    self.record(effect, 0, |_| Err(error.to_string()));
                }
                None
            }
        }
    }

    /// Runs a graph. It cannot skip a job whose input has failed, but that job's outputs fail alike.
    pub fn replay(&mut self, Captured { graph, effects, flags }: &Captured) {
        self.make_room();
        self.faults.arm(flags);
        effects.iter().for_each(|(effect, _)| self.lanes.order(&effect.inputs, &effect.outputs));
        // SAFETY: `effects` and `flags` keep every buffer of the graph alive, and `order` has waited for
        // the other lanes that use them.
        let outcome = catch_panic(|| unsafe { graph.replay() }.map_err(|error| error.to_string())).flatten();
        for (effect, slots) in effects {
            if let (true, Some(meter)) = (self.record(effect, *slots, |_| outcome.clone()), &self.meter) {
                meter.replayed(effect, self.track.lane);
            }
        }
    }

    /// Gives a long-lived buffer its memory, with `contents` if there are any.
    pub fn allocate(&mut self, storage: &Arc<Storage>, contents: Option<Vec<u8>>) -> Result<()> {
        guarded("tensor", || {
            self.lanes.order(&[], slice::from_ref(storage));
            let handle = storage.allocate_lasting(self.client(), contents);
            self.client().check([handle]).map_err(|error| failed("tensor", error))
        })
    }

    /// Replaces all of `storage`.
    pub fn write(&mut self, storage: &Arc<Storage>, mut contents: Vec<u8>) -> Result<()> {
        guarded("write", || {
            self.lanes.order(&[], slice::from_ref(storage));
            let handle = storage.allocate(self.client());
            contents.resize(storage.padded_bytes().min(handle.size_in_used() as usize), 0);
            self.client().write(handle, Bytes::from_bytes_vec(contents));
            self.client().check([handle]).map_err(|error| failed("write", error))
        })
    }

    /// The elements of `storage` in `span`, or the failure that kept them from being written.
    pub fn read<T: bytemuck::Pod>(&mut self, storage: &Arc<Storage>, span: Range<usize>) -> Result<Vec<T>> {
        self.resolve_faults();
        if let Some(failure) = &storage.health().failure {
            return Err(failure.clone());
        }
        self.lanes.order(slice::from_ref(storage), &[]);
        download(self.client(), storage, span)
    }

    /// Readies `storage` for work on the first lane that is not kiln's.
    pub fn export(&mut self, storage: &Storage) -> Result<()> {
        if storage.health().suspects != 0 {
            self.resolve_faults();
        }
        self.lanes.gather();
        guarded("export", || {
            storage.allocate(self.lanes.client_of(0));
            Ok(())
        })
    }

    /// Clears or fails every buffer that depends on a fault flag.
    pub fn resolve_faults(&mut self) {
        if self.faults.is_armed() {
            self.lanes.join();
            self.faults.resolve(self.lanes.client());
            self.lanes.join();
        }
    }

    fn make_room(&mut self) {
        if self.faults.is_full() {
            self.resolve_faults();
        }
    }

    fn launch(&self, effect: &Effect, slots: &[usize], kernels: Kernels) -> Result<Launched, String> {
        let (client, mut launched) = (self.client(), Launched::default());
        let buffers = Buffers { effect, flags: self.faults.flags(), slots };
        let launch = || {
            if !slots.is_empty() {
                self.faults.prepare(client);
            }
            for storage in effect.inputs.iter().chain(&effect.outputs) {
                storage.allocate(client);
            }
            if let (Some(cores), Kernels::Loading(loading)) = (self.cores, &kernels) {
                return cores.launch(client, loading, buffers, &mut launched);
            }
            effect.scratch.iter().for_each(|storage| _ = storage.allocate(client));
            // A later launch would wipe CubeCL's record of a failure, so each is checked.
            let outputs = || effect.outputs.iter().map(|output| output.allocate(client));
            let check = || match client.is_capturing() {
                true => Ok(()),
                false => client.check(outputs()).map_err(|error| error.to_string()),
            };
            match kernels {
                Kernels::Fresh(kernels) => kernels.into_iter().try_for_each(|kernel| {
                    launched.count(|| {
                        kernel(client);
                        check()
                    })
                }),
                Kernels::Packed(packed) => packed.all.iter().try_for_each(|one| {
                    launched.count(|| {
                        one.launch(client, buffers);
                        check()
                    })
                }),
                Kernels::Loading(_) => unreachable!("only the CPU loads kernels ahead"),
                Kernels::Broken(reason) => Err(reason),
            }
        };
        catch_launch(launch).flatten().map(|()| launched)
    }

    /// Calls `launch` unless an input has failed, and records the outcome on the outputs.
    fn record(
        &mut self,
        effect: &Effect,
        slots: Slots,
        launch: impl FnOnce(&Self) -> Result<(), String>,
    ) -> bool {
        let mut health = Health { failure: None, suspects: slots };
        let kept = effect.outputs.iter().filter(|_| !effect.overwrites);
        effect.inputs.iter().chain(kept).for_each(|storage| health.merge(&storage.health()));
        if health.failure.is_none() {
            health.failure = launch(self).err().map(|error| failed(effect.op, error));
        }
        for storage in effect.outputs.iter().chain([&self.summary]) {
            if health.suspects != 0 && storage.health().suspects == 0 {
                self.faults.track(storage);
            }
        }
        effect.outputs.iter().for_each(|output| output.health().clone_from(&health));
        self.summary.health().merge(&health);
        health.failure.is_none()
    }
}

pub(crate) fn download<T: bytemuck::Pod>(
    client: &Client,
    storage: &Storage,
    span: Range<usize>,
) -> Result<Vec<T>> {
    if span.is_empty() {
        return Ok(Vec::new());
    }
    let (start, end) = (span.start * size_of::<T>(), span.end * size_of::<T>());
    let skipped = start / GRANULE * GRANULE;
    let handle = storage.allocate(client).clone();
    let unread = handle.size_in_used().saturating_sub(end.next_multiple_of(GRANULE) as u64);
    let handle = handle.offset_start(skipped as u64).offset_end(unread);
    let bytes = client.read_one(handle).map_err(|error| failed("read", error))?;
    // On the CPU `bytes` is the live buffer, so it is copied before any other launch.
    Ok(bytemuck::pod_collect_to_vec(&bytes[start - skipped..end - skipped]))
}

/// [`catch_panic`] for launches. CubeCL gathers scalars in a thread-local, where those of a launch that
/// panicked would stay to be taken for the next one's.
pub(crate) fn catch_launch<T>(launch: impl FnOnce() -> T) -> Result<T, String> {
    catch_panic(launch).inspect_err(|_| {
        let settings = KernelSettings::new(*CubeDim::new_single(), ExecutionMode::Checked, AddressType::U32);
        KernelLauncher::new(settings).discard();
    })
}

/// `call`, with a panic as its error. One that escaped would drop the rest of a batch unrun.
pub(crate) fn guarded<T>(op: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(call).unwrap_or_else(|reason| Err(failed(op, reason)))
}

pub(crate) fn failed(op: &'static str, reason: impl ToString) -> Error {
    Error::Device { op, reason: reason.to_string() }
}
