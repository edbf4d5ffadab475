//! Events as lines of JSON, in one bounded ring for each class, so that a flood of one class evicts no other.
//! Causes have rings of their own, so that their effects do not evict them.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use super::event::{Class, Event};

#[derive(Clone)]
pub struct Line {
    /// Its number, from 1, in the order of recording.
    pub sequence: u64,
    pub time_ns: u64,
    pub json: Arc<str>,
}

impl Line {
    pub fn of(event: &Event, sequence: u64) -> Self {
        Self {
            sequence,
            time_ns: event.time_ns,
            json: serde_json::to_string(event).unwrap_or_default().into(),
        }
    }
}

#[derive(Clone)]
struct ClassRing {
    lines: VecDeque<Line>,
    bytes: usize,
    max_lines: usize,
    max_bytes: usize,
}

impl ClassRing {
    const fn new(max_lines: usize, max_bytes: usize) -> Self {
        Self { lines: VecDeque::new(), bytes: 0, max_lines, max_bytes }
    }
}

/// Whether an event begins something, as a NIC's loss does, or may come by the thousand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    Cause,
    Ordinary,
}

/// The latest events, with a ring for each [`Class`], and then one each for the causes among faults and the rest.
#[derive(Clone)]
pub struct EventRing([ClassRing; 6]);

fn position(class: Class, retention: Retention) -> usize {
    match (retention, class) {
        (Retention::Ordinary, _) => class as usize,
        (Retention::Cause, Class::Fault) => 4,
        (Retention::Cause, _) => 5,
    }
}

impl Default for EventRing {
    fn default() -> Self {
        Self([
            ClassRing::new(4096, 2 << 20),
            ClassRing::new(4096, 1 << 20),
            ClassRing::new(4096, 1 << 20),
            ClassRing::new(65536, 8 << 20),
            ClassRing::new(1024, 512 << 10),
            ClassRing::new(1024, 256 << 10),
        ])
    }
}

impl EventRing {
    /// Adds a line, and returns how many were evicted that came after the one numbered `seen`.
    pub fn push(&mut self, class: Class, retention: Retention, line: Line, seen: u64) -> u64 {
        let ring = &mut self.0[position(class, retention)];
        let mut lost = 0;
        while ring.lines.len() >= ring.max_lines || ring.bytes + line.json.len() > ring.max_bytes {
            let Some(oldest) = ring.lines.pop_front() else { return lost + 1 };
            ring.bytes -= oldest.json.len();
            lost += u64::from(oldest.sequence > seen);
        }
        ring.bytes += line.json.len();
        ring.lines.push_back(line);
        lost
    }

    /// The newest `count` of a class, in order. The newest causes get a quarter of the places, however old they are.
    pub fn newest(&self, class: Class, count: usize) -> Vec<Line> {
        let newest = |retention| self.0[position(class, retention)].lines.iter().rev().take(count);
        let mut rest: Vec<_> =
            newest(Retention::Cause).skip(count / 4).chain(newest(Retention::Ordinary)).collect();
        rest.sort_by_key(|line| Reverse(line.sequence));
        let mut lines: Vec<_> =
            newest(Retention::Cause).take(count / 4).chain(rest).take(count).cloned().collect();
        lines.sort_by_key(|line| line.sequence);
        lines
    }

    /// The lines after the one numbered `seen`, in the order of recording.
    pub fn after(&self, seen: u64) -> Vec<Line> {
        self.oldest_after(seen, usize::MAX)
    }

    /// The same, but complete only for the first `bytes`, so that a small drain does little work.
    pub fn oldest_after(&self, seen: u64, bytes: usize) -> Vec<Line> {
        let mut lines = Vec::new();
        for ClassRing { lines: all, .. } in &self.0 {
            let mut taken = 0;
            for line in all.range(all.partition_point(|line| line.sequence <= seen)..) {
                lines.push(line.clone());
                taken += line.json.len();
                if taken > bytes {
                    break;
                }
            }
        }
        lines.sort_by_key(|line| line.sequence);
        lines
    }
}
