//! Finding a device again after its driver has reset it.

use std::path::Path;
use std::sync::Arc;

use super::nic::Nic;
use super::sysfs::DeviceDir;

/// Opens the lost device of these NICs anew, which can block. False if it is not back.
///
/// It may have another name by now. The NICs keep theirs, which NCCL and the peers know.
pub(crate) fn reopen(nics: &[Arc<Nic>]) -> bool {
    let Some(Nic { context, function, .. }) = nics.first().map(Arc::as_ref) else { return false };
    // Without a GUID or a PCI address, only its path tells a device from others.
    let is_anonymous = context.node_guid == 0 && function.pci_id().is_none();
    let is_in_place = |sysfs: &Path| {
        let found = DeviceDir::new(sysfs).location();
        found.pci_id() == function.pci_id() && (!is_anonymous || found.path() == function.path())
    };
    let Some(association) = context.reopen(is_in_place) else { return false };
    nics.iter().for_each(|nic| nic.dir.move_to(&association.sysfs));
    true
}
