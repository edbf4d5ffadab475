//! The test's handles on a rank, on its flows, and on the streams between ranks.

use std::cell::RefCell;
use std::fs;

use keel_driver::Code;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, gethostname};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::census::Usage;
use crate::orders::{DEPTH, ENDLESS, LogLine, Order, Progress, Status};
use crate::process::Process;
use crate::wait::{wait_for, wait_until};

/// A process that has loaded the plugin. Dropping it kills it.
pub struct Rank {
    pub pid: u32,
    process: RefCell<Process>,
    log: RefCell<Vec<LogLine>>,
}

impl Rank {
    pub(crate) fn new(mut process: Process) -> Self {
        let pid = process.answer().unwrap_or_else(|error| panic!("a rank did not start: {error:#}"));
        Self { pid, process: RefCell::new(process), log: RefCell::default() }
    }

    /// As the plugin's messages name it.
    pub fn name(&self) -> String {
        format!("{} pid {}", gethostname().unwrap().to_string_lossy(), self.pid)
    }

    /// Gives an order without waiting for its answer.
    pub fn tell(&self, order: Order) {
        self.process.borrow_mut().tell(&order).unwrap_or_else(|error| panic!("rank {}: {error:#}", self.pid));
    }

    /// The answer to the last order, or the code of the call that failed.
    pub fn outcome<T: DeserializeOwned>(&self) -> Result<T, Code> {
        let answer: anyhow::Result<Result<T, i32>> = self.process.borrow_mut().answer();
        answer.unwrap_or_else(|error| panic!("rank {}: {error:#}", self.pid)).map_err(Code)
    }

    pub fn answer<T: DeserializeOwned>(&self) -> T {
        self.outcome().unwrap_or_else(|code| panic!("rank {}: a call returned {code:?}", self.pid))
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
        let has_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).map_or(true, |stat| stat.contains(") T "))
        };
        if signal == Signal::SIGSTOP {
            let threads = || fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
            wait_until("the rank to stop", || threads().all(has_stopped));
        }
    }

    pub fn usage(&self) -> Usage {
        self.ask(Order::Usage)
    }

    pub fn snapshot(&self) -> Value {
        self.ask(Order::Snapshot)
    }

    /// One field of each session, or of each peer.
    pub fn each(&self, list: &str, field: &str) -> Vec<Value> {
        self.snapshot()[list].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }

    pub fn status(&self) -> Status {
        let status: Status = self.ask(Order::Status);
        self.log.borrow_mut().extend_from_slice(&status.log);
        status
    }

    /// All that the plugin has logged.
    pub fn log(&self) -> Vec<String> {
        self.status();
        self.log.borrow().iter().map(|line| line.text.clone()).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.status();
        self.log.borrow().iter().filter(|line| line.is_warning).map(|line| line.text.clone()).collect()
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

    /// A stream of that many messages. It does not wait for the connection.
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
        assert!(self.process.borrow_mut().answer::<Value>().is_err());
        if !self.process.borrow().is_forked() {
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
        self.process.get_mut().kill();
    }
}

/// One end of a connection, with its verified stream.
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
        self.rank.order(Order::SetLimit(self.number, messages));
    }

    pub fn set_paused(self, is_paused: bool) {
        self.rank.order(Order::SetPaused(self.number, is_paused));
    }

    pub fn await_messages(self, messages: u64) {
        wait_until("a flow's messages", || {
            let progress = self.progress();
            progress.connected && progress.messages >= messages
        });
    }

    pub fn await_error(self) -> Code {
        Code(wait_for("an error", || self.rank.ask::<Progress>(Order::Progress(self.number)).error))
    }
}

/// Both ends of a connection.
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

    /// Makes an endless stream end once `more` messages follow those that are posted, and gives their total.
    pub fn end_after(self, more: u64) -> u64 {
        self.ends().into_iter().for_each(|end| end.set_paused(true));
        let messages = (self.send.progress().posted + more).max(self.recv.progress().posted);
        for end in self.ends() {
            end.set_limit(messages);
            end.set_paused(false);
        }
        messages
    }

    /// Ends an endless stream a little later, with every message accounted for.
    pub fn finish(self) {
        self.await_messages(self.end_after(3 * DEPTH));
        assert_eq!(self.send.progress().bytes, self.recv.progress().bytes);
    }
}
