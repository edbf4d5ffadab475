//! The step journal on disk.

use std::fs;
use std::path::{Path, PathBuf};

use keel_rig::{Cluster, Order, Rank, Side, Stream, TAG, wait_until};
use nix::unistd::gethostname;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::events::wall_ns;

const FOLDER: &str = "NCCL_KEEL_JOURNAL_DIR";

/// Any other field, such as one with payload, fails to parse.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    step: Option<u64>,
    session: u64,
    role: String,
    peer: String,
    dropped: u64,
    records: Vec<Record>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    sequence: u64,
    size: u64,
    tag: i32,
    posted_ns: u64,
    done_ns: u64,
}

fn path_of(folder: &Path, rank: &Rank, ending: &str) -> PathBuf {
    folder.join(format!("keel-{}-{}.{ending}", gethostname().unwrap().to_string_lossy(), rank.pid))
}

fn read(folder: &Path, rank: &Rank, ending: &str) -> Vec<Entry> {
    let text = fs::read_to_string(path_of(folder, rank, ending)).unwrap();
    let (header, entries) = text.split_once('\n').unwrap();
    let host = gethostname().unwrap().into_string().unwrap();
    let mut header: Value = serde_json::from_str(header).unwrap();
    assert!(header.as_object_mut().unwrap().remove("started_ns").unwrap().is_u64());
    assert_eq!(header, json!({ "format": "keel-step-journal", "version": 1, "host": host, "pid": rank.pid }));
    entries.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn sequences(entries: &[Entry]) -> Vec<u64> {
    entries.iter().flat_map(|entry| &entry.records).map(|record| record.sequence).collect()
}

fn step(stream: Stream, messages: u64) {
    let total = stream.send.progress().messages + messages;
    stream.ends().into_iter().for_each(|end| end.rank.order(Order::BeginStep));
    stream.ends().into_iter().for_each(|end| end.set_limit(total));
    stream.await_messages(total);
}

#[test]
fn each_message_is_recorded_under_its_step() {
    let (cluster, began) = (Cluster::new(), wall_ns());
    let folder = cluster.path("new/folder");
    let [sender, receiver] = cluster.pair(&[(FOLDER, folder.to_str().unwrap())]);
    let stream = sender.deliver(&receiver, 5);
    [10, 0, 30].into_iter().for_each(|messages| step(stream, messages));
    let bytes = stream.recv.progress().bytes;
    wait_until("finished steps to be written while the job runs", || {
        fs::read_to_string(path_of(&folder, &sender, "journal")).is_ok_and(|text| text.lines().count() == 3)
    });

    let mut sizes = Vec::new();
    for (rank, role, peer) in [(&sender, "sender", &receiver), (&receiver, "receiver", &sender)] {
        let session = rank.each("sessions", "id").remove(0);
        rank.shut_down();
        let entries = read(&folder, rank, "journal");
        let steps: Vec<_> = entries.iter().map(|entry| (entry.step, entry.records.len())).collect();
        assert_eq!(steps, [(None, 5), (Some(0), 10), (Some(2), 30)]);
        assert_eq!(sequences(&entries), Vec::from_iter(0..45));
        for entry in &entries {
            assert_eq!((&*entry.role, &entry.peer, entry.dropped), (role, &peer.name(), 0));
            assert_eq!(session, entry.session);
        }
        let records = || entries.iter().flat_map(|entry| &entry.records);
        assert!(records().all(|record| record.tag == TAG));
        assert!(records().all(|record| [began, record.posted_ns, record.done_ns, wall_ns()].is_sorted()));
        sizes.push(records().map(|record| record.size).collect::<Vec<_>>());
    }
    assert_eq!(sizes[0], sizes[1]);
    assert_eq!(sizes[0].iter().sum::<u64>(), bytes);
}

#[test]
fn the_files_stay_within_their_limit_and_keep_the_newest() {
    const LIMIT: u64 = 16 << 10;
    let cluster = Cluster::new();
    let folder = cluster.path("journals");
    let settings = [(FOLDER, folder.to_str().unwrap()), ("NCCL_KEEL_JOURNAL_MAX_BYTES", &LIMIT.to_string())];
    let (sender, receiver) = (cluster.rank(Side::A, &settings), cluster.rank(Side::B, &[]));
    let stream = sender.deliver(&receiver, 0);
    (0..30).for_each(|_| step(stream, 20));
    // More than a comm keeps of one step, and more than fits in a file.
    step(stream, 5000);
    step(stream, 60);
    [&sender, &receiver].into_iter().for_each(Rank::shut_down);

    let sizes: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).collect();
    assert!(sizes.len() == 2 && sizes.iter().sum::<u64>() <= LIMIT, "{sizes:?}");
    let entries: Vec<_> =
        ["journal.old", "journal"].iter().flat_map(|end| read(&folder, &sender, end)).collect();
    let [.., long, last] = &entries[..] else { panic!("the last two steps are missing") };
    assert_eq!((long.step, long.dropped + long.records.len() as u64), (Some(30), 5000));
    assert_eq!((last.step, last.dropped, last.records.len()), (Some(31), 0, 60));
    assert!(entries[0].step > Some(0) && sequences(&entries).is_sorted());
}

#[test]
fn an_unwritable_folder_costs_one_warning() {
    let cluster = Cluster::new();
    // Permissions would not stop root.
    fs::write(cluster.path("file"), "").unwrap();
    let folder = cluster.path("file/journals");
    let [sender, receiver] = cluster.pair(&[(FOLDER, folder.to_str().unwrap())]);
    let stream = sender.deliver(&receiver, 0);
    (0..5).for_each(|_| step(stream, 20));
    wait_until("the warning", || !sender.warnings().is_empty());
    sender.warning(&[FOLDER, folder.to_str().unwrap()]);
    step(stream, 20);
    assert_eq!(sender.warnings().len(), 1);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn an_exit_without_finalize_loses_no_record_and_a_forked_child_adds_none() {
    let cluster = Cluster::new();
    let folder = cluster.path("journals");
    let [sender, receiver] =
        [Side::A, Side::B].map(|side| cluster.process(side, &[(FOLDER, folder.to_str().unwrap())]));
    // This table has no `finalize`.
    [&sender, &receiver].into_iter().for_each(|rank| rank.order(Order::Init { table: 8 }));
    let stream = sender.deliver(&receiver, 0);
    [10, 20].into_iter().for_each(|messages| step(stream, messages));
    cluster.fork(&sender).exit();
    sender.exit();
    receiver.order(Order::CloseAll);
    receiver.exit();
    for rank in [&sender, &receiver] {
        assert_eq!(sequences(&read(&folder, rank, "journal")), Vec::from_iter(0..30));
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
