use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use super::*;
use crate::{Entry, Figures, Outcome, Verdict, key::tests::key};

/// A file as release 0.1.0 writes it. It must never change.
const VERSION_1: &str = include_str!("version-1.json");

fn device() -> Identity {
    Identity { kernels: "0.1.0".into(), ..Identity::new("cpu", "a processor", "2 cores") }
}

fn add(cache: &Cache, sizes: &str) {
    let entry = Entry { key: key(sizes), choice: "a".into(), outcomes: Vec::new() };
    cache.update(&device(), |record| record.add(entry));
}

fn sizes(cache: &Cache) -> Vec<String> {
    cache.record(&device()).problems.into_iter().map(|entry| entry.key.sizes).collect()
}

fn folder_with(contents: impl AsRef<[u8]>) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(FILE), contents).unwrap();
    folder
}

#[test]
fn format_version_1_opens_whole() {
    for text in [VERSION_1.into(), format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))] {
        let folder = folder_with(text);
        let cache = Cache::at(&folder);
        assert_eq!((cache.warning(), cache.record(&device()).figures.unwrap().bytes), (None, 4e10));
        cache.save().unwrap();
        let written: Value = serde_json::from_slice(&fs::read(cache.path().unwrap()).unwrap()).unwrap();
        assert_eq!(written, serde_json::from_str::<Value>(VERSION_1).unwrap());
    }
}

#[test]
fn figures_are_read_to_the_last_bit() {
    let folder = folder_with(VERSION_1);
    for bytes in (1..100).map(|step| 1e10 / f64::from(step).sqrt()) {
        let cache = Cache::at(&folder);
        let figures = Figures { bytes, ..cache.record(&device()).figures.unwrap() };
        cache.update(&device(), |record| record.figures = Some(figures));
        assert_eq!(Cache::at(&folder).record(&device()).figures.unwrap().bytes, bytes);
    }
}

#[test]
fn another_device_driver_or_kernel_version_is_a_miss() {
    let (cache, other) = (Cache::at(folder_with(VERSION_1)), || "other".to_string());
    assert_eq!(sizes(&cache).len(), 1);
    for identity in [
        Identity { backend: other(), ..device() },
        Identity { device: other(), ..device() },
        Identity { driver: other(), ..device() },
        Identity { kernels: other(), ..device() },
    ] {
        assert_eq!(cache.record(&identity), Record::default());
    }
}

