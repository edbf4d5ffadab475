//! The network interface behind a RoCE address.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::SockaddrStorage;
use socket2::{Domain, Socket, Type};

const DISCARD_PORT: u16 = 9;
/// The pause for neighbour discovery: longer than a neighbour on the same fabric takes to answer.
const ARP_WAIT: Duration = Duration::from_micros(500);

pub struct Interface {
    name: String,
    address: IpAddr,
    netmask: Option<IpAddr>,
}

impl Interface {
    /// The interface that has `address`. Listing the interfaces takes a descriptor.
    pub fn with(address: IpAddr) -> nix::Result<Option<Self>> {
        let found = nix::ifaddrs::getifaddrs()?.find(|entry| ip(entry.address) == Some(address));
        Ok(found.map(|found| Self { name: found.interface_name, address, netmask: ip(found.netmask) }))
    }

    pub fn prefix_len(&self) -> Option<u8> {
        ipnet::ip_mask_to_prefix(self.netmask?).ok()
    }

    /// Has the kernel learn the next hop to `remote`, by sending it an empty datagram for the discard service.
    ///
    /// `ibv_modify_qp` would do that itself, but it misses an answer that comes before it has begun to wait, and
    /// then sleeps for a second. If this fails, that is all that is lost.
    pub fn resolve(&self, remote: IpAddr) {
        let (from, to) = (SocketAddr::new(self.address, 0), SocketAddr::new(remote, DISCARD_PORT));
        let sent =
            Socket::new(Domain::for_address(from), Type::DGRAM.nonblocking(), None).and_then(|socket| {
                socket.bind_device(Some(self.name.as_bytes()))?;
                socket.bind(&from.into())?;
                socket.send_to(&[], &to.into())
            });
        if sent.is_ok() {
            std::thread::sleep(ARP_WAIT);
        }
    }
}

/// The addresses of every interface, or none if they cannot be listed. It can wait for seconds for the kernel's RTNL
/// lock.
pub fn local_addresses() -> Vec<IpAddr> {
    named_addresses().into_iter().map(|(_, address)| address).collect()
}

/// The same, each with the name of its interface.
pub fn named_addresses() -> Vec<(String, IpAddr)> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    entries.filter_map(|entry| Some((entry.interface_name, ip(entry.address)?))).collect()
}

fn ip(socket: Option<SockaddrStorage>) -> Option<IpAddr> {
    let socket = socket?;
    let v4 = socket.as_sockaddr_in().map(|socket| IpAddr::V4(socket.ip()));
    v4.or_else(|| socket.as_sockaddr_in6().map(|socket| IpAddr::V6(socket.ip())))
}
