//! Whole control planes on loopback, each with a clock that the test moves.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use socket2::{SockFilter, SockRef};

use super::ProcessKey;
use super::message::{Identity, Message, SessionMsg};
use super::peer::Peer;
use super::plane::{ControlEvent, ControlPlane};
use crate::config::Config;
use crate::error::{Cause, error};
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
    forgotten: usize,
}

impl Process {
    fn new() -> Self {
        let (poll, addresses) = (Poll::new().unwrap(), vec![(Ipv4Addr::LOCALHOST, 0).into()]);
        let config = Arc::new(Config::default());
        let plane =
            ControlPlane::open(poll.registry(), &config, addresses, Vec::new(), inventory(0)).unwrap();
        Self { poll, plane, clock_ahead: Duration::ZERO, received: Vec::new(), forgotten: 0 }
    }

    fn now(&self) -> Instant {
        Instant::now() + self.clock_ahead
    }

    fn identity(&self) -> Identity {
        self.plane.peers.me.clone()
    }

    fn peer(&self, identity: &Identity) -> Arc<Peer> {
        self.plane.peers.get_or_add(identity).unwrap()
    }

    fn turn(&mut self) {
        let (mut events, now) = (Events::with_capacity(64), self.now());
        self.poll.poll(&mut events, Some(Duration::from_millis(1))).unwrap();
        events.iter().for_each(|event| self.plane.on_ready(event.token(), now));
        self.plane.tick(now);
        for (_, event) in self.plane.advance(now) {
            self.forgotten += usize::from(matches!(event, ControlEvent::Forgotten));
            let ControlEvent::Message(message) = event else { continue };
            self.received.push(match message {
                Message::Inventory(inventory) => Received::Inventory(inventory.nics[0].revision),
                Message::Ping | Message::LongWait => Received::Ping,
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
        nics: vec![NicState {
            name,
            address,
            revision,
            other_addresses: Default::default(),
            arp_flux: None,
            mark: None,
            bond_members: 1,
            speed: 0,
            pci_order: 0,
            distances: vec![0],
        }],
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

#[test]
fn dead_and_vanished_peers_are_forgotten_unless_a_session_holds_them() {
    let (mut near, mut far, hole) = (Process::new(), Process::new(), black_hole());
    let dead = near.peer(&far.identity());
    run_until([&mut near, &mut far], |_| dead.has_had_link());
    drop(far);
    near.plane.retire(&dead, Some(error!(PeerDied, "it has died")), near.now());
    let vanished = Arc::downgrade(&near.peer(&identity_at(&hole, 1)));
    (0..2).for_each(|_| near.pass(HOUR));
    assert_eq!((vanished.strong_count(), Arc::strong_count(&dead)), (0, 2));
    let dead = Arc::downgrade(&{ dead });
    near.turn();
    assert_eq!((dead.strong_count(), near.forgotten), (0, 2));
}

#[test]
fn few_retired_peers_are_kept_and_those_that_are_owed_a_message_longest() {
    let (mut near, hole) = (Process::new(), black_hole());
    let retire = |key| {
        let peer = near.peer(&identity_at(&hole, key));
        if key == 0 {
            peer.send(message(1, Role::Receiver));
        }
        near.plane.retire(&peer, Some(error!(PeerDied, "it has died")), near.now());
        Arc::downgrade(&peer)
    };
    let peers: Vec<Weak<Peer>> = (0..1000).map(retire).collect();
    near.pass(Duration::ZERO);
    let kept: Vec<_> = (0..1000).filter(|&key| peers[key].strong_count() > 0).collect();
    assert_eq!(kept, [0].into_iter().chain(745..1000).collect::<Vec<_>>());
}

/// `near` has a session each way with `far`, both numbered 1, and has then forgotten it. `far` has noticed nothing.
fn forget_a_living_peer(near: &mut Process, far: &mut Process) -> Arc<Peer> {
    let (at_near, at_far) = (near.peer(&far.identity()), far.peer(&near.identity()));
    at_near.send(message(1, Role::Receiver));
    at_far.send(message(1, Role::Receiver));
    run_until([near, far], |_| [&at_near, &at_far].iter().all(|peer| !peer.has_unacked_session_messages()));
    near.plane.retire(&at_near, None, near.now());
    let forgotten = Arc::downgrade(&{ at_near });
    near.pass(HOUR);
    assert_eq!(forgotten.strong_count(), 0);
    (near.received, far.received) = Default::default();
    at_far
}

#[test]
fn a_forgotten_peer_connects_again_either_way_and_only_its_old_sessions_fail() {
    for near_dials in [true, false] {
        let (mut near, mut far) = (Process::new(), Process::new());
        let at_far = forget_a_living_peer(&mut near, &mut far);
        // These go into the dead link first.
        (2..5).for_each(|id| at_far.send(message(id, Role::Receiver)));
        if !near_dials {
            run_until([&mut near, &mut far], |[near, _]| near.received.contains(&Received::Session(4)));
        }
        let at_near = near.peer(&far.identity());
        (2..5).for_each(|id| at_near.send(message(id, Role::Receiver)));
        (0..3).for_each(|_| near.turn());
        run_until([&mut near, &mut far], |_| {
            [&at_near, &at_far].iter().all(|peer| !peer.has_unacked_session_messages())
        });
        for process in [&mut near, &mut far] {
            assert_eq!(process.received[0], Received::Inventory(0));
            process.received.retain(|received| matches!(received, Received::Session(_)));
            assert_eq!(process.received, [2, 3, 4].map(Received::Session));
        }
        for role in [Role::Sender, Role::Receiver] {
            let cause = |peer: &Peer, number| peer.failure(role, number).map(|error| error.cause());
            assert_eq!([1, 2, 5].map(|number| cause(&at_far, number)), [Some(Cause::PeerFailed), None, None]);
            assert_eq!(cause(&at_near, 2), None);
        }
    }
}
