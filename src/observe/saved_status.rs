//! The file in which a process saves its status during a long wait. It is a document as `keel status --json` writes.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::dump_writer::{is_draft, write_whole};
use super::own_file::{OwnFile, prefix_of};
use super::status::Status;

pub const FORMAT: &str = "keel-status";
pub const FORMAT_VERSION: u32 = 1;

const EXTENSION: &str = "status.json";
const MAX_FILE_BYTES: usize = 8 << 20;
/// These two bound one user's files of one host.
const MAX_FILES: usize = 128;
const MAX_BYTES: u64 = 256 << 20;
/// These two bound them of all hosts. A container's name may never come again.
const MAX_FILES_IN_ALL: usize = 16_384;
const MAX_BYTES_IN_ALL: u64 = 1 << 30;
/// The writer of an older draft was killed.
const MAX_DRAFT_AGE: Duration = Duration::from_secs(3600);

/// The field `saved`, which only such a document has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Saved {
    /// When the process's longest wait began, or else its last message moved.
    pub since_ns: u64,
    /// When it was seen to move again. `None` if the wait never ended.
    pub resumed_ns: Option<u64>,
    /// The connections that there was no room for.
    pub left_out: usize,
}

#[derive(Serialize, Deserialize)]
struct Document {
    format: String,
    version: u32,
    host: String,
    time_ns: u64,
    saved: Saved,
    processes: [Status; 1],
}

/// A process's one file. Each function may block.
pub(crate) struct StatusFile {
    dir: PathBuf,
    host: String,
    pub path: PathBuf,
    /// The time and the number of connections of the status in it, until its wait ends.
    held: Option<(u64, usize)>,
}

impl StatusFile {
    pub fn new(dir: PathBuf, host: &str, pid: u32) -> Self {
        Self { path: OwnFile::new(&dir, host, pid, EXTENSION).unique, dir, host: host.into(), held: None }
    }

    /// Writes the status, unless connections have ended since the last: a job that is being cancelled shows deaths, and
    /// no longer what it hung on.
    pub fn save(&mut self, status: Status, since_ns: u64) -> io::Result<()> {
        let (host, time_ns, count) = (status.host.clone(), status.time_ns, status.sessions.len());
        if self.held.is_some_and(|(held_ns, held_count)| {
            count < held_count || status.sessions.iter().any(|session| session.ended_ns > Some(held_ns))
        }) {
            return Ok(());
        }
        let saved = Saved { since_ns, ..Saved::default() };
        let written = self.write(Document {
            format: FORMAT.into(),
            version: FORMAT_VERSION,
            host,
            time_ns,
            saved,
            processes: [status],
        });
        // Also after a failure, which may be for want of room.
        let removed = if self.held.is_none() { self.remove_old_files() } else { Ok(()) };
        written?;
        self.held = Some((time_ns, count));
        removed
    }

    /// Notes in the file that its wait has ended.
    pub fn mark_resumed(&mut self, time_ns: u64) -> io::Result<()> {
        let Some(bytes) = self.held.take().and_then(|_| fs::read(&self.path).ok()) else { return Ok(()) };
        let mut document: Document = serde_json::from_slice(&bytes)?;
        document.saved.resumed_ns = Some(time_ns);
        self.write(document)
    }

    /// Whether another process of this host has saved its status after `time`, and this one has not.
    pub fn is_behind_host(&self, time: SystemTime) -> bool {
        let is_newer =
            |path: &PathBuf| fs::metadata(path).and_then(|it| it.modified()).is_ok_and(|it| it > time);
        let is_others = |path: &&PathBuf| self.is_of_host(path) && **path != self.path;
        self.held.is_none() && self.list().is_ok_and(|all| all.iter().filter(is_others).any(is_newer))
    }

    fn write(&self, mut document: Document) -> io::Result<()> {
        let mut json = serde_json::to_vec(&document)?;
        while json.len() >= MAX_FILE_BYTES {
            let [Status { sessions, peers, .. }] = &mut document.processes;
            if sessions.is_empty() {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            peers.retain(|peer| peer.standing != "responsive");
            sessions.sort_by_key(|it| std::cmp::Reverse((it.ended_ns.is_some(), it.waiting_ms)));
            document.saved.left_out += sessions.drain(sessions.len() * 3 / 4..).count();
            json = serde_json::to_vec(&document)?;
        }
        json.push(b'\n');
        write_whole(
            &self.path,
            |out| io::Write::write_all(out, &json),
            |finished| fs::rename(finished, &self.path),
        )
    }

    fn remove_old_files(&self) -> io::Result<()> {
        let (drafts, all): (Vec<_>, Vec<_>) = self.list()?.into_iter().partition(|path| is_draft(path));
        let is_stale = |path: &&PathBuf| {
            let modified = fs::symlink_metadata(path).and_then(|it| it.modified());
            modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > MAX_DRAFT_AGE))
        };
        remove_oldest(drafts.iter().filter(is_stale), 0, 0);
        remove_oldest(all.iter().filter(|path| self.is_of_host(path)), MAX_FILES, MAX_BYTES);
        remove_oldest(all.iter(), MAX_FILES_IN_ALL, MAX_BYTES_IN_ALL);
        Ok(())
    }

    /// The saved statuses and the drafts.
    fn list(&self) -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path());
        Ok(paths.filter(|path| prefix_in(path).is_some() || is_draft(path)).collect())
    }

    fn is_of_host(&self, path: &Path) -> bool {
        prefix_in(path) == Some(&prefix_of(&self.host))
    }
}

