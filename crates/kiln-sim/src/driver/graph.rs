//! Stream capture and graphs.
//!
//! NVIDIA calls some functions "potentially unsafe" during a capture, and gives no list. Here they are those that wait
//! for the device, allocate or free.

use std::{
    cell::Cell,
    thread::{self, ThreadId},
};

use super::{
    Driver, Out, Status, call,
    stream::{Task, Work},
    symbols,
};

symbols![
    cuThreadExchangeStreamCaptureMode,
    cuStreamBeginCapture_v2,
    cuStreamEndCapture,
    cuGraphGetNodes,
    cuGraphNodeGetType,
    cuGraphInstantiateWithFlags,
    cuGraphUpload,
    cuGraphLaunch,
    cuGraphDestroy,
    cuGraphExecDestroy,
];

/// The values of `CUstreamCaptureMode`. Thread-local lies between them.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

pub(super) struct Capture {
    /// Nothing once it is invalidated.
    tasks: Option<Vec<Task>>,
    thread: ThreadId,
    mode: u32,
}

impl Capture {
    pub fn record(&mut self, task: Task) -> Result<(), Status> {
        self.tasks.as_mut().map(|tasks| tasks.push(task)).ok_or(Status::CaptureInvalidated)
    }

    pub fn invalidate(&mut self, cause: Status) -> Status {
        self.tasks = None;
        cause
    }
}

impl Driver {
    /// Fails, and invalidates the capture, if one forbids this thread the unsafe functions.
    pub(super) fn forbid_during_capture(&mut self) -> Result<(), Status> {
        let (own, mode) = (thread::current().id(), MODE.get());
        let mut captures = self.streams.0.iter_mut().flatten().filter_map(|stream| stream.capture.as_mut());
        let forbids = |capture: &&mut Capture| match capture.thread == own {
            true => mode != RELAXED && capture.mode != RELAXED,
            false => mode == GLOBAL && capture.mode == GLOBAL,
        };
        captures.find(forbids).map_or(Ok(()), |capture| Err(capture.invalidate(Status::CaptureUnsupported)))
    }
}

extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = MODE.replace(*mode);
    Status::Success
}

extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> Status {
    let capture = Capture { tasks: Some(Vec::new()), thread: thread::current().id(), mode };
    call(|driver| {
        driver.streams.get(stream)?.capture.replace(capture).map_or(Ok(()), |_| Err(Status::InvalidValue))
    })
}

extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Status {
    graph.write(0);
    super::delay(3);
    call(|driver| {
        let capture = driver.streams.get(stream)?.capture.take().ok_or(Status::CaptureUnmatched)?;
        Ok(_ = graph.write(driver.graphs.add(capture.tasks.ok_or(Status::CaptureInvalidated)?)))
    })
}

unsafe extern "C" fn cuGraphGetNodes(graph: usize, nodes: *mut usize, count: &mut usize) -> Status {
    call(|driver| {
        let len = driver.graphs.get(graph)?.len();
        *count = if nodes.is_null() { len } else { len.min(*count) };
        // SAFETY: `cuda.h` asks for room for `count` nodes.

        (0..*count).filter(|_| !nodes.is_null()).for_each(|at| unsafe { nodes.add(at).write(at + 1) });
        Ok(())
    })
}

/// CubeCL asks only whether a node allocates, and none does.
extern "C" fn cuGraphNodeGetType(_node: usize, kind: Out<u32>) -> Status {
    kind.write(0);
    Status::Success
}

extern "C" fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, _flags: u64) -> Status {
    call(|driver| {
        driver.graphs.get(graph).cloned().map(|tasks| _ = executable.write(driver.graphs.add(tasks)))
    })
}

extern "C" fn cuGraphUpload(executable: usize, _stream: usize) -> Status {
    call(|driver| driver.graphs.get(executable).map(drop))
}

extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> Status {
    call(|driver| {
        driver.activity.graphs += 1;
        driver
            .graphs
            .get(executable)?
            .clone()
            .into_iter()
            .try_for_each(|task| driver.push(stream, Work::Run(task)))
    })
}

extern "C" fn cuGraphDestroy(graph: usize) -> Status {
    call(|driver| driver.graphs.remove(graph))
}

extern "C" fn cuGraphExecDestroy(executable: usize) -> Status {
    cuGraphDestroy(executable)
}
