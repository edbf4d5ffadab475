//! Where query sockets live: `PARENT/keel-UID-BOOT/NAMESPACE-PID-NONCE.sock`.
//!
//! The kernel's boot id keeps apart hosts that share `PARENT`. Beside each socket lies a file with the process's first
//! status, which says who it is when it cannot answer.
//!
//! Files are reached through the open directory in `/proc/self/fd`. So the directory cannot be swapped after it was
//! checked, and its path need not fit a socket address.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

const MAX_SAVED_STATUS: u64 = 1 << 20;
/// The mode of both files. The sticky bit asks cleaners of `/tmp` to spare an old file.
const FILE_MODE: u32 = 0o1600;

/// One user's sockets on this host.
pub struct SocketDir {
    pub path: PathBuf,
    pub owner: u32,
    handle: File,
}

/// A socket's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// The inode of the pid namespace in which `pid` counts.
    pub namespace: u64,
    pub pid: u32,
    pub nonce: u32,
}

impl Name {
    pub fn of_this_process(nonce: u32) -> Self {
        Self { namespace: pid_namespace("self").unwrap_or(0), pid: std::process::id(), nonce }
    }

    pub fn socket(&self) -> String {
        self.with("sock")
    }

    fn status_file(&self) -> String {
        self.with("json")
    }

    fn with(&self, extension: &str) -> String {
        format!("{}-{}-{:08x}.{extension}", self.namespace, self.pid, self.nonce)
    }

    fn parse(file: &str) -> Option<Self> {
        let mut parts = file.strip_suffix(".sock")?.split('-');
        let (namespace, pid) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let name = Self { namespace, pid, nonce: u32::from_str_radix(parts.next()?, 16).ok()? };
        (name.socket() == file).then_some(name)
    }
}

/// The inode of a process's pid namespace. `process` is a directory of `/proc`.
pub fn pid_namespace(process: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{process}/ns/pid")).ok().map(|namespace| namespace.ino())
}

pub(super) fn boot_id() -> io::Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(PATH).map_err(|cause| io::Error::other(format!("{PATH}: {cause}")))?;
    Ok(id.chars().filter(char::is_ascii_hexdigit).take(12).collect())
}

fn fd_path(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn open_nofollow(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(flags | libc::O_NOFOLLOW).open(path)
}

impl SocketDir {
    /// Every user's directory for this host.
    pub fn all_in(parent: &Path) -> io::Result<Vec<Self>> {
        let suffix = format!("-{}", boot_id()?);
        let is_ours = |name: &str| {
            let user = name.strip_prefix("keel-").and_then(|rest| rest.strip_suffix(&suffix));
            user.is_some_and(|user| user.parse::<u32>().is_ok())
        };
        let entries = fs::read_dir(parent)?.flatten();
        let entries = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
        Ok(entries.filter_map(|entry| Self::open(entry.path()).ok()).collect())
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        let handle = open_nofollow(&path, libc::O_PATH | libc::O_DIRECTORY)?;
        Ok(Self { path, owner: handle.metadata()?.uid(), handle })
    }

    /// Makes this user's directory if need be, and refuses one that anybody else could have prepared.
    fn own(parent: &Path) -> io::Result<Self> {
        let user = geteuid().as_raw();
        let path = parent.join(format!("keel-{user}-{}", boot_id()?));
        fs::create_dir_all(parent)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
            _ => {}
        }
        let unsafe_dir = io::Error::other(format!(
            "{} is not a directory that user {user} alone can enter",
            path.display()
        ));
        match Self::open(path) {
            Ok(dir) if dir.owner == user && dir.handle.metadata()?.mode() & 0o077 == 0 => Ok(dir),
            Err(cause) if cause.kind() != ErrorKind::NotADirectory => Err(cause),
            _ => Err(unsafe_dir),
        }
    }

    fn file(&self, name: String) -> PathBuf {
        fd_path(&self.handle).join(name)
    }

    /// The sockets that a process still holds. Those that killed processes have left are removed.
    pub fn living(&self) -> io::Result<Vec<Name>> {
        let entries = fs::read_dir(fd_path(&self.handle))?.flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| Name::parse(entry.file_name().to_str()?)).collect();
        // A held socket rejects the wrong type of connection, without its process noticing.
        names.retain(|name| match self.dial(name, Type::DGRAM).map_err(|cause| cause.kind()) {
            Err(ErrorKind::ConnectionRefused) => {
                let _ = [name.status_file(), name.socket()].map(|file| fs::remove_file(self.file(file)));
                false
            }
            Err(ErrorKind::NotFound) => false,
            _ => true,
        });
        names.sort();
        Ok(names)
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.path);
    }

    /// Opens a non-blocking stream to a socket. `WouldBlock` means that the process's backlog is full.
    pub fn connect(&self, name: &Name) -> io::Result<UnixStream> {
        self.dial(name, Type::STREAM).map(Into::into)
    }

    /// Follows no symbolic link, so that a directory's owner cannot send root to another program's socket.
    fn dial(&self, name: &Name, kind: Type) -> io::Result<Socket> {
        let file = open_nofollow(&self.file(name.socket()), libc::O_PATH)?;
        if !file.metadata()?.file_type().is_socket() {
            return Err(ErrorKind::NotFound.into());
        }
        let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(fd_path(&file))?)?;
        Ok(socket)
    }

    /// The status that the process saved beside its socket.
    pub fn saved_status(&self, name: &Name) -> io::Result<Vec<u8>> {
        let mut status = Vec::new();
        let file = open_nofollow(&self.file(name.status_file()), libc::O_NONBLOCK)?;
        file.take(MAX_SAVED_STATUS).read_to_end(&mut status)?;
        Ok(status)
    }

    #[deprecated(note = "use `saved_status`")]
    pub fn card(&self, name: &Name) -> io::Result<Vec<u8>> {
        self.saved_status(name)
    }
}

