//! Which plugin each release takes. `testbed/doctor-test` holds these rules against NVIDIA's own loader.

use std::fs;

use super::{Host, PLUGIN, built_plugin, stub};
use crate::harness::Run;

const KEEL_FILE: &str = "lib/libnccl-net-keel.so";

#[test]
fn a_plugin_that_is_not_found_fails_and_the_built_in_copy_moves_the_data() {
    let mut host = Host::simple();
    host.write("lib/keel/notes", "");
    host.doctor(&[]).is_healthy().count(0, "note", "plugin", &["cannot open"]);
    let dir = format!("-> add {} to LD_LIBRARY_PATH", keel_driver::build_dir().display());
    let report = host.unset("LD_LIBRARY_PATH").doctor(&[]);
    report.fails("plugin", &["finds no file", PLUGIN, "The job would fail", &dir]);
    report.has("ok", "loopback", &["the copy of Keel in this tool"]);
    assert!(report.0["plugin"].is_null());
}

#[test]
fn nccl_net_plugin_unset_none_or_empty() {
    let mut host = Host::simple();
    host.unset("NCCL_NET").unset("NCCL_NET_PLUGIN");
    let remedy = "-> set NCCL_NET_PLUGIN=keel";
    host.doctor(&[])
        .fails("plugin", &["NCCL_NET_PLUGIN unset", "libnccl-net.so", "built-in transport", remedy]);
    host.link("lib/libnccl-net.so", &built_plugin());
    host.doctor(&[]).warns("plugin", &["NCCL_NET is unset", "-> NCCL_NET=keel"]);
    host.set("NCCL_NET_PLUGIN", "none").doctor(&[]).fails("plugin", &["looks for no plugin", remedy]);
    host.set("NCCL_NET_PLUGIN", "").doctor(&["--nccl", "2.27"]).fails("plugin", &["looks for no plugin"]);
    host.doctor(&["--nccl", "2.26"]).count(0, "failure", "", &[]);
}

#[test]
fn nccl_net_that_names_something_else() {
    let mut host = Host::simple();
    host.set("NCCL_NET", "KEEL").doctor(&[]).is_healthy();
    host.set("NCCL_NET", "IB")
        .doctor(&[])
        .fails("plugin", &["NCCL_NET=\"IB\"", "built-in", "-> set NCCL_NET=keel"]);
    host.set("NCCL_NET", "").doctor(&[]).fails("plugin", &["The job would fail", "-> set NCCL_NET=keel"]);
}

#[test]
fn each_release_has_its_own_rules() {
    let mut host = Host::simple();
    let path = host.path(KEEL_FILE).display().to_string();
    let releases = ["2.20.5", "2.21.5", "2.27.3", "2.27.5"];
    for (value, taken) in [
        ("keel", [true, true, true, true]),
        (path.as_str(), [false, true, false, true]),
        (PLUGIN, [false, true, true, true]),
        ("absent,keel", [false, false, true, true]),
    ] {
        host.set("NCCL_NET_PLUGIN", value);
        assert_eq!(
            releases.map(|release| host.doctor(&["--nccl", release]).0["passed"] == true),
            taken,
            "{value}"
        );
    }
    host.doctor(&[]).warns("plugin", &["NCCL 2.18 to 2.26 would not take Keel", "-> --nccl"]);
    host.doctor(&["--nccl", "2.12"]).fails("nccl", &["too old"]);
}

#[test]
fn another_plugin_in_the_way() {
    let mut host = Host::simple();
    host.link("lib/libnccl-net-other.so", stub());
    host.set("NCCL_NET_PLUGIN", "other,keel");
    let newest = ["--nccl", "2.30.7"];
    host.doctor(&newest).is_healthy().has("note", "plugin", &["\"other\", which NCCL_NET does not name"]);
    host.unset("NCCL_NET")
        .doctor(&newest)
        .fails("plugin", &["another plugin, \"other\"", "-> set NCCL_NET=keel"]);
    let report = host.set("STUB_NO_DEVICE", "1").doctor(&newest);
    report.warns("plugin", &["NCCL_NET is unset"]).has("note", "plugin", &["finds no device"]);

    host.link("lib/libnccl-net.so", &built_plugin());
    host.link("earlier/libnccl-net.so", stub());
    let path = format!("{}:{}", host.path("earlier").display(), host.path("lib").display());
    host.unset("NCCL_NET_PLUGIN").set("LD_LIBRARY_PATH", path);
    host.doctor(&newest)
        .fails("plugin", &["another plugin", "earlier/libnccl-net.so", "-> set NCCL_NET_PLUGIN=keel"]);
}

