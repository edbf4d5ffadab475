//! The lists of what has been released, and the check that today's build still has all of it.
#![allow(dead_code, reason = "three test programs share this file, and each uses a part")]

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;

/// Objects whose keys are data, by the end of their path.
const MAPS: [&str; 4] = [".rates[].sessions", ".rates[].nics", ".metrics", ".labels"];
/// Fields whose values programs match on.
const KEYWORDS: [&str; 9] = ["format", "role", "state", "standing", "class", "outcome", "check", "ph", "cat"];

/// A file under `tests/released`.
pub fn path(name: &str) -> PathBuf {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|it| it.join("tests/released"));
    folders.into_iter().find(|folder| folder.is_dir()).expect("the source tree has gone").join(name)
}

pub fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap_or_else(|cause| panic!("cannot read {name}: {cause}"))
}

/// The lines of a list, without comments.
pub fn entries(list: &str) -> Vec<String> {
    let text = read(&format!("lists/{list}.txt"));
    let entries: Vec<_> =
        text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect();
    assert!(!entries.is_empty(), "the list {list} is empty");
    entries
}

#[track_caller]
pub fn assert_each(list: &str, works: impl Fn(&str) -> bool) {
    let lost: Vec<_> = entries(list).into_iter().filter(|entry| !works(entry)).collect();
    assert!(lost.is_empty(), "released, and now gone or changed (lists/{list}.txt):\n{}", lost.join("\n"));
}

/// With `KEEL_RELEASE=1`, it first adds to the list what is new.
#[track_caller]
pub fn assert_superset(list: &str, today: &BTreeSet<String>) {
    if env::var_os("KEEL_RELEASE").is_some_and(|value| value == "1") {
        let file = path(&format!("lists/{list}.txt"));
        let old = fs::read_to_string(&file).unwrap_or_default();
        let all: BTreeSet<_> = old.lines().chain(today.iter().map(String::as_str)).collect();
        fs::write(file, all.into_iter().flat_map(|line| [line, "\n"]).collect::<String>()).unwrap();
    }
    assert_each(list, |entry| today.contains(entry));
}

/// Each field's path with its type, as in `.sessions[].id integer`. A null counts only where no value was seen.
pub fn fields<'a>(documents: impl IntoIterator<Item = &'a Value>) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    documents.into_iter().for_each(|document| walk(document, String::new(), &mut found));
    let has_value = |path: &str| {
        let mut rests = found.iter().filter_map(|line| line.strip_prefix(path));
        rests.any(|rest| rest != " null" && rest.starts_with([' ', '.', '[']))
    };
    found.iter().filter(|line| !line.strip_suffix(" null").is_some_and(has_value)).cloned().collect()
}

fn walk(value: &Value, path: String, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(members) => {
            let is_map = MAPS.iter().any(|end| path.ends_with(end));
            for (key, member) in members {
                walk(member, format!("{path}.{}", if is_map { "*" } else { key }), found);
            }
            return;
        }
        Value::Array(items) => {
            items.iter().for_each(|item| walk(item, format!("{path}[]"), found));
            "array".into()
        }
        Value::String(_) if path.rsplit('.').next().is_some_and(|key| KEYWORDS.contains(&key)) => {
            value.to_string()
        }
        Value::String(_) => "string".into(),
        Value::Number(number) => if number.is_f64() { "float" } else { "integer" }.into(),
        Value::Bool(_) => "boolean".into(),
        Value::Null => "null".into(),
    };
    found.insert(format!("{path} {kind}"));
}

/// `today` must have every value of `stored` in the same place. Its objects may have more fields.
#[track_caller]
pub fn assert_contains(today: &Value, stored: &Value, path: &str) {
    match (today, stored) {
        (Value::Object(today), Value::Object(stored)) => {
            for (key, stored) in stored {
                let Some(today) = today.get(key) else { panic!("{path}.{key} is lost") };
                assert_contains(today, stored, &format!("{path}.{key}"));
            }
        }
        (Value::Array(today), Value::Array(stored)) if today.len() == stored.len() => {
            for (at, (today, stored)) in today.iter().zip(stored).enumerate() {
                assert_contains(today, stored, &format!("{path}[{at}]"));
            }
        }
        _ => assert_eq!(today, stored, "{path}"),
    }
}
