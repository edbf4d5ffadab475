//! Whoever wants to hear of single requests: a step journal, a trace, NCCL's profiler, and the sampling of latency.
//!
//! The data path pays one branch for them after a post and one after a completion. They never change what is sent.

use std::time::Instant;

use super::request::ProfiledQp;
use super::stats::CommStats;
use crate::handle::{Handle, Kind};
use crate::observe::request_log::{MAX_OPEN_REQUESTS, RequestLog};
use crate::transfer::receiver::Receive;
use crate::transfer::sender::Send;
use crate::transfer::{MAX_GROUP, MAX_REQUESTS};

/// Requests between two samples. The period, 251, is prime, so that no pattern of NCCL's falls in step with it.
const MAX_SAMPLE_STRIDE: u32 = 250;
/// The samples for which NCCL's profiler may record nothing, before it is offered only samples again.
const PROFILER_INTEREST: u8 = 5;
const _: () = assert!(MAX_REQUESTS <= MAX_OPEN_REQUESTS);

/// What every message touches comes last, next to the comm's regions.
#[derive(Default)]
#[repr(C)]
pub struct RequestObservers {
    /// What NCCL's profiler is told a request runs on.
    pub profiled_qp: ProfiledQp,
    /// The profiler's open events, by request index and position; 0 for none. Empty until it has recorded one.
    events: Vec<[usize; MAX_GROUP]>,
    profiler_interest: u8,
    pub step_log: Option<Box<RequestLog>>,
    pub trace_log: Option<Box<RequestLog>>,
    /// The sampled send whose latency is being measured, or null, and when it was posted.
    timed: Handle,
    timed_since: Option<Instant>,
    sample_stride: u32,
    /// Posts after the unobserved ones, before the next sample.
    until_sample: u32,
    /// Posts that nobody wants to hear of, before the next that somebody does.
    unobserved: u32,
    /// Somebody may want to hear of the next completion.
    watch_completions: bool,
}

impl RequestObservers {
    pub fn new(keeps_step_log: bool) -> Self {
        Self { step_log: keeps_step_log.then(Box::default), ..Self::default() }
    }

    /// Counts a post, and returns whether [`Self::posted`] must follow.
    #[inline(always)]
    pub fn watch_post(&mut self) -> bool {
        let is_watched;
        (self.unobserved, is_watched) = self.unobserved.overflowing_sub(1);
        is_watched
    }

    /// Returns whether NCCL's profiler is to be offered the request.
    #[inline(always)]
    pub fn posted(&mut self, request: Handle) -> bool {
        self.unobserved = 0;
        self.for_each_log(
            #[inline(always)]
            |log| log.posted(request.index()),
        );
        let Some(fewer) = self.until_sample.checked_sub(1) else {
            self.sample(request);
            return true;
        };
        self.until_sample = fewer;
        self.profiler_interest > 0
    }

    /// Samples are dense at first, so that a quiet comm has some too.
    #[cold]
    #[inline(never)]
    fn sample(&mut self, request: Handle) {
        self.sample_stride = (2 * self.sample_stride + 1).min(MAX_SAMPLE_STRIDE);
        self.profiler_interest = self.profiler_interest.saturating_sub(1);
        let watches_all = self.has_logs() || self.profiler_interest > 0;
        (self.unobserved, self.until_sample) =
            if watches_all { (0, self.sample_stride) } else { (self.sample_stride, 0) };
        if request.is(Kind::Send) && self.timed.is_null() {
            (self.timed, self.timed_since) = (request, Some(Instant::now()));
        }
        self.review();
    }

    /// Whether [`Self::send_done`] or [`Self::receive_done`] must follow a completion.
    #[inline(always)]
    pub fn watch_completions(&self) -> bool {
        self.watch_completions
    }

    #[inline(always)]
    pub fn send_done<'a>(&mut self, stats: &mut CommStats, request: Handle, send: impl Fn() -> &'a Send) {
        if request == self.timed {
            self.end_timing(stats);
        }
        self.for_each_log(
            #[inline(always)]
            |log| log.done(request.index(), send().sequence, send().buffer.len, send().tag),
        );
    }

    #[cold]
    #[inline(never)]
    fn end_timing(&mut self, stats: &mut CommStats) {
        if let Some(since) = self.timed_since.take() {
            stats.record_latency(since.elapsed());
        }
        self.timed = Handle::NULL;
        self.review();
    }

    /// Takes the message at one position of a receive.
    #[inline(always)]
    pub fn receive_done<'a>(&mut self, request: Handle, position: usize, receive: impl Fn() -> &'a Receive) {
        self.for_each_log(
            #[inline(always)]
            |log| {
                let (first, target) = (receive().first_sequence, receive().target(position));
                log.done(request.index(), first + position as u64, target.size, target.tag);
            },
        );
    }

    fn review(&mut self) {
        let is_profiled =
            self.profiler_interest > 0 || self.events.as_flattened().iter().any(|&event| event != 0);
        self.watch_completions = is_profiled || self.has_logs() || !self.timed.is_null();
    }

    /// Returns the log that it had.
    pub fn set_trace_log(&mut self, log: Option<Box<RequestLog>>) -> Option<Box<RequestLog>> {
        self.watch_everything();
        std::mem::replace(&mut self.trace_log, log)
    }

    /// Keeps the event that the profiler has started for a buffer of an open request.
    #[inline(always)]
    pub fn keep_event(&mut self, request: Handle, position: usize, event: usize) {
        match self.events.get_mut(request.index()) {
            Some(events) if self.profiler_interest == PROFILER_INTEREST => {
                events[position % MAX_GROUP] = event
            }
            _ => self.renew_interest(request, position, event),
        }
    }

    #[cold]
    #[inline(never)]
    fn renew_interest(&mut self, request: Handle, position: usize, event: usize) {
        self.events.reserve_exact(MAX_REQUESTS.saturating_sub(self.events.len()));
        self.events.resize(self.events.len().max(request.index() + 1), [0; MAX_GROUP]);
        self.events[request.index()][position] = event;
        self.profiler_interest = PROFILER_INTEREST;
        self.watch_everything();
    }

    /// Gives it up, once the request is done. It is 0 if there is none.
    #[inline(always)]
    pub fn take_event(&mut self, request: Handle, position: usize) -> usize {
        self.events
            .get_mut(request.index())
            .map_or(0, |events| std::mem::take(&mut events[position % MAX_GROUP]))
    }

    /// It lasts until a sample finds that nobody is left.
    #[inline(always)]
    fn watch_everything(&mut self) {
        self.until_sample += std::mem::take(&mut self.unobserved);
        self.watch_completions = true;
    }

    fn has_logs(&self) -> bool {
        self.step_log.is_some() || self.trace_log.is_some()
    }

    #[inline(always)]
    fn for_each_log(&mut self, action: impl Fn(&mut RequestLog)) {
        if let Some(log) = &mut self.step_log {
            action(log);
        }
        if let Some(log) = &mut self.trace_log {
            action(log);
        }
    }
}
