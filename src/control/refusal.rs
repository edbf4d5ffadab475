//! A dial that was refused at a peer's first address, and what that may mean.
//!
//! It proves no death: a firewall's reset looks the same, and so does an address that leads elsewhere.

use std::fmt;
use std::net::SocketAddr;

use crate::error::{Error, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub address: SocketAddr,
    pub answer: Answer,
}

/// What the dial got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// `ECONNREFUSED`.
    Reset,
    /// Anything but the peer's `Welcome`.
    OtherProcess,
    /// The preamble of a Keel with this protocol version.
    OtherVersion(u16),
}

/// Which host a peer's address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOwner {
    OtherHost,
    /// This one, whose name the peer has too. Containers on two hosts can share a name.
    ThisHostMaybeShared,
    /// This one, and the peer is on another.
    ThisHostOnly,
}

impl Refusal {
    /// The error of a `connect` whose dials all got this refusal.
    pub fn connect_error(&self, owner: AddressOwner) -> Error {
        const FIREWALL: &str = "A firewall rejects the connection, or the peer is gone: open the ephemeral TCP ports \
            between the hosts, and look in the peer's log";
        const OTHER_INTERFACE: &str = "as docker0's does. Set NCCL_SOCKET_IFNAME on every rank to an interface on which \
            the hosts reach each other";
        let advice = match (owner, self.answer) {
            (AddressOwner::ThisHostOnly, _) => {
                format!("That address leads elsewhere, to this host itself, {OTHER_INTERFACE}")
            }
            (_, Answer::OtherProcess | Answer::OtherVersion(_)) => format!(
                "The peer is gone, or the handle's token is wrong, or that address leads elsewhere, {OTHER_INTERFACE}"
            ),
            (AddressOwner::ThisHostMaybeShared, Answer::Reset) => format!(
                "{FIREWALL}. If the peer is on another host, that address leads elsewhere, to this host itself, \
                 {OTHER_INTERFACE}"
            ),
            (AddressOwner::OtherHost, Answer::Reset) => {
                format!("{FIREWALL}. If that address leads elsewhere from here, set NCCL_SOCKET_IFNAME")
            }
        };
        error!(TcpUnreachable, "cannot reach the peer over TCP: {self}. {advice}")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "its address is {}, and ", self.address)?;
        match self.answer {
            Answer::Reset => write!(formatter, "connections to it are refused"),
            Answer::OtherProcess => write!(formatter, "another process answers there"),
            Answer::OtherVersion(version) => {
                write!(formatter, "another process answers there, with protocol version {version}")
            }
        }
    }
}
