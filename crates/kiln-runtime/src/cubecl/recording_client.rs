//! A recording client: one with no device behind it, which keeps the launches that it is given.
//!
//! CubeCL's generated launch functions hand their kernel and packed arguments straight to a client. A recording
//! client is the only way to get at them: to launch them on any buffers, or to compile them offline.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::Instant,
};

use cubecl::{
    CubeKernel,
    bytes::Bytes,
    client::Client,
    future::DynFut,
    ir::{DeviceProperties, TargetProperties},
    profile::ProfileDuration,
    server::*,
};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::{
    execution::LaunchMode,
    logging::ServerLogger,
    memory_management::{ManagedMemoryHandle, ManagedMemoryId, MemoryAllocationMode, StreamMemoryReport},
    storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId},
};

use crate::Lock;

/// A device type that no runtime uses.
const DEVICE_TYPE: u16 = u16::MAX;

/// One launch, as CubeCL's server would get it.
pub struct RecordedLaunch {
    /// The kernel, not yet compiled.
    pub kernel: Box<dyn CubeKernel>,
    /// Its cubes.
    pub count: CubeCount,
    /// Its buffers and scalars.
    pub arguments: KernelArguments,
}

/// A client that runs nothing, so its buffers read as they were uploaded, or else as zeros. Its thread lasts
/// as long as the process.
#[derive(Clone)]
pub struct RecordingClient {
    client: Client,
    launches: Arc<Lock<Vec<RecordedLaunch>>>,
}

impl RecordingClient {
    /// One that poses as a device with these properties, under the runtime called `name`.
    pub fn new(name: &'static str, properties: DeviceProperties, target: TargetProperties) -> Self {
        static COUNT: AtomicU16 = AtomicU16::new(0);
        let id = DeviceId { type_id: DEVICE_TYPE, index_id: COUNT.fetch_add(1, Relaxed) };
        let (service, logger) = (ServiceId::of::<Recorder>(id), Arc::new(ServerLogger::default()));
        let (utilities, _) = ServerUtilities::init(service, name, properties, target, logger, Unpadded);
        let launches = Arc::<Lock<_>>::default();
        let recorder =
            Recorder { utilities: Arc::new(utilities), launches: launches.clone(), uploads: HashMap::new() };
        Self { client: Client::init(id, recorder), launches }
    }

    /// The client to launch on.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The launches since the last call.
    pub fn take(&self) -> Vec<RecordedLaunch> {
        // This waits for its thread, and a recorder's flush cannot fail.
        let _ = self.client.flush();
        self.take_at_once()
    }

    /// The same on its own thread, where there is nothing to wait for.
    pub(crate) fn take_at_once(&self) -> Vec<RecordedLaunch> {
        std::mem::take(&mut self.launches.lock())
    }
}

struct Recorder {
    utilities: Arc<ServerUtilities>,
    launches: Arc<Lock<Vec<RecordedLaunch>>>,
    uploads: HashMap<ManagedMemoryId, Vec<u8>>,
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recorder")
    }
}

fn unsupported() -> ServerError {
    ServerError::Generic { reason: "a recording client has no device".into(), backtrace: Default::default() }
}

impl DeviceService for Recorder {
    fn init(_: DeviceId) -> Self {
        unreachable!("`RecordingClient::new` gives CubeCL its recorder")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Recorder {}

impl Server for Recorder {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.launches.lock().push(RecordedLaunch { kernel, count, arguments });
    }

    fn read(&mut self, copies: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let contents = |CopyDescriptor { handle, .. }: &CopyDescriptor| {
            let upload = self.uploads.get(&handle.memory.id()).into_iter().flatten().copied();
            let bytes = upload.chain(std::iter::repeat(0)).skip(handle.offset_start.unwrap_or(0) as usize);
            Bytes::from_bytes_vec(bytes.take(handle.size_in_used() as usize).collect())
        };
        Box::pin(std::future::ready(Ok(copies.iter().map(contents).collect())))
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        self.uploads.extend(copies.iter().map(|(copy, bytes)| (copy.handle.memory.id(), bytes.to_vec())));
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    // CubeCL's log profiles every launch, and fails one that it cannot.
    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        Ok(ProfilingToken { id: 0 })
    }

    fn end_profile(&mut self, _: StreamId, _: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        let now = Instant::now();
        Ok(ProfileDuration::new_system_time(now, now))
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}

impl ServerStorage for Recorder {
    type Storage = NoStorage;

    fn get_resource(&mut self, _: BufferBinding, _: StreamId) -> Result<ManagedResource<()>, ServerError> {
        Err(unsupported())
    }
}

enum NoStorage {}

impl ComputeStorage for NoStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        match *self {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        match *self {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match *self {}
    }

    fn dealloc(&mut self, _: StorageId) {}

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        match *self {}
    }
}

/// Lays buffers out as bytes. kiln asks for nothing else.
struct Unpadded;

impl MemoryLayoutPolicy for Unpadded {
    fn apply(
        &self,
        service: ServiceId,
        stream: StreamId,
        wanted: &[MemoryLayoutDescriptor],
    ) -> (Handle, Vec<MemoryLayout>) {
        let bytes =
            |buffer: &MemoryLayoutDescriptor| buffer.shape.iter().product::<usize>() * buffer.elem_size;
        let handle = Handle::new(service, stream, wanted.iter().map(bytes).sum::<usize>() as u64);
        let layouts = wanted.iter().map(|_| MemoryLayout::new(handle.clone(), [1])).collect();
        (handle, layouts)
    }
}
