//! Settings and `nccl.conf`, as NCCL reads them.

use serde_json::{Value, json};

use super::{Diagnosis, Host};
use crate::harness::Run;

fn setting<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["settings"]
        .as_array()
        .unwrap()
        .iter()
        .find(|setting| setting["variable"] == name)
        .unwrap_or(&Value::Null)
}

/// A host whose file has to supply `name`.
fn with_file(name: &str, contents: impl AsRef<[u8]>, options: &[&str]) -> Diagnosis {
    let mut host = Host::simple();
    let file = host.write("job.conf", contents);
    host.unset(name).set("NCCL_CONF_FILE", file).doctor(options)
}

#[test]
fn the_environment_wins_and_then_the_first_line() {
    let mut host = Host::simple();
    let file =
        host.write(".nccl.conf", "# x=1\nNCCL_IB_TC=8\n\nNCCL_IB_SL=1\nNCCL_IB_TC=9\nNCCL_IB_TIMEOUT=5");
    let line = |number| format!("{}:{number}", file.display());
    let report = host.set("NCCL_IB_SL", "").doctor(&[]);
    report.warns("settings", &[&line(5), "line 2 has set NCCL_IB_TC", "-> delete"]);
    let row =
        |name| json!(["text", "source", "overrides"].map(|field| setting(&report.0, name)[field].clone()));
    assert_eq!(row("NCCL_IB_TC"), json!(["8", line(2), [line(5)]]));
    assert_eq!(row("NCCL_IB_SL"), json!(["", "environment", [line(4)]]));
    assert_eq!(row("NCCL_IB_TIMEOUT"), json!(["5", line(6), []]));
}

#[test]
fn nccl_conf_file_replaces_the_users_file_from_2_23() {
    let mut host = Host::simple();
    host.write(".nccl.conf", "NCCL_IB_SL=1\n");
    let file = host.write("job.conf", "NCCL_IB_TC=8\n");
    let report = host.set("NCCL_CONF_FILE", file).doctor(&["--nccl", "2.30"]);
    assert!(
        setting(&report.is_healthy().0, "NCCL_IB_SL").is_null()
            && setting(&report.0, "NCCL_IB_TC")["text"] == "8"
    );
    let report = host.doctor(&["--nccl", "2.22.3"]);
    assert!(setting(&report.warns("settings", &["ignores NCCL_CONF_FILE"]).0, "NCCL_IB_TC").is_null());
    let (missing, dir) = (host.path("missing"), host.path("lib"));
    host.set("NCCL_CONF_FILE", missing).doctor(&[]).warns("settings", &["does not exist", "-> unset it"]);
    host.set("NCCL_CONF_FILE", dir).doctor(&[]).warns("settings", &["not a regular file"]);
}

#[test]
fn a_line_that_nccl_misreads_is_named_and_has_its_real_effect() {
    for (line, flaw) in [
        ("\u{feff}NCCL_NET_PLUGIN=keel", "byte order mark"),
        ("export NCCL_NET_PLUGIN=keel", "the word export"),
        ("NCCL_NET_PLUGIN = keel", "with the space"),
        ("\tNCCL_NET_PLUGIN=keel", "with the space"),
        ("nccl_net_plugin=keel", "in that case"),
        ("NCCL_NET_PLUGIN=\"keel\"", "keeps the quotes"),
        ("NCCL_NET_PLUGIN=keel ", "keeps the space"),
        ("NCCL_NET_PLUGIN=keel # ours", "keeps the comment"),
        ("NCCL_NET_PLUGIN=keel;", "keeps the semicolon"),
    ] {
        let report = with_file("NCCL_NET_PLUGIN", line, &[]);
        report.fails("plugin", &["finds no file"]).has("warning", "settings", &[]);
        report.has("warning", "settings", &["job.conf:1", flaw, "-> write NCCL_NET_PLUGIN=keel"]);
    }
    let utf_16: Vec<u8> =
        "\u{feff}NCCL_NET_PLUGIN=keel\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (contents, flaw) in [
        (&utf_16[..], "UTF-16"),
        (b"# ours\rNCCL_NET_PLUGIN=keel\r".as_slice(), "bare carriage returns"),
        (b"NCCL_NET_PLUGIN: keel".as_slice(), "has no ="),
        (b"NCCL_NET_PLUGIN=$PLUGIN".as_slice(), "expands nothing"),
    ] {
        with_file("NCCL_NET_PLUGIN", contents, &[]).fails("plugin", &[]).has("warning", "settings", &[flaw]);
    }
}

#[test]
fn crlf_breaks_only_the_releases_before_2_30() {
    let with = |options: &[&str]| with_file("NCCL_NET_PLUGIN", "NCCL_NET_PLUGIN=keel\r\n", options);
    with(&["--nccl", "2.30.3"]).is_healthy();
    with(&["--nccl", "2.29.7"]).fails("plugin", &["keel\\r"]).has(
        "warning",
        "settings",
        &["CRLF", "-> dos2unix"],
    );
    with(&[]).warns("settings", &["CRLF"]).warns("plugin", &["2.18 to 2.29 would not take Keel"]);
}

