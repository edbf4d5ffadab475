//! The dynolog client, against a mock daemon on a socket that only its case knows.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::{Duration, SystemTime};

use keel::observe::reader::{Part, read};
use keel_driver::DEFAULT_TIMEOUT;
use keel_rig::{Cluster, Order, Rank, Settings, Side, wait_for, wait_until};

use crate::events::field;

const JOB: i64 = 2_000_000_000;

struct Daemon(UnixDatagram);

struct Message {
    kind: String,
    payload: Vec<u8>,
    from: SocketAddr,
}

impl Message {
    fn words(&self) -> Vec<i32> {
        self.payload.chunks(4).map(|word| i32::from_ne_bytes(word.try_into().unwrap())).collect()
    }

    fn job_at(&self, offset: usize) -> i64 {
        i64::from_ne_bytes(self.payload[offset..][..8].try_into().unwrap())
    }
}

fn datagram(kind: &str, payload: &[u8]) -> Vec<u8> {
    [&payload.len().to_ne_bytes()[..], format!("{kind:\0<32}").as_bytes(), payload].concat()
}

impl Daemon {
    fn at(address: &SocketAddr) -> Self {
        let socket = UnixDatagram::bind_addr(address).unwrap();
        socket.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
        Self(socket)
    }

    fn start(cluster: &Cluster) -> Self {
        let _ = fs::remove_file(cluster.path("dynolog"));
        Self::at(&SocketAddr::from_pathname(cluster.path("dynolog")).unwrap())
    }

    fn hear(&self) -> Message {
        let mut bytes = [0; 1024];
        let (len, from) = self.0.recv_from(&mut bytes).unwrap();
        assert_eq!(bytes[..8], (len - 40).to_ne_bytes());
        let kind = str::from_utf8(&bytes[8..40]).unwrap().trim_end_matches('\0').to_owned();
        Message { kind, payload: bytes[40..len].to_vec(), from }
    }

    /// Answers the next request, and returns all that it heard up to then.
    fn answer_raw(&self, reply: &[u8]) -> Vec<Message> {
        let mut heard: Vec<Message> = Vec::new();
        while heard.last().is_none_or(|message| message.kind != "req") {
            let message = self.hear();
            match &*message.kind {
                "ctxt" => {
                    _ = self.0.send_to_addr(&datagram("ctxt", &1i32.to_ne_bytes()), &message.from).unwrap()
                }
                "req" => _ = self.0.send_to_addr(reply, &message.from).unwrap(),
                _ => {}
            }
            heard.push(message);
        }
        heard
    }

    fn answer(&self, configuration: &str) -> Vec<Message> {
        self.answer_raw(&datagram("req", configuration.as_bytes()))
    }

    /// In the words of `dyno gputrace`, wrapped as the daemon wraps them.
    fn ask(&self, cluster: &Cluster, trigger: &str) {
        let file = cluster.path("trace.json");
        let options = "PROFILE_REPORT_INPUT_SHAPES=false\nPROFILE_WITH_STACK=false";
        self.answer(&format!(
            "\n    ACTIVITIES_LOG_FILE={}\n{trigger}\n{options}\n    REQUEST_TRACE_ID=18446744073709551615\n",
            file.display()
        ));
    }

    /// The activity, the step, and the trace's first and end steps.
    fn await_status(&self, status: [i32; 4]) -> Message {
        let is_it = |message: &Message| message.kind == "npuTraceStatus" && message.words()[..4] == status;
        wait_for("a status", || self.answer("").into_iter().find(is_it))
    }
}

fn client(cluster: &Cluster, settings: Settings) -> Rank {
    let folder = cluster.path("dynolog");
    let own = [
        ("NCCL_KEEL_DYNOLOG", "1"),
        ("NCCL_KEEL_DYNOLOG_POLL_MSEC", "1"),
        ("KINETO_IPC_SOCKET_DIR", folder.parent().and_then(Path::to_str).unwrap()),
    ];
    let rank = cluster.rank(Side::A, &[&own[..], settings].concat());
    rank.ask::<Vec<u8>>(Order::Address);
    rank
}

