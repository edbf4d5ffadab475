//! What runs in a rank. One thread takes orders, as a training loop would; another polls, as NCCL's proxy does.

mod flow;
mod reduce;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{env, panic, process, thread};

use keel_driver::{End, Listener, Nccl, Net, Result, log};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, dup2_stdin, dup2_stdout, fork, sethostname};
use serde_json::{Value, json};
use softverbs_control::{Softverbs, Verb};

use self::flow::{Flow, Stage, code_of};
use crate::census::{Baseline, Usage, VerbsObjects, check_leaks};
use crate::keel::Keel;
use crate::memory::Pool;
use crate::orders::{LogLine, Order, RANK_VARIABLE, Status, Traffic};
use crate::process::{next_order, reply};
use crate::{in_guest, sanitizer};

/// A joined thread stays listed for a moment, and a background thread may have a file open.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(10);
/// The first table that has `finalize`.
const FINALIZE_SINCE: u32 = 11;

/// What the two threads share.
#[derive(Default)]
struct State {
    flows: Vec<Flow>,
    net: Option<Net>,
    pool: Pool,
    unmapped: Vec<keel_driver::Registration>,
    poll_interval: Duration,
    forbids_growth: bool,
    at_first_connection: Option<Usage>,
}

#[derive(Default)]
struct Server {
    state: Arc<Mutex<State>>,
    after_init: Option<Usage>,
    device: i32,
    traffic: Traffic,
}

/// In a process that was started as a rank, takes orders and never returns.
pub fn serve_if_rank() {
    if env::var_os(RANK_VARIABLE).is_none() {
        return;
    }
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(101);
    }));
    // Even a stopped rank must not outlive a test that was killed.
    set_pdeathsig(Signal::SIGKILL).unwrap();
    serve()
}

fn serve() -> ! {
    let mut server = Server::default();
    server.state().poll_interval = Duration::from_millis(if in_guest() { 10 } else { 1 });
    let shared = server.state.clone();
    thread::spawn(move || proxy(&shared));
    reply(&process::id());
    while let Some(order) = next_order() {
        reply(&server.execute(order).map_err(code_of));
    }
    process::exit(0)
}

fn proxy(state: &Mutex<State>) {
    loop {
        let interval = state.lock().unwrap().poll();
        thread::sleep(interval);
    }
}

impl State {
    /// Gives the time until the next poll.
    fn poll(&mut self) -> Duration {
        for flow in &mut self.flows {
            flow.poll(self.net.as_ref().expect("a flow before init"), &mut self.pool, || {
                if self.forbids_growth {
                    self.at_first_connection.get_or_insert_with(Usage::now);
                }
            });
        }
        self.poll_interval
    }

    fn net(&self) -> &Net {
        self.net.as_ref().expect("an order before init")
    }
}

impl Server {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn listen(&self) -> Result<Listener> {
        self.state().net().listen(self.device)
    }

    fn add_flow(&self, stage: Stage, messages: u64) -> usize {
        let flows = &mut self.state().flows;
        flows.push(Flow::new(stage, self.traffic, messages));
        flows.len() - 1
    }

    fn end_of(&self, flow: usize) -> End {
        self.state().flows[flow].end().expect("the flow is not connected")
    }

