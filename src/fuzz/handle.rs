//! The 128 bytes that `connect` is given.

use super::assert_printable;
use crate::control::connect_handle::{ConnectHandle, HANDLE_LEN};
use crate::transfer::MAX_RAILS;

pub fn handle(input: &[u8]) {
    let bytes: [u8; HANDLE_LEN] = std::array::from_fn(|at| input.get(at).copied().unwrap_or(0));
    let handle = match ConnectHandle::decode(&bytes) {
        Ok(handle) => handle,
        Err(error) => return assert_printable(&error.to_string()),
    };
    assert_printable(&handle.host);
    assert!((1..=MAX_RAILS).contains(&handle.nics.len()));
    assert!(handle.address.port() != 0 && !handle.address.ip().is_unspecified());
    // A host name that had to be made printable may not fit again.
    let again = ConnectHandle::decode(&handle.encode()).unwrap();
    assert_eq!(ConnectHandle { host: handle.host.clone(), ..again }, handle);
}