fn trace_of(cluster: &Cluster, rank: &Rank) -> Part {
    let path = cluster.path(&format!("trace_{}.json", rank.pid));
    read(&wait_for("the trace", || fs::read(&path).ok())).unwrap().remove(0)
}

fn kinds(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| &*message.kind).collect()
}

#[test]
fn only_when_asked_it_registers_and_polls_under_a_key_that_is_not_pytorchs() {
    let cluster = Cluster::new();
    let daemon = Daemon::start(&cluster);
    let _silent = client(&cluster, &[("NCCL_KEEL_DYNOLOG", "")]);
    let rank = client(&cluster, &[]);
    let heard: Vec<_> = (0..3).flat_map(|_| daemon.answer("")).collect();
    assert_eq!(kinds(&heard)[..2], ["ctxt", "req"]);
    assert!(
        kinds(&heard).iter().all(|kind| ["ctxt", "req"].contains(kind)),
        "a stock daemon knows no others"
    );
    assert!(heard.iter().all(|message| message.from.as_pathname() == heard[0].from.as_pathname()));
    assert_eq!((heard[0].words()[1], heard[0].job_at(8), heard[0].payload.len()), (rank.pid as i32, JOB, 16));
    let words = heard[1].words();
    assert_eq!((words[0], words[1] as usize, heard[1].job_at(8)), (2, words.len() - 4, JOB));
    assert_eq!(words[4..6], [rank.pid as i32, std::process::id() as i32]);
    assert!(*words.last().unwrap() > 1 << 22, "no process has this pid, so PyTorch's set differs");

    let socket = heard[0].from.as_pathname().unwrap();
    let child = cluster.fork(&rank);
    assert_eq!(child.usage().sockets, 0);
    child.exit();
    assert!(socket.exists() && socket.parent() == cluster.path("dynolog").parent());
    rank.shut_down();
    assert!(!socket.exists());
}

#[test]
fn abstract_names_end_in_a_nul() {
    let (cluster, name) = (Cluster::new(), format!("keel-test-daemon-{}", std::process::id()));
    let daemon = Daemon::at(&SocketAddr::from_abstract_name(format!("{name}\0")).unwrap());
    let settings = [
        ("KINETO_IPC_SOCKET_DIR", ""),
        ("NCCL_KEEL_DYNOLOG_SOCKET", name.as_str()),
        ("NCCL_KEEL_DYNOLOG_JOB_ID", "7"),
    ];
    let _rank = client(&cluster, &settings);
    let heard = daemon.answer("");
    assert_eq!((heard[0].from.as_abstract_name().unwrap().last(), heard[1].job_at(8)), (Some(&0), 7));
}

#[test]
fn a_trace_by_time_starts_when_asked_and_is_written_where_asked() {
    let cluster = Cluster::new();
    let daemon = Daemon::start(&cluster);
    let (rank, peer) = (client(&cluster, &[]), cluster.rank(Side::B, &[]));
    let stream = rank.stream_to(&peer);
    let start = SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_millis(600);
    daemon.ask(&cluster, &format!("PROFILE_START_TIME={}\nACTIVITIES_DURATION_MSECS=700", start.as_millis()));
    let trace = trace_of(&cluster, &rank);
    let [present, started, ended] = &trace.events[..] else { panic!("{:?}", trace.events) };
    assert_eq!((&*present.kind, field(present, "peer")), ("session_present", peer.name()));
    assert!(present.time_ns / 1_000_000 >= start.as_millis() as u64 && started.kind == "trace_started");
    assert!(ended.time_ns - present.time_ns >= 700_000_000);
    let records: Vec<_> = trace.batches.iter().flat_map(|batch| &batch.requests.records).collect();
    assert!(!records.is_empty() && records.iter().all(|record| record.done_ns >= present.time_ns));
    stream.finish();
}

