//! Adds what one process has seen to its host's history, without what another has already told.
//!
//! A file is written whole under another name, synced and renamed, so no kill, crash or full disk leaves half of one. A
//! user's writers take turns by a lock file that only that user can open. Those of different users take turns by a lock
//! on the directory, but anyone can hold that, so it is not waited for long.

use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::unistd::geteuid;

use super::{EXTENSION, History, Listed, histories, list, open_regular};
use crate::error::End;
use crate::observe::clock::now_ns;
use crate::observe::faults::{FaultLog, Kind, MAX_RECORDS, Record};
use crate::observe::sockets::boot_id;
use crate::sys::random;

const LOCK_EXTENSION: &str = "lock";
const DRAFT_EXTENSION: &str = "draft";
/// The sticky bit asks cleaners of `/var/tmp` to spare an old file.
const FILE_MODE: u32 = 0o1644;
const LOCK_MODE: u32 = 0o1600;
const LOCK_TIMEOUT: Duration = Duration::from_millis(800);
/// Of one host and user, besides the file in use.
pub(super) const MAX_EARLIER_FILES: usize = 8;
const MAX_AGE: Duration = Duration::from_secs(90 * 86400);
const MAX_CLAIMS: usize = 2 * MAX_RECORDS;

/// What a process has to tell.
#[derive(Clone, Debug)]
pub enum Entry {
    /// Another process's record from within these times may be of the same fault.
    Fault {
        record: Record,
        from_ns: u64,
        to_ns: u64,
    },
    Pause(Record),
    PortBack {
        nic: String,
        time_ns: u64,
    },
}

pub struct Writer {
    dir: PathBuf,
    host: String,
    /// The records that stand for faults which this process saw. Each stands for one only, so quick flaps stay apart.
    claims: VecDeque<(u64, String)>,
}

impl Writer {
    pub fn new(dir: PathBuf, host: String) -> Self {
        Self { dir, host, claims: VecDeque::new() }
    }

    /// It may block. After an error nothing is written, and the entries may be given again.
    pub fn write(&mut self, entries: &[Entry]) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let dir_lock = File::open(&self.dir).and_then(lock).ok();
        let files = list(&self.dir, Some(&boot_id()?), &[EXTENSION, LOCK_EXTENSION, DRAFT_EXTENSION])?;
        let (path, own_lock, mut log) = self.open(&files)?;
        let others = histories(&files).filter(|other| **other != path);
        let others = others.filter_map(|other| History::read(other).ok());
        let elsewhere: Vec<_> =
            others.flat_map(|it| it.log.records.into_iter().take(2 * MAX_RECORDS)).collect();
        let (before, mut claims) = (log.clone(), self.claims.clone());
        entries.iter().for_each(|entry| merge(entry, &mut log, &elsewhere, &mut claims));
        if log != before {
            // Those of writers that were killed.
            own(&files, DRAFT_EXTENSION).for_each(|draft| drop(fs::remove_file(&draft.path)));
            self.replace(&path, log)?;
        }
        self.claims = claims;
        drop((own_lock, dir_lock));
        Ok(())
    }

    /// Locks and reads this user's file, or begins one. One that is damaged or newer is left as it is.
    fn open(&self, files: &[Listed]) -> io::Result<(PathBuf, Flock<File>, FaultLog)> {
        for Listed { path, .. } in own(files, LOCK_EXTENSION) {
            let (held, path) = (lock(open_regular(path, true)?)?, path.with_extension(EXTENSION));
            match fs::symlink_metadata(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {
                    return Ok((path, held, FaultLog::default()));
                }
                Err(cause) => return Err(cause),
                Ok(file) if !file.is_file() || file.uid() != geteuid().as_raw() => continue,
                Ok(_) => {}
            }
            match History::read(&path) {
                Err(cause) if cause.kind() == ErrorKind::InvalidData => {}
                history => return Ok((path, held, history?.log)),
            }
        }
        self.remove_old_files()?;
        let path = self.new_path(LOCK_EXTENSION)?;
        Ok((path.with_extension(EXTENSION), lock(create(&path, LOCK_MODE)?)?, FaultLog::default()))
    }

    fn replace(&self, path: &Path, log: FaultLog) -> io::Result<()> {
        let (draft, lines) = (self.new_path(DRAFT_EXTENSION)?, History::new(&self.host, log).into_lines()?);
        let write = || {
            let mut file = create(&draft, FILE_MODE)?;
            file.write_all(lines.as_bytes())?;
            match file.sync_data() {
                // Some file systems cannot sync.
                Err(cause) if !matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                    Err(cause)
                }
                _ => fs::rename(&draft, path),
            }
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Removes this host's oldest files, and any host's that are very old: a container's name may never come again.
    fn remove_old_files(&self) -> io::Result<()> {
        let oldest = (now_ns() / 1_000_000_000).saturating_sub(MAX_AGE.as_secs()) as i64;
        let (mut files, boot, mut kept) = (list(&self.dir, None, &[EXTENSION])?, boot_id()?, 0);
        files.sort_by_key(|file| std::cmp::Reverse(file.modified));
        for file in own(&files, EXTENSION) {
            let is_ours = file.boot == boot || History::read(&file.path).is_ok_and(|it| it.host == self.host);
            kept += usize::from(is_ours);
            if is_ours && kept > MAX_EARLIER_FILES || file.modified < oldest {
                let _ = [EXTENSION, LOCK_EXTENSION].map(|it| fs::remove_file(file.path.with_extension(it)));
            }
        }
        Ok(())
    }

    /// A name that nobody can have taken in advance.
    fn new_path(&self, extension: &str) -> io::Result<PathBuf> {
        Ok(self.dir.join(format!(
            "keel-{}-{}-{:08x}.{extension}",
            geteuid(),
            boot_id()?,
            random::nonce() as u32
        )))
    }
}

