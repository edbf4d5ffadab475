//! Polling with a timeout.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long a wait lasts by default. It tells a hang from a slow emulated machine; it is no speed target.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `attempt` until it gives a value or an error, for `limit` at most.
///
/// It yields between attempts, since the peer and an emulated NIC may need this core.
#[inline]
pub fn poll_until<T>(
    what: &'static str,
    limit: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let mut start = None;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        if start.get_or_insert_with(Instant::now).elapsed() > limit {
            return Err(Error::Timeout { what, limit });
        }
        thread::yield_now();
    }
}