#[test]
fn a_trace_by_steps_covers_exactly_those_and_its_state_is_reported() {
    let cluster = Cluster::new();
    let daemon = Daemon::start(&cluster);
    let rank = client(&cluster, &[("NCCL_KEEL_DYNOLOG_STATUS", "1")]);
    let steps = |count| (0..count).for_each(|_| rank.order(Order::BeginStep));
    assert_eq!(kinds(&daemon.answer("")), ["ctxt", "npuTraceStatus", "npuMonitorStatus", "req"]);
    steps(2);
    daemon.ask(
        &cluster,
        "PROFILE_START_ITERATION=0\nPROFILE_START_ITERATION_ROUNDUP=5\nACTIVITIES_ITERATIONS=2",
    );
    let waiting = daemon.await_status([2, 1, 5, 7]);
    assert_eq!((waiting.words()[4], waiting.job_at(24), waiting.payload.len()), (rank.pid as i32, JOB, 32));
    steps(4);
    daemon.await_status([1, 5, 5, 7]);
    daemon.ask(&cluster, "ACTIVITIES_DURATION_MSECS=1");
    wait_until("a refusal", || rank.warnings().concat().contains("another trace is on"));
    steps(4);
    daemon.await_status([0, 9, -1, -1]);
    let events = trace_of(&cluster, &rank).events;
    let marks: Vec<_> =
        events.iter().filter(|event| event.kind == "step").map(|event| field(event, "step")).collect();
    assert_eq!(marks, ["5", "6", "7"]);
}

#[test]
fn a_trace_that_is_on_at_the_exit_is_written() {
    let cluster = Cluster::new();
    let daemon = Daemon::start(&cluster);
    let rank = client(&cluster, &[("NCCL_KEEL_DYNOLOG_STATUS", "1")]);
    daemon.ask(&cluster, "ACTIVITIES_DURATION_MSECS=500000");
    daemon.await_status([1, -1, -1, -1]);
    rank.order(Order::RecordEvent("last words".into()));
    rank.exit();
    assert!(trace_of(&cluster, &rank).events.iter().any(|event| event.kind == "last words"));
}

#[test]
fn a_missing_mute_or_restarted_daemon_costs_the_job_nothing() {
    let cluster = Cluster::new();
    let (rank, peer) = (client(&cluster, &[]), cluster.rank(Side::B, &[]));
    let stream = rank.stream_to(&peer);
    wait_until("a warning", || rank.warnings().concat().contains("cannot reach dynolog"));
    stream.await_progress();

    let mute = Daemon::start(&cluster);
    let heard = [(); 4].map(|()| mute.hear());
    assert_eq!(kinds(&heard), ["ctxt", "req", "ctxt", "req"], "one request at a time");
    let stranger = UnixDatagram::unbound().unwrap();
    assert!(stranger.send_to_addr(&datagram("req", b""), &heard[0].from).is_err());
    rank.deliver(&peer, 20);
    drop(mute);

    let daemon = Daemon::start(&cluster);
    assert_eq!(kinds(&daemon.answer("")), ["ctxt", "req"]);
    daemon.ask(&cluster, "ACTIVITIES_DURATION_MSECS=1");
    trace_of(&cluster, &rank);
    stream.finish();
    assert!(rank.warnings().len() <= 2, "{:?}", rank.warnings());
}

#[test]
fn malformed_replies_are_passed_over() {
    let cluster = Cluster::new();
    let daemon = Daemon::start(&cluster);
    let rank = client(&cluster, &[]);
    let replies = [
        (vec![1; 39], "shorter than a header"),
        ([&u64::MAX.to_ne_bytes()[..], &datagram("req", b"x")[8..]].concat(), "size that it states"),
        (datagram("req", &[b'x'; 100_000]), "size that it states"),
        (datagram("other", b""), "unknown type"),
        (datagram("ctxt", &(-1i32).to_ne_bytes()), "refuses"),
        (datagram("req", b"\xff"), "not text"),
        (datagram("req", b"ACTIVITIES_DURATION_MSECS=5"), "ACTIVITIES_LOG_FILE"),
        (datagram("req", b"ACTIVITIES_DURATION_MSECS=soon"), "no integer"),
    ];
    for (reply, _) in replies.iter().chain(&replies[..2]) {
        daemon.answer_raw(reply);
    }
    daemon.ask(&cluster, "");
    trace_of(&cluster, &rank);
    let warnings = rank.warnings();
    assert_eq!(warnings.len(), replies.len(), "the log is not flooded");
    assert!(warnings.iter().zip(&replies).all(|(text, (_, flaw))| text.contains(flaw)), "{warnings:#?}");
}
