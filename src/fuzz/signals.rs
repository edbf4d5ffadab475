//! A live connection of a process with itself, whose ends send each other any messages while they carry traffic.
//!
//! The caller has entered a softverbs fabric of two InfiniBand devices, so no address in a message leads out of it.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{assert_printable, script};
use crate::config::Config;
use crate::control::message::{EpochMsg, EpochParams, QpInfo, QpSetInfo, RemoteBlock, SessionMsg};
use crate::device::{Devices, MemoryKind};
use crate::error::{Kind, Result, error};
use crate::handle::Handle;
use crate::plugin::connects::ConnectArgs;
use crate::plugin::data::{self, Answer, Locked, Profiler, RecvRequest};
use crate::plugin::instance::{Globals, Instance};
use crate::plugin::{BufferDesc, Hint, ProfiledQp, RegMrArgs};
use crate::session::{COMMS, Session, memory};
use crate::transfer::Delivered;

const HANG: Duration = Duration::from_secs(30);
const MAX_ACTS: usize = 32;
const LEN: usize = 1 << 15;

static GLOBALS: LazyLock<Globals> = LazyLock::new(Globals::default);
static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    Arc::new(Config::from_vars([("NCCL_KEEL_QUERY", "0"), ("NCCL_KEEL_DUMP", "0")]).unwrap())
});
static DEVICES: LazyLock<Arc<Devices>> = LazyLock::new(|| Arc::new(Devices::discover(&CONFIG).unwrap()));

#[derive(Deserialize)]
enum Act {
    FromSender(SessionMsg),
    FromReceiver(SessionMsg),
    /// All the sender's steps, agreeing with each other, which chance would never bring about.
    Epoch {
        epoch: u32,
        params: EpochParams,
        qp: QpInfo,
        ring: RemoteBlock,
        max_write: u32,
    },
    Traffic {
        len: u16,
    },
    Pause,
    /// A failback, from its first message to its last.
    Move {
        epoch: u32,
        params: EpochParams,
        qp: QpInfo,
    },
}

struct End {
    comm: Handle,
    session: Arc<Session>,
    posting: BufferDesc,
}

pub fn signals(input: &[u8]) {
    let mut memory = vec![0u8; 2 * LEN];
    let address = memory.as_mut_ptr() as usize;
    let instance =
        Instance::start(&CONFIG, &DEVICES, vec![(Ipv4Addr::LOCALHOST, 0).into()], &GLOBALS).unwrap();
    let (listener, handle) = instance.listeners.listen(Handle::NULL, DEVICES.get(0).unwrap()).unwrap();
    let device = DEVICES.get(1).unwrap();
    let args = ConnectArgs { context: Handle::NULL, dev: 1, device, traffic_class: None, handle };
    let sender = End::new(|| instance.connects.connect(&args), address);
    let receiver = End::new(|| instance.listeners.accept(listener), address + LEN);

    let mut requests = Vec::new();
    for act in script(input).take(MAX_ACTS) {
        match act {
            Act::FromSender(signal) => sender.session.send(signal),
            Act::FromReceiver(signal) => receiver.session.send(signal),
            Act::Epoch { epoch, params, qp, ring, max_write } => {
                let step = |message| sender.session.send(SessionMsg::Epoch { epoch, message });
                let qps = vec![qp; params.layout.qps().min(256)];
                step(EpochMsg::Fenced(Delivered::default()));
                step(EpochMsg::Prepare(params.clone()));
                let empty_targets = vec![ring; params.rails.len()];
                step(EpochMsg::Qps(QpSetInfo { params, qps, ring, empty_targets, max_write }));
                step(EpochMsg::Go);
            }
            Act::Move { epoch, params, qp } => {
                let step = |epoch, message| sender.session.send(SessionMsg::Epoch { epoch, message });
                let (ring, reason) = (RemoteBlock::default(), (&error!(Failback, "a move")).into());
                let (qps, empty_targets) =
                    (vec![qp; params.layout.qps().min(256)], vec![ring; params.rails.len()]);
                step(epoch, EpochMsg::PrepareMove { params: params.clone(), reason });
                step(
                    epoch,
                    EpochMsg::Qps(QpSetInfo { params, qps, ring, empty_targets, max_write: u32::MAX }),
                );
                step(epoch.wrapping_add(1), EpochMsg::Switch(Delivered::default()));
                step(epoch.wrapping_add(1), EpochMsg::Go);
            }
            Act::Traffic { len } => {
                let posting = BufferDesc { len: usize::from(len).min(LEN), ..sender.posting };
                judge(data::irecv(receiver.comm, 1, |_| receiver.posting, &mut requests, NoProfiler));
                judge(isend(sender.comm, posting, |request| requests.push(request)));
            }
            Act::Pause => std::thread::sleep(Duration::from_micros(200)),
        }
        requests.retain(|&request| {
            let is_done = Cell::new(false);
            judge(data::test(request, Done(&is_done))).is_some() && !is_done.get()
        });
    }
    // Messages are taken in order, so an end that has failed on this one has seen all the others.
    for (end, other) in [(&receiver, &sender), (&sender, &receiver)] {
        other.session.send(SessionMsg::Close { delivered: Delivered::default(), failure: None });
        let failure = wait_for(|| COMMS.of(end.comm).lock().as_ref().unwrap().comm.failure().cloned());
        judge::<()>(Err(failure));
    }
    instance.stop();
}

impl End {
    fn new(open: impl Fn() -> Result<Handle>, address: usize) -> Self {
        let comm = wait_for(|| Some(open().unwrap()).filter(|comm| !comm.is_null()));
        let session = COMMS.of(comm).lock().as_ref().unwrap().session.clone();
        let memory = memory::register(
            &session,
            RegMrArgs { address, len: LEN, kind: MemoryKind::Host, dma_buf: None },
        );
        Self {
            comm,
            session,
            posting: BufferDesc { address: address as u64, len: LEN, tag: 0, memory: memory.unwrap() },
        }
    }
}

/// The connection may fail, but not on a panic that Keel caught.
fn judge<T>(outcome: Result<T>) -> Option<T> {
    let error = outcome.as_ref().err();
    error.inspect(|error| assert_printable(&error.to_string()));
    assert!(error.is_none_or(|error| error.kind() != Kind::Internal), "{error:?}");
    outcome.ok()
}

fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < HANG, "the connection hangs");
        std::thread::sleep(Duration::from_micros(100));
    }
}

fn isend(comm: Handle, desc: BufferDesc, accept: impl FnOnce(Handle)) -> Result<()> {
    let mut locked = Locked::comm(comm)?;
    locked.route(desc).map_or(Ok(()), |route| data::isend(locked, route, desc, accept, NoProfiler))
}

struct NoProfiler;

impl RecvRequest for &mut Vec<Handle> {
    fn take_hint(&self) -> Hint {
        Hint::Unknown
    }

    fn set(self, request: Handle) {
        self.push(request);
    }
}

impl Profiler for NoProfiler {
    fn start(&self, _: Handle, _: ProfiledQp, _: usize) -> Option<usize> {
        None
    }
}

struct Done<'a>(&'a Cell<bool>);

impl Answer for Done<'_> {
    fn set_size(&self, _: usize, size: u32) {
        assert!(size as usize <= LEN);
    }

    fn set_done(&self) {
        self.0.set(true);
    }

    fn stop(_: usize) {
        unreachable!("no event was started");
    }
}
