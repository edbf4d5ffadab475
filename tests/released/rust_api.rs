//! Each public Rust item that has been released, by its path and with its signature. It only has to compile.
//!
//! A generic function is named with one type that meets its bounds.
#![allow(deprecated, dead_code, clippy::type_complexity)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::ops::{AddAssign, BitOr};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use keel::observe::{self, counters, dump, event, journal, leaks, origin, stamps, status, trace};
use keel::{config, error, verbs};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

/// Compares types exactly, where a reference would be coerced.
fn type_of<T>(_: &T) -> PhantomData<T> {
    PhantomData
}

/// Checks the items of one module.
macro_rules! module {
    (use $($module:ident)::+; $($items:tt)*) => {
        const _: () = {
            use $($module)::+::*;
            items!($($items)*);
        };
    };
}

macro_rules! items {
    () => {};
    // All its fields are public, so callers may write a literal or a pattern without `..`.
    (struct $name:ident $(<$argument:ty>)? { $($field:tt: $type:ty),* } $traits:tt $($rest:tt)*) => {
        const _: fn(&$name$(<$argument>)?) = |$name { $($field: _),* }| {};
        items!(type $name$(<$argument>)? { $($field: $type),* } $traits $($rest)*);
    };
    // It has private fields too.
    (type $name:ident $(<$argument:ty>)? { $($field:tt: $type:ty),* } [$($trait:path),*] $($rest:tt)*) => {
        const _: fn(&$name$(<$argument>)?) = |_it| {
            fn implements<T: $($trait +)*>(_: &T) {}
            implements(_it);
            $(let _: PhantomData<$type> = type_of(&_it.$field);)*
        };
        items!($($rest)*);
    };
    // Callers may match it without a wildcard.
    (enum $name:ident { $($variant:ident $({ $($field:tt: $type:ty),* })?),* } $traits:tt $($rest:tt)*) => {
        const _: fn(&$name) = |it| match it {
            $($name::$variant { $($($field: _),*)? } => {
                $($(if let $name::$variant { $field: field, .. } = it {
                    let _: PhantomData<$type> = type_of(field);
                })*)?
            })*
        };
        items!(type $name {} $traits $($rest)*);
    };
    // A function or a constant.
    ($value:path: $type:ty; $($rest:tt)*) => {
        const _: $type = $value;
        items!($($rest)*);
    };
}

