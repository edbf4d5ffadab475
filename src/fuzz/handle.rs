//! The 128 bytes that `connect` is given.

use super::assert_printable;
use crate::control::connect_handle::{ConnectHandle, HANDLE_LEN};
use crate::transfer::MAX_RAILS;

pub fn handle(input: &[u8]) {
    let bytes: [u8; HANDLE_LEN] = std::array::from_fn(|at| input.get(at).copied().unwrap_or(0));
    let invitation = match ConnectHandle::decode(&bytes) {
        Ok(invitation) => invitation,
        Err(refusal) => return assert_printable(&refusal.to_string()),
    };
    assert_printable(&invitation.host);
    assert!((1..=MAX_RAILS).contains(&invitation.nics.len()));
    assert!(invitation.address.port() != 0 && !invitation.address.ip().is_unspecified());
    // A host name that had to be mended may not fit again.
    let again = ConnectHandle::decode(&invitation.encode()).unwrap();
    assert_eq!(ConnectHandle { host: invitation.host.clone(), ..again }, invitation);
}
