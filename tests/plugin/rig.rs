//! Runs each case in a process of its own, on a fabric of its own, and then checks for leaks.
//!
//! Settings are read from the environment, and a table before v11 can never be finalized, so cases cannot share one.

mod caller;
mod warnings;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use keel_driver::abi::{CommConfig, Logger};
pub use keel_driver::abi::{MAX_RECVS, PTR_CUDA, PTR_DMABUF, PTR_HOST, VERSIONS};
use keel_driver::poll_until;
pub use keel_driver::{Buffer, Code, Net, Pair, Plan, Raw, Registration, Request, Result};
use keel_rig::census;
pub use keel_rig::{Keel, Memory};
use serde_json::Value;
pub use softverbs_control::{Fabric, LiveObjects, Opcode, Softverbs, Topology, Verb, WorkRecord};

pub use self::caller::Caller;
pub use self::warnings::{count_warnings, refused, rejected, warned, with_hosts};

/// Tells a hang from a slow machine. It is no speed target.
pub const TIMEOUT: Duration = Duration::from_secs(20);
const CASE_TIMEOUT_SECONDS: u32 = 90;
/// In a child: which of its test's cases to run.
const CASE_VARIABLE: &str = "KEEL_TEST_CASE";
const PASSED: &str = "the case has passed";

pub struct Case {
    topology: Topology,
    settings: Vec<(&'static str, String)>,
    version: u32,
    caller: Caller,
}

/// Four InfiniBand devices. 0 and 1 share a PCIe switch, as do 2 and 3.
pub fn case() -> Case {
    case_on(Topology::infiniband(4))
}

pub fn case_on(topology: Topology) -> Case {
    Case { topology, settings: Vec::new(), version: *VERSIONS.end(), caller: Caller::Program }
}

impl Case {
    pub fn set(mut self, variable: &'static str, value: impl ToString) -> Self {
        self.settings.push((variable, value.to_string()));
        self
    }