/// What comes before the pid, if the file is named as a saved status is.
fn prefix_in(path: &Path) -> Option<&str> {
    let stem = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
    let is_digit = |letter: char| letter.is_ascii_digit();
    let prefix = stem.trim_end_matches(is_digit).strip_suffix('-')?.trim_end_matches(is_digit);
    Some(prefix).filter(|prefix| prefix.starts_with("keel-") && prefix.ends_with('-'))
}

/// Leaves the newest of this user's files among `paths`.
fn remove_oldest<'a>(paths: impl Iterator<Item = &'a PathBuf>, max_files: usize, max_bytes: u64) {
    let files = paths.filter_map(|path| Some((path, fs::symlink_metadata(path).ok()?)));
    let mut files: Vec<_> = files.filter(|(_, it)| it.is_file() && it.uid() == geteuid().as_raw()).collect();
    files.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
    let mut bytes = 0;
    for (newer, (path, metadata)) in files.into_iter().enumerate() {
        bytes += metadata.len();
        if newer >= max_files || bytes > max_bytes {
            // Another process may have been quicker.
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::observe::status::{Connection, Session};

    fn status(time_ns: u64, sessions: impl IntoIterator<Item = Session>) -> Status {
        let sessions = sessions.into_iter().map(|inner| Connection { inner, ..Connection::default() });
        Status { time_ns, sessions: sessions.collect(), ..Status::default() }
    }

    fn read(file: &StatusFile) -> Document {
        serde_json::from_slice(&fs::read(&file.path).unwrap()).unwrap()
    }

    #[test]
    fn the_end_of_a_job_does_not_replace_its_hang() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = StatusFile::new(dir.path().into(), "a", 1);
        let ended = || Session { ended_ns: Some(25), ..Session::default() };
        for (time_ns, session) in
            [(10, Some(Session::default())), (20, Some(Session::default())), (30, Some(ended())), (40, None)]
        {
            file.save(status(time_ns, session), 0).unwrap();
        }
        assert_eq!((read(&file).time_ns, read(&file).saved.resumed_ns), (20, None));
        file.mark_resumed(50).unwrap();
        assert_eq!((read(&file).time_ns, read(&file).saved.resumed_ns), (20, Some(50)));
        file.save(status(60, [ended()]), 0).unwrap();
        assert_eq!((read(&file).time_ns, read(&file).saved.resumed_ns), (60, None));
    }

    #[test]
    fn a_large_status_loses_its_idle_connections_first() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = StatusFile::new(dir.path().into(), "a", 1);
        let session =
            |id| Session { id, waiting_ms: id / 99, path: "x".repeat(100_000), ..Session::default() };
        file.save(status(1, (0..100).map(session)), 0).unwrap();
        let Document { saved, processes: [Status { sessions, .. }], .. } = read(&file);
        assert!(fs::metadata(&file.path).unwrap().len() <= MAX_FILE_BYTES as u64);
        assert_eq!((sessions[0].id, sessions.len() + saved.left_out), (99, 100));
    }

    #[test]
    fn the_statuses_of_earlier_pods_are_bounded_and_stale_drafts_go() {
        let dir = tempfile::tempdir().unwrap();
        let make = |name: &str, bytes, hours: u64| {
            let file = File::create(dir.path().join(name)).unwrap();
            file.set_len(bytes).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
            dir.path().join(name)
        };
        let pods =
            [1, 2, 3].map(|age| make(&format!("keel-pod{age}-1-1.status.json"), MAX_BYTES_IN_ALL / 3, age));
        let drafts = [(".keel-0123456789abcdef", 2), (".keel-fedcba9876543210", 0), (".keel-notes", 2)]
            .map(|(name, age)| make(name, 1, age));
        StatusFile::new(dir.path().into(), "a", 1).save(status(1, None), 0).unwrap();
        assert_eq!(pods.map(|path| path.exists()), [true, true, false]);
        assert_eq!(drafts.map(|path| path.exists()), [false, true, true]);
    }

    #[test]
    fn only_the_hosts_oldest_statuses_are_removed() {
        for (count, bytes, kept) in [(MAX_FILES + 5, 1, MAX_FILES - 1), (5, MAX_BYTES / 3, 2)] {
            let dir = tempfile::tempdir().unwrap();
            let make = |name: &str, second: usize| {
                let file = File::create(dir.path().join(name)).unwrap();
                file.set_len(bytes).unwrap();
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second as u64)).unwrap();
            };
            let name = |number| format!("keel-a-1-{number}.status.json");
            let others = ["keel-a-2-1-1.status.json", "keel-a-1.events", "keel-a-mine.status.json"];
            others.iter().for_each(|name| make(name, 0));
            (0..count).for_each(|number| make(&name(number), number));
            StatusFile::new(dir.path().into(), "a", 1).save(status(1, None), 0).unwrap();
            let exists = |name: &str| dir.path().join(name).exists();
            assert!((0..count).filter(|&number| exists(&name(number))).eq(count - kept..count));
            assert!(others.into_iter().all(exists));
        }
    }
}
