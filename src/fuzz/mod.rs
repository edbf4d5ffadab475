//! What the fuzzers in `fuzz/` call. Each function takes any bytes, and panics if Keel mishandles them.
//!
//! It is compiled for them and for the unit tests, which replay `fuzz/inputs/`, and never into the library.
#![forbid(unsafe_code)]

mod credits;
mod frames;
mod handle;
mod mappings;
mod monitor;
mod settings;
mod signals;

use serde::de::DeserializeOwned;

pub use self::credits::credits;
pub use self::frames::frames;
pub use self::handle::handle;
pub use self::mappings::mappings;
pub use self::monitor::monitor;
pub use self::settings::settings;
pub use self::signals::signals;

/// Reads values for as long as there are bytes, passing over those that begin none.
fn script<T: DeserializeOwned>(mut input: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        while !input.is_empty() {
            match postcard::take_from_bytes(input) {
                Ok((value, rest)) => {
                    input = rest;
                    return Some(value);
                }
                Err(_) => input = &input[1..],
            }
        }
        None
    })
}

#[track_caller]
fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?} would garble a log");
}

#[cfg(test)]
mod tests {
    fn replay(name: &str, target: fn(&[u8])) {
        let dir = format!("{}/fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"));
        let paths: Vec<_> = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(!paths.is_empty());
        for path in paths {
            println!("{}", path.display());
            target(&std::fs::read(path).unwrap());
        }
    }

    #[test]
    fn the_kept_inputs_of_the_parsers_pass() {
        replay("handle", super::handle);
        replay("frames", super::frames);
        replay("credits", super::credits);
        replay("mappings", super::mappings);
        replay("monitor", super::monitor);
        replay("settings", super::settings);
    }

    #[test]
    fn the_kept_signals_pass() {
        let fabric = softverbs_control::Topology::infiniband(2).start();
        let softverbs = fabric.enter();
        replay("signals", super::signals);
        assert_eq!(softverbs.live().qps, 0);
    }
}
