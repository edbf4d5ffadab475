//! Events as lines of JSON, in one bounded ring for each class, so that a flood of one class evicts no other.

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

/// The latest events, with a ring for each [`Class`].
#[derive(Clone)]
pub struct EventRing([ClassRing; 4]);

impl Default for EventRing {
    fn default() -> Self {
        Self([
            ClassRing::new(4096, 2 << 20),
            ClassRing::new(4096, 1 << 20),
            ClassRing::new(4096, 1 << 20),
            ClassRing::new(65536, 8 << 20),
        ])
    }
}

impl EventRing {
    /// Adds a line, and returns how many were evicted that came after the one numbered `seen`.
    pub fn push(&mut self, class: Class, line: Line, seen: u64) -> u64 {
        let ring = &mut self.0[class as usize];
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

    pub fn newest(&self, class: Class, count: usize) -> Vec<Line> {
        let lines = &self.0[class as usize].lines;
        lines.range(lines.len().saturating_sub(count)..).cloned().collect()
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
