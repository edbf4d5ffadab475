//! The files that keep later jobs off a drained NIC: `DIR/keel-drained-UID-BOOT-NIC.json`. Each function takes
//! the job's `NCCL_KEEL_QUERY_DIR` as `parent`, from which [`dir`] follows.
//!
//! A file counts only if the user that it names owns it. Root's bind every job, and another user's only that user's. A
//! file of any content is a drain, so one that a full disk has cut short, or a later release has written, still binds.
//! Root's in the default place also bind the jobs that have another directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use serde::Serialize;

use super::clock;
pub use super::faults::port_name;
use super::sockets::boot_id;

pub const FORMAT_VERSION: u32 = 1;
pub const ROOT: u32 = 0;
/// The `parent` of a job that sets none.
pub const DEFAULT_PARENT: &str = "/tmp";
const HOST_DIR: &str = "/var/tmp";
const PREFIX: &str = "keel-drained-";
/// The sticky bit asks cleaners of that directory to spare an old file.
const FILE_MODE: u32 = 0o1644;

/// One user's drain of one NIC.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Drain {
    pub nic: String,
    pub uid: u32,
    /// Nanoseconds since 1970.
    pub since_ns: u64,
}

/// The default directory of sockets does not outlast a reboot, and a bad cable does.
pub fn dir(parent: &Path) -> &Path {
    if parent == Path::new(DEFAULT_PARENT) { Path::new(HOST_DIR) } else { parent }
}

fn path(parent: &Path, uid: u32, nic: &str) -> io::Result<PathBuf> {
    if nic.contains('/') {
        return Err(io::Error::other("that is not a NIC's name"));
    }
    // Hosts may share any other directory, and only the boot id is the same in all of a host's containers.
    let boot = if dir(parent) == Path::new(HOST_DIR) { "any".into() } else { boot_id()? };
    Ok(dir(parent).join(format!("{PREFIX}{uid}-{boot}-{}.json", port_name(nic))))
}

impl Drain {
    pub fn find(parent: &Path, uid: u32, nic: &str) -> Option<Self> {
        let file = fs::symlink_metadata(path(parent, uid, nic).ok()?).ok()?;
        let since_ns = (file.mtime() as u64).saturating_mul(1_000_000_000);
        // Another user could have linked one of the owner's files to this name.
        (file.is_file() && file.uid() == uid && file.nlink() == 1).then(|| Self {
            nic: port_name(nic).into(),
            uid,
            since_ns,
        })
    }

    /// Every user's, on this host.
    pub fn all_in(parent: &Path) -> io::Result<Vec<Self>> {
        let of_entry = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let mut parts = name.strip_prefix(PREFIX)?.strip_suffix(".json")?.splitn(3, '-');
            Self::find(parent, parts.next()?.parse().ok()?, parts.nth(1)?)
        };
        let mut all: Vec<_> = match fs::read_dir(dir(parent)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            entries => entries?.flatten().filter_map(of_entry).collect(),
        };
        all.sort();
        all.dedup();
        Ok(all)
    }

    /// Root's in the default place.
    pub fn of_host() -> Vec<Self> {
        let all = Self::all_in(Path::new(DEFAULT_PARENT)).unwrap_or_default();
        all.into_iter().filter(|drain| drain.uid == ROOT).collect()
    }

    /// Those that keep this user's jobs off their NICs, as far as they can be read.
    pub fn all_binding(parent: &Path) -> Vec<Self> {
        let all = Self::all_in(parent).unwrap_or_default().into_iter().chain(Self::of_host());
        all.filter(|drain| drain.binds(geteuid().as_raw())).collect()
    }

    /// Records this user's drain of the NIC, unless it stands already.
    pub fn add(parent: &Path, nic: &str) -> io::Result<()> {
        let uid = geteuid().as_raw();
        let (path, stands) = (path(parent, uid, nic)?, || Self::find(parent, uid, nic).is_some());
        if stands() {
            return Ok(());
        }
        fs::create_dir_all(dir(parent))?;
        if fs::symlink_metadata(&path).is_ok() && !stands() {
            fs::remove_file(&path)
                .map_err(|cause| io::Error::other(format!("{} is in the way: {cause}", path.display())))?;
        }
        let content = serde_json::json!({
            "format": "keel-drain", "version": FORMAT_VERSION, "nic": port_name(nic), "uid": uid, "since_ns": clock::now_ns(),
        });
        match File::options().write(true).create_new(true).mode(FILE_MODE).open(&path) {
            Ok(mut file) => _ = writeln!(file, "{content}"),
            Err(cause) if !stands() => return Err(cause),
            Err(_) => {}
        }
        stands().then_some(()).ok_or_else(|| io::Error::other("its files do not keep their owner"))
    }

    pub fn remove(&self, parent: &Path) -> io::Result<()> {
        match fs::remove_file(path(parent, self.uid, &self.nic)?) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Whether it keeps this user's jobs off its NIC.
    pub fn binds(&self, uid: u32) -> bool {
        [ROOT, uid].contains(&self.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_only_for_its_owner_and_this_boot_whatever_it_holds() {
        let (dir, me) = (tempfile::tempdir().unwrap(), geteuid().as_raw());
        let (parent, names) =
            (dir.path(), || Vec::from_iter(Drain::all_in(dir.path()).unwrap().into_iter().map(|it| it.nic)));
        Drain::add(parent, "a-0_dma").and_then(|()| Drain::add(parent, "a-0")).unwrap();
        fs::write(path(parent, me, "empty").unwrap(), "").unwrap();
        fs::write(path(parent, me + 1, "forged").unwrap(), "").unwrap();
        fs::write(parent.join(format!("{PREFIX}{me}-000000000000-elsewhere.json")), "").unwrap();
        std::os::unix::fs::symlink(path(parent, me, "empty").unwrap(), path(parent, me, "link").unwrap())
            .unwrap();
        assert_eq!(names(), ["a-0", "empty"]);

        Drain::add(parent, "link").unwrap();
        Drain::find(parent, me, "a-0_dma").unwrap().remove(parent).unwrap();
        assert_eq!(names(), ["empty", "link"]);
        assert_eq!(fs::read(path(parent, me, "empty").unwrap()).unwrap(), b"");
        assert!(Drain::add(parent, "../x").is_err());
        assert_eq!(path(Path::new("/tmp"), 0, "a").unwrap(), Path::new("/var/tmp/keel-drained-0-any-a.json"));
    }
}
