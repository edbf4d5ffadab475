//! The names of a process's files. A restarted container has the host name and the pid of the one before it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::origin::Run;
use super::recorder;

const MAX_HEADER: u64 = 4096;

/// `keel-HOST-PID.EXTENSION`, or `keel-HOST-PID-STARTED.EXTENSION` if another process has that name.
#[derive(Clone)]
pub struct OwnFile {
    pub plain: PathBuf,
    /// No other process has this name.
    pub unique: PathBuf,
}

impl OwnFile {
    pub fn new(dir: &Path, host: &str, pid: u32, extension: &str) -> Self {
        let (prefix, started_ns) = (prefix_of(host), recorder::get().run().started_ns.unwrap_or(0));
        Self {
            plain: dir.join(format!("{prefix}{pid}.{extension}")),
            unique: dir.join(format!("{prefix}{pid}-{started_ns}.{extension}")),
        }
    }

    /// The name to use, as the directory is now.
    pub fn choose(&self) -> &Path {
        let is_taken = self.unique.exists() || is_anothers(&self.plain) || is_anothers(&older(&self.plain));
        if is_taken { &self.unique } else { &self.plain }
    }

    /// Renames a finished file to that name, in place of any that this process has put there.
    pub fn replace_with(&self, finished: &Path) -> io::Result<()> {
        // Unlike a rename, a link fails if another process has just taken the name.
        match fs::hard_link(finished, self.choose()) {
            Ok(()) => fs::remove_file(finished),
            Err(_) => fs::rename(finished, self.choose()),
        }
    }
}

/// How the names of a host's files begin.
pub fn prefix_of(host: &str) -> String {
    format!("keel-{}-", host.replace('/', "_"))
}

/// Where a full file goes when the next is begun.
pub fn older(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".old");
    name.into()
}

/// Whether this is a file whose header does not name this process.
fn is_anothers(path: &Path) -> bool {
    let run = || {
        let mut header = String::new();
        BufReader::new(File::open(path).ok()?.take(MAX_HEADER)).read_line(&mut header).ok()?;
        serde_json::from_str::<Run>(&header).ok()
    };
    fs::symlink_metadata(path).is_ok_and(|it| it.is_file())
        && run().is_none_or(|run| run.started_ns != recorder::get().run().started_ns)
}
