//! What the recorder keeps of a session's life, and the dump after a fatal error.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use keel::observe::event::Event;
use keel::observe::reader::read;
use keel_rig::fabric::A0;
use keel_rig::{Cluster, ENDLESS, Order, Rank, Side, wait_until};
use nix::sys::signal::Signal::SIGKILL;

pub fn events_in(dumps: &[u8]) -> Vec<Event> {
    read(dumps).unwrap().into_iter().flat_map(|part| part.events).collect()
}

pub fn field(event: &Event, name: &str) -> String {
    event.fields.get(name).unwrap_or_else(|| panic!("no {name} in {event:?}")).to_string()
}

fn drain(rank: &Rank) -> Vec<Event> {
    let text: String = rank.ask(Order::DrainEvents);
    if text.is_empty() { Vec::new() } else { events_in(text.as_bytes()) }
}

#[track_caller]
fn find<'a>(events: &'a [Event], kind: &str) -> &'a Event {
    events.iter().find(|event| event.kind == kind).unwrap_or_else(|| panic!("no {kind} in {events:#?}"))
}

fn dump_of(rank: &Rank, folder: &Path) -> PathBuf {
    folder.join(format!("keel-{}.events", rank.name().replace(" pid ", "-")))
}

pub fn wall_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

#[test]
fn a_sessions_life_is_recorded_in_order_by_the_wall_clock() {
    let (cluster, began) = (Cluster::new(), wall_ns());
    let [sender, receiver] = cluster.pair(&[("NCCL_KEEL_DRILL", "1"), ("MINIBATCH_HOOK", "0")]);
    let stream = sender.stream_to(&receiver);
    sender.order(Order::BeginStep);
    stream.await_progress();
    cluster.set_cable(false);
    wait_until("a hold", || sender.each("sessions", "state") == ["recovering"]);
    cluster.set_cable(true);
    stream.finish();
    sender.order(Order::CloseAll);

    let events = drain(&sender);
    let life: Vec<_> = events.iter().filter(|event| event.session.is_some()).collect();
    let kinds: Vec<_> = life.iter().map(|event| &*event.kind).collect();
    assert_eq!(
        kinds,
        ["session_opened", "session_running", "path_changed", "trouble", "recovered", "session_ended"]
    );
    for event in life {
        assert_eq!([field(event, "peer"), field(event, "role")], [receiver.name(), "sender".into()]);
        assert_eq!(field(event, "device"), cluster.name(A0));
    }
    assert_eq!(field(find(&events, "session_ended"), "outcome"), "closed");
    assert_eq!(
        [field(find(&events, "step"), "step"), field(find(&events, "drill"), "recovered")],
        ["0", "1"]
    );
    assert!(find(&events, "nic_down").time_ns < find(&events, "nic_up").time_ns);
    assert!(field(find(&events, "port_event"), "device").contains(&cluster.name(A0)));
    assert!(events.iter().all(|event| (began..wall_ns()).contains(&event.time_ns)));
    assert_eq!(field(find(&drain(&receiver), "session_opened"), "number"), field(&events[0], "number"));
    assert_eq!(drain(&sender), []);
}

#[test]
fn a_forked_child_starts_with_no_events() {
    let cluster = Cluster::new();
    let parent = cluster.process(Side::A, &[]);
    parent.order(Order::RecordEvent("the parent's".into()));
    let child = cluster.fork(&parent);
    child.order(Order::RecordEvent("the child's".into()));
    for (rank, kind) in [(&child, "the child's"), (&parent, "the parent's")] {
        assert_eq!(drain(rank).iter().map(|event| &*event.kind).collect::<Vec<_>>(), [kind]);
    }
}

#[test]
fn a_fatal_error_leaves_one_private_file_and_follows_no_link() {
    let cluster = Cluster::new();
    let (folder, bystander) = (cluster.path("dumps"), cluster.path("bystander"));
    let [survivor, victim] = cluster.pair(&[("NCCL_KEEL_DUMP_DIR", folder.to_str().unwrap())]);
    let path = dump_of(&survivor, &folder);
    fs::create_dir(&folder).unwrap();
    fs::write(&bystander, "untouched").unwrap();
    symlink(&bystander, &path).unwrap();
    let streams = [(); 5].map(|()| survivor.stream_to(&victim));
    survivor.order(Order::RecordEvent("drained".into()));
    drain(&survivor);

    victim.signal(SIGKILL);
    streams.iter().for_each(|stream| _ = stream.send.await_error());
    let warnings = survivor.warnings();
    assert_eq!(warnings.iter().filter(|text| text.contains(path.to_str().unwrap())).count(), 1);
    assert!(
        warnings.last().unwrap().contains(&victim.name()),
        "NCCL's last error is the cause: {warnings:?}"
    );
    survivor.exit();

    let events = events_in(&fs::read(&path).unwrap());
    for (kind, count) in [("session_running", 5), ("drained", 1), ("peer_died", 1), ("session_failed", 5)] {
        assert_eq!(events.iter().filter(|event| event.kind == kind).count(), count, "{kind}");
    }
    assert!(field(find(&events, "error"), "text").contains(&victim.name()));
    assert_eq!(fs::symlink_metadata(&path).unwrap().permissions().mode(), 0o100600);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(&bystander).unwrap(), "untouched");
}

