//! The test's side: a fabric of two NICs, the ranks on it, and the streams between them.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use keel_driver::in_guest;
use keel_driver::{Code, DEFAULT_TIMEOUT};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, gethostname};
use serde::de::DeserializeOwned;
use serde_json::Value;
use softverbs_control::{Fabric, Topology};
use tempfile::TempDir;

use crate::orders::{DEPTH, ENDLESS, Holdings, Line, Order, Progress, SOCKET_VARIABLE};

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < DEFAULT_TIMEOUT, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(if in_guest() { 20 } else { 2 }));
    }
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

/// Prints a timing, which `--nocapture` shows. No case asserts one.
pub fn print_time(what: &str, since: Instant) {
    println!("time: {what}: {} ms", since.elapsed().as_millis());
}

/// Which of the two NICs a rank uses.
#[derive(Clone, Copy)]
pub enum Side {
    A,
    B,
}

pub struct Cluster {
    /// `None` in the guest, where the first rail serves.
    fabric: Option<Fabric>,
    folder: TempDir,
    door: UnixListener,
}

impl Default for Cluster {
    fn default() -> Self {
        Self::new()
    }
}

impl Cluster {
    pub fn new() -> Self {
        let mut cluster = Self::without_fabric();
        cluster.fabric = (!in_guest()).then(|| Topology::roce(2).start());
        cluster
    }

    /// For ranks whose settings name a fabric and their NICs.
    pub fn without_fabric() -> Self {
        let folder = TempDir::new().unwrap();
        let door = UnixListener::bind(folder.path().join("orders")).unwrap();
        door.set_nonblocking(true).unwrap();
        Self { fabric: None, folder, door }
    }

    pub fn softverbs(&self) -> &Fabric {
        self.fabric.as_ref().expect("this case needs softverbs")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What all ranks have logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Pulls side A's cable, or puts it back.
    pub fn set_cable(&self, up: bool) {
        match &self.fabric {
            Some(fabric) if up => fabric.link("soft0").up(),
            Some(fabric) => fabric.link("soft0").down(),
            None => {
                let state = if up { "up" } else { "down" };
                assert!(Command::new("ip").args(["link", "set", "swa0", state]).status().unwrap().success());
            }
        }
    }

    /// A rank that has not called `init`.
    pub fn process(&self, side: Side, settings: Settings) -> Rank {
        let nics = if in_guest() { ["=rxe_a0", "=rxe_b0"] } else { ["=soft0", "=soft1"] };
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", "rank::serve", "--ignored", "--nocapture"])
            .envs(self.fabric.iter().flat_map(Fabric::environment))
            .env(SOCKET_VARIABLE, self.path("orders"))
            .env("NCCL_KEEL_QUERY_DIR", self.path("sockets"))
            .envs([
                ("NCCL_SOCKET_IFNAME", "lo"),
                ("NCCL_IB_HCA", nics[side as usize]),
                ("NCCL_DEBUG", "TRACE"),
            ])
            .envs(settings.iter().copied())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap();
        self.greet(Some(child))
    }

    pub fn rank(&self, side: Side, settings: Settings) -> Rank {
        let rank = self.process(side, settings);
        rank.order(Order::Init { table: 12 });
        rank
    }

    pub fn pair(&self, settings: Settings) -> [Rank; 2] {
        [Side::A, Side::B].map(|side| self.rank(side, settings))
    }

    /// A forked worker, which has not called `init`.
    pub fn fork(&self, parent: &Rank) -> Rank {
        parent.order(Order::Fork);
        self.greet(None)
    }

    fn greet(&self, child: Option<Child>) -> Rank {
        let (stream, _) = wait_for("a rank to start", || self.door.accept().ok());
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT * 2)).unwrap();
        let mut line = Line::new(stream);
        Rank { pid: line.hear().unwrap(), line: RefCell::new(line), child }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("The ranks logged:\n{}", self.log());
        }
    }
}

pub struct Rank {
    pub pid: u32,
    line: RefCell<Line>,
    /// `None` for a forked worker, which exits when its line closes.
    child: Option<Child>,
}

impl Rank {
    /// As the plugin's messages name it.
    pub fn name(&self) -> String {
        format!("{} pid {}", gethostname().unwrap().to_string_lossy(), self.pid)
    }

    pub fn tell(&self, order: Order) {
        self.line.borrow_mut().say(&order);
    }

    pub fn answer<T: DeserializeOwned>(&self) -> T {
        self.line.borrow_mut().hear().unwrap_or_else(|| panic!("rank {} has died or hangs", self.pid))
    }

    pub fn ask<T: DeserializeOwned>(&self, order: Order) -> T {
        self.tell(order);
        self.answer()
    }

