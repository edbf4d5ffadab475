//! Random numbers.

use std::hash::{BuildHasher, RandomState};

use crate::error::{Result, error};

/// A number that cannot be guessed, for keys and tokens.
pub fn secret() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| error!(System, "cannot get random bytes: {cause}"))?;
    Ok(u128::from_ne_bytes(bytes))
}

/// A number that is unlikely to repeat, for generations, PSNs and checksum seeds.
pub fn nonce() -> u64 {
    RandomState::new().hash_one(())
}