/// The earlier files are there before the process has begun, or come while it runs, as from a twin.
#[test]
fn a_restarted_container_overwrites_no_dump_or_journal() {
    for is_twin in [false, true] {
        let cluster = Cluster::new();
        let folder = cluster.path("kept");
        let settings =
            ["NCCL_KEEL_DUMP_DIR", "NCCL_KEEL_JOURNAL_DIR"].map(|name| (name, folder.to_str().unwrap()));
        let (survivor, victim) = (cluster.rank(Side::A, &settings), cluster.rank(Side::B, &[]));
        let stem = format!("keel-{}-{}", nix::unistd::gethostname().unwrap().display(), survivor.pid);
        let earlier =
            ["events", "journal", "journal.old"].map(|ending| folder.join(format!("{stem}.{ending}")));
        let write = || earlier.iter().for_each(|path| fs::write(path, "{\"started_ns\":1}\n").unwrap());
        fs::create_dir(&folder).unwrap();
        (!is_twin).then(write);
        let stream = survivor.stream_to(&victim);
        stream.await_progress();
        is_twin.then(write);
        survivor.order(Order::BeginStep);
        victim.signal(SIGKILL);
        let _ = stream.send.await_error();
        let warnings = survivor.warnings().concat();
        survivor.exit();

        assert!(earlier.iter().all(|path| fs::read_to_string(path).unwrap() == "{\"started_ns\":1}\n"));
        let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let mut own: Vec<_> = paths.filter(|path| !earlier.contains(path)).collect();
        own.sort();
        let [dump, journal] = &own[..] else { panic!("{own:?}") };
        find(&events_in(&fs::read(dump).unwrap()), "peer_died");
        assert!(!read(&fs::read(journal).unwrap()).unwrap()[0].batches.is_empty());
        assert!(is_twin || warnings.contains(dump.to_str().unwrap()));
    }
}

#[test]
fn a_dump_directory_that_hangs_holds_up_no_connection() {
    use std::os::fd::AsRawFd;

    let cluster = Cluster::new();
    let folder = cluster.path("hung");
    fs::create_dir(&folder).unwrap();
    let rank = cluster.rank(Side::A, &[("NCCL_KEEL_DUMP_DIR", folder.to_str().unwrap())]);
    // While a file is leased, opening it blocks, until the kernel ends the lease after 45 s. No owner means no signal.
    let leased = fs::File::create(dump_of(&rank, &folder)).unwrap();
    for (command, argument) in [(libc::F_SETLEASE, libc::F_WRLCK), (libc::F_SETOWN, 0)] {
        // SAFETY: both take an integer.
        assert_eq!(unsafe { libc::fcntl(leased.as_raw_fd(), command, argument) }, 0);
    }
    let began = std::time::Instant::now();
    rank.deliver(&cluster.rank(Side::B, &[]), 1);
    assert!(began.elapsed().as_secs() < 40);
}

#[test]
fn a_refusal_is_dumped_beside_the_sockets_unless_that_is_turned_off_or_impossible() {
    let cluster = Cluster::new();
    let peer = cluster.rank(Side::B, &[]);
    let refused = |setting| {
        let rank = cluster.rank(Side::A, &[("NCCL_KEEL_MAX_SESSIONS", "1"), setting]);
        rank.deliver(&peer, 1);
        let _ = rank.connect_to(&peer, ENDLESS).send.await_error();
        rank
    };
    let [on, off] = ["1", "0"].map(|switch| refused(("NCCL_KEEL_DUMP", switch)));
    [&on, &off].into_iter().for_each(Rank::exit);
    let events = events_in(&fs::read(dump_of(&on, &cluster.path("sockets"))).unwrap());
    assert!(field(find(&events, "refusal"), "text").contains("NCCL_KEEL_MAX_SESSIONS"));
    assert!(!dump_of(&off, &cluster.path("sockets")).exists());

    let under_a_file = cluster.path("log/dumps");
    let unable = refused(("NCCL_KEEL_DUMP_DIR", under_a_file.to_str().unwrap()));
    wait_until("the message", || unable.log().iter().any(|text| text.contains("cannot write events")));
    assert!(unable.warnings().last().unwrap().contains("NCCL_KEEL_MAX_SESSIONS"));
}

#[test]
fn a_peer_that_exits_after_its_work_leaves_no_dump() {
    let cluster = Cluster::new();
    let [early, late] = cluster.pair(&[]);
    early.deliver(&late, 3);
    early.exit();
    wait_until("the peer to be missed", || late.each("sessions", "state") == ["failed"]);
    late.exit();
    assert!(!dump_of(&late, &cluster.path("sockets")).exists());
}