#[test]
fn a_file_that_is_damaged_or_no_plugin_or_crashes() {
    let mut host = Host::simple();
    host.write(KEEL_FILE, "not a library");
    host.doctor(&[]).fails("plugin", &["file too short", "-> replace or remove"]);
    host.link(KEEL_FILE, &softverbs_control::library_path());
    host.doctor(&[]).fails("plugin", &["has no table", "-> replace or remove"]);
    host.link(KEEL_FILE, stub());
    host.set("STUB_ON_LOAD", "crash").doctor(&[]).fails("plugin", &["crashed with SIGABRT", "-> reinstall"]);
}

#[test]
fn a_file_of_another_version_is_named() {
    let host = Host::simple();
    // The string that `keel_version` returns.
    let own = concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes();
    let mut library = fs::read(built_plugin()).unwrap();
    while let Some(at) = library.windows(own.len()).position(|window| window == own) {
        library[at] = b'9';
    }
    host.write(KEEL_FILE, library);
    host.doctor(&[]).warns("plugin", &[KEEL_FILE, "is Keel 9", env!("CARGO_PKG_VERSION"), "-> stale copy"]);
}

#[test]
fn a_files_error_is_read_whole_by_its_marks_or_in_the_words_of_a_release_without_them() {
    let mut host = Host::simple();
    host.link(KEEL_FILE, stub());
    let report = host.set("STUB_NAME", "keel").set("STUB_FAILS", "1").doctor(&[]);
    report.fails("loopback", &[": the start and the rest"]).has("warning", "plugin", &["is Keel 0.0.7"]);
    let report = host.set("STUB_VERSION", "8.0.0").doctor(&[]);
    report.fails("loopback", &[": the start and the rest"]).has("warning", "plugin", &["is Keel 8.0.0"]);
}

#[test]
fn the_releases_that_forget_the_name_are_told_of_until_that_is_cured() {
    let mut host = Host::simple();
    host.link("lib/libnccl.so.2", stub());
    let words = ["2.28.3 to 2.29.7", "-> NCCL_NET_PLUGIN_REF_COUNT=1"];
    host.doctor(&[]).warns("plugin", &words).has("ok", "nccl", &["NCCL 2.29.7, in", "lib/libnccl.so.2"]);
    host.doctor(&["--nccl", "2.30.3"]).is_healthy();
    host.set("NCCL_NET_PLUGIN_REF_COUNT", "1").doctor(&[]).is_healthy();
    host.unset("NCCL_NET_PLUGIN_REF_COUNT");
    for alias in ["lib/libnccl-net.so", "lib/keel-aliases/libnccl-net.so"] {
        let link = host.link(alias, &host.path(KEEL_FILE));
        host.doctor(&[]).is_healthy();
        fs::remove_file(link).unwrap();
    }
}

#[test]
fn rccl_has_its_own_names_and_files() {
    let mut host = Host::simple();
    host.unset("NCCL_NET_PLUGIN").write(".rccl.conf", "NCCL_NET_PLUGIN=keel\n");
    host.doctor(&["--rccl", "2.30"]).fails("plugin", &["RCCL 2.30 finds no file", "librccl-net-keel.so"]);
    host.link("lib/librccl-net-keel.so", &built_plugin());
    host.doctor(&["--rccl", "2.30"]).is_healthy().has("note", "plugin", &["NCCL", "finds no file"]);
    host.doctor(&[]).fails("plugin", &["NCCL_NET_PLUGIN unset"]).has(
        "note",
        "plugin",
        &["RCCL", "takes Keel"],
    );
    host.link("lib/librccl.so.1", stub());
    assert_eq!(host.doctor(&[]).0["library"]["name"], "RCCL");
}

#[test]
fn a_bad_release_or_library_is_refused() {
    let host = Host::simple();
    let run = |value| Run::of(&mut host.command(&["doctor", "--nccl", value]));
    let (bad, missing) = (run("latest"), run("/nonexistent/libnccl.so.2"));
    assert!(bad.status == Some(2) && bad.err.contains("such as 2.27"), "{bad:?}");
    assert!(missing.status == Some(1) && missing.err.contains("No such file"), "{missing:?}");
}
