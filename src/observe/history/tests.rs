use std::os::unix::fs::symlink;

use nix::fcntl::{Flock, FlockArg};
use nix::sys::stat::Mode;
use tempfile::tempdir;

use super::writer::{Entry, MAX_EARLIER_FILES, Writer};
use super::*;
use crate::error::End;
use crate::observe::faults::tests::{fault, pause};

fn writer(dir: &Path) -> Writer {
    Writer::new(dir.into(), "h".into())
}

/// A flap that a process saw, which has watched since `from_ns`.
fn flap(nic: &str, time_ns: u64, from_ns: u64) -> Entry {
    Entry::Fault { record: fault(nic, time_ns), from_ns, to_ns: time_ns + 1000 }
}

fn totals(dir: &Path) -> FaultCounts {
    let mut all = FaultCounts::default();
    for history in files_of_this_boot(dir).unwrap().iter().filter_map(|path| History::read(path).ok()) {
        all += &history.log.totals;
    }
    all
}

#[test]
fn what_all_writers_saw_counts_once_and_what_one_saw_is_not_lost() {
    let dir = tempdir().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..8 {
            let mut writer = writer(dir.path());
            scope.spawn(move || {
                for time in (0..5).map(|flap| flap * 100 + rank) {
                    let paused = Entry::Pause(pause("all", End::Local, time..time + 10));
                    let entries = [flap("all", time, 0), flap(&rank.to_string(), time, 0), paused];
                    assert!((0..20).any(|_| writer.write(&entries).is_ok()));
                }
            });
        }
    });
    let nics = totals(dir.path()).nics;
    assert!(nics.len() == 9 && nics.values().all(|nic| nic.total() == 5), "{nics:?}");
    assert_eq!(nics["all"].paused_ns, 5 * 17);

    // The next job cannot have seen what came before it.
    writer(dir.path()).write(&[flap("all", 420, 410)]).unwrap();
    assert_eq!(totals(dir.path()).nics["all"].total(), 6);
}

#[test]
fn what_another_user_has_told_is_not_told_again() {
    let dir = tempdir().unwrap();
    let entries = [flap("a", 5, 0), Entry::Pause(pause("a", End::Local, 5..9))];
    writer(dir.path()).write(&entries).unwrap();
    // With no lock of ours beside it, it is not ours to write.
    fs::remove_file(&list(dir.path(), None, &["lock"]).unwrap()[0].path).unwrap();
    writer(dir.path()).write(&[&entries[..], &[flap("a", 7, 0)]].concat()).unwrap();
    let nic = &totals(dir.path()).nics["a"];
    assert_eq!((files_of_this_boot(dir.path()).unwrap().len(), nic.total(), nic.paused_ns), (2, 2, 4));
}

#[test]
fn links_pipes_and_damaged_newer_or_huge_files_are_left_alone() {
    let (dir, boot) = (tempdir().unwrap(), boot_id().unwrap());
    let path = |nonce: usize, extension| dir.path().join(format!("keel-0-{boot}-{nonce}.{extension}"));
    let victim = dir.path().join("victim");
    let texts = ["{\"format\":\"keel-hist", "{\"format\":\"keel-history\",\"version\":2}\n"];
    fs::write(&victim, "precious").unwrap();
    symlink(&victim, path(0, EXTENSION)).unwrap();
    nix::unistd::mkfifo(&path(1, EXTENSION), Mode::S_IRWXU).unwrap();
    File::create(path(2, EXTENSION)).unwrap().set_len(1 << 33).unwrap();
    (0..2).for_each(|at| fs::write(path(3 + at, EXTENSION), texts[at]).unwrap());
    (0..5).for_each(|nonce| fs::write(path(nonce, "lock"), "").unwrap());
    fs::write(path(9, "draft"), "left by a kill").unwrap();

    writer(dir.path()).write(&[flap("a", 1, 0)]).unwrap();
    assert_eq!(totals(dir.path()).nics["a"].total(), 1);
    assert_eq!(fs::read_to_string(victim).unwrap(), "precious");
    assert_eq!([3, 4].map(|nonce| fs::read_to_string(path(nonce, EXTENSION)).unwrap()), texts);
    assert!(
        (0..5).all(|nonce| History::read(&path(nonce, EXTENSION)).is_err()) && !path(9, "draft").exists()
    );
}

#[test]
fn a_stranger_s_lock_stops_nothing_and_a_stopped_writer_s_loses_nothing() {
    let (dir, entries) = (tempdir().unwrap(), [flap("a", 2, 0)]);
    let hold = |path: &Path| Flock::lock(File::open(path).unwrap(), FlockArg::LockExclusive).unwrap();
    let (mut writer, stranger) = (writer(dir.path()), hold(dir.path()));
    writer.write(&[flap("a", 1, 0)]).unwrap();
    drop(stranger);
    let stopped = hold(&list(dir.path(), None, &["lock"]).unwrap()[0].path);
    assert_eq!(writer.write(&entries).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    drop(stopped);
    writer.write(&entries).unwrap();
    assert_eq!(totals(dir.path()).nics["a"].total(), 2);
}

#[test]
fn the_files_of_earlier_boots_are_bounded_and_other_hosts_keep_theirs() {
    let dir = tempdir().unwrap();
    for (boot, host) in (0..20).map(|boot| (boot, if boot < 15 { "h" } else { "other" })) {
        let lines = History::new(host, FaultLog::default()).into_lines().unwrap();
        fs::write(dir.path().join(format!("keel-0-{boot}-0.history")), lines).unwrap();
    }
    let ancient = File::open(dir.path().join("keel-0-19-0.history")).unwrap();
    ancient.set_modified(std::time::UNIX_EPOCH).unwrap();
    writer(dir.path()).write(&[flap("a", 1, 0)]).unwrap();
    assert_eq!(list(dir.path(), None, &[EXTENSION]).unwrap().len(), 1 + MAX_EARLIER_FILES + 4);
}

#[test]
fn a_file_that_is_cut_short_gives_its_whole_lines() {
    let mut log = FaultLog::default();
    (0..3).for_each(|time| log.add(fault("a", time), &[]));
    let lines = History::new("h", log).into_lines().unwrap();
    for len in 0..lines.len() {
        let whole = lines[..=len].matches('\n').count();
        let read = History::parse(&lines.as_bytes()[..len]).ok().map(|it| it.log.records.len());
        assert_eq!(read, whole.checked_sub(1), "{len}");
    }
    assert_eq!(History::parse(lines.repeat(2).as_bytes()).unwrap().log.records.len(), 6);
}
