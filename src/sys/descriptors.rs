//! Telling that the process has run out of file descriptors.

use std::io;

use socket2::{Domain, Socket, Type};

pub fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

pub fn has_spare_descriptor() -> bool {
    !Socket::new(Domain::UNIX, Type::DGRAM, None).is_err_and(|error| lacks_descriptors(&error))
}
