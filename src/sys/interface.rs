//! The network interface behind a RoCE address.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use socket2::{Domain, Socket, Type};

const DISCARD_PORT: u16 = 9;
/// The pause for neighbour discovery: longer than a neighbour on the same fabric takes to answer.
const ARP_WAIT: Duration = Duration::from_micros(500);

/// One address of an interface.
pub struct Interface {
    name: String,
    address: IpAddr,
    prefix_len: Option<u8>,
    is_up: bool,
}

/// The interfaces of this network namespace.
#[derive(Default)]
pub struct Interfaces(Vec<Interface>);

impl Interfaces {
    /// It takes a descriptor, and can wait for seconds for the kernel's RTNL lock.
    pub fn list() -> nix::Result<Self> {
        let entries = nix::ifaddrs::getifaddrs()?.filter_map(|entry| {
            Some(Interface {
                address: ip(entry.address)?,
                prefix_len: ip(entry.netmask).and_then(|mask| ipnet::ip_mask_to_prefix(mask).ok()),
                is_up: entry.flags.contains(InterfaceFlags::IFF_UP),
                name: entry.interface_name,
            })
        });
        Ok(Self(entries.collect()))
    }

    pub fn with(&self, address: IpAddr) -> Option<&Interface> {
        self.0.iter().find(|interface| interface.address == address)
    }

    pub fn has(&self, name: &str) -> bool {
        // An address may have a label that is nothing like its interface's name.
        self.0.iter().any(|interface| interface.name() == name) || nix::net::if_::if_nametoindex(name).is_ok()
    }

    /// Those that are up, without loopback.
    pub fn running(&self) -> impl Iterator<Item = &Interface> {
        self.0.iter().filter(|interface| interface.is_up && interface.name() != "lo")
    }

    #[cfg(test)]
    pub fn of(addresses: &[(&str, &str)]) -> Self {
        Self(
            addresses
                .iter()
                .map(|&(name, subnet)| Interface::new(name.into(), subnet.parse().unwrap()))
                .collect(),
        )
    }
}

impl Interface {
    pub fn new(name: String, subnet: IpNet) -> Self {
        Self { name, address: subnet.addr(), prefix_len: Some(subnet.prefix_len()), is_up: true }
    }

    /// The interface that has `address`.
    pub fn with(address: IpAddr) -> nix::Result<Option<Self>> {
        Ok(Interfaces::list()?.0.into_iter().find(|interface| interface.address == address))
    }

    /// A label such as `eth0:1` names an address of `eth0`.
    pub fn name(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    pub fn prefix_len(&self) -> Option<u8> {
        self.prefix_len
    }

    /// The address with its netmask.
    pub fn subnet(&self) -> Option<IpNet> {
        IpNet::new(self.address, self.prefix_len?).ok()
    }

    /// Has the kernel learn the next hop to `remote`, by sending it an empty datagram for the discard service.
    ///
    /// `ibv_modify_qp` would do that itself, but it misses an answer that comes before it has begun to wait, and
    /// then sleeps for a second. If this fails, that is all that is lost.
    pub fn resolve(&self, remote: IpAddr) {
        let (from, to) = (SocketAddr::new(self.address, 0), SocketAddr::new(remote, DISCARD_PORT));
        let sent =
            Socket::new(Domain::for_address(from), Type::DGRAM.nonblocking(), None).and_then(|socket| {
                socket.bind_device(Some(self.name().as_bytes()))?;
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
    let Interfaces(all) = Interfaces::list().unwrap_or_default();
    all.into_iter().map(|interface| (interface.name, interface.address)).collect()
}

fn ip(socket: Option<SockaddrStorage>) -> Option<IpAddr> {
    let socket = socket?;
    let v4 = socket.as_sockaddr_in().map(|socket| IpAddr::V4(socket.ip()));
    v4.or_else(|| socket.as_sockaddr_in6().map(|socket| IpAddr::V6(socket.ip())))
}
