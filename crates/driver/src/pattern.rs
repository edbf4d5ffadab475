//! Seeded data in which a stale, shifted or missing byte shows. It is cheap, since emulated CPUs check it too.

use crate::{Error, Result};

const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// Scatters `seed` over 64 bits, so that neighbouring seeds have nothing in common.
pub fn scramble(seed: u64) -> u64 {
    let round = |value: u64| (value ^ (value >> 29)).wrapping_mul(STRIDE);
    let value = round(round(round(seed.wrapping_add(STRIDE))));
    value ^ (value >> 32)
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let mut word = scramble(seed);
    let (whole, rest) = bytes.as_chunks_mut::<8>();
    for chunk in whole {
        *chunk = word.to_le_bytes();
        word = word.wrapping_add(STRIDE);
    }
    rest.copy_from_slice(&word.to_le_bytes()[..rest.len()]);
}

/// Checks that `bytes` are what [`fill`] writes, and names the first that is not.
pub fn verify(bytes: &[u8], seed: u64) -> Result<()> {
    let first = scramble(seed);
    let mut word = first;
    let mut difference = 0;
    let (whole, rest) = bytes.as_chunks::<8>();
    for chunk in whole {
        difference |= u64::from_le_bytes(*chunk) ^ word;
        word = word.wrapping_add(STRIDE);
    }
    if difference == 0 && word.to_le_bytes().starts_with(rest) {
        return Ok(());
    }
    let due =
        |offset: usize| first.wrapping_add(STRIDE.wrapping_mul(offset as u64 / 8)).to_le_bytes()[offset % 8];
    Err(match bytes.iter().enumerate().find(|&(offset, &found)| found != due(offset)) {
        Some((offset, &found)) => Error::WrongByte { seed, offset, found, expected: due(offset) },
        None => Error::Contract("the bytes changed while they were being checked"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_found() {
        let mut bytes = [0; 77];
        for wrong in 0..bytes.len() {
            fill(&mut bytes, 5);
            verify(&bytes, 5).unwrap();
            bytes[wrong] ^= 1;
            assert!(matches!(verify(&bytes, 5), Err(Error::WrongByte { offset, .. }) if offset == wrong));
        }
    }

    #[test]
    fn stale_and_shifted_data_are_found() {
        let mut bytes = [0; 256];
        fill(&mut bytes, 5);
        assert!(verify(&bytes, 6).is_err());
        assert!(verify(&bytes[128..], 5).is_err());
    }
}