    fn execute(&mut self, order: Order) -> Result<Value> {
        match order {
            Order::Init { table } => {
                self.state().net = Some(Keel::load().table(table).open()?);
                self.after_init = Some(Usage::now());
            }
            Order::InitNvidia(library) => {
                self.state().net = Some(Nccl::open(library)?.verbs_table()?.open()?)
            }
            Order::UseDevices(names) => self.device = self.device_of(&names)?,
            Order::SetTraffic(traffic) => self.traffic = traffic,
            Order::SetPollInterval(interval) => self.state().poll_interval = interval,
            Order::Address => return Ok(json!(self.listen()?.handle()[..])),
            Order::Listen { messages } => {
                let listener = self.listen()?;
                let handle = listener.handle();
                return Ok(json!((self.add_flow(Stage::Accepting(listener), messages), &handle[..])));
            }
            Order::Connect { handle, messages } => {
                let stage = Stage::Connecting { device: self.device, handle: handle.try_into().unwrap() };
                return Ok(json!(self.add_flow(stage, messages)));
            }
            Order::Progress(flow) => return Ok(json!(self.state().flows[flow].progress())),
            Order::Status => {
                // The flows come first, so that the log has the cause of each error.
                let flows = self.state().flows.iter().map(Flow::progress).collect();
                let line = |line: log::Line| LogLine { is_warning: line.level == log::WARN, text: line.text };
                return Ok(json!(Status { flows, log: log::take().into_iter().map(line).collect() }));
            }
            Order::SetLimit(flow, messages) => self.state().flows[flow].set_limit(messages),
            Order::SetPaused(flow, is_paused) => self.state().flows[flow].is_paused = is_paused,
            Order::ResetLongestPauses => {
                self.state().flows.iter_mut().filter_map(Flow::stream).for_each(|it| it.reset_longest_pause())
            }
            Order::Register(flow, size) => self.end_of(flow).allocate(size)?.deregister()?,
            Order::RegisterAndUnmap(flow, size) => {
                let registration = self.end_of(flow).register(&keel_driver::Buffer::secluded(size))?;
                // SAFETY: nothing uses the buffer.
                unsafe { registration.unmap() };
                self.state().unmapped.push(registration);
            }
            Order::CloseAll => self.close_all(),
            Order::Reduce(part) => {
                let ends = (self.end_of(part.from_left), self.end_of(part.to_right));
                let (End::Recv(left), End::Send(right)) = ends else { panic!("no ring") };
                // An error closes everything, as an abort of the communicator does.
                return Ok(json!(reduce::all_reduce(&left, &right, part).inspect_err(|_| self.close_all())?));
            }
            Order::BeginStep => Keel::load().begin_step(),
            Order::Snapshot => return Ok(Keel::load().snapshot()),
            Order::RecordEvent(kind) => Keel::load().record_event(&kind),
            Order::DrainEvents => return Ok(json!(Keel::load().drain_events())),
            Order::CancelAll => return Ok(json!(Keel::load().cancel_all())),
            Order::Usage => return Ok(json!(Usage::at_rest())),
            Order::QpsCreated => {
                return Ok(json!(Softverbs::loaded().map(|verbs| verbs.calls(Verb::CreateQp))));
            }
            Order::ControlCalls => {
                use Verb::*;
                let kinds = [CreateQp, ModifyQp, DestroyQp, CreateCq, DestroyCq, RegMr, RegDmabufMr, DeregMr];
                let total = |verbs: Softverbs| kinds.map(|kind| verbs.calls(kind)).iter().sum::<u64>();
                return Ok(json!(Softverbs::loaded().map(total)));
            }
            Order::Qps => return Ok(json!(Softverbs::load().qps())),
            Order::FailWork(status) => Softverbs::load().fail_work(1, status),
            Order::Fork(socket) => self.fork(&socket),
            Order::Contain(host) => enter_namespace(CloneFlags::CLONE_NEWPID, &host),
            Order::Isolate { host, address } => isolate(&host, &address),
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
            Order::ForbidGrowth => self.state().forbids_growth = true,
            Order::CheckLeaks => self.check_leaks().unwrap_or_else(|error| panic!("{error:#}")),
            Order::Exit => process::exit(0),
        }
        Ok(Value::Null)
    }

    fn device_of(&self, names: &[String]) -> Result<i32> {
        let state = self.state();
        let members = names.iter().map(|name| state.net().device_named(name)).collect::<Result<Vec<_>>>()?;
        if let [only] = members[..] { Ok(only) } else { state.net().fuse(&members) }
    }

    fn fork(&self, socket: &Path) {
        let inherited: Vec<End> = self.state().flows.iter_mut().filter_map(Flow::end).collect();
        // SAFETY: the child leaves this rank's state alone, since the proxy may have held its lock.
        if let ForkResult::Child = unsafe { fork() }.unwrap() {
            // What the parent's other threads held has no owner here.
            sanitizer::excuse_heap();
            let socket = UnixStream::connect(socket).unwrap();
            dup2_stdin(&socket).and_then(|()| dup2_stdout(socket)).unwrap();
            inherited.into_iter().for_each(|end| assert!(end.close().is_err(), "it is the parent's"));
            serve();
        }
    }

    fn close_all(&self) {
        let mut state = self.state();
        state.unmapped.clear();
        state.flows.drain(..).for_each(Flow::close);
        state.pool = Pool::default();
    }

    fn check_leaks(&self) -> anyhow::Result<()> {
        self.close_all();
        let baseline = self.state().at_first_connection.map_or(Baseline::Any, Baseline::AtMost);
        check_leaks(VerbsObjects::default(), baseline, SETTLING_TIMEOUT)?;
        let Some((net, after_init)) = self.state().net.take().zip(self.after_init) else { return Ok(()) };
        let last = Keel::load().snapshot();
        assert_eq!(last["sessions"], json!([]));
        assert!(last["leaked"].as_object().unwrap().values().all(|count| count == 0), "{last}");

        let table = net.table();
        net.finalize()?;
        if table.version() >= FINALIZE_SINCE {
            let _anew = table.open()?;
            Baseline::Exactly(after_init).check(SETTLING_TIMEOUT)?;
        }
        Ok(())
    }
}

/// Namespaces belong to a thread, and those that it starts. Keel's start with the first `listen` or `connect`.
fn enter_namespace(kind: CloneFlags, host: &str) {
    unshare(kind | CloneFlags::CLONE_NEWUTS).expect("this case needs the right to make namespaces");
    sethostname(host).unwrap();
}

fn isolate(host: &str, address: &str) {
    enter_namespace(CloneFlags::CLONE_NEWNET, host);
    for line in ["link set lo up", "address flush lo", &format!("address add {address} dev lo")] {
        assert!(
            process::Command::new("ip").args(line.split(' ')).status().expect("cannot run `ip`").success()
        );
    }
}