module! {
    use keel::device;
    enum MemoryKind { Host, Gpu } [Send, Sync, Copy, Debug, Eq]
    type Registration {} [Send, Sync]
    Registration::region_id: fn(&Registration) -> u64;
    Registration::region_len: fn(&Registration) -> usize;
    Registration::on: fn(&Registration, &Arc<Nic>) -> error::Result<Arc<verbs::Mr>>;
    struct Request { addr: usize, len: usize, kind: MemoryKind, dma_buf: Option<(RawFd, u64)>, rights: Rights
        } [Send, Sync, Copy, Debug]
    enum Rights { Send, Receive } [Send, Sync, Copy, Debug, Eq]
    type ControlBlock {} [Send, Sync]
    ControlBlock::LEN: usize;
    ControlBlock::as_ptr: fn(&ControlBlock) -> *mut u8;
    ControlBlock::addr: fn(&ControlBlock) -> u64;
    ControlBlock::lkey: fn(&ControlBlock) -> u32;
    ControlBlock::rkey: fn(&ControlBlock) -> u32;
    enum Exposure { Private, PeerReads, PeerWrites } [Send, Sync, Copy]
    MAX_NICS: usize;
    type Survey { root: PathBuf } [Send, Sync]
    Survey::take: fn(&Arc<config::Config>) -> error::Result<Survey>;
    Survey::faults: fn(&Survey) -> Vec<String>;
    Survey::passed_over: fn(&Survey) -> Vec<String>;
    Survey::obstacles: fn(&Survey) -> Option<Vec<String>>;
    Survey::filter_warnings: fn(&Survey) -> Vec<String>;
    type Nic { index: usize, name: String, context: Arc<verbs::Context>, port: u8,
        link_layer: verbs::LinkLayer, caps: verbs::Caps, max_message: u32, bond_members: usize, speed: u32,
        numa_node: Option<u32>, adaptive_routing: bool, dma_buf: bool } [Send, Sync, Display]
    Nic::address: fn(&Nic) -> error::Result<verbs::Address>;
    Nic::refresh: fn(&Nic) -> bool;
    Nic::loopback_address: fn(&Nic, &verbs::Address) -> verbs::Address;
    Nic::pd: fn(&Nic) -> error::Result<Arc<verbs::Pd>>;
    Nic::control_block: fn(&Nic, Exposure) -> error::Result<ControlBlock>;
    Nic::pci_distance: fn(&Nic, &Nic) -> u32;
    Nic::shares_pcie_switch: fn(&Nic, &Nic) -> bool;
    type Device { members: Vec<Arc<Nic>>, name: &'static CStr, pci_path: &'static CStr, guid: u64, port: i32,
        speed: i32, max_comms: i32, rail_id: i16, plane_id: i16, gpu_direct: bool, dma_buf: bool,
        link_layer: verbs::LinkLayer } [Send, Sync, Clone]
    MAX_MEMBERS: usize;
    type Devices {} [Send, Sync]
    Devices::discover: fn(&Arc<config::Config>) -> error::Result<Devices>;
    Devices::of: fn(Survey) -> error::Result<Devices>;
    Devices::nics: fn(&Devices) -> &[Arc<Nic>];
    Devices::contexts: fn(&Devices) -> &[Arc<verbs::Context>];
    Devices::count: fn(&Devices) -> usize;
    Devices::get: fn(&Devices, i32) -> error::Result<Arc<Device>>;
    Devices::fuse: fn(&Devices, &[i32]) -> error::Result<usize>;
    Devices::register: fn(&Devices, Request) -> error::Result<Registration>;
}