    pub fn order(&self, order: Order) {
        self.ask(order)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid as i32), signal).unwrap();
        // Each thread stops only when it next runs, and the others may answer peers until then.
        let has_stopped = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
        };
        if signal == Signal::SIGSTOP {
            let threads = || std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
            wait_until("the rank to stop", || threads().all(has_stopped));
        }
    }

    pub fn usage(&self) -> Holdings {
        self.ask(Order::Holdings)
    }

    pub fn snapshot(&self) -> Value {
        self.ask(Order::Snapshot)
    }

    /// One field of each session, or of each peer.
    pub fn each(&self, list: &str, field: &str) -> Vec<Value> {
        self.snapshot()[list].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }

    pub fn log(&self) -> Vec<String> {
        self.ask::<Vec<(bool, String)>>(Order::Log).into_iter().map(|(_, text)| text).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let lines: Vec<(bool, String)> = self.ask(Order::Log);
        lines.into_iter().filter_map(|(is_warning, text)| is_warning.then_some(text)).collect()
    }

    /// The warning that has all these parts.
    #[track_caller]
    pub fn warning(&self, parts: &[&str]) -> String {
        let found = self.warnings().into_iter().find(|text| parts.iter().all(|part| text.contains(part)));
        found.unwrap_or_else(|| panic!("rank {} gave no warning with {parts:?}", self.pid))
    }

    /// The last warning, which is all that `ncclGetLastError` shows. It must have all these parts.
    #[track_caller]
    pub fn last_warning(&self, parts: &[&str]) -> String {
        let last = self.warnings().pop().unwrap_or_default();
        assert!(parts.iter().all(|part| last.contains(part)), "{last:?} lacks one of {parts:?}");
        last
    }

    pub fn listen(&self, messages: u64) -> (Flow<'_>, Vec<u8>) {
        let (number, handle) = self.ask(Order::Listen { messages });
        (Flow { rank: self, number }, handle)
    }

    pub fn connect(&self, handle: Vec<u8>, messages: u64) -> Flow<'_> {
        Flow { rank: self, number: self.ask(Order::Connect { handle, messages }) }
    }

    /// Does not wait for the connection.
    pub fn connect_to<'a>(&'a self, receiver: &'a Rank, messages: u64) -> Stream<'a> {
        let (recv, handle) = receiver.listen(messages);
        Stream { send: self.connect(handle, messages), recv }
    }

    /// An endless stream that has begun to move.
    pub fn stream_to<'a>(&'a self, receiver: &'a Rank) -> Stream<'a> {
        let stream = self.connect_to(receiver, ENDLESS);
        stream.await_progress();
        stream
    }

    /// A connection on which that many messages have been delivered.
    pub fn deliver<'a>(&'a self, receiver: &'a Rank, messages: u64) -> Stream<'a> {
        let stream = self.connect_to(receiver, messages);
        stream.await_messages(messages);
        stream
    }

    /// A normal exit, with no close and no `finalize`.
    pub fn exit(&self) {
        self.tell(Order::Exit);
        assert_eq!(self.line.borrow_mut().hear::<Value>(), None);
        if self.child.is_some() {
            assert_eq!(self.exit_status(), 0);
        }
    }

    /// Waits for the rank to exit. Not for a forked worker.
    pub fn exit_status(&self) -> i32 {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        wait_for("the rank to exit", || {
            match waitid(Id::Pid(Pid::from_raw(self.pid as i32)), flags).unwrap() {
                WaitStatus::StillAlive => None,
                WaitStatus::Exited(_, status) => Some(status),
                other => panic!("rank {} ended with {other:?}", self.pid),
            }
        })
    }

    /// Closes everything, checks for leaks, and exits.
    pub fn shut_down(&self) {
        self.order(Order::CheckLeaks);
        self.exit();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

#[derive(Clone, Copy)]
pub struct Flow<'a> {
    pub rank: &'a Rank,
    pub number: usize,
}

impl Flow<'_> {
    /// Panics if the flow has failed.
    pub fn progress(self) -> Progress {
        let progress: Progress = self.rank.ask(Order::Progress(self.number));
        assert_eq!(progress.error.map(Code), None, "flow {} of rank {}", self.number, self.rank.pid);
        progress
    }

    pub fn set_limit(self, messages: u64) {
        self.rank.order(Order::Allow(self.number, messages));
    }

    pub fn set_paused(self, held: bool) {
        self.rank.order(Order::Hold(self.number, held));
    }

    pub fn await_messages(self, messages: u64) {
        wait_until("a flow to get on", || {
            let progress = self.progress();
            progress.connected && progress.messages >= messages
        });
    }

    /// Waits for the error.
    pub fn await_error(self) -> Code {
        Code(wait_for("an error", || self.rank.ask::<Progress>(Order::Progress(self.number)).error))
    }
}

#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub send: Flow<'a>,
    pub recv: Flow<'a>,
}

impl<'a> Stream<'a> {
    pub fn ends(self) -> [Flow<'a>; 2] {
        [self.send, self.recv]
    }

    pub fn await_messages(self, messages: u64) {
        self.ends().into_iter().for_each(|end| end.await_messages(messages));
    }

    /// Waits for the delivery of a message that has not been sent yet.
    pub fn await_progress(self) {
        self.await_messages(self.send.progress().posted + 1);
    }

    /// Ends an endless stream a little later, with every message accounted for.
    pub fn finish(self) {
        self.send.set_paused(true);
        let messages = self.send.progress().posted + 3 * DEPTH;
        self.ends().into_iter().for_each(|end| end.set_limit(messages));
        self.send.set_paused(false);
        self.await_messages(messages);
        assert_eq!(self.send.progress().bytes, self.recv.progress().bytes);
    }
}
