//! What else may reach a rank's listener, and handles that are not right.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use keel_driver::{Code, DEFAULT_TIMEOUT};
use keel_rig::{Cluster, Order, Rank, Side, wait_until};
use nix::sys::signal::Signal;
use socket2::{Domain, SockRef, Socket, Type};

use crate::relay::{Relay, address_in, filter};

pub const DEFAULT_MAX_PENDING: usize = 256;
pub const PREAMBLE: &[u8] = b"KEELnk\x02\0";
/// Offsets in a handle.
const VERSION: usize = 8;
const PROCESS_KEY: usize = 16;
const LISTENER_TOKEN: usize = 32;

pub fn send_raw(handle: &[u8], bytes: &[u8]) -> TcpStream {
    let mut link = TcpStream::connect(address_in(handle)).unwrap();
    link.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
    link.write_all(bytes).unwrap();
    link
}

/// All that the listener said before it dropped the link.
fn read_until_dropped(mut link: TcpStream) -> Vec<u8> {
    let mut heard = Vec::new();
    if let Err(error) = link.read_to_end(&mut heard) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    heard
}

pub fn key_in(handle: &[u8]) -> u128 {
    u128::from_le_bytes(*handle[PROCESS_KEY..].first_chunk().unwrap())
}

fn frame(fields: impl serde::Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(&fields).unwrap();
    [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
}

fn greeting_from(own_key: u128, addresses: &[SocketAddr], key: u128) -> Vec<u8> {
    let (hello, generation, incarnation) = (0u32, 0u64, 1u64);
    [PREAMBLE, &frame((hello, key, (own_key, "visitor", 1u32, addresses), generation, incarnation, false))]
        .concat()
}

/// From a process that has no address, so that the rank has nowhere to dial.
pub fn greeting(key: u128) -> Vec<u8> {
    greeting_from(1, &[], key)
}

pub fn wait_for_dropped(rank: &Rank, count: usize) {
    wait_until("links to be counted", || rank.snapshot()["links_dropped"].as_u64() >= Some(count as u64));
    assert_eq!(rank.snapshot()["links_dropped"], count);
}

#[test]
fn each_kind_of_unknown_peer_is_dropped_counted_and_named() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[("NCCL_KEEL_LINK_DEADLINE_MSEC", "1000")]);
    let stream = sender.stream_to(&receiver);
    let handle: Vec<u8> = receiver.ask(Order::Address);
    let sockets = receiver.usage().sockets;
    let key = key_in(&handle);
    let too_long = u32::MAX.to_le_bytes();
    let bad_links = [
        (b"GET /health HTTP/1.1\r\n\r\n".to_vec(), "does not speak Keel's protocol"),
        (b"KEELnk\x01\0".to_vec(), "protocol version 1 and this Keel 2"),
        (greeting(key ^ 1), "wrong token"),
        ([PREAMBLE, &[1, 0, 0, 0, 0x7f]].concat(), "malformed"),
        ([PREAMBLE, &too_long].concat(), "4294967295 bytes, and the limit is 1024"),
        ([&greeting(key)[..], &too_long].concat(), "4294967295 bytes, and the limit is 262144"),
        (Vec::new(), "NCCL_KEEL_LINK_DEADLINE_MSEC"),
        (greeting(key)[..20].to_vec(), "NCCL_KEEL_LINK_DEADLINE_MSEC"),
    ];
    for (earlier, (bytes, cause)) in bad_links.iter().enumerate() {
        let heard = read_until_dropped(send_raw(&handle, bytes));
        wait_for_dropped(&receiver, earlier + 1);
        wait_until(cause, || receiver.log().last().is_some_and(|line| line.contains(cause)));
        if cause.contains("version") {
            assert_eq!(heard, PREAMBLE, "another release must learn which this one is");
        }
    }

    drop(send_raw(&handle, b""));
    wait_for_dropped(&receiver, bad_links.len() + 1);
    // A health check that resets its link before the rank has taken it.
    receiver.signal(Signal::SIGSTOP);
    SockRef::from(&send_raw(&handle, b"")).set_linger(Some(Duration::ZERO)).unwrap();
    receiver.signal(Signal::SIGCONT);
    wait_for_dropped(&receiver, bad_links.len() + 2);

    wait_until("their sockets to close", || receiver.usage().sockets == sockets);
    assert_eq!(receiver.each("peers", "name"), [sender.name()]);
    stream.finish();
    [sender, receiver].iter().for_each(Rank::shut_down);
}

