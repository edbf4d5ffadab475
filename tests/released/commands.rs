//! The make targets and the testbed's commands, and the results that the benchmark stored.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use keel_driver::build_dir;
use serde_json::Value;

use crate::list;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn program(name: &str) -> Command {
    let path = build_dir().join(name);
    assert!(path.exists(), "there is no {name}; run `make test-programs` first");
    Command::new(path)
}

#[test]
fn each_make_target_has_a_recipe_or_prerequisites() {
    let mut make = Command::new("make");
    make.args(["--print-data-base", "--no-builtin-rules", "--question", "Makefile"]);
    let database = output(make.current_dir(ROOT).env("LC_ALL", "C").env_remove("MAKEFLAGS"));
    list::assert_each("make-targets", |target| {
        database.split("\n\n").any(|rule| {
            let prerequisites = rule.lines().find_map(|line| line.strip_prefix(target)?.strip_prefix(':'));
            prerequisites.is_some_and(|names| !names.trim().is_empty() || rule.contains("\n\t"))
        })
    });
}

/// Running them would boot guests and fetch files, so this only reads them.
#[test]
fn each_script_is_executable_and_names_its_arguments() {
    list::assert_each("scripts", |entry| {
        let mut words = entry.split(' ');
        let path = Path::new(ROOT).join(words.next().unwrap());
        let Ok(text) = fs::read_to_string(&path) else { return false };
        let known: Vec<_> = text.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c)).collect();
        path.metadata().unwrap().permissions().mode() & 0o100 != 0 && words.all(|word| known.contains(&word))
    });
}

/// clap refuses a bad argument before it reaches a `--help` at the end.
#[test]
fn each_command_line_of_the_testbeds_programs_is_accepted() {
    list::assert_each("testbed-commands", |line| {
        let mut words = line.split(' ');
        program(words.next().unwrap()).args(words).arg("--help").output().unwrap().status.success()
    });
}

#[test]
fn the_benchmark_shows_and_rewrites_stored_results_whole() {
    let name = "files/benchmark-results.json";
    let stored: Value = serde_json::from_str(&list::read(name)).unwrap();
    let tables = output(program("keel-bench").arg("show").arg(list::path(name)));
    for measurement in stored["measurements"].as_array().unwrap() {
        for figure in measurement["figures"].as_array().unwrap() {
            assert!(tables.contains(figure["name"].as_str().unwrap()), "no {} in\n{tables}", figure["name"]);
        }
    }
    assert!(tables.contains("2.46x (2.44 to 2.47)"), "the ratio of fused rails is not in\n{tables}");

    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.md");
    fs::copy(Path::new(ROOT).join("docs/performance.md"), &page).unwrap();
    output(program("keel-bench").arg("render").arg(&page).arg(list::path(name)));
    let rewritten = serde_json::from_slice(&fs::read(page.with_extension("json")).unwrap()).unwrap();
    list::assert_contains(&rewritten, &stored, name);
}
