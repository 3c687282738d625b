//! A history of calls, in Chrome's trace format.

use std::{
    collections::BTreeSet,
    io::{self, BufWriter, Write},
    time::Instant,
};

use kiln_launch::Ran;
use serde_json::json;

/// Compiles get track 0, and each stream of the device one after it.
pub(super) fn write(
    to: impl Write,
    device: &str,
    epoch: Instant,
    calls: impl IntoIterator<Item = Ran>,
) -> io::Result<()> {
    let (mut to, mut tracks) = (BufWriter::new(to), BTreeSet::new());
    let name = |kind, track: usize, name: &str| json!({ "ph": "M", "pid": 1, "tid": track, "name": kind, "args": { "name": name } });
    write!(to, "{{\"traceEvents\":[\n{}", name("process_name", 0, device))?;
    for call in calls {
        let Some((start, length)) = call.span else { continue };
        let (track, kind) = if call.compiles > 0 { (0, "compile") } else { (1 + call.stream_slot, "kernel") };
        if tracks.insert(track) {
            let title = if track == 0 { "compiles".into() } else { format!("stream {}", call.stream_slot) };
            write!(to, ",\n{}", name("thread_name", track, &title))?;
        }
        let [start, length] =
            [start.saturating_duration_since(epoch), length].map(|time| time.as_nanos() as f64 / 1e3);
        let args = json!({ "variant": call.variant, "flops": call.cost.flops, "bytes": call.cost.bytes });
        let event = json!({ "ph": "X", "pid": 1, "tid": track, "cat": kind, "name": call.op, "ts": start, "dur": length, "args": args });
        write!(to, ",\n{event}")?;
    }
    writeln!(to, "\n]}}")?;
    to.flush()
}