#[deprecated(note = "use `SocketDir`")]
pub type Folder = SocketDir;

/// A process's socket and saved status. Dropping it removes them.
pub struct Published {
    dir: PathBuf,
    name: Name,
}

impl Published {
    /// Binds `socket` and makes it listen. `status` is saved beside it.
    pub fn new(parent: &Path, name: Name, socket: &Socket, backlog: i32, status: &[u8]) -> io::Result<Self> {
        // The program may change its working directory.
        let parent = std::path::absolute(parent)?;
        let attempt = || {
            let dir = SocketDir::own(&parent)?;
            dir.living()?;
            let published = Self { dir: dir.path.clone(), name };
            // Under its own name it would look stale until it is bound.
            let temporary = dir.file(name.with("new"));
            socket.bind(&SockAddr::unix(&temporary)?)?;
            socket.listen(backlog)?;
            fs::set_permissions(&temporary, Permissions::from_mode(FILE_MODE))?;
            fs::rename(&temporary, dir.file(name.socket()))?;
            // On a full disk the socket is still worth having.
            let file = File::options()
                .write(true)
                .create_new(true)
                .mode(FILE_MODE)
                .open(dir.file(name.status_file()));
            let _ = file.and_then(|mut file| io::Write::write_all(&mut file, status));
            Ok(published)
        };
        // Others remove the directory whenever it is empty.
        let has_vanished =
            |tried: &io::Result<Self>| matches!(tried, Err(cause) if cause.kind() == ErrorKind::NotFound);
        std::iter::repeat_with(attempt).take(8).find(|tried| !has_vanished(tried)).unwrap_or_else(attempt)
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.join(self.name.socket())
    }

    pub fn remove(&self) {
        for file in [self.name.status_file(), self.name.socket(), self.name.with("new")] {
            let _ = fs::remove_file(self.dir.join(file));
        }
        let _ = fs::remove_dir(&self.dir);
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.remove();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn publish(parent: &Path, nonce: u32) -> io::Result<(Socket, Published)> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        Published::new(parent, Name::of_this_process(nonce), &socket, 1, b"status")
            .map(|files| (socket, files))
    }

    #[test]
    fn a_socket_is_found_in_a_directory_of_any_depth_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let parent = root.path().join("deep".repeat(50));
        let published = publish(&parent, 1).unwrap();
        let [dir] = &SocketDir::all_in(&parent).unwrap()[..] else { panic!("not one directory") };
        let [name] = dir.living().unwrap()[..] else { panic!("not one socket") };
        assert_eq!((name, dir.saved_status(&name).unwrap()), (Name::of_this_process(1), b"status".into()));
        dir.connect(&name).unwrap();
        assert_eq!(fs::metadata(published.1.socket()).unwrap().mode() & 0o777, 0o600);
        drop(published);
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
    }

    #[test]
    fn a_new_process_removes_stale_sockets_but_not_other_hosts() {
        let parent = tempfile::tempdir().unwrap();
        let [(_held, living), (closed, stale)] = [1, 2].map(|nonce| publish(parent.path(), nonce).unwrap());
        drop(closed);
        let elsewhere = parent.path().join(format!("keel-{}-000000000000", geteuid()));
        fs::create_dir(&elsewhere).unwrap();
        fs::hard_link(stale.socket(), elsewhere.join(stale.name.socket())).unwrap();
        let _new = publish(parent.path(), 3).unwrap();
        assert!(living.socket().exists() && !stale.socket().exists());
        assert_eq!(fs::read_dir(&living.dir).unwrap().count(), 4);
        assert_eq!(SocketDir::all_in(parent.path()).unwrap().len(), 1);
        assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 1);
    }

    #[test]
    fn a_prepared_directory_is_refused() {
        let [parent, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let path = SocketDir::own(parent.path()).unwrap().path;
        let is_refused =
            || publish(parent.path(), 1).err().is_some_and(|cause| cause.to_string().contains("alone"));
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        assert!(is_refused());
        fs::remove_dir(&path).unwrap();
        fs::set_permissions(target.path(), Permissions::from_mode(0o700)).unwrap();
        symlink(target.path(), &path).unwrap();
        assert!(is_refused() && SocketDir::all_in(parent.path()).unwrap().is_empty());
        assert_eq!(fs::read_dir(target.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_symbolic_link_to_a_socket_is_not_followed() {
        let parent = tempfile::tempdir().unwrap();
        let (_socket, published) = publish(parent.path(), 1).unwrap();
        let (dir, link) = (SocketDir::own(parent.path()).unwrap(), Name::of_this_process(2));
        symlink(published.socket(), dir.path.join(link.socket())).unwrap();
        assert_eq!(dir.living().unwrap(), [published.name]);
        assert!(dir.connect(&link).is_err());
    }
}
