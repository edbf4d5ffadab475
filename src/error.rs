//! The one error type: a kind that picks NCCL's result code, and a message for the operator.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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
    message: String,
    logged: AtomicBool,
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
        Self(Arc::new(Details { kind, message: message.to_string(), logged: AtomicBool::new(false) }))
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// A sticky error is returned again and again, and must not fill the log.
    pub fn log_once(&self) {
        if !self.0.logged.swap(true, Ordering::Relaxed) {
            log::warn!("{self}");
        }
    }

    pub fn is_logged(&self) -> bool {
        self.0.logged.load(Ordering::Relaxed)
    }

    /// Puts what was being done in front of the cause.
    #[cold]
    pub fn context(&self, doing: impl Display) -> Self {
        Self::new(self.kind(), format_args!("{doing}: {self}"))
    }
}

/// `error!(Remote, "{peer} has died")`
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Kind::$kind, format_args!($($message)+))
    };
}
pub(crate) use error;
