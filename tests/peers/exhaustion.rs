//! A rank under a flood of links, and one that runs out of descriptors or disk.

use std::collections::VecDeque;
use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;
use std::{fs, ptr, thread};

use keel_rig::{Cluster, Order, Rank, Side, in_guest, wait_until};
use nix::unistd::gethostname;
use socket2::SockRef;

use crate::listener::{DEFAULT_MAX_PENDING, PREAMBLE, greeting, key_in, send_raw, wait_for_dropped};

/// So that only the limits on links and descriptors can make room.
const NO_DEADLINE: (&str, &str) = ("NCCL_KEEL_LINK_DEADLINE_MSEC", "600000");

/// Sets the rank's `ulimit -n`, and returns what it was.
fn limit_descriptors(rank: &Rank, most: u64) -> u64 {
    let (pid, mut before) = (rank.pid as i32, libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    // SAFETY: each pointer is null or leads to a limit.
    unsafe {
        assert_eq!(libc::prlimit(pid, libc::RLIMIT_NOFILE, ptr::null(), &mut before), 0);
        let after = libc::rlimit { rlim_cur: most, ..before };
        assert_eq!(libc::prlimit(pid, libc::RLIMIT_NOFILE, &after, ptr::null_mut()), 0);
    }
    before.rlim_cur
}

/// The processor time of the service thread so far.
fn service_time(rank: &Rank) -> Duration {
    let tasks = fs::read_dir(format!("/proc/{}/task", rank.pid)).unwrap();
    let mut stats =
        tasks.map(|task| fs::read_to_string(task.unwrap().path().join("stat")).unwrap_or_default());
    let stat = stats.find(|stat| stat.contains("(keel-service)")).unwrap();
    let ticks: u64 = stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_millis(10 * ticks)
}

/// It warns once, and then waits without spinning.
fn assert_waits_idly(rank: &Rank, doing: &str) {
    const WATCHED: Duration = Duration::from_secs(1);
    wait_until("the warning", || !rank.warnings().is_empty());
    rank.warning(&[doing, "Too many open files", "ulimit -n"]);
    let before = service_time(rank);
    thread::sleep(WATCHED);
    assert!(service_time(rank) - before < WATCHED / 4, "it spins");
    assert_eq!(rank.warnings().len(), 1);
}

#[test]
fn ten_thousand_junk_and_silent_links_leave_a_rank_bounded_and_serving() {
    const LINKS: usize = 10_000;
    /// Far more than the rank keeps, and within a common `ulimit -n`.
    const HELD: usize = 350;
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[NO_DEADLINE]);
    let newcomer = cluster.rank(Side::A, &[]);
    let stream = sender.stream_to(&receiver);
    let (recv, handle) = receiver.listen(100);
    receiver.snapshot();
    let before = receiver.usage();

    let almost_a_greeting = [PREAMBLE, &1024u32.to_le_bytes(), &[0; 1023]].concat();
    let silences = [&[][..], &PREAMBLE[..3], &almost_a_greeting];
    let junk = [vec![0xa5; 3000], [PREAMBLE, &[0xff; 4]].concat(), greeting(7)];
    let (mut held, mut send) = (VecDeque::<TcpStream>::new(), None);
    for round in 0..LINKS / 2 {
        for (bytes, is_held) in [(silences[round % 3], true), (&junk[round % 3][..], false)] {
            let link = send_raw(&handle, bytes);
            // Or each would keep its port for a minute.
            SockRef::from(&link).set_linger(Some(Duration::ZERO)).unwrap();
            held.extend(is_held.then_some(link));
        }
        held.drain(..held.len().saturating_sub(HELD));
        if round == LINKS / 4 {
            send = Some(newcomer.connect(handle.clone(), 100));
        }
        if round % 500 == 499 {
            stream.await_progress();
            let during = receiver.usage();
            assert!(during.fds <= before.fds + DEFAULT_MAX_PENDING + 8, "{before:?} became {during:?}");
            assert!(during.resident_kib < before.resident_kib + 16384, "{before:?} became {during:?}");
            assert_eq!(during.threads, before.threads);
        }
    }
    [send.unwrap(), recv].into_iter().for_each(|end| end.await_messages(100));

    drop(held);
    let dropped = || receiver.snapshot()["links_dropped"].as_u64().unwrap() as usize;
    wait_until("all links to be dropped", || dropped() >= LINKS);
    wait_until("their sockets to close", || receiver.usage().sockets <= before.sockets + 2);
    assert!(receiver.log().len() < 50, "the log is flooded");
    stream.finish();
    [sender, newcomer, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_rank_without_descriptors_says_so_goes_on_and_takes_peers_afterwards() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    let newcomer = cluster.rank(Side::A, &[]);
    let stream = sender.stream_to(&receiver);
    let usual = limit_descriptors(&receiver, 0);

    let waiting = newcomer.connect_to(&receiver, 20);
    assert_waits_idly(&receiver, "cannot accept");
    stream.await_progress();
    assert!(!waiting.send.progress().connected);

    limit_descriptors(&receiver, usual);
    waiting.await_messages(20);
    stream.finish();
    [sender, newcomer, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_rank_that_cannot_dial_says_so_keeps_its_paths_and_connects_afterwards() {
    cannot_dial(&[]);
    if !in_guest() {
        // Without `_ibv_query_gid_table`, the GIDs' types are in files.
        let oldest = softverbs_control::library_dir().join("oldest/libibverbs.so.1");
        cannot_dial(&[("NCCL_IBVERBS_LIB", oldest.to_str().unwrap())]);
    }
}

fn cannot_dial(settings: &[(&str, &str)]) {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(settings);
    let newcomer = cluster.rank(Side::B, &[]);
    let stream = sender.stream_to(&receiver);
    let usual = limit_descriptors(&sender, 0);

    // A connect that waits has the NICs' addresses read again, which takes a descriptor too.
    let waiting = sender.connect_to(&newcomer, 20);
    assert_waits_idly(&sender, "cannot dial");
    stream.await_progress();

    limit_descriptors(&sender, usual);
    waiting.await_messages(20);
    stream.finish();
    assert_eq!(sender.warnings().len(), 1);
    [sender, newcomer, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn silent_links_give_up_the_last_descriptors_to_a_peer() {
    const LINKS: usize = 60;
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[NO_DEADLINE]);
    let handle: Vec<u8> = receiver.ask(Order::Address);
    let usual = limit_descriptors(&receiver, receiver.usage().fds as u64 + 16);
    let silent: Vec<_> = (0..LINKS).map(|_| send_raw(&handle, b"")).collect();
    // No real rank, since softverbs needs descriptors for a new peer, which a NIC does not.
    let mut peer = send_raw(&handle, &greeting(key_in(&handle)));
    peer.read_exact(&mut [0; 32]).expect("a welcome");

    limit_descriptors(&receiver, usual);
    sender.deliver(&receiver, 20);
    drop(silent);
    wait_for_dropped(&receiver, LINKS);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_full_disk_costs_one_warning_and_the_journal_goes_on_afterwards() {
    let cluster = Cluster::new();
    let folder = cluster.path("journals");
    let sender = cluster.rank(Side::A, &[("NCCL_KEEL_JOURNAL_DIR", folder.to_str().unwrap())]);
    let receiver = cluster.rank(Side::B, &[]);
    let journal = folder.join(format!("keel-{}-{}.journal", gethostname().unwrap().display(), sender.pid));
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink("/dev/full", &journal).unwrap();
    let stream = sender.stream_to(&receiver);
    let step = || {
        stream.await_progress();
        sender.order(Order::BeginStep);
    };

    (0..5).for_each(|_| step());
    wait_until("the warning", || !sender.warnings().is_empty());
    sender.warning(&["No space left on device", journal.to_str().unwrap(), "the job goes on"]);
    fs::remove_file(&journal).unwrap();
    step();
    wait_until("the journal", || fs::read_to_string(&journal).is_ok_and(|text| text.lines().count() > 1));
    assert_eq!(sender.warnings().len(), 1);
    stream.finish();
    [sender, receiver].iter().for_each(Rank::shut_down);
}
