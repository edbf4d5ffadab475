//! Where a device sits in the PCI tree.

use super::topo_file::TopoFile;

/// The distance added between NUMA nodes: more than any route within one.
const OTHER_NUMA_NODE: u32 = 100;

#[derive(Clone, Debug)]
pub(super) struct PciLocation {
    /// The resolved sysfs path.
    path: String,
    pub numa_node: Option<u32>,
    described: Option<Described>,
}

/// A place in NCCL's topology file: a number for each element from the CPU down to the function.
#[derive(Clone, Debug)]
pub(super) struct Described(Vec<u64>);

impl Described {
    pub fn new(chain: Vec<u64>) -> Self {
        Self(chain)
    }

    /// How many elements are above both: 1 if they meet only at the CPU.
    fn shared(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(ours, theirs)| ours == theirs).count()
    }
}

impl PciLocation {
    pub fn new(path: &str, numa_node: Option<u32>) -> Self {
        Self { path: path.into(), numa_node, described: None }
    }

    /// Between two devices that the file lists, it counts and sysfs does not. NCCL looks a NIC up by its card's path.
    pub fn described_by(self, file: &TopoFile, merge_vfs: bool) -> Self {
        let card = Self::new(&self.card_path(merge_vfs), None);
        let described = [card.pci_id(), self.pci_id()].into_iter().find_map(|id| file.get(id?)).cloned();
        Self { described, ..self }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// Domain, bus, device and function as one number. `None` for a device that is not on PCI.
    pub fn pci_id(&self) -> Option<u64> {
        pci_id(self.path.rsplit('/').next()?)
    }

    /// The path that NCCL is told. The functions of one card get the same one, so NCCL sees that they share a link.
    pub fn card_path(&self, merge_vfs: bool) -> String {
        let mut path = self.path.clone();
        if self.pci_id().is_some() {
            let zeros = if merge_vfs { "00.0" } else { "0" };
            path.replace_range(path.len() - zeros.len().., zeros);
        }
        path
    }

    /// The hops between the two in the tree, and many more across NUMA nodes.
    pub fn distance(&self, other: &Self) -> u32 {
        if let (Some(ours), Some(theirs)) = (&self.described, &other.described) {
            let hops = ours.0.len() + theirs.0.len() - 2 * ours.shared(theirs);
            return hops as u32 + if ours.shared(theirs) > 0 { 0 } else { OTHER_NUMA_NODE };
        }
        let hops =
            self.path.split('/').count() + other.path.split('/').count() - 2 * self.shared(other).count();
        hops as u32 + if self.numa_node == other.numa_node { 0 } else { OTHER_NUMA_NODE }
    }

    /// Whether traffic between the two stays off the CPU. Below a root port there is either one card or a switch, so
    /// any common bridge will do.
    pub fn shares_switch(&self, other: &Self) -> bool {
        if let (Some(ours), Some(theirs)) = (&self.described, &other.described) {
            return ours.shared(theirs) > 1;
        }
        let on_pci = self.pci_id().is_some() && other.pci_id().is_some();
        on_pci
            && (self.shared(other).any(|step| pci_id(step).is_some())
                || self.card_path(false) == other.card_path(false))
    }

    fn shared<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        self.path
            .split('/')
            .zip(other.path.split('/'))
            .map_while(|(ours, theirs)| (ours == theirs).then_some(ours))
    }
}

/// Reads `0000:3b:00.1`.
pub(super) fn pci_id(name: &str) -> Option<u64> {
    let (domain, rest) = name.split_once(':')?;
    let (bus, rest) = rest.split_once(':')?;
    let (device, function) = rest.split_once('.')?;
    let shaped = (bus.len(), device.len(), function.len()) == (2, 2, 1);
    u64::from_str_radix(&[domain, bus, device, function].concat(), 16).ok().filter(|_| shaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWITCH: &str = "pci0000:00/0000:00:01.0/0000:01:00.0";

    fn at(path: &str, numa_node: u32) -> PciLocation {
        PciLocation::new(&format!("/sys/devices/{path}"), Some(numa_node))
    }

    #[test]
    fn distance_grows_from_sibling_to_switch_to_root_to_socket() {
        let nic = at(&format!("{SWITCH}/0000:02:00.0/0000:03:00.0"), 0);
        let others = [
            nic.clone(),
            at(&format!("{SWITCH}/0000:02:00.0/0000:03:00.1"), 0),
            at(&format!("{SWITCH}/0000:02:01.0/0000:04:00.0"), 0),
            at("pci0000:00/0000:00:02.0/0000:10:00.0", 0),
            at("pci0000:80/0000:80:01.0", 1),
        ];
        assert!(others.is_sorted_by(|near, far| nic.distance(near) < nic.distance(far)));
        assert!(others.is_sorted_by_key(PciLocation::pci_id));
        assert_eq!(others.map(|other| nic.shares_switch(&other)), [true, true, true, false, false]);
    }

    #[test]
    fn devices_without_a_bridge_share_only_with_siblings() {
        let nic = at("pci0000:00/0000:00:05.0", 0);
        assert!(nic.shares_switch(&at("pci0000:00/0000:00:05.1", 0)));
        assert!(!nic.shares_switch(&at("pci0000:00/0000:00:06.0", 0)));
        assert!(!at("virtual/infiniband/rxe0", 0).shares_switch(&at("virtual/infiniband/rxe1", 0)));
    }

    #[test]
    fn only_pci_paths_lose_their_function() {
        let function = at("pci0000:00/0000:3b:1a.3", 0);
        assert!(function.card_path(false).ends_with("/0000:3b:1a.0"));
        assert!(function.card_path(true).ends_with("/0000:3b:00.0"));
        assert!(at("virtual/infiniband/rxe1", 0).card_path(true).ends_with("/rxe1"));
    }
}
