//! Writes dumps and saved statuses to files, on a thread that lives only while there is work, so that a slow disk holds up nobody.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::Mutex;

use super::dump::Dump;
use crate::sys::{random, thread};

const DRAFT_PREFIX: &str = ".keel-";
const MAX_QUEUED: usize = 4;
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

type WriteFn = dyn FnOnce(&Path) -> io::Result<()> + Send;

struct Job {
    path: PathBuf,
    /// The level at which a failure is logged.
    level: Level,
    write: Box<WriteFn>,
}

#[derive(Default)]
pub struct DumpWriter(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Job>,
    is_writing: bool,
    /// The last file that could not be written. The log hears of it once.
    failed: Option<PathBuf>,
}

impl DumpWriter {
    /// Queues a dump, in place of one that still waits for the same file. Never blocks. A failure is logged at `level`.
    pub fn write(&self, path: PathBuf, level: Level, dump: impl FnOnce() -> Dump + Send + 'static) {
        self.submit(path, level, |path| {
            write_whole(path, |out| dump().write_to(out), |finished| fs::rename(finished, path))
        });
    }

    /// The same for any work on a file.
    pub(crate) fn submit(
        &self,
        path: PathBuf,
        level: Level,
        write: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) {
        let mut queue = self.0.lock();
        queue.waiting.retain(|job| job.path != path);
        if queue.waiting.len() == MAX_QUEUED {
            drop(queue);
            return log::log!(level, "{path:?} is not written: the disk has not taken the dumps before it");
        }
        queue.waiting.push_back(Job { path, level, write: Box::new(write) });
        if !queue.is_writing {
            let shared = self.0.clone();
            let spawned = thread::spawn("keel-dump", move || work(&shared));
            queue.is_writing = spawned.is_ok();
            drop(queue);
            if let Err(error) = spawned {
                error.log_once();
            }
        }
    }

    /// Waits for what was handed in, but not for a disk that hangs.
    pub fn finish(&self) {
        let deadline = Instant::now() + FINISH_TIMEOUT;
        while self.0.lock().is_writing && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn work(queue: &Mutex<Queue>) {
    let next = || {
        let mut queue = queue.lock();
        queue.is_writing = !queue.waiting.is_empty();
        queue.waiting.pop_front()
    };
    while let Some(Job { path, level, write }) = next() {
        let Err(cause) = write(&path) else { continue };
        if queue.lock().failed.replace(path.clone()).as_ref() != Some(&path) {
            log::log!(
                level,
                "cannot write events to {path:?}: {cause}. Check the directory; the job goes on"
            );
        }
    }
}

/// Writes a file beside `path`, for `rename` to put in its place. That never shows half a file, and follows no symbolic
/// link in a shared directory like /tmp.
pub(crate) fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    rename: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let temporary = path.with_file_name(format!("{DRAFT_PREFIX}{:016x}", random::nonce()));
    let mut out = BufWriter::new(File::options().write(true).create_new(true).mode(0o600).open(&temporary)?);
    let written = write(&mut out).and_then(|()| out.flush()).and_then(|()| rename(&temporary));
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Whether it is named as the files are that [`write_whole`] has yet to rename.
pub(crate) fn is_draft(path: &Path) -> bool {
    let nonce = path.file_name().and_then(|name| name.to_str()?.strip_prefix(DRAFT_PREFIX));
    nonce.is_some_and(|nonce| nonce.len() == 16 && nonce.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
