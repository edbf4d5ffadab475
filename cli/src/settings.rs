//! `keel settings`

use keel::config::Config;
use serde_json::json;

use crate::output::{Report, pretty, table};

pub fn report(as_json: bool) -> Report {
    match Config::from_env() {
        Err(error) => Report::failure(error, as_json),
        Ok(config) if as_json => {
            Report::success(pretty(json!({ "settings": config.values, "warnings": config.warnings })))
        }
        Ok(config) => {
            let rows = config.values.into_iter().map(|value| {
                let source = if value.set { "environment" } else { "default" };
                [
                    value.variable.into(),
                    source.into(),
                    if value.text.is_empty() { "unset".into() } else { value.text },
                ]
            });
            Report::success(table(["VARIABLE", "SOURCE", "VALUE"], rows))
        }
    }
}
