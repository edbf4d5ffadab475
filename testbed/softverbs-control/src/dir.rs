//! A fabric's folder, with its shared state and sysfs tree.
//!
//! Users hold a shared lock on the folder. Whoever comes or goes removes every folder that nobody
//! holds, which also clears up after killed processes.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Release};

use memmap2::MmapRaw;

use crate::shared::{LAYOUT_VERSION, SharedState, map_file};
use crate::sysfs;
use crate::topology::Topology;

pub struct FabricDir {
    pub topology: Topology,
    path: PathBuf,
    folder: File,
    shared: MmapRaw,
    opened_by: u32,
}

impl FabricDir {
    /// Joins the fabric, creating it if nobody is on it.
    pub fn open(topology: Topology) -> io::Result<Self> {
        topology.check().map_err(io::Error::other)?;
        sweep();
        let path = parent().join(format!("{}{:016x}", prefix(), fingerprint(&topology)));
        let folder = hold(&path)?;
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path.join("board"))?;
        lock(&file, libc::LOCK_EX)?;
        file.set_len(size_of::<SharedState>() as u64)?;
        let shared = map_file(&file, size_of::<SharedState>())?;
        let dir = Self { topology, path, folder, shared, opened_by: std::process::id() };
        let prepared = dir.prepare();
        // The mapping keeps the file open, so closing it would not unlock it.
        lock(&file, libc::LOCK_UN)?;
        prepared.map(|()| dir)
    }

    fn prepare(&self) -> io::Result<()> {
        if !self.shared().ready.load(Acquire) {
            self.shared().initialise(&self.topology);
            sysfs::create(&self.sysfs(), &self.topology)?;
            self.shared().ready.store(true, Release);
        }
        Ok(())
    }

    #[inline]
    pub fn shared(&self) -> &SharedState {
        // SAFETY: the mapping has a shared state's size and page alignment, and all zeros is a valid shared state.
        unsafe { &*self.shared.as_ptr().cast() }
    }

    pub fn sysfs(&self) -> PathBuf {
        self.path.join("sys")
    }

    /// Lets go of the folder. A forked child shares its parent's lock, so it does nothing.
    pub fn leave(&self) {
        if self.opened_by == std::process::id() && lock(&self.folder, libc::LOCK_UN).is_ok() {
            sweep();
        }
    }
}

impl Drop for FabricDir {
    fn drop(&mut self) {
        self.leave();
    }
}

fn parent() -> PathBuf {
    let shared_memory = Path::new("/dev/shm");
    if shared_memory.is_dir() { shared_memory.into() } else { std::env::temp_dir() }
}

fn user() -> u32 {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() }
}

fn prefix() -> String {
    format!("softverbs-{}-v{LAYOUT_VERSION}-", user())
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn fingerprint(topology: &Topology) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    topology.encode().bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

fn hold(path: &Path) -> io::Result<File> {
    loop {
        match DirBuilder::new().mode(0o700).create(path).and_then(|()| File::open(path)).or_else(|error| {
            if error.kind() == io::ErrorKind::AlreadyExists { File::open(path) } else { Err(error) }
        }) {
            Ok(folder) if folder.metadata()?.uid() != user() || path.is_symlink() => {
                return Err(io::Error::other(format!("{} is not this user's folder", path.display())));
            }
            Ok(folder) => {
                lock(&folder, libc::LOCK_SH)?;
                if is_at(&folder, path) {
                    return Ok(folder);
                }
            }
            // A sweep took the folder before it was held.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && parent().is_dir() && !path.is_symlink() => {}
            Err(error) => return Err(error),
        }
    }
}

fn sweep() {
    let prefix = prefix();
    for entry in fs::read_dir(parent()).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_string_lossy().starts_with(&prefix)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && let Ok(folder) = File::open(&path)
            && lock(&folder, libc::LOCK_EX | libc::LOCK_NB).is_ok()
        {
            if is_at(&folder, &path) {
                fs::remove_dir_all(&path).ok();
            }
            // Another thread's fork may have copied the descriptor.
            lock(&folder, libc::LOCK_UN).ok();
        }
    }
}

fn is_at(folder: &File, path: &Path) -> bool {
    matches!((folder.metadata(), path.symlink_metadata()), (Ok(open), Ok(named)) if open.ino() == named.ino())
}

fn lock(file: &File, operation: i32) -> io::Result<()> {
    // SAFETY: the descriptor is open.
    while unsafe { libc::flock(file.as_raw_fd(), operation) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
