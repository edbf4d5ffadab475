//! Both ends, their callers, and the loop that picks who moves next.

mod recovery;

use std::time::{Duration, Instant};

use self::recovery::Control;
use super::buffers::Buffers;
use super::fabric::Fabric;
use super::rng::Rng;
use super::scenario::{EpochParams, Fault, Workload};
use crate::handle::Handle;
use crate::transfer::MAX_GROUP;
use crate::transfer::Role;
use crate::transfer::imm_data::Arrival;
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::Sender;

/// Turns in a row in which nothing happens, before a run counts as hung.
const HUNG_AFTER: usize = 20_000;
const MAX_STEPS: usize = 1_000_000;

/// What happened in a run, so that tests can tell that their faults struck where it matters.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunStats {
    pub steps: usize,
    pub faults: usize,
    pub sends_settled: usize,
    pub receives_settled: usize,
    pub replays: usize,
    pub late_writes: usize,
    /// Groups that arrived with one immediate.
    pub group_runs: usize,
}

struct OpenSend {
    handle: Handle,
    message: usize,
    slot: usize,
}

struct OpenReceive {
    handle: Handle,
    group: usize,
    slots: [usize; MAX_GROUP],
}

pub struct World<'a> {
    workload: &'a Workload,
    /// Epochs take these in turn.
    pub params: &'a [EpochParams],
    pub rng: Rng,
    pub fabric: Fabric,
    pub control: Control,
    pub sender: Sender,
    pub sources: Buffers,
    pub receiver: Receiver,
    pub targets: Buffers,
    pub stats: RunStats,
    /// Passes only while a send is declined.
    now: Instant,
    unsent: Vec<usize>,
    sends: Vec<OpenSend>,
    groups_posted: usize,
    receives: Vec<OpenReceive>,
}

/// Returns whether anything happened.
type Actor = fn(&mut World) -> bool;

const ACTORS: [Actor; 9] = [
    |world| world.post_receives(),
    |world| world.test_receives(),
    |world| world.post_sends(),
    |world| world.test_sends(),
    |world| world.fabric.link.fetch(&mut world.rng, &world.sources),
    |world| world.land(),
    |world| world.fabric.land_credits(&mut world.rng),
    |world| world.deliver_control(),
    |world| world.serve(),
];

/// Each fault comes with the steps between it and the one before. Panics if a rule is broken.
pub fn run(workload: &Workload, params: &[EpochParams], seed: u64, faults: &[(usize, Fault)]) -> RunStats {
    let mut world = World::new(workload, params, seed);
    // Some actors are much slower than others, so that queues build up in front of them.
    let turns: Vec<Actor> =
        ACTORS.iter().flat_map(|&actor| std::iter::repeat_n(actor, 1 << world.rng.below(4))).collect();
    let (mut last_fault, mut idle) = (0, 0);
    while !world.is_finished() {
        if let Some(&(gap, fault)) = faults.get(world.stats.faults)
            && world.stats.steps == last_fault + gap
        {
            world.strike(fault);
            (last_fault, world.stats.faults) = (world.stats.steps, world.stats.faults + 1);
        } else if turns[world.rng.below(turns.len())](&mut world) {
            (world.stats.steps, idle) = (world.stats.steps + 1, 0);
        } else {
            idle += 1;
        }
        assert!(idle < HUNG_AFTER && world.stats.steps < MAX_STEPS, "the run never ends: {:?}", world.stats);
    }
    world.check_that_nothing_is_left();
    world.stats
}

impl<'a> World<'a> {
    fn new(workload: &'a Workload, params: &'a [EpochParams], seed: u64) -> Self {
        Self {
            workload,
            params,
            rng: Rng(seed),
            fabric: Fabric::new(params[0]),
            control: Control::new(),
            sender: Sender::new(0),
            sources: Buffers::new(),
            receiver: Receiver::new(0),
            targets: Buffers::new(),
            stats: RunStats::default(),
            now: Instant::now(),
            unsent: (0..workload.messages.len()).collect(),
            sends: Vec::new(),
            groups_posted: 0,
            receives: Vec::new(),
        }
    }

    fn is_finished(&self) -> bool {
        self.unsent.is_empty() && self.sends.is_empty() && self.receives.is_empty()
    }

    fn check_that_nothing_is_left(&mut self) {
        assert!(!self.fabric.link.fetch(&mut self.rng, &self.sources), "a write outlived its send");
        assert!(!self.land(), "a write outlived its receive");
        assert_eq!(self.receiver.arrived(), self.workload.messages.len() as u64);
        assert_eq!((self.sender.open_requests(), self.sender.undelivered()), (0, 0));
        assert_eq!((self.receiver.open_requests(), self.receiver.is_waiting()), (0, false));
    }

    fn land(&mut self) -> bool {
        let landed = self.fabric.link.land(&mut self.rng, &mut self.targets, self.workload);
        self.stats.late_writes += usize::from(landed && !self.fabric.link.sender_is_open);
        landed
    }

    fn post_receives(&mut self) -> bool {
        let room = self.workload.depth - self.receives.len();
        let count = self.rng.some_of(room.min(self.workload.groups.len() - self.groups_posted));
        (0..count).for_each(|_| self.post_receive());
        count > 0
    }

