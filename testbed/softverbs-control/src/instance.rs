//! The softverbs library in this process.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use libloading::Library;
use serde::de::DeserializeOwned;

use crate::protocol::{
    CallFault, Command, LiveObjects, MrInfo, QpInfo, SlowCalls, Verb, WorkFault, WorkRecord,
};

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// The folder of the built library, found from the running program's place in the target folder.
pub fn library_dir() -> PathBuf {
    let program = std::env::current_exe().expect("cannot find the running program");
    program
        .ancestors()
        .flat_map(|folder| [folder.join("softverbs"), folder.join("release/softverbs")])
        .find(|folder| folder.join("libibverbs.so.1").exists())
        .expect("softverbs is not built: run testbed/softverbs/build")
}

pub fn library_path() -> PathBuf {
    library_dir().join("libibverbs.so.1")
}

/// Faults, counts and logs here cover this process only. A forked child starts afresh.
#[derive(Clone, Copy)]
pub struct Softverbs {
    library: &'static Library,
}

impl Softverbs {
    /// Loads the library for good. Whatever opens `libibverbs.so.1` later gets the same instance.
    pub fn load() -> Self {
        // By name first: a rebuild since the process loaded it makes the path another file.
        // SAFETY: softverbs has no initialisers.
        let open = || unsafe { Library::new(library_path()) }.expect("cannot load softverbs");
        Self::loaded().unwrap_or_else(|| Self { library: LIBRARY.get_or_init(open) })
    }

    /// The library, if it is the libibverbs that this process has loaded.
    pub fn loaded() -> Option<Self> {
        if let Some(library) = LIBRARY.get() {
            return Some(Self { library });
        }
        let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
        // SAFETY: with RTLD_NOLOAD nothing new is loaded, and the symbol is only looked for.
        let library = unsafe {
            let library = libloading::os::unix::Library::open(Some("libibverbs.so.1"), flags).ok()?;
            library.get::<*const ()>(b"softverbs_control").ok()?;
            library
        };
        Some(Self { library: LIBRARY.get_or_init(|| library.into()) })
    }

    /// For tests that call verbs themselves.
    pub fn library(self) -> &'static Library {
        self.library
    }

    /// Fails the `nth` call from now; 1 is the next.
    pub fn fail_call(self, verb: Verb, nth: u64, errno: i32) {
        self.inject_call(CallFault { nth, errno: Some(errno), ..CallFault::next(verb) });
    }

    pub fn delay_call(self, verb: Verb, nth: u64, delay: Duration) {
        self.inject_call(CallFault { nth, delay, ..CallFault::next(verb) });
    }

    pub fn inject_call(self, fault: CallFault) {
        self.ask(&Command::InjectCall(fault))
    }

    /// Ends the `nth` send work request from now with an `ibv_wc_status`; 1 is the next.
    pub fn fail_work(self, nth: u64, status: u32) {
        self.inject_work(WorkFault { nth, status, device: None, opcode: None });
    }

    pub fn inject_work(self, fault: WorkFault) {
        self.ask(&Command::InjectWork(fault))
    }

    /// Withdraws all call and work faults, and returns how many were not yet used up.
    pub fn clear_faults(self) -> usize {
        self.ask(&Command::ClearFaults)
    }

    /// Calls so far, failed ones included.
    pub fn calls(self, verb: Verb) -> u64 {
        self.ask(&Command::Calls(verb))
    }

    /// The calls so far that had to wait, by thread name and verb.
    pub fn slow_calls(self) -> Vec<SlowCalls> {
        self.ask(&Command::SlowCalls)
    }

    pub fn live(self) -> LiveObjects {
        self.ask(&Command::Live)
    }

    /// The live MRs, oldest first.
    pub fn mrs(self) -> Vec<MrInfo> {
        self.ask(&Command::Mrs)
    }

    /// The live QPs, oldest first.
    pub fn qps(self) -> Vec<QpInfo> {
        self.ask(&Command::Qps)
    }

    pub fn log_work(self, on: bool) {
        self.ask(&Command::LogWork(on))
    }

    pub fn take_work_log(self) -> Vec<WorkRecord> {
        self.ask(&Command::TakeWorkLog)
    }

    /// Bytes that this process's writes through a device of the current fabric have placed.
    pub fn bytes_written(self, device: &str) -> u64 {
        self.ask(&Command::BytesWritten(device.into()))
    }

    pub(crate) fn ask<T: DeserializeOwned>(self, command: &Command) -> T {
        type Control = unsafe extern "C" fn(*const c_char) -> *mut c_char;
        let command = serde_json::to_vec(command).expect("a command is plain data");
        let command = CString::new(command).expect("JSON has no NUL");
        // SAFETY: the function has this signature, and answers with a C string from malloc.
        let answer = unsafe {
            let control = self.library.get::<Control>(b"softverbs_control").expect("not softverbs");
            let text = control(command.as_ptr());
            let answer = serde_json::from_slice::<Result<T, String>>(CStr::from_ptr(text).to_bytes());
            libc::free(text.cast());
            answer
        };
        answer.expect("softverbs is out of date: run testbed/softverbs/build").expect("softverbs refused")
    }
}
