//! What a download shows: a bar on a terminal, and elsewhere one line.

use std::{
    io::{self, IsTerminal},
    sync::OnceLock,
};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

const TEMPLATE: &str = "{msg:24} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Follows the download of one file.
pub(crate) struct Progress {
    name: String,
    bar: OnceLock<ProgressBar>,
}

impl Progress {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), bar: OnceLock::new() }
    }

    /// The size that the server has stated, once the download has started. 0 stands for none.
    pub fn size(&self) -> Option<u64> {
        self.bar.get()?.length()
    }

    pub fn start(&self, size: u64) -> &ProgressBar {
        self.bar.get_or_init(|| {
            if !io::stderr().is_terminal() {
                eprintln!("downloading {} ({})", self.name, HumanBytes(size));
            }
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
            ProgressBar::new(size).with_style(style).with_message(self.name.clone())
        })
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match (event, self.bar.get()) {
            (DownloadEvent::Start { total_bytes, .. }, _) => _ = self.start(*total_bytes),
            (DownloadEvent::Progress { files }, Some(bar)) => {
                bar.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            (DownloadEvent::AggregateProgress { bytes_completed, .. }, Some(bar)) => {
                bar.set_position(*bytes_completed);
            }
            (DownloadEvent::Complete, Some(bar)) => bar.abandon(),
            (_, None) => {}
        }
    }
}
