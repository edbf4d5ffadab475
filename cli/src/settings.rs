//! `keel settings`

use anyhow::Result;
use keel::config::Value;
use serde::Serialize;
use serde_json::json;

use crate::nccl::NcclArgs;
use crate::output::{Report, pretty, table};

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    value: &'a Value,
    /// `default`, `environment` or `FILE:LINE`.
    source: &'a str,
}

pub fn report(nccl: &NcclArgs, as_json: bool) -> Result<Report> {
    let environment = nccl.environment()?;
    let config = environment.config()?;
    let rows = config.values.iter().map(|value| {
        let given = environment.get(value.variable).filter(|_| value.set);
        Row { value, source: given.map_or("default", |variable| &variable.source) }
    });
    Ok(Report::success(if as_json {
        let warnings: Vec<_> = environment.warnings().chain(config.warnings.iter().cloned()).collect();
        pretty(json!({ "version": 1, "settings": rows.collect::<Vec<_>>(), "warnings": warnings }))
    } else {
        let cells = |Row { value, source }: Row| {
            [value.variable, source, if value.text.is_empty() { "unset" } else { &value.text }]
                .map(String::from)
        };
        table(["VARIABLE", "SOURCE", "VALUE"], rows.map(cells))
    }))
}