#[test]
fn a_damaged_file_is_a_miss_and_is_set_aside_at_the_next_write() {
    let nested = "[".repeat(100_000);
    let files = [
        (&b""[..], "empty"),
        (&VERSION_1.as_bytes()[..300], "cut short"),
        (b"\x89PNG\0\xff", "not a tuning cache"),
        (br#"{"format": "other", "version": 7}"#, "its format"),
        (br#"{"format": "kiln-tuning", "version": 1, "devices": 3}"#, "not a tuning cache"),
        (nested.as_bytes(), "not a tuning cache"),
    ];
    for (bytes, words) in files {
        let folder = folder_with(bytes);
        let cache = Cache::at(&folder);
        assert!(cache.warning().unwrap().contains(words), "{cache:?}");
        add(&cache, "x=1");
        assert_eq!(sizes(&Cache::at(&folder)), ["x=1"]);
        assert_eq!(fs::read(folder.path().join("tuning.json.bad")).unwrap(), bytes);
    }
}

#[test]
fn a_newer_format_is_left_alone_even_if_it_appears_later() {
    let newer = r#"{"format": "kiln-tuning", "version": 2, "devices": {"shape": "unknown"}}"#;
    let folder = TempDir::new().unwrap();
    let early = Cache::at(&folder);
    fs::write(early.path().unwrap(), newer).unwrap();
    let late = Cache::at(&folder);
    assert!(late.warning().unwrap().contains("version 2"));
    for cache in [early, late] {
        add(&cache, "x=1");
        assert_eq!(sizes(&cache), ["x=1"]);
        assert!(cache.save().unwrap_err().to_string().contains("version 2"));
        assert_eq!(fs::read_to_string(cache.path().unwrap()).unwrap(), newer);
    }
}

#[test]
fn a_folder_that_cannot_be_written_is_read_and_news_wait_in_memory() {
    // Permissions do not stop a privileged user, but a folder in the draft's place does.
    let folder = folder_with(VERSION_1);
    let obstacle = folder.path().join("tuning.json.new");
    fs::create_dir(&obstacle).unwrap();
    let cache = Cache::at(&folder);
    add(&cache, "x=1");
    assert_eq!((cache.warning(), sizes(&cache).len()), (None, 2));
    assert_eq!(fs::read_to_string(cache.path().unwrap()).unwrap(), VERSION_1);
    fs::remove_dir(obstacle).unwrap();
    add(&cache, "x=2");
    assert_eq!(sizes(&Cache::at(&folder)), ["x=4x1024 out=4", "x=1", "x=2"]);
}

#[test]
fn a_lock_that_another_process_holds_delays_the_write_and_not_the_caller() {
    let folder = TempDir::new().unwrap();
    let (cache, other) = (Cache::at(&folder), fs::File::create(folder.path().join("tuning.lock")).unwrap());
    other.lock().unwrap();
    // A call that sat out its wait would leave no writer behind.
    ["x=1", "x=2"].into_iter().for_each(|sizes| add(&cache, sizes));
    assert_eq!((sizes(&cache).len(), sizes(&Cache::at(&folder)).len()), (2, 0));
    drop(other);
    let is_written = |_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        sizes(&Cache::at(&folder)) == ["x=1", "x=2"]
    };
    assert!((0..2000).any(is_written));
}

#[test]
fn a_shipped_file_is_used_but_not_copied() {
    let folder = TempDir::new().unwrap();
    let cache = Cache::at(&folder).with_shipped(VERSION_1).unwrap();
    add(&cache, "x=1");
    assert_eq!((sizes(&cache).len(), sizes(&Cache::at(&folder)).len()), (2, 1));
    assert!(cache.with_shipped("{").unwrap_err().to_string().contains("cut short"));
}

#[test]
fn an_unfinished_race_does_not_displace_a_finished_one() {
    let cache = Cache::in_memory();
    add(&cache, "x=1");
    let outcomes = vec![Outcome { variant: "a".into(), verdict: Verdict::Untried }];
    cache.update(&device(), |record| record.add(Entry { key: key("x=1"), choice: "b".into(), outcomes }));
    assert_eq!(cache.record(&device()).problems[0].choice, "a");
}

#[test]
fn figures_that_make_no_sense_are_a_miss() {
    let cache = Cache::at(folder_with(VERSION_1.replace("40000000000.0", "0")));
    assert_eq!((cache.record(&device()).figures, sizes(&cache).len()), (None, 1));
}

#[test]
fn processes_lose_none_of_each_others_entries_and_warn_once() {
    const WRITER: &str = "KILN_TEST_WRITER";
    const EACH: usize = 10;
    if let Ok(writer) = std::env::var(WRITER) {
        let caches = [Cache::from_env(), Cache::from_env()];
        (0..EACH).for_each(|at| add(&caches[at % 2], &format!("x={writer}x{at}")));
        return caches.iter().for_each(|cache| cache.save().unwrap());
    }
    let folder = folder_with("");
    let writer = |number: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .arg("processes_lose_none")
            .env(WRITER, number.to_string())
            .env("KILN_CACHE_DIR", folder.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stderr).matches("warning: the tuning cache").count()
    };
    let warnings = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|number| scope.spawn(move || writer(number))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(warnings.iter().max(), Some(&1));
    assert_eq!(sizes(&Cache::at(&folder)).len(), 4 * EACH);
}
