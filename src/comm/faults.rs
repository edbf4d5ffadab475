//! What has gone wrong on a comm, until its session acts on it.

use std::time::Duration;

use crate::error::{Error, Kind, Result};
use crate::rdma::fault::{Fault, PathFault};
use crate::rdma::qp_set::QpSet;

/// What every call looks at comes last, next to the comm's QPs.
#[repr(C)]
pub struct Faults {
    /// The first [NAK](Fault::is_nak). It fails the comm once the session knows that the peer lives.
    pub nak: Option<Error>,
    /// The first of this epoch.
    pub link: Option<PathFault>,
    /// For how long a failure of the peer or the network is kept from NCCL.
    error_delay: Duration,
    /// Both ends, for messages.
    pub label: String,
    /// There is something that the session has not been told of.
    pub wakes_session: bool,
    /// Every `test` is to move staging on. It lies here so that one load serves both.
    pub diverts_tests: bool,
    /// That is only the next request, if one comes.
    pub wakes_only_when_busy: bool,
    /// Sticky. Requests that were delivered before it are still reported done.
    failure: Option<Error>,
}

impl Faults {
    pub fn new(label: String, error_delay: Duration) -> Self {
        Self {
            failure: None,
            wakes_session: false,
            diverts_tests: false,
            wakes_only_when_busy: false,
            nak: None,
            link: None,
            error_delay,
            label,
        }
    }

    #[inline(always)]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The failure as an error, if there is one.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Fails the comm. Returns the error that stands, which names both ends.
    pub fn fail(&mut self, cause: &Error) -> Error {
        let is_delayed = cause.kind() == Kind::Remote && !self.error_delay.is_zero();
        let failure = self.failure.get_or_insert_with(|| match cause.context(&self.label) {
            error if is_delayed => error.delayed(self.error_delay),
            error => error,
        });
        failure.clone()
    }

    /// Names both ends in the error of a call, as the comm's own failure does already.
    #[cold]
    pub fn label_error(&self, error: Error) -> Error {
        if self.failure.as_ref() == Some(&error) { error } else { error.context(&self.label) }
    }

    #[cold]
    #[inline(never)]
    pub fn note(&mut self, fault: Fault) {
        match fault {
            Fault::Path(fault) if self.link.is_none() => self.link = Some(fault),
            _ if fault.is_nak() => _ = self.nak.get_or_insert(fault.into_error()),
            Fault::Fatal(error) if self.failure.is_none() => drop(self.fail(&error)),
            _ => return,
        }
        self.wake_session();
    }

    pub fn wake_session(&mut self) {
        (self.wakes_session, self.wakes_only_when_busy) = (true, false);
    }

    /// Takes the fault that the QPs have met, if any.
    pub fn take_from(&mut self, qps: &mut QpSet) {
        if let Some(fault) = qps.take_fault() {
            self.note(fault);
        }
    }
}