fn own<'a>(files: &'a [Listed], extension: &'a str) -> impl Iterator<Item = &'a Listed> {
    files.iter().filter(move |file| file.owner == geteuid().as_raw() && file.has_extension(extension))
}

fn merge(entry: &Entry, log: &mut FaultLog, elsewhere: &[Record], claims: &mut VecDeque<(u64, String)>) {
    match entry {
        Entry::Fault { record, from_ns, to_ns } => {
            let claim = |record: &Record| (record.time_ns, record.nic.clone());
            // Not by cause: one process may see a port lose its address, and another see it go down.
            let is_the_same = |other: &&Record| {
                (other.kind, other.end, &other.nic, &other.peer)
                    == (record.kind, record.end, &record.nic, &record.peer)
                    && (from_ns..=to_ns).contains(&&other.time_ns)
                    && !claims.contains(&claim(other))
            };
            let told = log.records.iter().chain(elsewhere).filter(is_the_same).map(claim).min();
            if told.is_none() {
                log.add(record.clone(), &[]);
            }
            if claims.len() == MAX_CLAIMS {
                claims.pop_front();
            }
            claims.push_back(told.unwrap_or_else(|| claim(record)));
        }
        Entry::Pause(record) => log.add(record.clone(), elsewhere),
        Entry::PortBack { nic, time_ns } => {
            let is_claimed = |record: &Record| claims.contains(&(record.time_ns, record.nic.clone()));
            let is_fault =
                |record: &Record| (record.kind, record.end, &record.nic) == (Kind::Fault, End::Local, nic);
            if let Some(fault) = log.records.iter_mut().rfind(|it| is_fault(it) && is_claimed(it)) {
                fault.until_ns.get_or_insert(*time_ns);
            }
        }
    }
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(mode).open(path)?;
    // It would never be found again, and each write would leave one more.
    if file.metadata()?.uid() != geteuid().as_raw() {
        fs::remove_file(path)?;
        return Err(io::Error::other("its files do not keep their owner"));
    }
    // Whatever the umask. Some file systems have no modes.
    let _ = file.set_permissions(Permissions::from_mode(mode));
    Ok(file)
}

fn lock(mut file: File) -> io::Result<Flock<File>> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        file = match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Ok(held) => return Ok(held),
            Err((file, Errno::EWOULDBLOCK)) if Instant::now() < deadline => file,
            Err((_, cause)) => return Err(cause.into()),
        };
        std::thread::sleep(Duration::from_millis(2));
    }
}
