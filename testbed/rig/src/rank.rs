//! The child process. One thread takes orders, as a training loop would; another polls, as NCCL's proxy does.

mod flow;
mod reduce;

use std::ffi::{CString, c_char};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{env, fs, panic, process, thread};

use keel_driver::census::{self, RdmaObjects};
use keel_driver::{DEFAULT_TIMEOUT, Library, Net, log, poll_until};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, fork};
use serde_json::{Value, json};
use softverbs_control::{CallFault, Softverbs, Verb};

use self::flow::{End, Flow};
use crate::cluster::in_guest;
use crate::orders::{Holdings, Line, Order, SOCKET_VARIABLE};

#[derive(Default)]
struct State {
    flows: Vec<Flow>,
    net: Option<Net>,
}

struct Rank {
    state: Arc<Mutex<State>>,
    after_init: Option<Holdings>,
    device: i32,
}

pub fn serve() {
    assert!(env::var_os(SOCKET_VARIABLE).is_some(), "only the other cases can run this");
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(101);
    }));
    // Even a stopped rank must not outlive a test that was killed.
    set_pdeathsig(Signal::SIGKILL).unwrap();
    take_orders()
}

fn take_orders() -> ! {
    let mut line = Line::new(UnixStream::connect(env::var_os(SOCKET_VARIABLE).unwrap()).unwrap());
    let mut rank = Rank { state: Arc::default(), after_init: None, device: 0 };
    let shared = rank.state.clone();
    thread::spawn(move || proxy(&shared));
    line.say(&process::id());
    loop {
        match line.hear() {
            None | Some(Order::Exit) => process::exit(0),
            Some(Order::Fork) => {
                let inherited: Vec<End> = rank.state().flows.iter().filter_map(Flow::end).collect();
                // SAFETY: the child leaves this rank's state alone, since the proxy may have held its lock.
                if let ForkResult::Child = unsafe { fork() }.unwrap() {
                    // What the parent's other threads held has no owner here.
                    keel_driver::sanitizer::excuse_heap();
                    drop(line);
                    inherited.into_iter().for_each(|end| assert!(end.close().is_err(), "it is the parent's"));
                    take_orders();
                }
                line.say(&());
            }
            Some(order) => line.say(&rank.obey(order)),
        }
    }
}

fn proxy(state: &Mutex<State>) {
    // Many ranks share few cores.
    let pause = Duration::from_millis(if in_guest() { 10 } else { 1 });
    loop {
        if let State { flows, net: Some(net) } = &mut *state.lock().unwrap() {
            flows.iter_mut().for_each(|flow| flow.poll(net));
        }
        thread::sleep(pause);
    }
}

impl Rank {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn add(&self, flow: Flow) -> usize {
        let flows = &mut self.state().flows;
        flows.push(flow);
        flows.len() - 1
    }