    fn post_receive(&mut self) {
        let (group, mut slots) = (self.groups_posted, [0; MAX_GROUP]);
        let numbers = &self.workload.groups[group];
        let mut targets = Vec::new();
        for (number, slot) in numbers.clone().zip(&mut slots) {
            let message = self.workload.messages[number];
            let buffer;
            (*slot, buffer) = self.targets.open(number, message.capacity);
            self.targets.clear(*slot, message.capacity);
            targets.push((buffer, message.tag));
        }
        let (regions, target) = (&self.targets.regions, |position: usize| Ok(targets[position]));
        let mut qps = self.control.is_running(Role::Receiver).then_some(&mut self.fabric);
        let with_region = |position: usize| {
            let (buffer, tag) = targets[position];
            Some(((buffer, regions.of(&buffer)), tag))
        };
        let prepared = qps.as_mut().and_then(|qps| {
            if targets.len() > 1 {
                self.receiver.make_room(*qps, targets.len());
            }
            self.receiver.try_receive::<false>(*qps, targets.len(), with_region)
        });
        let handle = prepared.unwrap_or_else(|| {
            self.receiver.receive(qps, regions, (targets.len(), Default::default()), target).unwrap()
        });
        self.receives.push(OpenReceive { handle, group, slots });
        self.groups_posted += 1;
    }

    pub fn take_immediates(&mut self) -> bool {
        self.fabric.link.poll_immediates(&mut self.rng, |imm| {
            self.stats.group_runs += usize::from(matches!(imm.arrival(), Arrival::Run { .. }));
            self.receiver.on_imm(imm).unwrap()
        })
    }

    fn test_receives(&mut self) -> bool {
        let (open, mut moved) = (self.receives.len(), false);
        if self.control.is_running(Role::Receiver) {
            moved = self.take_immediates();
            self.receiver.advance_if_due(&mut self.fabric, &self.targets.regions);
        }
        for position in (0..self.receives.len()).rev() {
            let mut sizes = Vec::new();
            if self.receiver.finish(self.receives[position].handle, |_, size| sizes.push(size)) {
                self.check_receive(position, &sizes);
            }
        }
        moved || self.receives.len() < open
    }

    fn check_receive(&mut self, position: usize, sizes: &[u32]) {
        let OpenReceive { group, slots, .. } = self.receives.remove(position);
        let numbers = self.workload.groups[group].clone();
        assert_eq!(sizes.len(), numbers.len());
        for ((&size, number), slot) in sizes.iter().zip(numbers).zip(slots) {
            assert_eq!(size, self.workload.messages[number].size(), "the size of message {number}");
            let (filled, rest) = self.targets.close(slot).split_at(size as usize);
            assert!(self.workload.payloads[number].starts_with(filled), "message {number} has wrong bytes");
            assert!(rest.iter().all(|&byte| byte == 0), "bytes were written after message {number}");
        }
    }

    fn post_sends(&mut self) -> bool {
        let tries = if self.control.is_running(Role::Sender) { 1 << self.rng.below(5) } else { 0 };
        (0..tries).filter(|_| self.post_send()).count() > 0
    }

    /// Each tag has a sender of its own, which may be ahead of the others.
    fn post_send(&mut self) -> bool {
        let Workload { messages, groups, .. } = self.workload;
        let Some(&oldest) = self.unsent.first() else { return false };
        let tag = messages[self.unsent[self.rng.below(self.unsent.len().min(MAX_GROUP + 2))]].tag;
        let at = self.unsent.iter().position(|&number| messages[number].tag == tag).unwrap();
        let message = self.unsent[at];
        if self.sender.is_still_starved(&self.fabric) {
            return false;
        }
        let (slot, buffer) = self.sources.open(message, messages[message].len);
        let (checked, mut sent) = ((buffer, self.sources.regions.of(&buffer)), buffer.len);
        let (regions, route) = (&self.sources.regions, self.sender.route(buffer.len as usize));
        let Some(handle) =
            self.sender.try_send(route, &mut self.fabric, regions, || Some(checked), tag).unwrap_or_else(
                || self.sender.send(&mut self.fabric, regions, checked, tag, |_, cut| sent = cut),
            )
        else {
            self.sources.close(slot);
            self.now += Duration::from_micros(50);
            self.sender.fetch_credits_if_due(&mut self.fabric, Duration::ZERO, || self.now);
            return false;
        };
        assert_eq!(sent, messages[message].size(), "the size of send {message}");
        assert!(
            groups[groups.partition_point(|group| group.end <= oldest)].contains(&message),
            "send {message} overtook the receive of {oldest}"
        );
        self.unsent.remove(at);
        self.sends.push(OpenSend { handle, message, slot });
        true
    }

    pub fn take_acknowledgements(&mut self) -> bool {
        let has_several_rails = self.fabric.link.params.layout.rails > 1;
        self.sender.begin_poll();
        self.fabric.link.poll_acknowledgements(&mut self.rng, |rail, cookie| {
            if has_several_rails {
                self.sender.on_acknowledged_by(rail, cookie);
            } else {
                self.sender.on_acknowledged(cookie);
            }
        })
    }

    fn test_sends(&mut self) -> bool {
        let mut moved = false;
        if self.control.is_running(Role::Sender) {
            moved = self.take_acknowledgements();
            self.sender.advance(&mut self.fabric, &self.sources.regions);
        }
        let open = self.sends.len();
        self.sends.retain(|&OpenSend { handle, message, slot }| {
            let Some(size) = self.sender.finish(handle) else { return true };
            let send = self.sender.finished(handle);
            assert_eq!((send.sequence, size), (message as u64, self.workload.messages[message].size()));
            self.sources.close(slot);
            false
        });
        moved || self.sends.len() < open
    }
}
