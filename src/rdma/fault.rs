//! Tells a failing network, which is repaired, from a bug, which is not.

use std::io;

use crate::error::{End, Error, error};
use crate::verbs::{Completion, status};

/// A fault that new QPs, perhaps on another path, may cure.
#[derive(Clone, Debug)]
pub struct LinkFault {
    /// `None` if no one rail is to blame.
    pub rail: Option<u8>,
    pub error: Error,
}

pub enum Fault {
    Link(LinkFault),
    Fatal(Error),
}

impl Fault {
    #[cold]
    pub fn of_completion(completion: &Completion, rail: u8, nic: &str) -> Self {
        let Completion { status, vendor_err, .. } = *completion;
        let cause = format!(
            "{nic} reported {} (status {status}, vendor error {vendor_err:#x})",
            status::name(status)
        );
        let link = |error| Self::Link(LinkFault { rail: Some(rail), error });
        let access = || {
            error!(
                MemoryAccess,
                "{cause}. This is not a link fault and is not retried. With GPU memory, turn PCIe ACS off and \
                 set the IOMMU to passthrough on both hosts; otherwise a buffer was freed while in use"
            )
        };
        match status {
            status::RETRY_EXCEEDED | status::RESPONSE_TIMEOUT => link(error!(RetryExceeded, "{cause}")),
            status::RNR_RETRY_EXCEEDED => link(error!(RnrRetryExceeded, "{cause}")),
            status::FLUSHED => link(error!(QpFailed, "{cause}")),
            status::LOCAL_PROTECTION | status::LOCAL_ACCESS => Self::Fatal(access()),
            status::REMOTE_ACCESS | status::REMOTE_OPERATION => Self::Fatal(access().at(End::Peer)),
            _ => Self::Fatal(error!(
                DeviceError,
                "{cause}. This is not a link fault and is not retried; look in dmesg on both hosts"
            )),
        }
    }

    /// New queue pairs may well work where these did not.
    #[cold]
    pub fn of_call(call: &str, code: i32, rail: u8, nic: &str) -> Self {
        let cause =
            format!("{call} failed on {nic}: {}", io::Error::from_raw_os_error(code.saturating_abs()));
        Self::Link(LinkFault { rail: Some(rail), error: error!(QpFailed, "{cause}") })
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Link(fault) => fault.error,
            Self::Fatal(error) => error,
        }
    }
}
