//! `keel why` on what a job has left behind, and on input that is joined or piped.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use keel_rig::{DEPTH, Rank, wait_until};
use nix::sys::signal::Signal::SIGKILL;
use serde_json::{Value, json};

use crate::harness::{Job, Run, keel, ring};
use crate::why::roots;

fn why(paths: &[&Path], more: &[&str]) -> Run {
    Run::of(keel(&["why", "--json", "--after", "0.3"]).args(paths).args(more))
}

fn files(dir: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_str().unwrap().ends_with(ending)).collect()
}

fn saved(dir: &Path, job: &str) -> Vec<Value> {
    let read = |path: &PathBuf| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    files(dir, ".status.json").iter().map(read).filter(|it| it["processes"][0]["job"] == job).collect()
}

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/released/files").join(name)
}

#[test]
fn the_last_hang_is_explained_among_the_files_of_several_jobs_on_softverbs() {
    let job = Job::new();
    let dir = job.sockets();
    let start = |name| -> [Rank; 3] {
        job.ranks(&[("NCCL_KEEL_SAVE_STATUS_MSEC", "500"), ("NCCL_KEEL_JOB_ID", name)])
    };
    for (name, late) in [("first", 0), ("second", 1)] {
        let ranks = start(name);
        let streams = ring(&ranks, DEPTH);
        [late, (late + 1) % 3].into_iter().for_each(|from| streams[from].recv.set_limit(DEPTH + 1));
        wait_until("the statuses", || saved(&dir, name).len() == 3);
        // The others see this death before their own, and dump.
        ranks[2].signal(SIGKILL);
        streams[2].recv.set_limit(DEPTH + 1);
        let dumps = files(&dir, ".events").len();
        let _ = streams[2].recv.await_error();
        wait_until("a dump", || files(&dir, ".events").len() > dumps.min(late));
    }
    let ranks = start("third");
    let streams = ring(&ranks, DEPTH);
    streams[2].recv.set_limit(DEPTH + 1);
    wait_until("the statuses", || saved(&dir, "third").len() == 3);
    let has_resumed = |it: &Value| it["saved"]["resumed_ns"].is_u64();
    streams.iter().flat_map(|stream| stream.ends()).for_each(|end| end.set_limit(2 * DEPTH));
    wait_until("the end of the wait", || saved(&dir, "third").iter().all(has_resumed));
    drop(ranks);

    let run = why(&[&dir], &[]);
    assert_eq!((run.status, roots(&run)), (Some(3), json!([["never_posted", [1], [0, 2]]])), "{run:?}");
    assert!(run.out.contains("--job: first, third") && run.out.contains("stuck already"), "{run:?}");
    assert_eq!(roots(&why(&[&dir], &["--job", "first"])), json!([["never_posted", [0], [1, 2]]]));
    assert!(why(&[&dir], &["--job", "third"]).out.contains("ended by itself"));
    assert!(why(&[&dir], &["--job", "fourth"]).out.contains("no process of job fourth"));
    let dumps = files(&dir, ".events");
    let run = why(&Vec::from_iter(dumps.iter().map(PathBuf::as_path)), &[]);
    assert_eq!(
        (&roots(&run)[0][0], &roots(&run)[0][1], &roots(&run)[1]),
        (&json!("dead"), &json!([2]), &Value::Null)
    );
}

#[test]
fn nothing_is_saved_by_an_idle_job_or_when_that_is_turned_off_on_softverbs() {
    let job = Job::new();
    let [idle, off, on] = [("idle", "100"), ("off", "0"), ("on", "1000")].map(|(name, time)| {
        let dir = job.cluster.path(name);
        job.ranks::<2>(&[
            ("NCCL_KEEL_SAVE_STATUS_MSEC", time),
            ("NCCL_KEEL_HISTORY_DIR", dir.to_str().unwrap()),
        ])
    });
    // No wait of the first is as long as its setting.
    let _connected = idle[0].connect_to(&idle[1], 0);
    let statuses = |name| files(&job.cluster.path(name), ".status.json").len();
    [&off, &on].into_iter().for_each(|ranks| ring(ranks, DEPTH)[0].recv.set_limit(DEPTH + 1));
    wait_until("the statuses", || statuses("on") == 2);
    assert_eq!((statuses("idle"), statuses("off")), (0, 0));
}

#[test]
fn joined_piped_and_damaged_documents_and_a_releases_dump_are_read_offline() {
    let dir = tempfile::tempdir().unwrap();
    let (whole, joined) = (released("status-path-down.json"), dir.path().join("joined"));
    let expected = roots(&why(&[&whole], &[]));
    let document: Value = serde_json::from_slice(&fs::read(whole).unwrap()).unwrap();
    let [first, second] = [0, 1].map(|at| {
        let processes = json!([document["processes"][at]]);
        format!(r#"{{ "format": "keel-status", "version": 1, "processes": {processes:#} }}"#)
    });
    for (text, is_damaged) in
        [(format!("{first}\n{second}"), false), (format!("{first}{}{second}", &first[..99]), true)]
    {
        fs::write(&joined, text).unwrap();
        let piped =
            Run::of(keel(&["why", "--json", "--after", "0.3", "-"]).stdin(File::open(&joined).unwrap()));
        for run in [why(&[&joined], &[]), why(&[dir.path()], &[]), piped] {
            let found =
                (roots(&run), run.json()["processes"].clone(), run.out.contains("document 2: it is damaged"));
            assert_eq!(found, (expected.clone(), json!(2), is_damaged), "{run:?}");
        }
    }
    let run = why(&[&released("fatal-error.events")], &[]);
    assert_eq!((run.status, &roots(&run)[0][0]), (Some(3), &json!("dead")), "{run:?}");
    let run = why(&[&released("steps.journal")], &[]);
    assert!(run.status == Some(1) && run.out.contains("keel trace"), "{run:?}");
    fs::remove_file(joined).unwrap();
    assert_eq!(why(&[dir.path()], &[]).status, Some(1));
}
