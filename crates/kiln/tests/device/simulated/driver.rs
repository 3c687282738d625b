//! How kiln gets on with the driver.

use std::time::Duration;

use cudarc::driver::{result::stream, sys};
use kiln::{Backend, DType, Session, ops::Add};
use kiln_check::simulator::{Setup, activity, in_own_process};

use super::{install, is_available, open};

#[test]
fn a_driver_that_is_older_than_nvrtc_is_refused_with_both_versions() {
    if is_available() && in_own_process(&["h100"]).is_some() {
        install(Setup { version: 12_040, ..Setup::default() });
        let message = Session::open(Backend::Cuda).unwrap_err().to_string();
        assert!(message.contains("CUDA 12.4") && message.contains("NVRTC 13."), "{message}");
    }
}

#[test]
fn auto_says_why_it_passes_over_a_gpu() {
    const WARNING: &str = "and not cuda on NVIDIA H100 (simulated): ";
    if !is_available() {
    } else if crate::process::role().is_none() {
        let cache = tempfile::tempdir().unwrap();
        let output =
            crate::process::succeed(crate::process::child("auto").env("KILN_CACHE_DIR", cache.path()));
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.matches(WARNING).count() == 1 && said.contains("its self-test fails"), "{said}");
    } else {
        install(Setup {
            edit_ptx: Some(|ptx| ptx.replace("fma.rn.f32", "mad.rz.sat.f32")),
            ..Setup::default()
        });
        (0..2).for_each(|_| assert_ne!(Session::auto().unwrap().backend(), "cuda"));
    }
}

/// The thread of events waits meanwhile, and so does CubeCL's for buffers that cross streams.
#[test]
fn a_capture_survives_the_waits_of_other_threads() {
    if !is_available() || in_own_process(&["h100"]).is_none() {
        return;
    }
    let s = open(Setup { delay: Duration::from_millis(40), ..Setup::default() });
    let [one, sum] = [1.0f32, 0.0].map(|value| s.tensor(&[value], [1]).unwrap());
    let foreign = s.stream().add(&one, &one).unwrap();
    s.add(&one, &foreign).unwrap().wait().unwrap();
    let mut recording = s.recording();
    recording.push(Add::new(&sum, &one), &sum).unwrap();
    let mut events = Vec::new();
    for _ in 0..3 {
        for _ in 0..6 {
            drop(s.add(&one, &foreign).unwrap());
            events.push(s.event());
        }
        recording.replay().unwrap();
    }
    events.iter().for_each(|event| event.wait().unwrap());
    assert_eq!(sum.to_vec::<f32>().unwrap(), [3.0]);
    assert!(recording.is_graph() && activity().graphs > 0);
}

#[test]
fn two_gpus_make_graphs_at_once() {
    if !is_available() || in_own_process(&["h100"]).is_none() {
        return;
    }
    install(Setup { devices: 2, delay: Duration::from_millis(40), ..Setup::default() });
    let record = |(at, s): (u32, Session)| {
        let [one, sum] = [1.0f32, 0.0].map(|value| s.tensor(&[value], [1]).unwrap());
        let mut recording = s.recording();
        recording.push(Add::new(&sum, &one), &sum).unwrap();
        recording.replay().and_then(|()| s.sync()).unwrap();
        // The second prepares while the first captures.
        move || {
            std::thread::sleep(Duration::from_millis(60) * at);
            (0..2).for_each(|_| recording.replay().unwrap());
            assert_eq!((sum.to_vec::<f32>().unwrap(), recording.is_graph()), (vec![3.0], true));
        }
    };
    let gpus = Session::all().unwrap().into_iter().filter(|s| s.backend() == "cuda");
    let ranks: Vec<_> = (0..).zip(gpus).map(record).collect();
    assert_eq!(ranks.len(), 2);
    std::thread::scope(|scope| ranks.into_iter().for_each(|rank| drop(scope.spawn(rank))));
}

#[test]
fn kilns_threads_spare_a_frameworks_capture() {
    if !is_available() || in_own_process(&["h100"]).is_none() {
        return;
    }
    let (s, theirs) = (open(Setup::default()), stream::create(stream::StreamKind::NonBlocking).unwrap());
    // SAFETY: the stream is live, and nothing else uses it.
    unsafe { stream::begin_capture(theirs, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) }
        .unwrap();
    let x = s.context().tensor_from_f64(&[1.5], &[1], DType::F32).unwrap();
    let sum = s.add(&x, &x).unwrap();
    s.event().wait().unwrap();
    assert_eq!(sum.to_vec::<f32>().unwrap(), [3.0]);
    // SAFETY: as above.
    unsafe {
        stream::end_capture(theirs).unwrap();
        // Any other thread's wait does invalidate one.
        stream::begin_capture(theirs, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let wait =
            || stream::create(stream::StreamKind::NonBlocking).and_then(|own| stream::synchronize(own));
        assert!(std::thread::spawn(wait).join().unwrap().is_err() && stream::end_capture(theirs).is_err());
    }
}
