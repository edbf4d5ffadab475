//! Whole control planes on loopback, each with a clock that the test moves.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use socket2::{SockFilter, SockRef};

use super::ProcessKey;
use super::message::{Identity, Message, SessionMsg};
use super::peer::Peer;
use super::plane::{ControlEvent, ControlPlane};
use crate::config::Config;
use crate::path::inventory::{Inventory, NicState};
use crate::transfer::Role;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, PartialEq)]
enum Received {
    /// With this revision.
    Inventory(u32),
    Ping,
    /// For the session with this number.
    Session(u64),
}

/// A process is stopped whenever the test does not turn it.
struct Process {
    poll: Poll,
    plane: ControlPlane,
    clock_ahead: Duration,
    received: Vec<Received>,
}

impl Process {
    fn new() -> Self {
        let (poll, addresses) = (Poll::new().unwrap(), vec![(Ipv4Addr::LOCALHOST, 0).into()]);
        let config = Arc::new(Config::default());
        let plane = ControlPlane::open(poll.registry(), &config, addresses, inventory(0)).unwrap();
        Self { poll, plane, clock_ahead: Duration::ZERO, received: Vec::new() }
    }

    fn now(&self) -> Instant {
        Instant::now() + self.clock_ahead
    }

    fn identity(&self) -> Identity {
        self.plane.peers.me.clone()
    }

    fn peer(&self, identity: &Identity) -> Arc<Peer> {
        self.plane.peers.meet(identity).unwrap()
    }

    fn turn(&mut self) {
        let (mut events, now) = (Events::with_capacity(64), self.now());
        self.poll.poll(&mut events, Some(Duration::from_millis(1))).unwrap();
        events.iter().for_each(|event| self.plane.on_ready(event.token(), now));
        self.plane.tick(now);
        for (_, event) in self.plane.advance(now) {
            let ControlEvent::Message(message) = event else { continue };
            self.received.push(match message {
                Message::Inventory(inventory) => Received::Inventory(inventory.nics[0].revision),
                Message::Ping => Received::Ping,
                Message::Session { id, .. } => Received::Session(id),
            });
        }
    }

    fn pass(&mut self, time: Duration) {
        self.turn();
        self.clock_ahead += time;
        self.turn();
    }
}

fn run_until(mut pair: [&mut Process; 2], is_done: impl Fn([&Process; 2]) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !is_done(pair.each_ref().map(|process| &**process)) {
        assert!(Instant::now() < deadline, "received {:?}", pair.map(|process| &process.received));
        pair.iter_mut().for_each(|process| process.turn());
    }
}

fn inventory(revision: u32) -> Inventory {
    let (name, address) = ("nic".to_owned(), Err("it is down".to_owned()));
    Inventory {
        host: "host".to_owned(),
        nics: vec![NicState { name, address, revision, bond_members: 1, distances: vec![0] }],
    }
}

fn message(id: u64, to: Role) -> Message {
    Message::Session { id, to, message: SessionMsg::Accept }
}

#[test]
fn a_peer_without_a_link_is_owed_only_the_latest_inventory_and_one_ping() {
    let (mut near, mut far) = (Process::new(), Process::new());
    let peer = near.peer(&far.identity());
    for revision in 1..=100 {
        near.plane.peers.publish(&inventory(revision));
        peer.ping();
    }
    peer.send(message(1, Role::Receiver));
    run_until([&mut near, &mut far], |[_, far]| far.received.contains(&Received::Session(1)));
    assert_eq!(far.received, [Received::Inventory(100), Received::Ping, Received::Session(1)]);

    // On a link that stands, a change still goes ahead of the next message.
    near.plane.peers.publish(&inventory(101));
    peer.send(message(2, Role::Receiver));
    run_until([&mut near, &mut far], |[_, far]| far.received.contains(&Received::Session(2)));
    assert!(far.received.ends_with(&[Received::Inventory(101), Received::Session(2)]));
}

/// The listener of a host that is gone: it drops every packet.
fn black_hole() -> TcpListener {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(&listener).attach_filter(&[drop_all]).unwrap();
    listener
}

fn identity_at(listener: &TcpListener, key: u128) -> Identity {
    let addresses = vec![listener.local_addr().unwrap()];
    Identity { key: ProcessKey(key), host: "gone".to_owned(), pid: 1, addresses, rank: None }
}

#[test]
fn a_vanished_peer_is_dialled_only_while_a_session_needs_it() {
    let (mut near, hole) = (Process::new(), black_hole());
    let [idle, owed, held] = [1, 2, 3].map(|key| near.peer(&identity_at(&hole, key)));
    owed.send(message(1, Role::Receiver));
    drop((idle, owed));
    let active = |near: &Process| [1, 2, 3].map(|key| near.plane.peers.get(ProcessKey(key)).is_some());
    near.pass(Duration::from_secs(3));
    assert_eq!(active(&near), [false, true, true]);
    near.pass(HOUR);
    assert_eq!(active(&near), [false, false, true]);
    drop(held);
    near.turn();
    near.plane.peers.publish(&inventory(1));
    near.turn();
    assert_eq!(active(&near), [false; 3]);
    assert!(!near.plane.is_busy(), "a change of a NIC began new dials");
}

#[test]
fn a_stopped_peer_is_kept_until_it_has_heard_how_its_session_ended() {
    let (mut near, mut far) = (Process::new(), Process::new());
    near.peer(&far.identity()).send(message(1, Role::Receiver));
    near.turn();
    (0..3).for_each(|_| near.pass(HOUR));
    run_until([&mut near, &mut far], |[_, far]| far.received.contains(&Received::Session(1)));
}
