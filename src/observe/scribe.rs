//! Writes dumps to files, on a thread that lives only while there is work, so that a slow disk holds up nobody.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::Mutex;

use super::dump::Dump;
use crate::sys::{random, thread};

const MOST_WAITING: usize = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

type Job = (PathBuf, Level, Box<dyn FnOnce() -> Dump + Send>);

#[derive(Default)]
pub struct Scribe(Arc<Mutex<Desk>>);

#[derive(Default)]
struct Desk {
    waiting: VecDeque<Job>,
    is_writing: bool,
    /// The last file that could not be written. The log hears of it once.
    failed: Option<PathBuf>,
}

impl Scribe {
    /// Takes the place of a dump that still waits for the same file. Never blocks. A failure is logged at `level`.
    pub fn write(&self, path: PathBuf, level: Level, dump: impl FnOnce() -> Dump + Send + 'static) {
        let mut desk = self.0.lock();
        desk.waiting.retain(|(waiting, ..)| *waiting != path);
        if desk.waiting.len() == MOST_WAITING {
            drop(desk);
            return log::log!(level, "{path:?} is not written: the disk has not taken the dumps before it");
        }
        desk.waiting.push_back((path, level, Box::new(dump)));
        if !desk.is_writing {
            let shared = self.0.clone();
            let spawned = thread::spawn("keel-dump", move || work(&shared));
            desk.is_writing = spawned.is_ok();
            drop(desk);
            spawned.err().inspect(|error| error.log_once());
        }
    }

    /// Waits for what was handed in, but not for a disk that hangs.
    pub fn finish(&self) {
        let deadline = Instant::now() + LONGEST_WAIT;
        while self.0.lock().is_writing && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn work(desk: &Mutex<Desk>) {
    let next = || {
        let mut desk = desk.lock();
        desk.is_writing = !desk.waiting.is_empty();
        desk.waiting.pop_front()
    };
    while let Some((path, level, dump)) = next() {
        let Err(cause) = replace(&path, dump()) else { continue };
        if desk.lock().failed.replace(path.clone()).as_ref() != Some(&path) {
            log::log!(level, "cannot write events to {path:?}: {cause}. Check the folder; the job goes on");
        }
    }
}

/// The folder may be shared, like /tmp. So the file is made under a new name and moved into place, which follows no
/// link and never shows half a dump.
fn replace(path: &Path, dump: Dump) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_file_name(format!(".keel-{:016x}", random::nonce()));
    let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = dump.write_to(&mut BufWriter::new(file)).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}
