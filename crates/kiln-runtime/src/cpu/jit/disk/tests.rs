#![cfg(unix)]

use std::{
    fs::Permissions,
    os::unix::fs::{PermissionsExt, chown},
};

use tempfile::TempDir;

use super::*;

/// The entries of [`object`] that a [`disk`] holds.
const ROOM: u8 = 32;

fn disk() -> (TempDir, Disk) {
    let outer = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let disk = Disk::new(outer.path().join("kernels"), u64::from(ROOM) * BLOCK_BYTES);
    (outer, disk)
}

fn key(number: u8) -> Key {
    blake3::hash(&[number])
}

fn object(number: u8) -> Object {
    let (symbol, bytes) = (format!("kernel_{number}"), vec![b'\n', number, 0, 255]);
    Object { symbol, parallel: true, shared_base: 3, shared: vec![(64, 16)], bytes }
}

fn store(disk: &Disk, number: u8) {
    disk.store(&key(number), &object(number));
}

fn has(disk: &Disk, number: u8) -> bool {
    disk.load(&key(number)).inspect(|loaded| assert_eq!(*loaded, object(number))).is_some()
}

fn backdate(path: &Path, age: Duration) {
    File::open(path).unwrap().set_modified(SystemTime::now() - age).unwrap();
}

#[test]
fn an_entry_that_is_cut_or_changed_anywhere_is_a_miss_and_is_replaced() {
    let (_outer, disk) = disk();
    store(&disk, 1);
    let path = disk.path(&key(1));
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for damaged in [&whole[..at], &changed, &[&whole, &whole[at..]].concat()] {
            fs::write(&path, damaged).unwrap();
            assert!(!has(&disk, 1), "{damaged:?}");
        }
    }
    store(&disk, 1);
    assert!(has(&disk, 1));
}

#[test]
fn another_kernels_entry_a_folder_and_a_pipe_are_misses() {
    let (_outer, disk) = disk();
    store(&disk, 1);
    fs::copy(disk.path(&key(1)), disk.path(&key(2))).unwrap();
    fs::create_dir(disk.path(&key(3))).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(disk.path(&key(4))).status().unwrap().success());
    assert_eq!([1, 2, 3, 4].map(|number| has(&disk, number)), [true, false, false, false]);
}

#[test]
fn what_others_may_write_is_neither_read_nor_written() {
    let (outer, disk) = disk();
    store(&disk, 1);
    let entry = disk.path(&key(1));
    for (path, bit) in [(outer.path(), 0o002), (&disk.folder, 0o002), (&disk.folder, 0o020), (&entry, 0o020)]
    {
        let sound = fs::metadata(path).unwrap().permissions();
        fs::set_permissions(path, Permissions::from_mode(sound.mode() | bit)).unwrap();
        assert!(!has(&disk, 1), "{path:?}");
        if path.is_dir() {
            store(&disk, 2);
        }
        fs::set_permissions(path, sound).unwrap();
        assert_eq!([has(&disk, 1), has(&disk, 2)], [true, false]);
    }
}

#[test]
fn what_belongs_to_another_user_is_not_read() {
    let (outer, disk) = disk();
    store(&disk, 1);
    for path in [outer.path(), &disk.folder, &disk.path(&key(1))] {
        if chown(path, Some(4242), None).is_err() {
            return writeln!(io::stderr(), "\nNOT RUN: only root can give a file to another user").unwrap();
        }
        assert!(!has(&disk, 1), "{path:?}");
        chown(path, Some(0), None).unwrap();
        assert!(has(&disk, 1));
    }
}

#[test]
fn the_least_recently_used_go_first_and_other_files_stay() {
    let (_outer, disk) = disk();
    store(&disk, 0);
    let [notes, abandoned, in_progress] = ["notes", "draft-1", "draft-2"].map(|name| disk.folder.join(name));
    [&notes, &abandoned, &in_progress].into_iter().for_each(|path| fs::write(path, "text").unwrap());
    [&notes, &abandoned].into_iter().for_each(|path| backdate(path, 2 * ABANDONED));
    for number in 1..100 {
        backdate(&disk.path(&key(0)), ABANDONED);
        assert!(has(&disk, 0));
        store(&disk, number);
        backdate(&disk.path(&key(number)), Duration::from_secs(200 - u64::from(number)));
        assert!((0..=number).filter(|&number| disk.path(&key(number)).exists()).count() <= ROOM.into());
    }
    let kept: Vec<_> = (1..100).filter(|&number| has(&disk, number)).collect();
    assert!(kept[0] <= 100 - ROOM * 7 / 8 && kept.iter().copied().eq(kept[0]..100), "{kept:?}");
    assert_eq!([notes, abandoned, in_progress].map(|path| path.exists()), [true, false, true]);
}

#[test]
fn an_entry_past_the_limit_and_a_folder_that_cannot_be_made_cost_only_the_entry() {
    let (outer, disk) = disk();
    store(&disk, 1);
    disk.store(&key(2), &Object { bytes: vec![0; disk.max_bytes as usize], ..object(2) });
    assert_eq!([has(&disk, 1), has(&disk, 2)], [true, false]);
    fs::write(outer.path().join("file"), "").unwrap();
    let blocked = Disk::new(outer.path().join("file/kernels"), disk.max_bytes);
    store(&blocked, 1);
    assert!(!has(&blocked, 1));
}

#[test]
fn a_reader_never_misses_an_entry_that_writers_keep_replacing() {
    let (_outer, disk) = disk();
    store(&disk, 1);
    std::thread::scope(|scope| {
        for own in [(); 3].map(|()| Disk::new(disk.folder.clone(), disk.max_bytes)) {
            scope.spawn(move || (0..200).for_each(|_| store(&own, 1)));
        }
        assert!((0..2000).all(|_| has(&disk, 1)));
    });
    assert_eq!(fs::read_dir(&disk.folder).unwrap().count(), 1);
}
