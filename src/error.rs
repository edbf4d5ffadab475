//! The one error type: a kind that picks NCCL's result code, and a message for the operator.

use std::fmt::Display;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The host, a NIC or a limit refused.
    System,
    /// A call that NCCL never makes: a foreign handle, a stale comm, too many buffers.
    Internal,
    InvalidArgument,
    /// A setting or a request that cannot be honoured.
    InvalidUsage,
    /// The peer, or the network on the way to it.
    Remote,
}

/// One word wide, so that results on the data path stay in registers. Cheap to clone, as errors are sticky.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Arc<(Kind, String)>);

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self(Arc::new((kind, message.to_string())))
    }

    pub fn kind(&self) -> Kind {
        self.0.0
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