/// Closes the first sessions at both ends, and then opens one with `token`.
fn forged_messages(token: u128) -> Vec<u8> {
    let (message, session, to_receiver, open, close) = (3u32, 2u32, 1u32, 0u32, 12u32);
    let nothing_delivered = (0u64, &[0u8; 0][..]);
    let closes = (0..8u64).map(|sequence| {
        let (id, to) = (sequence / 2, sequence as u32 % 2);
        frame((message, sequence, session, id, to, close, nothing_delivered, None::<()>))
    });
    closes.chain([frame((message, 8u64, session, 1u64, to_receiver, open, token))]).flatten().collect()
}

#[test]
fn an_unknown_peer_can_neither_join_nor_close_a_session() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    let streams = [sender.stream_to(&receiver), receiver.stream_to(&sender)];
    let (recv, handle) = receiver.listen(20);
    let (key, senders_key) = (key_in(&handle), key_in(&sender.ask::<Vec<u8>>(Order::Address)));
    let token = u128::from_le_bytes(*handle[LISTENER_TOKEN..].first_chunk().unwrap());
    let sessions = receiver.each("sessions", "id");

    // Without the process's key, neither a peer's name nor a listener's token is heard. Nor is the process's own name.
    for greeting in
        [PREAMBLE.to_vec(), greeting_from(senders_key, &[], key ^ 1), greeting_from(key, &[], key)]
    {
        let heard = read_until_dropped(send_raw(&handle, &[greeting, forged_messages(token)].concat()));
        assert!(heard.len() < PREAMBLE.len() + size_of_val(&key), "it must learn no secret");
    }
    // With the key, it reaches only sessions of its own, and has none without a token.
    let (mut link, mut heard) =
        (send_raw(&handle, &[greeting(key), forged_messages(token ^ 1)].concat()), Vec::new());
    while !heard.ends_with(b"no listener with the handle's token") {
        heard.push(0);
        link.read_exact(heard.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    streams.iter().for_each(|stream| stream.await_progress());
    assert_eq!(receiver.each("sessions", "id"), sessions);
    assert_eq!(receiver.each("sessions", "recoveries"), [0, 0]);

    // The same bytes do work with both secrets.
    let _member = send_raw(&handle, &[greeting_from(2, &[], key), forged_messages(token)].concat());
    wait_until("a member's session", || receiver.each("sessions", "id").len() == sessions.len() + 1);
    sender.connect(handle, 20).await_messages(20);
    recv.await_messages(20);
    streams.into_iter().for_each(|stream| stream.finish());
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn hundreds_of_silent_links_cost_little_and_delay_no_peer() {
    const LINKS: usize = 600;
    let cluster = Cluster::new();
    // No deadline comes to the rank's aid.
    let [sender, receiver] = cluster.pair(&[("NCCL_KEEL_LINK_DEADLINE_MSEC", "600000")]);
    let handle: Vec<u8> = receiver.ask(Order::Address);
    receiver.snapshot();
    let before = receiver.usage();

    let silent: Vec<_> = (0..LINKS).map(|_| send_raw(&handle, b"")).collect();
    wait_for_dropped(&receiver, LINKS - DEFAULT_MAX_PENDING);
    let during = receiver.usage();
    assert!(during.fds <= before.fds + DEFAULT_MAX_PENDING + 1, "{before:?} became {during:?}");
    assert!(during.resident_kib < before.resident_kib + 8192, "{before:?} became {during:?}");
    assert_eq!(during.threads, before.threads);
    sender.deliver(&receiver, 100);

    drop(silent);
    wait_for_dropped(&receiver, LINKS);
    assert!(receiver.log().len() < 40, "the log is flooded");
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn losing_many_idle_peers_costs_few_sockets_and_not_for_long() {
    const PEERS: u128 = 50;
    const ADDRESSES: usize = 16;
    const MAX_DIALS: usize = 256 + ADDRESSES;
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    let handle: Vec<u8> = receiver.ask(Order::Address);
    let sockets = || receiver.usage().sockets;
    let before = sockets();
    let holes = [(); ADDRESSES].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    holes.iter().for_each(|hole| filter(SockRef::from(hole), true));
    let addresses = holes.each_ref().map(|hole| hole.local_addr().unwrap());

    for peer in 0..PEERS {
        send_raw(&handle, &greeting_from(peer, &addresses, key_in(&handle))).read_exact(&mut [0]).unwrap();
    }
    let mut most = 0;
    wait_until("the dials to end", || {
        let now = sockets() - before;
        most = most.max(now);
        now == 0
    });
    assert!(most <= MAX_DIALS + PEERS as usize, "{most} sockets");
    sender.deliver(&receiver, 20);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_peer_that_was_forgotten_fails_its_old_connections_and_makes_new_ones() {
    /// More than the retired peers that a rank keeps.
    const LATER_PEERS: u128 = 300;
    let cluster = Cluster::new();
    let ranks @ [rank, forgotten] = &cluster.pair(&[]);
    let relay = Relay::between([rank, forgotten]);
    let old = [relay.connect_to(rank, forgotten, 1), relay.connect_to(forgotten, rank, 1)];
    old.iter().for_each(|stream| stream.await_messages(1));
    let all_are_retired = || rank.each("peers", "name").is_empty();
    forgotten.signal(Signal::SIGSTOP);
    relay.set_firewall(true);
    wait_until("the link to break", || rank.each("peers", "standing") != ["responsive"]);
    rank.order(Order::CloseAll);
    wait_until("the stopped peer to be retired", all_are_retired);

    // Each of these is owed a message too, and its address refuses.
    let handle: Vec<u8> = rank.ask(Order::Address);
    let closed_port = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    closed_port.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let addresses = [closed_port.local_addr().unwrap().as_socket().unwrap()];
    for key in 0..LATER_PEERS {
        let bytes = [greeting_from(key, &addresses, key_in(&handle)), forged_messages(0)].concat();
        let link = send_raw(&handle, &bytes);
        link.shutdown(Shutdown::Write).unwrap();
        read_until_dropped(link);
    }
    wait_until("the later peers to be retired", all_are_retired);
    // The rank forgets at its next tick.
    std::thread::sleep(Duration::from_millis(300));

    relay.set_firewall(false);
    forgotten.signal(Signal::SIGCONT);
    relay.connect_to(forgotten, rank, 20).await_messages(20);
    relay.connect_to(rank, forgotten, 20).await_messages(20);
    for (flow, direction) in [(old[0].recv, "from"), (old[1].send, "to")] {
        flow.set_limit(2);
        assert_eq!(flow.await_error(), Code::REMOTE_ERROR);
        forgotten.warning(&[&format!("{direction} {}:", rank.name()), "forgotten it"]);
    }
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_damaged_handle_fails_its_connect_and_spares_the_listener() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    let (recv, handle) = receiver.listen(20);
    for (at, code, cause) in [
        (VERSION, Code::INVALID_USAGE, "protocol version 0 and this one 2"),
        (PROCESS_KEY, Code::REMOTE_ERROR, "the handle's token is wrong"),
        (LISTENER_TOKEN, Code::REMOTE_ERROR, "no listener with the handle's token"),
    ] {
        let mut damaged = handle.clone();
        damaged[at] ^= 2;
        assert_eq!(sender.connect(damaged, 20).await_error(), code);
        sender.warning(&[cause]);
    }
    sender.connect(handle, 20).await_messages(20);
    recv.await_messages(20);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_handle_of_nvidias_transport_is_named_and_never_dialled() {
    let cluster = Cluster::new();
    let rank = cluster.rank(Side::A, &[]);
    let fallen_back = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    fallen_back.set_nonblocking(true).unwrap();
    // A `sockaddr_in` in a union of 28 bytes, NCCL's socket magic at 32, and zeros.
    let mut handle = vec![0; 128];
    handle[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    handle[2..4].copy_from_slice(&fallen_back.local_addr().unwrap().port().to_be_bytes());
    handle[4..8].copy_from_slice(&Ipv4Addr::LOCALHOST.octets());
    handle[32..40].copy_from_slice(&0x564a_b9f2_fc4b_9d6c_u64.to_ne_bytes());

    assert_eq!(rank.connect(handle, 0).await_error(), Code::INTERNAL_ERROR);
    rank.warning(&["NCCL's own transport", "fell back", "NCCL_NET=keel"]);
    assert_eq!(fallen_back.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    rank.shut_down();
}
