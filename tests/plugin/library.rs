//! The file itself: what it exports and needs.

use std::fs;
use std::process::Command;

use crate::rig::*;

/// binutils comes with the linker that built the library.
fn inspect(tool: &str, options: &[&str]) -> String {
    let output = Command::new(tool).args(options).arg(Keel::path()).env("LC_ALL", "C").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_exports_the_tables_and_the_functions_of_keel_h_and_no_more() {
    let functions = [
        "keel_cancel_all",
        "keel_drain_events",
        "keel_last_error",
        "keel_on_session_end",
        "keel_record_event",
        "keel_record_event_on_stream",
        "keel_snapshot",
        "keel_version",
        "minibatch_begin_hook",
    ];
    let header = include_str!("../../nccl-headers/keel.h");
    assert!(functions.iter().all(|name| header.replace('*', "").contains(&format!(" {name}("))));
    let mut expected: Vec<_> = VERSIONS.map(|version| format!("ncclNetPlugin_v{version}")).collect();
    expected.extend(functions.map(String::from));
    expected.sort();
    let symbols = inspect("nm", &["--dynamic", "--defined-only", "--format=just-symbols"]);
    assert_eq!(symbols.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn it_needs_only_the_c_runtime_and_is_never_unloaded() {
    let section = inspect("readelf", &["--dynamic"]);
    let needed: Vec<_> = section.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_runtime = |line: &&str| {
        ["[libc.so", "[libm.so", "[libgcc_s.so", "[ld-linux"].iter().any(|name| line.contains(name))
    };
    assert!(!needed.is_empty() && needed.iter().all(is_runtime), "{needed:#?}");
    assert!(section.contains("NODELETE"), "{section}");
}

#[test]
fn rccl_gets_the_same_file() {
    let rccl = Keel::path().with_file_name("librccl-net-keel.so");
    assert!(fs::read(rccl).unwrap() == fs::read(Keel::path()).unwrap());
}

#[test]
fn init_alone_starts_no_thread_and_holds_no_verbs_object() {
    case().run_bare(|rig| {
        let threads = keel_rig::census::threads();
        let _net = rig.open()?;
        assert_eq!(keel_rig::census::threads(), threads);
        assert_eq!(rig.verbs.live(), LiveObjects { contexts: 4, ..LiveObjects::default() });
        Ok(())
    });
}
