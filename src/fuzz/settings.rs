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
    let variables: Vec<_> = variables.collect();
    let of_others = variables.iter().filter(|(name, _)| !name.starts_with("NCCL_KEEL_")).cloned();
    let lenient = Config::from_vars(of_others).expect("only Keel's own variables are strict");
    let config = Config::from_vars(variables).unwrap_or_else(|refusal| {
        assert_printable(&refusal.to_string());
        lenient
    });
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
    let again = Config::from_vars(shown).expect("what `keel settings` shows can be set");
    assert_eq!(again.warnings, [""; 0], "what `keel settings` shows needs no other reading");
    assert_eq!((again.hca, again.socket_ifname), (config.hca.clone(), config.socket_ifname.clone()));
    std::hint::black_box((
        config.nccl_socket_ifname().map(|names| names.matches("lo")),
        config.nccl_socket_family(),
    ));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
           #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

           /// The pieces that the grammars tell apart, given to every variable at once.
           #[test]
           fn no_text_stops_the_reading_of_nccls_variables(
               text in r#"([-+^=,:;#/ \t\r'"a0189K\x{1}é]|0x|mlx5_1|10\.0\.0\.0|300|99999999999){1,10}"#,
           ) {
               // As a choice, 10 would be a line feed, so the count starts after it.
    let lines = (11..11 + super::DEFAULTS.values.len()).map(|choice| [&[choice as u8], text.as_bytes(), b"\n"].concat());
               super::settings(&lines.collect::<Vec<_>>().concat());
           }
       }
}
