//! An application's own events, through `keel.h` from C. A fake driver stands in for CUDA's and HIP's.

use std::fs;
use std::process::Command;

use keel::observe::event::{Class, Value};
use keel::observe::reader::read;
use tempfile::TempDir;

use crate::c::{compile, output_of, output_of_example};
use crate::events::{events_in, field};

/// The program's name for it, the driver's file, and its function.
const PLATFORMS: [[&str; 3]; 2] =
    [["cuda", "libcuda.so.1", "cuLaunchHostFunc"], ["hip", "libamdhip64.so", "hipLaunchHostFunc"]];

fn run(folder: &TempDir, arguments: &[&str]) -> String {
    let program =
        compile(include_str!("streams/program.c"), folder.path(), "program", &["-lnccl-net-keel", "-ldl"]);
    output_of(Command::new(program).args(arguments).current_dir(folder))
}

fn with_driver(file: &str, function: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let options = ["-shared", "-fPIC", "-pthread", &format!("-DLAUNCH={function}")];
    compile(include_str!("streams/driver.c"), folder.path(), file, &options);
    folder
}

#[test]
fn an_event_gets_the_time_at_which_its_stream_reaches_it() {
    for [platform, file, function] in PLATFORMS {
        let drained = run(&with_driver(file, function), &[platform, file]);
        let events = events_in(drained.as_bytes());
        let mut kinds: Vec<_> = events.iter().map(|event| &*event.kind).collect();
        kinds.dedup();
        assert_eq!((kinds, events.len()), (vec!["first", "second", "third", "more", "last"], 4099));
        assert!(events.is_sorted_by_key(|event| event.time_ns));
        assert_eq!(
            (events[1].class, &events[1].session),
            (Class::Application, &Some(Value::Text("request 7".into())))
        );
        assert_eq!(
            (&*field(&events[1], "layer"), &events[1].fields["bytes"]),
            ("attention", &Value::Integer(-5))
        );
        assert_eq!(read(drained.as_bytes()).unwrap().iter().map(|part| part.dropped).sum::<u64>(), 1);
    }
}

#[test]
fn without_a_driver_the_error_says_so() {
    for [platform, file, function] in PLATFORMS {
        let too_old = run(&with_driver(file, "something_else"), &[platform]);
        assert!(too_old.contains(function), "{too_old}");
        let (folder, known) =
            (TempDir::new().unwrap(), Command::new("/sbin/ldconfig").arg("-p").output().unwrap());
        // Empty files hide this host's own driver, if it has one.
        for name in
            String::from_utf8_lossy(&known.stdout).split_whitespace().filter(|word| word.starts_with(file))
        {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let error = run(&folder, &[platform]).replace(&format!("{}/", folder.path().display()), "");
        assert!(error.contains(&format!("no {} driver: {file}", platform.to_uppercase())), "{error}");
    }
}

#[test]
fn bad_arguments_are_refused_and_a_small_buffer_loses_nothing() {
    let events = events_in(run(&TempDir::new().unwrap(), &["misuse"]).as_bytes());
    assert_eq!(events.iter().map(|event| &*event.kind).collect::<Vec<_>>(), ["\"\n\u{fffd}"]);
}

#[test]
fn the_manuals_c_works() {
    let events = events_in(output_of_example(include_str!("../../docs/tracing.md")).as_bytes());
    assert_eq!(events.iter().map(|event| &*event.kind).collect::<Vec<_>>(), ["step", "checkpoint"]);
}
