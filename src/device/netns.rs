//! Whose a GID is. The ioctls list the entries of every network namespace, so a pod sees its host's and other pods'.

use super::gid;
use super::sysfs::DeviceDir;
use crate::sys::interface::Interfaces;
use crate::verbs::Gid;

/// The evidence that an entry belongs to this process's network namespace, strongest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ownership {
    /// An interface of this namespace has the address.
    Own,
    /// None has, but sysfs shows the entry.
    InSysfs,
    /// Only verbs shows it.
    #[default]
    Hidden,
}

/// `None` if sysfs cannot be read just now.
pub(super) fn ownership(
    dir: &DeviceDir,
    port: u8,
    entry: &Gid,
    interfaces: &Interfaces,
) -> Option<Ownership> {
    let ip = gid::ip(entry);
    let is_assigned = !ip.is_loopback() && interfaces.with(ip).is_some();
    Some(match dir.gid_interface(port, entry.index).ok()? {
        // Namespaces may use the same address.
        Some(name) if is_assigned && interfaces.has(&name) => Ownership::Own,
        Some(_) => Ownership::InSysfs,
        None if is_assigned => Ownership::Own,
        None => Ownership::Hidden,
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::device::sysfs::tests::write;

    #[test]
    fn an_entry_is_judged_by_the_interfaces_and_then_by_sysfs() {
        let sys = tempfile::tempdir().unwrap();
        for (index, name) in [(0, "net1"), (1, "hosts-nic"), (2, "hosts-nic")] {
            write(sys.path(), &format!("ports/1/gid_attrs/ndevs/{index}"), name);
        }
        let (dir, interfaces) = (DeviceDir::new(sys.path()), Interfaces::of(&[("net1", "10.0.0.9/24")]));
        let of = |index, host| {
            let raw = Ipv4Addr::new(10, 0, 0, host).to_ipv6_mapped().octets();
            ownership(&dir, 1, &Gid { index, raw, roce_v2: true }, &interfaces).unwrap()
        };
        use Ownership::*;
        assert_eq!([of(0, 9), of(1, 1), of(2, 9), of(3, 1), of(3, 9)], [Own, InSysfs, InSysfs, Hidden, Own]);
    }
}
