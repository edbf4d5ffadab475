//! The released exports, the declarations of `keel.h`, and the JSON that `keel_on_session_end` gives.

#[path = "../released/list.rs"]
mod list;

use std::process::Command;

use crate::rig::*;

#[test]
fn each_function_is_exported_and_each_table_has_its_size() {
    let options = ["--dynamic", "--defined-only", "--portability", "--radix=d"];
    let symbols = Command::new("nm").args(options).arg(Keel::path()).output().unwrap().stdout;
    let describe = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, "T", ..] => format!("{name} function"),
        [name, _, _, size] => format!("{name} {} bytes", size.trim_start_matches('0')),
        _ => line.to_owned(),
    };
    list::assert_superset("exports", &String::from_utf8(symbols).unwrap().lines().map(describe).collect());
}

#[test]
fn keel_h_keeps_its_declarations() {
    let headers = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/nccl-headers");
    let mut cc = Command::new("cc");
    let output = cc.args(["-fsyntax-only", headers]).arg(list::path("lists/keel_h.c")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_end_of_a_session_keeps_its_fields() {
    case().run(|rig, net| {
        let ends = Keel::load().watch_ends();
        let Pair { send, recv } = net.pair(0, 1)?;
        send.close()?;
        eventually("both ends to close", || ends.lock().unwrap().len() == 2);
        recv.close()?;
        let peer = rig.open_peer()?;
        let _pair = net.pair_with(0, &peer, 1)?;
        Keel::load().cancel_all();
        eventually("this end to be cancelled", || ends.lock().unwrap().len() == 3);
        list::assert_superset("json/session-end", &list::fields(ends.lock().unwrap().iter()));
        Ok(())
    });
}
