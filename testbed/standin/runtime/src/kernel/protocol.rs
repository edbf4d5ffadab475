//! How Simple, LL and LL128 lay a slice out in a connection's buffer.
//!
//! An LL line is 4 bytes of data and a 4-byte flag. An LL128 line is 120 bytes and an 8-byte flag.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::view::View;

const LL_DATA: usize = 4;
const LL_LINE: usize = 8;
const LL128_DATA: usize = 120;
const LL128_LINE: usize = 128;
/// The lines that a thread moves at once in LL, and a warp in LL128. A slice is padded to these.
const LL_GRAIN_LINES: usize = 2;
const LL128_GRAIN_LINES: usize = 16;

/// Numbered as NCCL does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Ll = 0,
    Ll128 = 1,
    Simple = 2,
}

/// A slice that is coming in by LL or LL128.
///
/// Like a GPU, this takes each line as soon as its flag is good, in any order, and waits for no completion.
pub struct Reader {
    protocol: Protocol,
    data: Vec<u8>,
    missing_lines: Vec<u32>,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Ll, Self::Ll128, Self::Simple];

    /// The bytes that a slice takes in the buffer.
    pub fn wire_size(self, len: usize) -> usize {
        match self {
            Self::Ll => len.div_ceil(LL_DATA).next_multiple_of(LL_GRAIN_LINES) * LL_LINE,
            Self::Ll128 => len.div_ceil(LL128_DATA).next_multiple_of(LL128_GRAIN_LINES) * LL128_LINE,
            Self::Simple => len,
        }
    }

    /// Stores a slice, each flag after its data.
    pub fn write(self, slot: View, data: &[u8], flag: u64) {
        let padded = |data_per_line: usize, line: usize| {
            let mut padded = data.to_vec();
            padded.resize(self.wire_size(data.len()) / line * data_per_line, 0);
            padded
        };
        match self {
            Self::Ll => {
                for (line, word) in padded(LL_DATA, LL_LINE).chunks_exact(LL_DATA).enumerate() {
                    let word = u32::from_ne_bytes(word.try_into().unwrap());
                    slot.atomic::<AtomicU64>(line * LL_LINE).store(flag << 32 | u64::from(word), Release);
                }
            }
            Self::Ll128 => {
                for (line, bytes) in padded(LL128_DATA, LL128_LINE).chunks_exact(LL128_DATA).enumerate() {
                    slot.at(line * LL128_LINE).write(bytes);
                    slot.atomic::<AtomicU64>(line * LL128_LINE + LL128_DATA).store(flag, Release);
                }
            }
            Self::Simple => slot.write(data),
        }
    }
}

impl Reader {
    pub fn new(protocol: Protocol, len: usize) -> Self {
        let (data, line) =
            if protocol == Protocol::Ll { (LL_DATA, LL_LINE) } else { (LL128_DATA, LL128_LINE) };
        let lines = protocol.wire_size(len) / line;
        Self { protocol, data: vec![0; lines * data], missing_lines: (0..lines as u32).rev().collect() }
    }

    /// Takes the lines that have arrived, and returns whether that is all of them.
    pub fn poll(&mut self, slot: View, flag: u64) -> bool {
        if self.protocol == Protocol::Ll {
            // A line is one load, so it cannot tear, and looking past a missing one would show nothing more.
            while let Some(&line) = self.missing_lines.last() {
                let word = slot.atomic::<AtomicU64>(line as usize * LL_LINE).load(Acquire);
                if (word >> 32) as u32 != flag as u32 {
                    break;
                }
                self.data[line as usize * LL_DATA..][..LL_DATA].copy_from_slice(&(word as u32).to_ne_bytes());
                self.missing_lines.pop();
            }
        } else {
            self.missing_lines.retain(|&line| {
                let start = slot.at(line as usize * LL128_LINE);
                let has_arrived = start.atomic::<AtomicU64>(LL128_DATA).load(Acquire) == flag;
                if has_arrived {
                    start.read(&mut self.data[line as usize * LL128_DATA..][..LL128_DATA]);
                }
                !has_arrived
            });
        }
        self.missing_lines.is_empty()
    }

    pub fn into_data(mut self, len: usize) -> Vec<u8> {
        self.data.truncate(len);
        self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot() -> View {
        // SAFETY: the tests stay within this leaked buffer.
        unsafe { View::new(vec![0_u64; 1024].leak().as_mut_ptr() as usize) }
    }

    #[test]
    fn a_slice_is_read_only_with_its_own_flag() {
        let data: Vec<u8> = (0..=250).cycle().take(2001).collect();
        for protocol in [Protocol::Ll, Protocol::Ll128] {
            let (slot, mut reader) = (slot(), Reader::new(protocol, data.len()));
            protocol.write(slot, &[9; 2001], 1);
            assert!(!reader.poll(slot, 9));
            protocol.write(slot, &data, 9);
            assert!(reader.poll(slot, 9));
            assert_eq!(reader.into_data(data.len()), data);
        }
    }

    #[test]
    fn an_ll128_flag_that_lands_before_its_data_gives_stale_data() {
        let (slot, mut reader) = (slot(), Reader::new(Protocol::Ll128, 3 * LL128_DATA));
        slot.atomic::<AtomicU64>(LL128_LINE + LL128_DATA).store(1, Release);
        assert!(!reader.poll(slot, 1));
        Protocol::Ll128.write(slot, &[7; 3 * LL128_DATA], 1);
        assert!(reader.poll(slot, 1));
        assert_eq!(
            reader.into_data(3 * LL128_DATA),
            [[7; LL128_DATA], [0; LL128_DATA], [7; LL128_DATA]].concat()
        );
    }
}
