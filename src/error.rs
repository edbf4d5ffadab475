//! The one error type: a kind that picks NCCL's result code, a cause and an end for programs, and a message for the
//! operator.

mod cause;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use self::cause::{Cause, End};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The host, a NIC or a limit refused.
    System,
    /// A call that NCCL never makes: a foreign handle, too many buffers. Also a bug in Keel.
    Internal,
    InvalidArgument,
    /// A setting or a request that cannot be honoured.
    InvalidUsage,
    /// The peer, or the network on the way to it.
    Remote,
}

/// One word wide, so that results on the data path stay in registers. Cheap to clone, as errors are sticky.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: Kind,
    cause: Cause,
    end: End,
    message: String,
    /// It only says that an end closed, aborted or failed, which an earlier error may have caused.
    is_secondary: bool,
    delay: Option<Delay>,
    logged: AtomicBool,
}

/// The time for which an error is kept from NCCL.
#[derive(Debug)]
struct Delay {
    began: Instant,
    length: Duration,
    announced: AtomicBool,
    cancelled: AtomicBool,
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.0.kind == other.0.kind && self.0.message == other.0.message
    }
}

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self::caused_by(Cause::of_kind(kind), message)
    }

    /// An error with the kind and the end that `cause` usually has.
    #[cold]
    #[inline(never)]
    pub fn caused_by(cause: Cause, message: impl Display) -> Self {
        let ((kind, end), message, logged) = (cause.defaults(), message.to_string(), AtomicBool::new(false));
        Self(Arc::new(Details { kind, cause, end, message, is_secondary: false, delay: None, logged }))
    }

    /// A changed copy, which has no delay and has not been logged.
    fn derive(&self, change: impl FnOnce(&mut Details)) -> Self {
        let (message, logged) = (self.0.message.clone(), AtomicBool::new(false));
        let mut details = Details { message, delay: None, logged, ..*self.0 };
        change(&mut details);
        Self(Arc::new(details))
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    pub fn end(&self) -> End {
        self.0.end
    }

    #[cold]
    pub(crate) fn at(self, end: End) -> Self {
        self.derive(|details| details.end = end)
    }

    /// The same error with another result code for NCCL.
    #[cold]
    pub fn with_kind(self, kind: Kind) -> Self {
        self.derive(|details| details.kind = kind)
    }

    /// A sticky error is returned again and again, and must not fill the log.
    pub fn log_once(&self) {
        if self.mark_logged() {
            log::warn!("{self}");
        }
    }

    /// True for the first caller, who must log it.
    pub(crate) fn mark_logged(&self) -> bool {
        !self.0.logged.swap(true, Ordering::Relaxed)
    }

    pub fn is_logged(&self) -> bool {
        self.0.logged.load(Ordering::Relaxed)
    }

    /// Puts what was being done in front of the cause.
    #[cold]
    pub fn context(&self, doing: impl Display) -> Self {
        self.derive(|details| details.message = format!("{doing}: {self}"))
    }

    pub(crate) fn secondary(self) -> Self {
        self.derive(|details| details.is_secondary = true)
    }

    pub(crate) fn is_secondary(&self) -> bool {
        self.0.is_secondary
    }

    /// The same error, which NCCL is to get only after `length`.
    pub(crate) fn delayed(self, length: Duration) -> Self {
        let (announced, cancelled) = Default::default();
        let delay = Delay { began: Instant::now(), length, announced, cancelled };
        self.derive(|details| details.delay = Some(delay))
    }

    /// `None` once NCCL may have it.
    pub(crate) fn remaining_delay(&self) -> Option<Duration> {
        let delay = self.0.delay.as_ref().filter(|delay| !delay.cancelled.load(Ordering::Relaxed))?;
        delay.length.checked_sub(delay.began.elapsed())
    }

    /// True for the first caller, who must tell the log that it is delayed.
    pub(crate) fn mark_announced(&self) -> bool {
        self.0.delay.as_ref().is_some_and(|delay| !delay.announced.swap(true, Ordering::Relaxed))
    }

    pub(crate) fn cancel_delay(&self) {
        if let Some(delay) = &self.0.delay {
            delay.cancelled.store(true, Ordering::Relaxed);
        }
    }
}

/// `error!(PeerDied, "{peer} has died")`
macro_rules! error {
    ($cause:ident, $($message:tt)+) => {
        $crate::error::Error::caused_by($crate::error::Cause::$cause, format_args!($($message)+))
    };
}
pub(crate) use error;
