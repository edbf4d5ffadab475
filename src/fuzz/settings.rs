//! The environment. Each line of the input is a variable: one byte that picks a setting and then its text, or
//! else a byte from 0xf0 up and then `name=text`.

use std::sync::LazyLock;
use std::time::Instant;

use super::assert_printable;
use crate::config::Config;

const PORTS: [(&str, u8); 4] = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("a", 255)];

static DEFAULTS: LazyLock<Config> = LazyLock::new(Config::default);

pub fn settings(input: &[u8]) {
    let lines = input.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first);
    let variables = lines.map(|(&choice, rest)| {
        let (rest, known) = (String::from_utf8_lossy(rest), &DEFAULTS.values);
        let (name, text) = match choice {
            0xf0.. => rest.split_once('=').unwrap_or((&rest, "1")),
            _ => (known[usize::from(choice) % known.len()].variable, &*rest),
        };
        (name.to_owned(), text.to_owned())
    });
    let config = match Config::from_vars(variables) {
        Ok(config) => config,
        Err(refusal) => return assert_printable(&refusal.to_string()),
    };
    config.warnings.iter().for_each(|warning| assert_printable(warning));
    for filter in config.hca.iter().chain(&config.socket_ifname) {
        filter.review(&PORTS).iter().for_each(|warning| assert_printable(warning));
        std::hint::black_box(
            PORTS.map(|(name, port)| (filter.matches(name), filter.matches_port(name, port))),
        );
    }
    // Deadlines are these, doubled a few times, after now.
    for time in [config.hold, config.stall, config.failback, config.link_deadline, config.probe_deadline] {
        assert!(Instant::now().checked_add(time * 128).is_some());
    }
    let shown = config.values.iter().map(|value| (value.variable, &value.text));
    assert!(Config::from_vars(shown).is_ok(), "what `keel settings` shows cannot be set");
}
