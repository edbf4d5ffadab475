//! The settings in force, where each comes from, and those that are wrong or have no effect.

use anyhow::Result;
use keel::config::Config;

use super::finding::{Check, Finding, Level};
use crate::child::EnvChange;
use crate::nccl::{Environment, Variable};

const LIST_THEM: &str = "correct or unset it; `keel settings` lists the names";

/// NCCL's variables and Keel's.
pub fn in_force(environment: &Environment) -> impl Iterator<Item = &Variable> {
    environment.variables().filter(|variable| {
        ["NCCL_", "RCCL_"].iter().any(|prefix| variable.name.starts_with(prefix))
            || is_setting(&variable.name)
    })
}

/// Checks each setting. Returns the good ones, so that the other checks can go on, and the changes that give a child
/// the same.
pub fn check(environment: &Environment, findings: &mut Vec<Finding>) -> Result<(Config, Vec<EnvChange>)> {
    findings.push(Check::Settings.ok(match &environment.files[..] {
        [] => "no configuration file".into(),
        files => format!("read {}", files.join(", then ")),
    }));
    let (mut good, mut changes, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    let shown: Vec<_> = in_force(environment).map(|variable| &variable.name).collect();
    for variable @ Variable { name, text, source, overrides } in environment.variables() {
        let split_message = |level, message: &str| {
            let mut finding = Check::Settings.split_message(level, message, LIST_THEM);
            finding.text += &format!(" ({source})");
            finding
        };
        let is_ours = name.to_uppercase().contains("NCCL_") || shown.contains(&name);
        let warnings = match is_ours.then(|| Config::from_vars([(name, text)])).transpose() {
            Ok(alone) => alone.map_or(Vec::new(), |alone| alone.warnings),
            Err(error) => {
                problems.push(split_message(Level::Failure, &error.to_string()));
                changes.push((name.clone(), None));
                continue;
            }
        };
        good.push((name, text));
        changes.extend(variable.is_from_file().then(|| (name.clone(), Some(text.clone()))));
        if let Some(warning) = warnings.first() {
            problems.push(split_message(Level::Warning, warning));
        } else if let Some(meant) = with_correct_prefix(name) {
            let text = format!("{name} has no effect ({source})");
            problems.push(Check::Settings.warn(text, format!("did you mean {meant}?")));
        } else if shown.contains(&name) {
            let overridden: String = overrides.iter().map(|source| format!(", over {source}")).collect();
            findings.push(Check::Settings.ok(format!("{name}={text} ({source}{overridden})")));
        }
    }
    findings.extend(environment.file_warnings.iter().map(|it| Check::Settings.warn(&it.text, &it.remedy)));
    findings.extend(problems);
    if environment.get("NCCL_ENV_PLUGIN").is_some_and(|plugin| !plugin.text.eq_ignore_ascii_case("none")) {
        let text = "values from NCCL_ENV_PLUGIN reach NCCL only: neither Keel nor this check sees them";
        findings.push(Check::Settings.note(text));
    }
    Ok((Config::from_vars(good)?, changes))
}

fn is_setting(name: &str) -> bool {
    static DEFAULTS: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::default);
    DEFAULTS.values.iter().any(|value| value.variable == name)
}

/// The setting meant by `KEEL_X`, `NCCL_KEL_X` or `RCCL_KEEL_X`. The library notices typos only after the right prefix.
fn with_correct_prefix(name: &str) -> Option<String> {
    let rest = name.strip_prefix("NCCL_").or_else(|| name.strip_prefix("RCCL_")).unwrap_or(name);
    let (word, rest) = rest.split_once('_')?;
    let meant = format!("NCCL_KEEL_{rest}");
    (word.starts_with('K') && meant != name && is_setting(&meant)).then_some(meant)
}
