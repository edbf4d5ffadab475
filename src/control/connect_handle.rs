//! The 128 bytes that `listen` writes and NCCL carries to the sender.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Range;

use super::PROTOCOL_VERSION;
use super::ProcessKey;
use super::message::printable;
use crate::device::MAX_MEMBERS;
use crate::error::{End, Error, Kind, Result, error};
use crate::transfer::MAX_RAILS;

pub const HANDLE_LEN: usize = 128;

const KEEL: [u8; 8] = *b"KEELhndl";
const MAGIC: Range<usize> = 0..8;
const VERSION: Range<usize> = 8..10;
const PORT: Range<usize> = 10..12;
const PID: Range<usize> = 12..16;
const KEY: Range<usize> = 16..32;
const TOKEN: Range<usize> = 32..48;
const IP: Range<usize> = 48..64;
const SCOPE: Range<usize> = 64..68;
const NIC_COUNT: usize = 68;
const NICS: usize = 69;
const HOST: usize = NICS + MAX_RAILS;
const _: () = assert!(MAX_MEMBERS <= MAX_RAILS);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConnectHandle {
    pub key: ProcessKey,
    /// The listener's secret, which the sender's `Open` must show.
    pub token: u128,
    pub address: SocketAddr,
    pub host: String,
    pub pid: u32,
    /// The members of the listener's device.
    pub nics: Vec<u8>,
}

impl ConnectHandle {
    pub fn encode(&self) -> [u8; HANDLE_LEN] {
        let (ip, scope) = match self.address {
            SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(v6) => (*v6.ip(), v6.scope_id()),
        };
        let mut bytes = [0; HANDLE_LEN];
        bytes[MAGIC].copy_from_slice(&KEEL);
        bytes[VERSION].copy_from_slice(&PROTOCOL_VERSION.to_le_bytes());
        bytes[PORT].copy_from_slice(&self.address.port().to_le_bytes());
        bytes[PID].copy_from_slice(&self.pid.to_le_bytes());
        bytes[KEY].copy_from_slice(&self.key.0.to_le_bytes());
        bytes[TOKEN].copy_from_slice(&self.token.to_le_bytes());
        bytes[IP].copy_from_slice(&ip.octets());
        bytes[SCOPE].copy_from_slice(&scope.to_le_bytes());
        bytes[NIC_COUNT] = self.nics.len() as u8;
        bytes[NICS..HOST].iter_mut().zip(&self.nics).for_each(|(byte, nic)| *byte = *nic);
        bytes[HOST..]
            .iter_mut()
            .zip(abridged(self.host.as_bytes()))
            .for_each(|(byte, letter)| *byte = letter);
        bytes
    }

    pub fn decode(bytes: &[u8; HANDLE_LEN]) -> Result<Self> {
        if bytes[MAGIC] != KEEL {
            return Err(foreign_handle_error(bytes));
        }
        let version = u16::from_le_bytes(field(bytes, VERSION));
        if version != PROTOCOL_VERSION {
            return Err(error!(
                VersionMismatch,
                "the peer's Keel speaks protocol version {version} and this one {PROTOCOL_VERSION}; install the same \
                 release on every host"
            ));
        }
        let (port, count) = (u16::from_le_bytes(field(bytes, PORT)), usize::from(bytes[NIC_COUNT]));
        let address = match Ipv6Addr::from(field::<16>(bytes, IP)).to_canonical() {
            IpAddr::V4(v4) => SocketAddr::new(v4.into(), port),
            IpAddr::V6(v6) => SocketAddrV6::new(v6, port, 0, u32::from_le_bytes(field(bytes, SCOPE))).into(),
        };
        if port == 0 || address.ip().is_unspecified() || !(1..=MAX_RAILS).contains(&count) {
            return Err(error!(Internal, "the connection handle is damaged: it names no address or no NIC"));
        }
        let host = bytes[HOST..].split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(Self {
            key: ProcessKey(u128::from_le_bytes(field(bytes, KEY))),
            token: u128::from_le_bytes(field(bytes, TOKEN)),
            address,
            host: printable(&String::from_utf8_lossy(host)),
            pid: u32::from_le_bytes(field(bytes, PID)),
            nics: bytes[NICS..NICS + count].to_vec(),
        })
    }
}

/// Compares host names, of which either may have been abridged for a handle.
pub(super) fn is_same_host(one: &str, other: &str) -> bool {
    abridged(one.as_bytes()) == abridged(other.as_bytes())
}

/// A host name that fits a handle. It keeps both ends: pods of one job differ at the end, hosts of one domain at the start.
fn abridged(host: &[u8]) -> Vec<u8> {
    const GAP: &[u8] = b"...";
    const KEPT: usize = (HANDLE_LEN - HOST - GAP.len()) / 2;
    if host.len() <= HANDLE_LEN - HOST {
        return host.to_vec();
    }
    [&host[..KEPT], GAP, &host[host.len() - KEPT..]].concat()
}

fn field<const N: usize>(bytes: &[u8; HANDLE_LEN], range: Range<usize>) -> [u8; N] {
    std::array::from_fn(|offset| bytes[range.start + offset])
}

/// The error for a handle that is not Keel's. Those of NCCL's own transports begin with a socket address.
fn foreign_handle_error(bytes: &[u8; HANDLE_LEN]) -> Error {
    let origin = match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
        libc::AF_INET | libc::AF_INET6 => "it comes from NCCL's own transport, so the peer rank fell back",
        _ => "it is garbage, or the peer rank fell back to another transport",
    };
    let error = error!(
        InvalidUsage,
        "the connection handle is not Keel's: {origin}. Set NCCL_NET=keel on every rank, and read that rank's log \
         to see why it did not load Keel"
    );
    error.at(End::Peer).with_kind(Kind::Internal)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(address: &str) -> ConnectHandle {
        let (address, host) = (address.parse().unwrap(), "node-7".to_owned());
        ConnectHandle {
            key: ProcessKey(u128::MAX - 1),
            token: 5 << 100,
            address,
            host,
            pid: 42,
            nics: vec![3, 1],
        }
    }

    #[test]
    fn both_families_survive_the_trip() {
        for handle in [example("127.0.0.1:4000"), example("[fe80::1%3]:4000")] {
            assert_eq!(ConnectHandle::decode(&handle.encode()), Ok(handle));
        }
    }

    #[test]
    fn a_long_host_name_keeps_both_its_ends() {
        let host = "pretraining-experiment-with-a-long-name-pytorchjob-worker-117".to_owned();
        let decoded = ConnectHandle::decode(&ConnectHandle { host, ..example("127.0.0.1:4000") }.encode());
        assert_eq!(decoded.unwrap().host, "pretraining-experiment-w...me-pytorchjob-worker-117");
    }

    #[test]
    fn each_kind_of_wrong_handle_is_named() {
        let refusal = |at: usize, value: &[u8]| {
            let mut bytes = example("127.0.0.1:4000").encode();
            bytes[at..at + value.len()].copy_from_slice(value);
            let error = ConnectHandle::decode(&bytes).unwrap_err();
            (error.kind(), error.to_string())
        };
        assert!(
            matches!(refusal(0, &[2, 0]), (Kind::Internal, text) if text.contains("NCCL's own transport"))
        );
        assert!(
            matches!(refusal(VERSION.start, &[9]), (Kind::InvalidUsage, text) if text.contains("version 9"))
        );
        assert!(matches!(refusal(NIC_COUNT, &[9]), (Kind::Internal, text) if text.contains("damaged")));
    }
}
