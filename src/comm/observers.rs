//! Whoever wants to hear of single requests: a step journal, a trace, NCCL's profiler, and the sampling of latency.
//!
//! The data path pays one branch for them after a post and one after a completion. They never change what is sent.

use std::time::Instant;

use super::stats::CommStats;
use crate::handle::{Handle, Kind};
use crate::observe::request_log::{MAX_OPEN_REQUESTS, RequestLog};
use crate::transfer::receiver::Receive;
use crate::transfer::sender::Send;
use crate::transfer::{MAX_GROUP, MAX_REQUESTS};

/// Requests between two samples. The period, 251, is prime, so that no pattern of NCCL's falls in step with it.
const MAX_SAMPLE_STRIDE: u32 = 250;
/// Requests in a row that NCCL's profiler may pass over before it is offered only samples again.
const PROFILER_INTEREST: u32 = 1024;
const _: () = assert!(MAX_REQUESTS <= MAX_OPEN_REQUESTS);

/// The profiler's events for a request's buffers, followed by zeros.
pub type ProfilerEvents = [usize; MAX_GROUP];

#[derive(Default)]
#[repr(C)]
pub struct RequestObservers {
    /// Posts that nobody wants to hear of, before the next that somebody does.
    unobserved: u32,
    /// Somebody may want to hear of the next completion.
    watch_completions: bool,
    /// Posts after those, before the next sample.
    until_sample: u32,
    sample_stride: u32,
    profiler_interest: u32,
    /// The sampled send whose latency is being measured.
    timed: Option<(Handle, Instant)>,
    pub step_log: Option<Box<RequestLog>>,
    pub trace_log: Option<Box<RequestLog>>,
    /// By request index, for as many as have had any.
    profiled: Vec<(Handle, ProfilerEvents)>,
    open_profiled: usize,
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
        let is_offered = self.until_sample == 0 || self.profiler_interest > 0;
        self.profiler_interest = self.profiler_interest.saturating_sub(1);
        match self.until_sample.checked_sub(1) {
            Some(fewer) => self.until_sample = fewer,
            None => self.sample(request),
        }
        if self.has_logs() {
            self.watch_completions = true;
            self.logs().for_each(|log| log.posted(request.index()));
        }
        let watches_all = self.has_logs() || self.profiler_interest > 0;
        self.unobserved = if watches_all { 0 } else { std::mem::take(&mut self.until_sample) };
        is_offered
    }

    /// Samples are dense at first, so that a quiet comm has some too.
    #[cold]
    #[inline(never)]
    fn sample(&mut self, request: Handle) {
        self.sample_stride = (2 * self.sample_stride + 1).min(MAX_SAMPLE_STRIDE);
        self.until_sample = self.sample_stride;
        if request.is(Kind::Send) && self.timed.is_none() {
            (self.timed, self.watch_completions) = (Some((request, Instant::now())), true);
        }
    }

    /// Whether [`Self::send_done`] or [`Self::receive_done`] must follow a completion.
    #[inline(always)]
    pub fn watch_completions(&self) -> bool {
        self.watch_completions
    }

    #[inline(always)]
    pub fn send_done(&mut self, stats: &mut CommStats, request: Handle, send: &Send) {
        if let Some((_, since)) = self.timed.take_if(|(timed, _)| *timed == request) {
            stats.record_latency(since.elapsed());
        }
        if self.has_logs() {
            self.logs().for_each(|log| log.done(request.index(), send.sequence, send.buffer.len, send.tag));
        }
        self.review();
    }

    #[inline(always)]
    pub fn receive_done(&mut self, request: Handle, receive: &Receive) {
        if self.has_logs() {
            for (sequence, target) in (receive.first_sequence..).zip(receive.targets()) {
                self.logs().for_each(|log| log.done(request.index(), sequence, target.size, target.tag));
            }
        }
        self.review();
    }

    #[inline(always)]
    fn review(&mut self) {
        self.watch_completions = self.open_profiled > 0 || self.has_logs() || self.timed.is_some();
    }

    /// Returns the log that it had.
    pub fn set_trace_log(&mut self, log: Option<Box<RequestLog>>) -> Option<Box<RequestLog>> {
        self.watch_everything();
        std::mem::replace(&mut self.trace_log, log)
    }

    /// Keeps the events that the profiler has started for an open request.
    #[inline(always)]
    pub fn keep_events(&mut self, request: Handle, events: &ProfilerEvents) {
        if request.index() >= self.profiled.len() {
            self.profiled.reserve_exact(MAX_REQUESTS.saturating_sub(self.profiled.len()));
            self.profiled.resize(request.index() + 1, Default::default());
        }
        self.profiled[request.index()] = (request, *events);
        self.open_profiled += 1;
        self.profiler_interest = PROFILER_INTEREST;
        self.watch_everything();
    }

    /// Gives them up, once the request is done.
    #[inline(always)]
    pub fn take_events(&mut self, request: Handle) -> Option<ProfilerEvents> {
        let (open, events) = self.profiled.get_mut(request.index()).filter(|(open, _)| *open == request)?;
        *open = Handle::NULL;
        self.open_profiled -= 1;
        Some(*events)
    }

    /// It lasts until a post or a completion finds that nobody is left.
    #[inline(always)]
    fn watch_everything(&mut self) {
        self.until_sample += std::mem::take(&mut self.unobserved);
        self.watch_completions = true;
    }

    #[inline(always)]
    fn has_logs(&self) -> bool {
        self.step_log.is_some() || self.trace_log.is_some()
    }

    fn logs(&mut self) -> impl Iterator<Item = &mut Box<RequestLog>> {
        self.step_log.iter_mut().chain(&mut self.trace_log)
    }
}
