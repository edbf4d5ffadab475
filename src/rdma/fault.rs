//! Tells a failing network, which is repaired, from a bug, which is not.

use std::io;
use std::net::Ipv6Addr;
use std::sync::{Arc, OnceLock};

use super::completion::WrId;
use crate::control::message::QpInfo;
use crate::device::Nic;
use crate::error::{Cause, End, Error, error};
use crate::observe::origin::at_this_host;
use crate::verbs::{Wc, status};

/// A fault that new QPs, perhaps on another path, may cure.
#[derive(Clone, Debug)]
pub struct PathFault {
    /// `None` if no one rail is to blame.
    pub rail: Option<u8>,
    pub error: Error,
}

#[derive(Clone)]
pub enum Fault {
    Path(PathFault),
    Fatal(Error),
}

impl Fault {
    /// A post or a poll that verbs refused. New QPs may well work where these did not.
    #[cold]
    pub fn of_call(call: &str, code: i32, rail: u8, nic: &Nic) -> Self {
        let cause = io::Error::from_raw_os_error(code.saturating_abs());
        let error = error!(QpFailed, "{call} failed on {}: {cause}", at_this_host(&nic.name));
        Self::Path(PathFault { rail: Some(rail), error })
    }

    /// Whether the peer's NIC has refused work. So it may for a dying process, whose memory goes before its QPs.
    pub fn is_nak(&self) -> bool {
        let Self::Fatal(error) = self else { return false };
        error.end() == End::Peer && matches!(error.cause(), Cause::MemoryAccess | Cause::DeviceError)
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Path(fault) => fault.error,
            Self::Fatal(error) => error,
        }
    }
}

/// The first thing that went wrong on a set of QPs, until the comm takes it. Only a fatal fault replaces a path fault.
#[derive(Default)]
pub struct FirstFault(Option<Box<Fault>>);

impl FirstFault {
    #[cold]
    #[inline(never)]
    pub fn note(&mut self, fault: Box<Fault>) {
        if matches!((self.0.as_deref(), &*fault), (None, _) | (Some(Fault::Path(_)), Fault::Fatal(_))) {
            self.0 = Some(fault);
        }
    }

    pub fn note_failure(&mut self, qp: &QpLabel, completion: &Wc) {
        // What is flushed after a failure adds nothing.
        if self.0.is_none() || completion.status() != status::FLUSHED {
            self.note(Box::new(qp.failure(completion)));
        }
    }

    #[inline(always)]
    pub fn is_some(&self) -> bool {
        self.0.is_some()
    }

    pub fn take(&mut self) -> Option<Fault> {
        self.0.take().map(|fault| *fault)
    }
}

/// What names a QP in its faults.
pub struct QpLabel {
    pub nic: Arc<Nic>,
    /// The rail that its faults are held against.
    pub rail: u8,
    local: QpAddress,
    remote: OnceLock<QpAddress>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct QpAddress {
    gid: [u8; 16],
    qpn: u32,
}

impl QpAddress {
    fn of(info: &QpInfo) -> Self {
        Self { gid: info.address.gid, qpn: info.qpn }
    }
}

impl QpLabel {
    pub fn new(nic: &Arc<Nic>, rail: u8, info: &QpInfo) -> Self {
        Self { nic: nic.clone(), rail, local: QpAddress::of(info), remote: OnceLock::new() }
    }

    pub fn set_remote(&self, info: &QpInfo) {
        self.remote.get_or_init(|| QpAddress::of(info));
    }

    #[cold]
    #[inline(never)]
    pub fn refusal(&self, call: &str, code: i32) -> Fault {
        Fault::of_call(call, code, self.rail, &self.nic)
    }

    /// What a failed completion of this QP means.
    #[cold]
    #[inline(never)]
    pub fn failure(&self, completion: &Wc) -> Fault {
        let (status, vendor_err) = (completion.status(), completion.vendor_err());
        let remote = self.remote.get().copied().unwrap_or_default();
        let what = format!(
            "{} reported {} ({}, status {status}, vendor error {vendor_err:#x}) for {} on QP {}, local GID {}, remote \
             GID {}",
            at_this_host(&self.nic.name),
            status::symbol(status),
            status::name(status),
            WrId::of(completion).opcode_name(),
            self.local.qpn,
            Ipv6Addr::from(self.local.gid),
            Ipv6Addr::from(remote.gid),
        );
        // A QP that is connected to itself has neither a path nor a peer.
        let at = |end| if remote == self.local { End::Local } else { end };
        let link =
            |error: Error, end| Fault::Path(PathFault { rail: Some(self.rail), error: error.at(at(end)) });
        let access = |end| {
            let error = error!(
                MemoryAccess,
                "{what}. This is not a link fault and is not retried. With GPU memory, turn PCIe ACS off and \
                 set the IOMMU to passthrough on both hosts; otherwise a buffer was freed while in use"
            );
            Fault::Fatal(error.at(at(end)))
        };
        let device = |end| {
            let error = error!(
                DeviceError,
                "{what}. This is not a link fault and is not retried; look in dmesg on both hosts"
            );
            Fault::Fatal(error.at(at(end)))
        };
        match status {
            status::RETRY_EXCEEDED | status::RESPONSE_TIMEOUT => {
                link(error!(RetryExceeded, "{what}"), End::Path)
            }
            status::RNR_RETRY_EXCEEDED => link(error!(RnrRetryExceeded, "{what}"), End::Peer),
            status::FLUSHED => link(error!(QpFailed, "{what}"), End::Local),
            status::LOCAL_PROTECTION | status::LOCAL_ACCESS => access(End::Local),
            status::REMOTE_ACCESS | status::REMOTE_OPERATION => access(End::Peer),
            status::REMOTE_INVALID_REQUEST | status::REMOTE_ABORT | status::BAD_RESPONSE => device(End::Peer),
            _ => device(End::Local),
        }
    }
}