#[test]
fn quotes_that_keel_forgives_still_stop_nccls_own_sockets() {
    with_file("NCCL_IB_HCA", "NCCL_IB_HCA='soft0'\n", &[]).warns("settings", &["the quotes"]);
    with_file("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME='lo'\n", &[])
        .fails("sockets", &["'lo'", "-> remove the quotes"]);
    with_file("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME=lo # ours\n", &[])
        .fails("sockets", &["letter for letter"]);
}

#[test]
fn a_library_path_in_the_file_comes_too_late() {
    let mut host = Host::simple();
    host.write(".nccl.conf", format!("LD_LIBRARY_PATH={}\n", host.path("lib").display()));
    let report = host.unset("LD_LIBRARY_PATH").doctor(&[]);
    report.fails("plugin", &["finds no file"]).has("warning", "settings", &["LD_LIBRARY_PATH has no effect"]);
}

#[test]
fn every_bad_value_of_keels_fails_and_misspelt_names_warn() {
    let mut host = Host::simple();
    host.set("NCCL_KEEL_RECOVER", "0").set("KEEL_HOLD_MSEC", "1").set("NCCL_KEL_STALL_MSEC", "1");
    let report = host.doctor(&[]);
    report.warns("settings", &["NCCL_KEEL_RECOVER\"", "nearest is NCCL_KEEL_RECOVERY", "(environment)"]);
    report.warns("settings", &["KEEL_HOLD_MSEC has no effect", "-> NCCL_KEEL_HOLD_MSEC"]);
    report.warns("settings", &["NCCL_KEL_STALL_MSEC has no effect", "-> NCCL_KEEL_STALL_MSEC"]);
    host.write(".nccl.conf", "NCCL_KEEL_DUMP=maybe\n");
    let report = host.set("NCCL_KEEL_HOLD_MSEC", "soon").doctor(&[]);
    report.fails("settings", &["NCCL_KEEL_DUMP", ".nccl.conf:1", "-> 0 (off)"]).has("ok", "loopback", &[]);
    report.fails("settings", &["NCCL_KEEL_HOLD_MSEC", "(environment)", "-> milliseconds"]);
}

#[test]
fn a_bad_value_of_nccls_is_a_warning_with_its_reading() {
    let mut host = Host::simple();
    host.write(".nccl.conf", "NCCL_IB_SL=19\n");
    host.set("NCCL_IB_TIMEOUT", "50").set("NCCL_SOCKET_IFNAME", "lo:mgmt").set("RCCL_IB_QPS_PER_P2P", "2");
    let report = host.doctor(&[]);
    report.warns("settings", &["NCCL_IB_SL=\"19\" is read as 3", ".nccl.conf:1", "-> 0 to 15"]);
    report.warns("settings", &["NCCL_IB_TIMEOUT=\"50\" is read as 0", "(environment)", "-> no timeout"]);
    report.warns("settings", &["NCCL_SOCKET_IFNAME", "is read as lo"]);
    report.warns("settings", &["RCCL_IB_QPS_PER_P2P", "no effect"]);
    report.count(6, "warning", "", &[]).has("ok", "loopback", &[]);
    let shown = Run::of(&mut host.command(&["settings", "--json"])).json();
    assert_eq!(setting(&shown, "NCCL_IB_SL")["text"], "3");
}

#[test]
fn a_limit_that_no_ring_fits_under_fails() {
    let report = Host::simple().set("NCCL_KEEL_MAX_REGISTERED_BYTES", "4M").doctor(&[]);
    report.fails("settings", &["NCCL_KEEL_MAX_REGISTERED_BYTES is 4194304", "-> raise or unset it"]);
}

#[test]
fn the_other_commands_see_the_file_too() {
    let host = Host::on(softverbs_control::Topology::roce(2));
    let file = host.write(".nccl.conf", "NCCL_IB_HCA=soft1\nexport NCCL_IB_TC=8\n");
    let source = format!("{}:1", file.display());
    let run = |arguments: &[&str]| Run::of(&mut host.command(arguments));
    let report = run(&["settings", "--json"]).json();
    let expected = json!({ "variable": "NCCL_IB_HCA", "text": "soft1", "set": true, "source": source });
    assert_eq!(
        (setting(&report, "NCCL_IB_HCA"), &setting(&report, "NCCL_IB_TC")["set"]),
        (&expected, &json!(false))
    );
    assert!(report["warnings"][0].as_str().unwrap().contains("write NCCL_IB_TC=8"), "{report}");
    assert!(run(&["settings"]).out.contains(&source));
    let devices = |options: &[&str]| {
        run(&[&["devices", "--json"], options].concat()).json()["devices"].as_array().unwrap().len()
    };
    assert_eq!((devices(&[]), devices(&["--rccl"])), (1, 2));
    host.doctor(&[]).has("ok", "loopback", &[]).has("ok", "loopback", &["soft1"]);
}