module! {
    use keel::verbs;
    opcode::RECV_WITH_IMM: u32;
    struct Address { link_layer: LinkLayer, lid: u16, gid: [u8; 16], gid_index: u8, roce_v2: bool,
        needs_grh: bool, mtu: u32, prefix_len: Option<u8> }
        [Send, Sync, Clone, Debug, Eq, Hash, Serialize, DeserializeOwned, Display]
    Address::ip: fn(&Address) -> Option<IpAddr>;
    Address::same_subnet: fn(&Address, &Address) -> bool;
    Address::shares_prefix: fn(&Address, &Address, u8) -> bool;
    Address::flid: fn(&[u8; 16]) -> Option<u16>;
    enum LinkLayer { InfiniBand, Ethernet }
        [Send, Sync, Copy, Debug, Eq, Hash, Serialize, DeserializeOwned, Display]
    struct Caps { max_qp: u32, max_qp_wr: u32, max_cq: u32, max_cqe: u32 }
        [Send, Sync, Copy, Debug, Default, Serialize]
    type Context { name: String, guid: u64, ports: u8, caps: Caps } [Send, Sync]
    Context::async_fd: fn(&Context) -> RawFd;
    Context::objects: fn(&Context) -> observe::status::Objects;
    Context::next_event: fn(&Context) -> Option<Event>;
    Context::query_port: fn(&Context, u8) -> io::Result<Port>;
    Context::effective_speed: fn(&Context, u8) -> Option<u32>;
    Context::gids: fn(&Context, u8, &Port, Box<dyn Fn(u8) -> bool>) -> Vec<Gid>;
    Context::reads_gids_from_files: fn(&Context, u8, &Port) -> bool;
    type Pd {} [Send, Sync]
    Pd::new: fn(&Arc<Context>) -> error::Result<Arc<Pd>>;
    Pd::supports_dma_buf: fn(&Arc<Pd>) -> bool;
    struct Completion { wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8 }
        [Send, Sync, Copy, Debug, Default]
    type Cq {} [Send, Sync]
    Cq::new: fn(&Arc<Context>, u32) -> error::Result<Arc<Cq>>;
    Cq::poll: for<'a> fn(&Cq, &'a mut [MaybeUninit<Completion>]) -> Result<&'a [Completion], c_int>;
    enum Event { PortActive { 0: u8 }, PortError { 0: u8 }, GidChange { 0: u8 }, LidChange { 0: u8 },
        PkeyChange { 0: u8 }, SmChange { 0: u8 }, ClientReregister { 0: u8 }, DeviceFatal, CqError, QpError {
        qp_num: u32, what: &'static str }, Other { 0: i32 } } [Send, Sync, Copy, Debug, Eq]
    Event::port: fn(Event) -> Option<u8>;
    type Library {} [Send, Sync]
    Library::open: fn(Option<&Path>) -> error::Result<Arc<Library>>;
    Library::devices: fn(&Arc<Library>) -> io::Result<Vec<Listed>>;
    struct Listed { name: String, sysfs: PathBuf, iwarp: bool, context: io::Result<Arc<Context>> }
        [Send, Sync]
    type Access {} [Send, Sync, Copy, Debug, Eq, BitOr<Output = Access>]
    Access::LOCAL_READ: Access;
    Access::LOCAL_WRITE: Access;
    Access::REMOTE_WRITE: Access;
    Access::REMOTE_READ: Access;
    Access::RELAXED_ORDERING: Access;
    type DmaBuf {} [Send, Sync]
    DmaBuf::duplicate: fn(RawFd, u64, usize) -> error::Result<DmaBuf>;
    type Mr {} [Send, Sync]
    Mr::new: fn(&Arc<Pd>, usize, usize, Access) -> error::Result<Mr>;
    Mr::from_dma_buf: fn(&Arc<Pd>, &DmaBuf, usize, usize, Access) -> error::Result<Mr>;
    Mr::lkey: fn(&Mr) -> u32;
    Mr::rkey: fn(&Mr) -> u32;
    type PinnedPages {} [Send, Sync]
    PinnedPages::new: fn(&Arc<Pd>, usize, Access) -> error::Result<PinnedPages>;
    PinnedPages::addr: fn(&PinnedPages) -> usize;
    PinnedPages::mr: fn(&PinnedPages) -> &Mr;
    struct Gid { index: u8, raw: [u8; 16], roce_v2: bool } [Send, Sync, Copy, Debug, Eq]
    type Port { active: bool, state: &'static str, link_layer: Option<LinkLayer>, mtu: u32, lid: u16,
        needs_grh: bool, max_message: u32, speed: u32 } [Send, Sync, Copy, Debug]
    struct Ece { vendor_id: u32, options: u32, comp_mask: u32 }
        [Send, Sync, Copy, Debug, Default, Eq, Serialize, DeserializeOwned]
    type Qp {} [Send, Sync]
    Qp::new: fn(&Arc<Pd>, &Arc<Cq>, QpSpec) -> error::Result<Qp>;
    Qp::anchored_to: fn(Qp, Arc<dyn Send + Sync>) -> Qp;
    Qp::number: fn(&Qp) -> u32;
    Qp::inline_limit: fn(&Qp) -> u32;
    Qp::connect: fn(&Qp, &Route, &RetryPolicy) -> error::Result<()>;
    Qp::query_ece: fn(&Qp) -> Option<Ece>;
    Qp::set_ece: fn(&Qp, &Ece) -> error::Result<()>;
    Qp::set_error: fn(&Qp) -> error::Result<()>;
    Qp::destroy: fn(Qp) -> error::Result<()>;
    Qp::post: unsafe fn(&Qp, &mut SendRequest, &Operation) -> c_int;
    Qp::post_receives: fn(&Qp, &mut ReceiveBatch, usize) -> c_int;
    struct QpSpec { port: u8, pkey_index: u16, send_depth: u32, recv_depth: u32, inline: u32, access: Access }
        [Send, Sync, Copy, Debug]
    struct RetryPolicy { count: u32, sleep: Duration, all_errors: bool, deadline: Instant }
        [Send, Sync, Copy, Debug]
    struct Route { local: &Address, remote: &Address, remote_qpn: u32, local_psn: u32, remote_psn: u32,
        mtu: u32, sl: u8, traffic_class: u8, timeout: u8, retry_cnt: u8 } [Send, Sync, Copy, Debug]
    struct Operation { id: u64, verb: Verb, local: (u64, u32), remote: (u64, u32), len: u32, signalled: bool,
        inline: bool } [Send, Sync, Copy]
    type ReceiveBatch {} [Send]
    ReceiveBatch::new: fn(u64, usize) -> ReceiveBatch;
    type SendRequest {} [Send, Default]
    enum Verb { Write, WriteWithImmediate { 0: u32 }, Read } [Send, Sync, Copy]
}

module! {
    use keel::verbs::status;
    SUCCESS: u32;
    LOCAL_LENGTH: u32;
    LOCAL_OPERATION: u32;
    LOCAL_PROTECTION: u32;
    FLUSHED: u32;
    BAD_RESPONSE: u32;
    LOCAL_ACCESS: u32;
    REMOTE_INVALID_REQUEST: u32;
    REMOTE_ACCESS: u32;
    REMOTE_OPERATION: u32;
    RETRY_EXCEEDED: u32;
    RNR_RETRY_EXCEEDED: u32;
    REMOTE_ABORT: u32;
    FATAL: u32;
    RESPONSE_TIMEOUT: u32;
    GENERAL: u32;
    name: fn(u32) -> &'static str;
}

module! {
    use keel::observe::clock;
    now_ns: fn() -> u64;
}

module! {
    use keel::observe::counters;
    struct Counters { messages: u64, bytes: u64, messages_sent: u64, bytes_sent: u64, credit_wait_ms: u64,
        wire_wait_ms: u64, data_wait_ms: u64, latency: Histogram, recoveries: u64, refusals: u64,
        leaked_objects: u64 }
        [Send, Sync, Clone, Debug, Default, Eq, Serialize, DeserializeOwned, AddAssign<&'static Counters>]
    struct Histogram { buckets: [u64; 24], sum_ns: u64 }
        [Send, Sync, Clone, Debug, Default, Eq, Serialize, DeserializeOwned]
    Histogram::BUCKETS: usize;
    Histogram::bound_of: fn(usize) -> Option<Duration>;
    Histogram::record: fn(&mut Histogram, Duration);
}

module! {
    use keel::observe::dump;
    FORMAT: &str;
    FORMAT_VERSION: u32;
    struct Header { format: String, version: u32, origin: origin::Origin, reason: String, dropped: u64,
        lines: usize } [Send, Sync, Serialize, DeserializeOwned]
    struct Requests { session: u64, role: String, records: Vec<journal::Record> }
        [Send, Sync, Clone, Debug, Serialize, DeserializeOwned]
    type Dump {} [Send, Sync]
    Dump::take_piece: fn(&mut Dump) -> Dump;
    Dump::is_empty: fn(&Dump) -> bool;
    Dump::write_to: fn(Dump, &mut io::Sink) -> io::Result<()>;
    Dump::into_bytes: fn(Dump) -> Vec<u8>;
}

module! {
    use keel::observe::dynolog;
    registration: fn(i64, i32) -> Vec<u8>;
    request: fn(i64, &[i32]) -> Vec<u8>;
    enum Activity { Idle, Running, Waiting } [Send, Sync, Copy, Debug, Default, Eq]
    struct Status { activity: Activity, step: Option<u64>, steps: Option<(u64, u64)> }
        [Send, Sync, Copy, Debug, Default, Eq]
    Status::datagrams: fn(Status, i64, i32) -> [Vec<u8>; 2];
    enum Reply { Registered, NothingAsked, Trace { 0: Configuration } } [Send, Sync, Debug, Eq]
    type Configuration { span: trace::Span } [Send, Sync, Debug, Eq]
    Configuration::path: fn(&Configuration, i32) -> PathBuf;
    parse_reply: fn(&[u8]) -> Result<Reply, String>;
}

module! {
    use keel::observe::event;
    DURATION_FIELD: &str;
    enum Class { Fault, Lifecycle, Step, Application }
        [Send, Sync, Copy, Debug, Ord, Serialize, DeserializeOwned]
    enum Value { Integer { 0: i64 }, Text { 0: String } }
        [Send, Sync, Clone, Debug, Ord, Serialize, DeserializeOwned, Display]
    struct Event { time_ns: u64, class: Class, kind: String, session: Option<Value>, fields: BTreeMap<String,
        Value> } [Send, Sync, Clone, Debug, Ord, Serialize, DeserializeOwned]
    Event::new: fn(Class, &str) -> Event;
    Event::lifecycle: fn(&str) -> Event;
    Event::fault: fn(&str, char) -> Event;
    Event::step: fn(u64) -> Event;
    Event::lasted: fn(Event, Duration) -> Event;
    Event::session: fn(Event, u64) -> Event;
    Event::text: fn(Event, &str, char) -> Event;
    Event::count: fn(Event, &str, u8) -> Event;
    Event::session_id: fn(&Event) -> Option<u64>;
    Event::record: fn(Event);
}

module! {
    use keel::observe::incidents;
    note_refusal: fn();
    note_leak: fn();
    during: fn(Box<dyn FnOnce() -> char>, Box<dyn FnOnce(&counters::Counters)>) -> char;
}

module! {
    use keel::observe::journal;
    MOST_OPEN_REQUESTS: usize;
    struct Record { sequence: u64, size: u32, tag: i32, posted_ns: u64, done_ns: u64 }
        [Send, Sync, Copy, Debug, Serialize, DeserializeOwned]
    struct Records { kept: Vec<Record>, dropped: u64 } [Send, Sync]
    type StepLog { records: Records } [Send, Sync, Default]
    StepLog::with_room: fn(usize) -> StepLog;
    StepLog::drain: fn(&mut StepLog) -> Records;
    StepLog::posted: fn(&mut StepLog, usize);
    StepLog::done: fn(&mut StepLog, usize, u64, u32, i32);
}

module! {
    use keel::observe::journal_file;
    FORMAT: &str;
    FORMAT_VERSION: u32;
    struct Entry { step: Option<u64>, session: u64, role: &'static str, peer: String, dropped: u64,
        records: Vec<journal::Record> } [Send, Sync, Serialize]
    type JournalFile {} [Send, Sync]
    JournalFile::new: fn(&Path, &str, u32, u64) -> JournalFile;
    JournalFile::path: fn(&JournalFile) -> &Path;
    JournalFile::append: fn(&mut JournalFile, Entry) -> io::Result<()>;
}

module! {
    use keel::observe::leaks;
    enum Kind { Qp, Cq, Mr, Pd, Context, Memory } [Send, Sync, Copy, Debug, Eq]
    struct Counts { qps: u64, cqs: u64, mrs: u64, pds: u64, contexts: u64, memory_blocks: u64 }
        [Send, Sync, Copy, Debug, Default, Eq, Serialize, DeserializeOwned]
    Counts::total: fn(&Counts) -> u64;
    record: fn(Kind);
    counts: fn() -> Counts;
}

module! {
    use keel::observe::origin;
    struct Origin { host: String, pid: u32, rank: Option<u32> }
        [Send, Sync, Clone, Debug, Default, Eq, Serialize, DeserializeOwned]
    Origin::here: fn() -> Origin;
}

module! {
    use keel::observe::query;
    VERSION: u32;
    LONGEST_REQUEST: usize;
    enum Request { Status, Trace { id: u64, action: trace::Action } }
        [Send, Sync, Clone, Debug, PartialEq, Serialize, DeserializeOwned]
    Request::encode: fn(&Request) -> Vec<u8>;
    Request::decode: fn(&[u8]) -> Result<Request, String>;
    struct Reply<char> { version: u32, answer: Option<char>, error: Option<String>, forbidden: bool }
        [Send, Sync, Serialize, DeserializeOwned]
    answer: fn(char) -> Vec<u8>;
    refusal: fn(char) -> Vec<u8>;
    forbidden: fn() -> Vec<u8>;
}

module! {
    use keel::observe::reader;
    struct Part { origin: origin::Origin, dropped: u64, events: Vec<event::Event>, batches: Vec<Batch>,
        is_cut_short: bool } [Send, Sync, Debug, Default]
    type Batch { requests: dump::Requests, step: Option<u64>, peer: Option<String> }
        [Send, Sync, Debug, DeserializeOwned]
    enum Unreadable { Empty, Foreign, Newer { format: &'static str, found: u64, known: u32 }, Damaged {
        line: usize, cause: String } } [Send, Sync, Eq, std::error::Error]
    read: fn(&[u8]) -> Result<Vec<Part>, Unreadable>;
}

module! {
    use keel::observe::recorder;
    get: fn() -> &'static Recorder;
    type Recorder {} [Send, Sync, Default]
    Recorder::record: fn(&Recorder, event::Event);
    Recorder::reserve: fn(&Recorder, event::Event) -> Option<stamps::Ticket>;
    Recorder::cancel: fn(&Recorder, stamps::Ticket);
    Recorder::record_requests: fn(&Recorder, u64, &'static str, &[journal::Record], u64);
    Recorder::origin: fn(&Recorder) -> &origin::Origin;
    Recorder::is_tracing: fn(&Recorder) -> bool;
    Recorder::dropped: fn(&Recorder) -> u64;
    Recorder::recent_faults: fn(&Recorder) -> Vec<status::Fault>;
    Recorder::start_trace: fn(&Recorder, usize, bool);
    Recorder::stop_trace: fn(&Recorder, Box<dyn FnOnce() -> Vec<event::Event>>) -> Option<dump::Dump>;
    Recorder::fatal_dump: fn(&Recorder) -> dump::Dump;
    Recorder::drain: fn(&Recorder, usize) -> Drained;
    enum Drained { Nothing, Text { 0: Vec<u8> }, NeedsRoom { 0: usize } } [Send, Sync]
}

module! {
    use keel::observe::scribe;
    type Scribe {} [Send, Sync, Default]
    Scribe::write: fn(&Scribe, PathBuf, log::Level, Box<dyn FnOnce() -> dump::Dump + Send>);
    Scribe::finish: fn(&Scribe);
}

module! {
    use keel::observe::sockets;
    type Folder { path: PathBuf, owner: u32 } [Send, Sync]
    Folder::all_in: fn(&Path) -> io::Result<Vec<Folder>>;
    Folder::living: fn(&Folder) -> io::Result<Vec<Name>>;
    Folder::remove_if_empty: fn(&Folder);
    Folder::connect: fn(&Folder, &Name) -> io::Result<UnixStream>;
    Folder::card: fn(&Folder, &Name) -> io::Result<Vec<u8>>;
    struct Name { namespace: u64, pid: u32, nonce: u32 } [Send, Sync, Copy, Debug, Ord]
    Name::of_this_process: fn(u32) -> Name;
    Name::socket: fn(&Name) -> String;
    pid_namespace: fn(&str) -> Option<u64>;
    type Published {} [Send, Sync]
    Published::new: fn(&Path, Name, &Socket, i32, &[u8]) -> io::Result<Published>;
    Published::socket: fn(&Published) -> PathBuf;
    Published::remove: fn(&Published);
}

module! {
    use keel::observe::stamps;
    MOST_WAITING: usize;
    struct Ticket { 0: u64 } [Send, Sync, Copy, Eq]
    Ticket::stamp: fn(Ticket);
}

module! {
    use keel::observe::status;
    FORMAT_VERSION: u32;
    struct Process { version: u32, host: String, pid: u32, name: String, id: String, rank: Option<u32>,
        command: String, time_ns: u64, step: Option<u64>, counters: counters::Counters, objects: Objects,
        leaked: leaks::Counts, sessions: Vec<Session>, failed_sessions: Vec<Session>, peers: Vec<Peer>,
        dead_peers: Vec<Peer>, nics: Vec<Nic>, limits: Option<Limits>, listeners: usize,
        handshakes_waiting: usize, links_dropped: u64, journal_records_dropped: u64, events_dropped: u64,
        tracing: bool, recent_faults: Vec<Fault> }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Session { id: u64, number: u64, role: String, peer: String, peer_id: String,
        peer_rank: Option<u32>, device: String, state: String, age_ms: u64, epoch: u32, path: String,
        rails: Vec<Rail>, open_requests: usize, registrations: usize, waiting_for: Option<String>,
        waiting_ms: u64, counters: counters::Counters, objects: Objects, trouble: Option<String>,
        error: Option<String>, ended_ns: Option<u64>, has_failed_a_call: bool }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Rail { nic: String, peer_nic: String, busy_bytes_per_s: Option<u64>, busy_share: f32 }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Peer { name: String, id: String, standing: String, counters: counters::Counters, objects: Objects }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Nic { name: String, is_up: bool, speed_mbps: u64, counters: counters::Counters, objects: Objects }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Objects { qps: u64, cqs: u64, mrs: u64 }
        [Send, Sync, Copy, Debug, Default, Eq, Serialize, DeserializeOwned, AddAssign]
    struct Limits { sessions: Usage, queue_pairs: Usage, registered_bytes: Usage }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
    struct Usage { used: u64, limit: u64, limit_per_peer: u64, refusals: u64 }
        [Send, Sync, Copy, Debug, Default, Serialize, DeserializeOwned]
    struct Fault { time_ns: u64, kind: String, session: Option<u64>, text: String }
        [Send, Sync, Clone, Debug, Default, Serialize, DeserializeOwned]
}

module! {
    use keel::observe::trace;
    LONGEST: Duration;
    LEASE: Duration;
    enum Span { Time { from: u64, length: u64 }, Steps { from: u64, multiple_of: u64, count: u64 } }
        [Send, Sync, Copy, Debug, Eq, Serialize, DeserializeOwned]
    Span::settle: fn(Span, u64) -> Span;
    Span::steps: fn(Span) -> Option<(u64, u64)>;
    Span::longest: fn(Span) -> Duration;
    enum Action { Start { span: Span, history: bool }, Poll, Stop }
        [Send, Sync, Copy, Debug, Eq, Serialize, DeserializeOwned]
    enum Progress { Waiting, Running, Piece { dump: String, is_last: bool }, Refused { 0: String } }
        [Send, Sync, Clone, Debug, Eq, Serialize, DeserializeOwned]
}

module! {
    use keel::config;
    struct Entry { name: String, port: i16, rail: i16, plane: i16 } [Send, Sync, Clone, Debug, Eq]
    type NameFilter {} [Send, Sync, Clone, Debug, Eq]
    NameFilter::matches: fn(&NameFilter, &str) -> bool;
    NameFilter::matches_port: fn(&NameFilter, &str, u8) -> bool;
    NameFilter::entry: for<'a> fn(&'a NameFilter, &str, u8) -> Option<&'a Entry>;
    NameFilter::review: fn(&NameFilter, &[(&str, u8)]) -> Vec<String>;
    enum Family { Ipv4, Ipv6 } [Send, Sync, Copy, Debug, Eq]
    Family::of: fn(IpAddr) -> Family;
    markdown: fn() -> String;
    struct Value { variable: &'static str, text: String, set: bool } [Send, Sync, Clone, Debug, Serialize]
    // Each new setting adds a field, so only a literal that ends in `..` is held. See below.
    type Config { hca: Option<NameFilter>, timeout: u8, retry_cnt: u8, gid_index: Option<u8>,
        roce_version_num: u8, addr_family: Family, addr_range: Option<IpNet>, routable_flid_gid_index: u8,
        sl: Option<u8>, tc: Option<u8>, fifo_tc: Option<u8>, pkey: u16, qps_per_connection: usize,
        split_data_on_qps: bool, adaptive_routing: Option<bool>, ar_threshold: usize,
        pci_relaxed_ordering: bool, use_inline: bool, ece_enable: bool, merge_nics: bool, merge_vfs: bool,
        device_pci_order: bool, warn_rail_local: bool, subnet_aware_routing: bool, subnet_prefix_len: u8,
        return_async_events: bool, query_port_speed: bool, mqp_retry_cnt: u32, mqp_retry_sleep: Duration,
        mqp_retry_all: bool, verbs_lib: Option<PathBuf>, gdr_flush_disable: bool,
        socket_ifname: Option<NameFilter>, socket_family: Option<Family>, socket_retry_cnt: u32,
        socket_retry_sleep: Duration, socket_rcvbuf: Option<usize>, socket_sndbuf: Option<usize>,
        comm_id: Option<String>, proto_excludes_ll128: bool, max_sessions: u64, max_sessions_per_peer: u64,
        max_qps: u64, max_qps_per_peer: u64, max_registered_bytes: u64, max_registered_bytes_per_peer: u64,
        max_handshakes: usize, max_pending_links: usize, link_deadline: Duration, connect_idle: Duration,
        probe_deadline: Duration, recovery: bool, hold: Duration, stall: Duration, failback: Duration,
        far_gpu_moves: bool, query: bool, query_dir: PathBuf, journal_dir: Option<PathBuf>,
        journal_max_bytes: u64, dump: bool, dump_dir: Option<PathBuf>, trace_max_bytes: usize, dynolog: bool,
        dynolog_job: i64, dynolog_poll: Duration, dynolog_status: bool, dynolog_socket: String,
        dynolog_dir: Option<String>, drill: bool, drill_step: u64, values: Vec<Value>, warnings: Vec<String> }
        [Send, Sync, Clone, Debug, Default]
    Config::from_env: fn() -> error::Result<Config>;
    Config::from_vars: fn([(Box<str>, Arc<str>); 1]) -> error::Result<Config>;
}

module! {
    use keel::error;
    enum Kind { System, Internal, InvalidArgument, InvalidUsage, Remote } [Send, Sync, Copy, Debug, Eq]
    type Error {} [Send, Sync, Clone, std::error::Error, PartialEq]
    Error::new: fn(Kind, char) -> Error;
    Error::kind: fn(&Error) -> Kind;
    Error::log_once: fn(&Error);
    Error::is_logged: fn(&Error) -> bool;
    Error::context: fn(&Error, char) -> Error;
}

const _: fn(&config::Config) -> error::Result<Vec<SocketAddr>> = keel::allowed_addresses;
const _: fn() -> config::Config = || config::Config { timeout: 20, ..Default::default() };
const _: fn(&status::Process) -> Option<&status::Peer> = |process| process.all_peers().next();
const _: fn(keel::device::Device<char>) -> Vec<char> = |device| device.members;
const _: fn(error::Result<u8>) -> Result<u8, error::Error> = |result| result;
const _: fn(error::Result<u8, char>) -> Result<u8, char> = |result| result;
