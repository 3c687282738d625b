//! Streams and events.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock, PoisonError},
    time::Instant,
};

use super::{Driver, JOINED, Out, Status, call, driver, graph::Capture, nccl::Meeting, symbols};
use crate::Fault;

symbols![
    cuStreamCreate,
    cuStreamCreateWithPriority,
    cuCtxGetStreamPriorityRange,
    cuStreamDestroy_v2,
    cuStreamSynchronize,
    cuStreamWaitEvent,
    cuEventCreate,
    cuEventDestroy_v2,
    cuEventRecord,
    cuEventSynchronize,
    cuEventElapsedTime_v2,
];

/// A kernel or a copy.
pub(super) type Task = Arc<dyn Fn(&mut Driver) -> Result<(), Fault> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Work {
    Run(Task),
    Wait(Point),
    Meet(Meeting),
}

/// A stream, and how much of its work lies before some place in it.
#[derive(Clone, Copy)]
pub(super) struct Point(usize, usize);

#[derive(Default)]
pub(super) struct Stream {
    queue: VecDeque<Work>,
    finished: usize,
    pub capture: Option<Capture>,
}

#[derive(Clone, Default)]
pub(super) struct Event {
    point: Option<Point>,
    time: Arc<OnceLock<Instant>>,
    is_captured: bool,
}

impl Driver {
    /// The end of a stream's work so far.
    pub(super) fn end_of(&mut self, stream: usize) -> Result<Point, Status> {
        self.streams.get(stream).map(|queued| Point(stream, queued.finished + queued.queue.len()))
    }

    pub(super) fn push(&mut self, stream: usize, work: Work) -> Result<(), Status> {
        let stream = self.streams.get(stream)?;
        match (&mut stream.capture, work) {
            (None, work) => {
                stream.queue.push_back(work);
                Ok(())
            }
            (Some(capture), Work::Run(task)) => capture.record(task),
            (Some(capture), _) => Err(capture.invalidate(Status::CaptureIsolation)),
        }
    }

    pub(super) fn enqueue(
        &mut self,
        stream: usize,
        task: impl Fn(&mut Driver) -> Result<(), Fault> + Send + Sync + 'static,
    ) -> Result<(), Status> {
        self.push(stream, Work::Run(Arc::new(task)))
    }

    /// Runs a stream up to a point, and says whether it got there. It stalls at a collective that a rank has not joined.
    pub(super) fn advance(&mut self, Point(handle, end): Point) -> Result<bool, Status> {
        while self.activity.fault.is_none() && self.streams.get(handle)?.finished < end {
            let outcome = match self.streams.get(handle)?.queue[0].clone() {
                Work::Run(task) => task(self).map(|()| true),
                Work::Wait(point) => Ok(self.advance(point)?),
                Work::Meet(meeting) => self.meet(meeting)?,
            };
            if let Ok(false) = outcome {
                return Ok(false);
            }
            self.activity.fault = outcome.err().inspect(|fault| eprintln!("kiln-sim: {fault}"));
            let stream = self.streams.get(handle)?;
            stream.finished += usize::from(stream.queue.pop_front().is_some());
        }
        if self.activity.fault.is_none() { Ok(true) } else { Err(Status::LaunchFailed) }
    }

    /// Runs all streams as far as they can go, as freeing memory does.
    pub(super) fn advance_all(&mut self) -> Result<(), Status> {
        (1..=self.streams.0.len())
            .try_for_each(|stream| self.end_of(stream).and_then(|end| self.advance(end)).map(drop))
    }
}

/// Blocks until the point that `find` gives has been reached.
pub(super) fn wait_for(find: impl FnOnce(&mut Driver) -> Result<Option<Point>, Status>) -> Status {
    let wait = || {
        let mut driver = driver();
        driver.forbid_during_capture()?;
        let Some(point) = find(&mut driver)? else { return Ok(()) };
        while !driver.advance(point)? {
            driver = JOINED.wait(driver).unwrap_or_else(PoisonError::into_inner);
        }
        Ok(())
    };
    wait().err().unwrap_or(Status::Success)
}

extern "C" fn cuStreamCreate(stream: Out<usize>, _flags: u32) -> Status {
    call(|driver| Ok(_ = stream.write(driver.streams.add(Stream::default()))))
}

extern "C" fn cuStreamCreateWithPriority(stream: Out<usize>, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    least.write(0);
    greatest.write(0);
    Status::Success
}

/// Events may still point into it, so it stays.
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    call(|driver| driver.streams.get(stream).map(drop))
}

pub(super) extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    wait_for(|driver| driver.end_of(stream).map(Some))
}

extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> Status {
    call(|driver| match driver.events.get(event)?.clone() {
        Event { is_captured: true, .. } => {
            Err(super::refuse("a capture that spans streams is not simulated"))
        }
        Event { point, .. } => point.map_or(Ok(()), |point| driver.push(stream, Work::Wait(point))),
    })
}

extern "C" fn cuEventCreate(event: Out<usize>, _flags: u32) -> Status {
    call(|driver| Ok(_ = event.write(driver.events.add(Event::default()))))
}

extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    call(|driver| driver.events.remove(event))
}

extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    call(|driver| {
        let (time, is_captured) =
            (Arc::<OnceLock<_>>::default(), driver.streams.get(stream)?.capture.is_some());
        let stamp = time.clone();
        driver.enqueue(stream, move |_| Ok(_ = stamp.set(Instant::now())))?;
        *driver.events.get(event)? = Event { point: Some(driver.end_of(stream)?), time, is_captured };
        Ok(())
    })
}

extern "C" fn cuEventSynchronize(event: usize) -> Status {
    super::delay(1);
    wait_for(|driver| {
        driver
            .events
            .get(event)
            .and_then(|event| if event.is_captured { Err(Status::CapturedEvent) } else { Ok(event.point) })
    })
}

/// The time that the simulator took.
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    call(|driver| {
        let mut time = |event| driver.events.get(event)?.time.get().copied().ok_or(Status::InvalidHandle);
        Ok(_ = milliseconds.write((time(end)? - time(start)?).as_secs_f32() * 1e3))
    })
}