    fn obey(&mut self, order: Order) -> Value {
        let listen = || self.state().net.as_ref().unwrap().listen(self.device).unwrap();
        match order {
            Order::Init { table } => {
                self.state().net = Some(open(table));
                self.after_init = Some(holdings());
            }
            Order::Fuse(members) => {
                let fused = self.state().net.as_ref().unwrap().fuse(&members).unwrap();
                self.device = fused;
            }
            Order::Address => return json!(listen().handle()[..]),
            Order::Listen { messages } => {
                let listener = listen();
                let handle = listener.handle();
                return json!((self.add(Flow::accepting(listener, messages, self.device)), &handle[..]));
            }
            Order::Connect { handle, messages } => {
                return json!(self.add(Flow::connecting(handle.try_into().unwrap(), messages, self.device)));
            }
            Order::Progress(flow) => return json!(self.state().flows[flow].progress),
            Order::Allow(flow, messages) => self.state().flows[flow].set_limit(messages),
            Order::Hold(flow, held) => self.state().flows[flow].held = held,
            Order::CloseAll => self.close_all(),
            Order::Reduce(part) => {
                let ends = [part.from_left, part.to_right].map(|flow| self.state().flows[flow].end());
                let [Some(End::Receiver(left)), Some(End::Sender(right))] = ends else { panic!("no ring") };
                let sum = reduce::all_reduce(&left, &right, part).map_err(|error| flow::code_of(&error));
                // As an abort of the communicator does.
                if sum.is_err() {
                    self.close_all();
                }
                return json!(sum);
            }
            Order::BeginStep => exported::<extern "C" fn()>("minibatch_begin_hook")(),
            Order::RecordEvent(kind) => {
                let record =
                    exported::<extern "C" fn(*const c_char, usize, usize, usize) -> i32>("keel_record_event");
                let kind = CString::new(kind).unwrap();
                assert_eq!(record(kind.as_ptr(), 0, 0, 0), 0);
            }
            Order::DrainEvents => {
                let mut text = vec![0; 1 << 20];
                let len = exported::<extern "C" fn(*mut u8, usize) -> usize>("keel_drain_events")(
                    text.as_mut_ptr(),
                    text.len(),
                );
                return json!(String::from_utf8_lossy(&text[..len]));
            }
            Order::Snapshot => return snapshot(),
            Order::CancelAll => return json!(exported::<extern "C" fn() -> usize>("keel_cancel_all")()),
            Order::Log => {
                let lines = log::lines().into_iter().map(|line| (line.level == log::WARN, line.text));
                return json!(lines.collect::<Vec<_>>());
            }
            Order::Holdings => return json!(holdings()),
            Order::FailWork(status) => Softverbs::load().fail_work(1, status),
            Order::SlowHandshakes(delay) => Softverbs::load().inject_call(CallFault {
                times: u64::MAX,
                delay,
                ..CallFault::next(Verb::ModifyQp)
            }),
            Order::Contain(host) => {
                // SAFETY: it takes only flags.
                let is_allowed = unsafe { libc::unshare(libc::CLONE_NEWPID | libc::CLONE_NEWUTS) } == 0;
                return json!(is_allowed && nix::unistd::sethostname(host).is_ok());
            }
            Order::Isolate { host, address } => return json!(isolate(&host, &address)),
            Order::HangAtExit => {
                extern "C" fn hang() {
                    thread::sleep(Duration::MAX);
                }
                // SAFETY: the handler is part of this program.
                assert_eq!(unsafe { libc::atexit(hang) }, 0);
            }
            Order::BecomeUser(user) => {
                nix::unistd::setuid(user.into()).unwrap();
                // The change of user has cleared it.
                set_pdeathsig(Signal::SIGKILL).unwrap();
            }
            Order::CheckLeaks => self.check_leaks(),
            Order::Fork | Order::Exit => unreachable!("these need the line"),
        }
        Value::Null
    }

    fn close_all(&self) {
        self.state().flows.drain(..).for_each(Flow::close);
    }

    fn check_leaks(&self) {
        self.close_all();
        assert_eq!(rdma_objects(), RdmaObjects::default(), "verbs objects outlive the last close");
        let last = snapshot();
        assert_eq!(last["sessions"], json!([]));
        assert!(last["leaked"].as_object().unwrap().values().all(|count| count == 0), "{last}");

        self.state().net.take().unwrap().finalize().unwrap();
        let _anew = open(12);
        let counts = |held: Holdings| (held.fds, held.threads);
        let before = counts(self.after_init.unwrap());
        // A joined thread stays listed for a moment.
        let settled =
            poll_until("settling", DEFAULT_TIMEOUT / 6, || Ok((counts(holdings()) == before).then_some(())));
        assert!(settled.is_ok(), "{:?} became {:?}", self.after_init, holdings());
    }
}

/// Namespaces belong to a thread, and those that it starts. Keel's start with the first `listen` or `connect`.
fn isolate(host: &str, address: &str) -> bool {
    // SAFETY: it takes only flags.
    if unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWUTS) } != 0 {
        return false;
    }
    nix::unistd::sethostname(host).unwrap();
    let commands = [
        vec!["link", "set", "lo", "up"],
        vec!["address", "flush", "lo"],
        vec!["address", "add", address, "dev", "lo"],
    ];
    commands.iter().all(|words| process::Command::new("ip").args(words).status().is_ok_and(|it| it.success()))
}

fn open(table: u32) -> Net {
    Library::keel().unwrap().table(table).unwrap().open().unwrap()
}

fn exported<F: Copy>(name: &str) -> F {
    // SAFETY: each caller states the signature that keel.h gives.
    unsafe { Library::keel().unwrap().function(name) }.unwrap()
}

fn snapshot() -> Value {
    let mut text = vec![0u8; 1 << 20];
    let describe: extern "C" fn(*mut c_char, usize) -> usize = exported("keel_snapshot");
    let len = describe(text.as_mut_ptr().cast(), text.len());
    serde_json::from_slice(&text[..len]).unwrap()
}

fn rdma_objects() -> RdmaObjects {
    if in_guest() { census::rdma_objects().unwrap() } else { Softverbs::load().live().counts().into() }
}

fn holdings() -> Holdings {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1).unwrap();
    Holdings {
        fds: census::fds(),
        sockets: census::sockets(),
        threads: census::threads(),
        resident_kib: resident.parse().unwrap(),
    }
}
