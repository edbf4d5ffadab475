//! Whoever wants to hear of every request. While there is one, the comm's calls take the long way.

use crate::handle::Handle;
use crate::observe::request_log::{MAX_OPEN_REQUESTS, RequestLog};
use crate::transfer::{MAX_GROUP, MAX_REQUESTS};

/// Requests in a row that NCCL's profiler may pass over before it is asked only about samples again.
const PROFILER_INTEREST: u32 = 1024;
const _: () = assert!(MAX_REQUESTS <= MAX_OPEN_REQUESTS);

/// The profiler's events for a request's buffers; 0 where it keeps none.
pub type ProfilerEvents = [usize; MAX_GROUP];

#[derive(Default)]
pub struct RequestObservers {
    pub step_log: Option<Box<RequestLog>>,
    pub trace_log: Option<Box<RequestLog>>,
    profiled: Vec<(Handle, ProfilerEvents)>,
    profiler_interest: u32,
}

impl RequestObservers {
    pub fn new(keeps_step_log: bool) -> Self {
        Self { step_log: keeps_step_log.then(Box::default), ..Self::default() }
    }

    pub fn are_any(&self) -> bool {
        self.step_log.is_some() || self.trace_log.is_some() || self.is_profiled() || !self.profiled.is_empty()
    }

    pub fn is_profiled(&self) -> bool {
        self.profiler_interest > 0
    }

    pub fn posted(&mut self, request: Handle) {
        self.profiler_interest = self.profiler_interest.saturating_sub(1);
        self.logs().for_each(|log| log.posted(request.index()));
    }

    pub fn done(&mut self, request: Handle, sequence: u64, size: u32, tag: i32) {
        self.logs().for_each(|log| log.done(request.index(), sequence, size, tag));
    }

    pub fn keep_events(&mut self, request: Handle, events: ProfilerEvents) {
        self.profiled.reserve_exact(MAX_REQUESTS.saturating_sub(self.profiled.len()));
        self.profiled.push((request, events));
        self.profiler_interest = PROFILER_INTEREST;
    }

    pub fn take_events(&mut self, request: Handle) -> Option<ProfilerEvents> {
        let position = self.profiled.iter().position(|&(open, _)| open == request)?;
        Some(self.profiled.swap_remove(position).1)
    }

    fn logs(&mut self) -> impl Iterator<Item = &mut Box<RequestLog>> {
        self.step_log.iter_mut().chain(&mut self.trace_log)
    }
}