    pub fn set_all(self, settings: &[(&'static str, &str)]) -> Self {
        settings.iter().fold(self, |case, (variable, value)| case.set(variable, value))
    }

    pub fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub fn called_by(self, caller: Caller) -> Self {
        Self { caller, ..self }
    }

    /// Runs `body` between `init` and `finalize`.
    pub fn run(self, body: impl FnOnce(&Rig, &Net) -> Result<()>) {
        self.run_bare(|rig| {
            let net = rig.open()?;
            body(rig, &net)?;
            rig.assert_all_closed();
            net.finalize()
        });
    }

    /// A test may run several cases. The child repeats the test, and passes over all of them but one.
    pub fn run_bare(self, body: impl FnOnce(&Rig) -> Result<()>) {
        thread_local!(static CASES: Cell<u32> = const { Cell::new(0) });
        let number = CASES.replace(CASES.get() + 1).to_string();
        match env::var(CASE_VARIABLE) {
            Ok(wanted) if wanted == number => self.run_here(body),
            Ok(_) => {}
            Err(_) => self.run_in_child(&number),
        }
    }

    fn run_in_child(self, number: &str) {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([
            "--exact",
            thread::current().name().expect("a test's thread has its name"),
            "--nocapture",
        ]);
        for (variable, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"NCCL_"))
        {
            child.env_remove(variable);
        }
        child.envs([(CASE_VARIABLE, number), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_DEBUG", "INFO")]);
        let sockets = tempfile::tempdir().unwrap();
        child.env("NCCL_KEEL_QUERY_DIR", sockets.path());
        child.env("NCCL_IBVERBS_LIB", softverbs_control::library_path()).envs(self.settings.iter().cloned());
        let output = child.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && log.contains(PASSED),
            "case {number} (v{}, {:?}) ended with {}:\n{log}",
            self.version,
            self.settings,
            output.status
        );
    }

    fn run_here(self, body: impl FnOnce(&Rig) -> Result<()>) {
        // SAFETY: it only sets a timer, whose signal ends a child that hangs.
        unsafe { libc::alarm(CASE_TIMEOUT_SECONDS) };
        let logger = self.caller.logger();
        let fabric = self.topology.start();
        let verbs = fabric.enter();
        list_devices(verbs);
        let threads = census::threads();
        let baseline = Cell::new((LiveObjects::default(), census::fds()));
        let rig = Rig { fabric, verbs, version: self.version, logger, baseline };
        body(&rig).unwrap();
        rig.assert_all_closed();
        if rig.version >= 11 {
            assert_eq!((verbs.live(), census::fds()), rig.baseline.get(), "left after the last finalize");
            eventually("the end of the plugin's threads", || census::threads() == threads);
        }
        eprintln!("{PASSED}");
    }
}

/// The first list costs softverbs a thread and descriptors, which are not the plugin's.
fn list_devices(verbs: Softverbs) {
    // SAFETY: these are the signatures in <infiniband/verbs.h>, and the list is freed once.
    unsafe {
        let get = verbs.library().get::<extern "C" fn(&mut c_int) -> *mut c_void>(b"ibv_get_device_list");
        let free = verbs.library().get::<unsafe extern "C" fn(*mut c_void)>(b"ibv_free_device_list");
        free.unwrap()(get.unwrap()(&mut 0));
    }
}

pub struct Rig {
    pub fabric: Fabric,
    pub verbs: Softverbs,
    pub version: u32,
    logger: Logger,
    /// The verbs objects and descriptors that may be left.
    baseline: Cell<(LiveObjects, usize)>,
}

impl Rig {
    pub fn open(&self) -> Result<Net> {
        Keel::load().table(self.version).open_with(CommConfig::default(), Some(self.logger))
    }

    /// A second copy of the plugin, which the first takes for another process.
    pub fn open_peer(&self) -> Result<Net> {
        Keel::load_copy().table(self.version).open()
    }

    #[track_caller]
    pub fn assert_all_closed(&self) {
        let (live, (allowed, _)) = (self.verbs.live(), self.baseline.get());
        assert_eq!(LiveObjects { contexts: allowed.contexts, ..live }, allowed, "left after the last close");
        let snapshot = snapshot();
        assert!(snapshot["sessions"] == Value::Array(Vec::new()) && snapshot["listeners"] == 0, "{snapshot}");
        let mut limits = snapshot["limits"].as_object().into_iter().flat_map(|limits| limits.values());
        assert!(limits.all(|limit| limit["used"] == 0), "{snapshot}");
    }

    /// What is alive now was leaked on purpose.
    pub fn allow_leaks(&self) {
        self.baseline.set((self.verbs.live(), census::fds()));
        keel_rig::sanitizer::excuse_heap();
    }

    /// A source on the sending comm, and a target on the receiving one, which needs a flush if it is a GPU's.
    pub fn allocate_both(
        &self,
        pair: &Pair,
        memory: Memory,
        size: usize,
    ) -> Result<(Registration, Registration)> {
        Ok((memory.allocate(&pair.send, size, false)?, memory.allocate(&pair.recv, size, true)?))
    }

    /// The work requests that `action` posts.
    pub fn work_of(&self, action: impl FnOnce() -> Result<()>) -> Result<Vec<WorkRecord>> {
        self.verbs.log_work(true);
        action()?;
        let work = self.verbs.take_work_log();
        self.verbs.log_work(false);
        Ok(work)
    }

    /// The devices that have a queue pair, in order and each once.
    pub fn devices_in_use(&self) -> Vec<String> {
        let devices: std::collections::BTreeSet<_> =
            self.verbs.qps().into_iter().map(|qp| qp.device).collect();
        devices.into_iter().collect()
    }
}

pub fn is_blank(memory: &Buffer, range: Range<usize>) -> bool {
    memory.read(range).iter().all(|&byte| byte == 0)
}

/// The writes among `work` that land in this memory, each with its offset.
pub fn writes_in<'a>(memory: &Buffer, work: &'a [WorkRecord]) -> Vec<(u64, &'a WorkRecord)> {
    let placed = work.iter().map(|work| (work.remote_address.wrapping_sub(memory.as_ptr() as u64), work));
    // Only an empty write at its end is its own: other registered memory may follow at once.
    let end = |work: &WorkRecord| memory.size() as u64 + u64::from(work.len == 0);
    placed.filter(|(offset, work)| *offset < end(work) && work.opcode != Opcode::Read).collect()
}

pub fn snapshot() -> Value {
    Keel::load().snapshot()
}

pub fn sessions() -> Vec<Value> {
    snapshot()["sessions"].as_array().unwrap().clone()
}

/// Waits until every session runs on a path whose description has `part`.
#[track_caller]
pub fn await_path(part: &str) {
    let is_there = |session: &Value| session["state"] == "running" && text(&session["path"]).contains(part);
    eventually("the expected path", || {
        let sessions = sessions();
        !sessions.is_empty() && sessions.iter().all(is_there)
    });
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
pub fn eventually(what: &'static str, mut holds: impl FnMut() -> bool) {
    let outcome = poll_until(what, TIMEOUT, || {
        let holds = holds();
        thread::sleep(Duration::from_millis((!holds).into()));
        Ok(holds.then_some(()))
    });
    assert!(outcome.is_ok(), "{what} never came: {}", snapshot());
}

/// Tests all the requests in turn until each is done, and gives their sizes.
pub fn finish<'a>(requests: impl IntoIterator<Item = &'a Request>) -> Result<Vec<Vec<usize>>> {
    let mut requests: Vec<_> = requests.into_iter().map(|request| (request, None)).collect();
    poll_until("the requests", TIMEOUT, || {
        for (request, sizes) in requests.iter_mut().filter(|(_, sizes)| sizes.is_none()) {
            *sizes = request.test()?.map(|sizes| sizes.to_vec());
        }
        Ok(requests.iter().map(|(_, sizes)| sizes.clone()).collect())
    })
}

/// Posts a receive, gets the send accepted, and leaves both untested.
pub fn begin(pair: &Pair, source: &Registration, target: &Registration, size: usize) -> Result<[Request; 2]> {
    let receive = pair.recv.recv(target.all(), 0)?;
    Ok([pair.send.send(source.slice(0..size), 0)?, receive])
}

/// Moves a message as NCCL would, with a flush, and checks its size and bytes.
pub fn deliver(
    pair: &Pair,
    source: &Registration,
    target: &Registration,
    size: usize,
    seed: u64,
) -> Result<()> {
    source.fill(0..size, seed);
    assert_eq!(finish(&begin(pair, source, target, size)?)?, [[size], [size]]);
    finish(&pair.recv.iflush(&[target.slice(0..size)])?)?;
    target.verify(0..size, seed)
}
