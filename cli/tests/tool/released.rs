//! The tool's share of what has been released. The lists and the stored files are in `tests/released`.

mod host_on_softverbs;
mod job_on_softverbs;
#[path = "../../../tests/released/list.rs"]
mod list;
mod stored_offline;
mod usage_offline;

use serde_json::Value;

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no array"))
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
