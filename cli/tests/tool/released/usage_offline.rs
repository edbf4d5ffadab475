//! Commands, flags and settings.

use serde_json::{Value, json};

use super::{items, list};
use crate::harness::{Run, keel};

fn settings(variables: &[(&str, &str)]) -> Run {
    Run::of(keel(&["settings", "--json"]).env("NCCL_CONF_FILE", "/dev/null").envs(variables.iter().copied()))
}

/// clap refuses a bad argument before it reaches a `--help` at the end. So a hidden alias counts too.
#[test]
fn each_command_line_is_accepted() {
    list::assert_each("commands", |line| {
        let arguments: Vec<_> = line.split(' ').skip(1).chain(["--help"]).collect();
        Run::of(&mut keel(&arguments)).status == Some(0)
    });
}

#[test]
fn each_setting_keeps_its_default() {
    let report = settings(&[]).json();
    let default =
        |row: &Value| format!("{}={}", row["variable"].as_str().unwrap(), row["text"].as_str().unwrap());
    list::assert_superset("defaults", &items(&report["settings"]).iter().map(default).collect());
}

#[test]
fn each_setting_takes_its_values_as_written() {
    let entries = list::entries("values");
    list::assert_each("defaults", |default| {
        entries.iter().any(|entry| entry.split(' ').next() == default.split('=').next())
    });
    list::assert_each("values", |entry| {
        let (variable, values) = entry.split_once(' ').unwrap();
        values.split(' ').all(|value| {
            let report = settings(&[(variable, value)]).json();
            let row =
                report["settings"].as_array().into_iter().flatten().find(|row| row["variable"] == variable);
            row.is_some_and(|row| row["text"] == value && row["set"] == true)
                && report["warnings"] == json!([])
        })
    });
}
