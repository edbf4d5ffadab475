//! Tells a failing network, which is repaired, from a bug, which is not.

use std::io;

use crate::error::{Error, error};
use crate::verbs::{Completion, status};

#[derive(Clone)]
pub struct LinkFault {
    pub rail: Option<u8>,
    pub cause: String,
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
        match status {
            status::RETRY_EXCEEDED
            | status::RNR_RETRY_EXCEEDED
            | status::FLUSHED
            | status::RESPONSE_TIMEOUT => Self::Link(LinkFault { rail: Some(rail), cause }),
            status::LOCAL_PROTECTION
            | status::LOCAL_ACCESS
            | status::REMOTE_ACCESS
            | status::REMOTE_OPERATION => Self::Fatal(error!(
                Remote,
                "{cause}. This is not a link fault and is not retried. With GPU memory, turn PCIe ACS off and \
                     set the IOMMU to passthrough on both hosts; otherwise a buffer was freed while in use"
            )),
            _ => Self::Fatal(error!(
                Remote,
                "{cause}. This is not a link fault and is not retried; look in dmesg on both hosts"
            )),
        }
    }

    /// New queue pairs may well work where these did not.
    #[cold]
    pub fn of_call(call: &str, code: i32, rail: u8, nic: &str) -> Self {
        let cause =
            format!("{call} failed on {nic}: {}", io::Error::from_raw_os_error(code.saturating_abs()));
        Self::Link(LinkFault { rail: Some(rail), cause })
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Link(fault) => error!(Remote, "{}", fault.cause),
            Self::Fatal(error) => error,
        }
    }
}
