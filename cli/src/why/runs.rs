//! Chooses, among the files of many runs and of many moments, those that describe the last hang or failure.

use std::collections::{BTreeSet, HashMap};

use keel::observe::status::Status;

use super::graph;
use super::input::Source;
use super::process_index::NS_PER_MS;
use crate::document::Document;
use crate::output::abridged;
use crate::units::{millis, plural};

const MAX_JOBS: usize = 8;

/// Returns the documents to judge. `notes` hears of those that are left out.
pub fn choose(mut sources: Vec<Source>, notes: &mut Vec<String>) -> Vec<Document> {
    let has_content = |it: &&Source| !it.document.processes.is_empty() || !it.document.stopped.is_empty();
    let order = |it: &Source| (is_unresolved(it), resumed_ns(it).is_some() && waits(it), time_ns(it));
    if let Some(last) = sources.iter().filter(has_content).max_by_key(|it| order(it)) {
        let (last, resumed) = (order(last), resumed_ns(last).map(|resumed| (resumed, since_ns(last))));
        keep_run(&mut sources, |it| order(it) == last, notes);
        let open = sources.iter().filter(has_content).filter(|it| is_unresolved(it));
        let began_ns = open.map(since_ns).min().or(resumed.map(|(_, since_ns)| since_ns));
        sources.retain(|it| resumed_ns(it).is_none_or(|resumed| Some(resumed) >= began_ns));
        notes.extend(resumed.map(|(resumed_ns, since_ns)| {
            let lasted = millis(resumed_ns.saturating_sub(since_ns) / NS_PER_MS);
            format!("This wait ended by itself within {lasted}, and the job went on.")
        }));
        drop_dumps_after_hang(&mut sources, notes);
    }
    let left_out = sources
        .iter()
        .filter_map(|it| it.document.saved)
        .map(|it| it.left_out)
        .fold(0, usize::saturating_add);
    if left_out > 0 {
        notes.push(format!("The saved statuses had no room for {}.", plural(left_out, "connection")));
    }
    by_host(sources)
}

/// Keeps the processes that are connected with the last, and those that ran at the same time.
fn keep_run(sources: &mut Vec<Source>, is_last: impl Fn(&Source) -> bool, notes: &mut Vec<String>) {
    let mut first_with = HashMap::new();
    let mentions = sources.iter().enumerate().flat_map(|(at, it)| ids(&it.document).map(move |id| (at, id)));
    let links: Vec<_> = mentions.map(|(at, id)| [at, *first_with.entry(id).or_insert(at)]).collect();
    let run_of = graph::components(sources.len(), links.into_iter());
    let mut spans = HashMap::<_, (u64, u64)>::new();
    for (source, run) in sources.iter().zip(&run_of) {
        let (start, end) = spans.entry(run).or_insert((u64::MAX, 0));
        (*start, *end) = (started_ns(source).min(*start), time_ns(source).max(*end));
    }
    let Some((start, end)) = sources.iter().position(is_last).map(|at| spans[&run_of[at]]) else { return };
    let (mut runs, mut count, mut jobs) = (run_of.iter(), 0, BTreeSet::new());
    sources.retain(|source| {
        let is_kept = runs.next().is_some_and(|run| spans[run].0 <= end && start <= spans[run].1);
        if !is_kept {
            count += source.document.processes.len() + source.document.stopped.len();
            jobs.extend(statuses(source).filter_map(|status| status.job.clone()));
        }
        is_kept
    });
    if count > 0 {
        let jobs = abridged(jobs, MAX_JOBS, "").join(", ");
        let hint = if jobs.is_empty() { String::new() } else { format!(", or their job with --job: {jobs}") };
        notes.push(format!(
            "Left out, as of another run: {}. To see them, give only their files{hint}.",
            plural(count, "report")
        ));
    }
}

/// The kill that ends a hang makes errors of its own.
fn drop_dumps_after_hang(sources: &mut Vec<Source>, notes: &mut Vec<String>) {
    let hangs = sources.iter().filter(|it| it.document.saved.is_some() && is_unresolved(it));
    let Some(saved_ns) = hangs.map(time_ns).min() else { return };
    let failed_ns =
        |it: &Source| statuses(it).flat_map(|it| &it.failed_sessions).filter_map(|it| it.ended_ns).min();
    let before = sources.len();
    sources.retain(|it| it.dump_started_ns.is_none() || failed_ns(it) < Some(saved_ns));
    if sources.len() < before {
        let count = plural(before - sources.len(), "dump");
        notes.push(format!(
            "Left out, as the job was stuck already: {count}. Given alone, they say how it ended."
        ));
    }
}

/// Joins the documents that processes wrote for themselves into one for each host, whose NICs they share.
fn by_host(sources: Vec<Source>) -> Vec<Document> {
    let (own, whole): (Vec<_>, Vec<_>) =
        sources.into_iter().partition(|it| it.document.saved.is_some() || it.dump_started_ns.is_some());
    let (mut documents, mut hosts) =
        (Vec::from_iter(whole.into_iter().map(|it| it.document)), HashMap::new());
    for process in own.into_iter().flat_map(|it| it.document.processes) {
        let key = if process.host_id.is_empty() { &process.host } else { &process.host_id };
        let at = *hosts.entry(key.clone()).or_insert(documents.len());
        if at == documents.len() {
            documents.push(Document { host: process.host.clone(), ..Document::default() });
        }
        documents[at].processes.push(process);
    }
    documents
}

fn statuses(source: &Source) -> impl Iterator<Item = &Status> {
    source.document.processes.iter().map(|process| &process.status)
}

/// The processes that a document describes or mentions.
fn ids(document: &Document) -> impl Iterator<Item = &str> {
    let described = document.processes.iter().flat_map(|process| {
        process.sessions.iter().chain(&process.failed_sessions).map(|it| &it.peer_id).chain([&process.id])
    });
    let all = described.chain(document.stopped.iter().map(|silent| &silent.id));
    all.filter(|id| !id.is_empty()).map(String::as_str)
}

fn time_ns(source: &Source) -> u64 {
    statuses(source).map(|status| status.time_ns).fold(source.document.time_ns, u64::max)
}

fn resumed_ns(source: &Source) -> Option<u64> {
    source.document.saved?.resumed_ns
}

fn waits(source: &Source) -> bool {
    statuses(source).flat_map(|status| &status.sessions).any(|session| session.waiting_for.is_some())
}

/// False for a status that was saved for a wait that has ended, or for another process's.
fn is_unresolved(source: &Source) -> bool {
    source.document.saved.is_none_or(|saved| saved.resumed_ns.is_none() && waits(source))
}

/// When what it shows began.
fn since_ns(source: &Source) -> u64 {
    source.document.saved.map_or_else(|| time_ns(source), |saved| saved.since_ns)
}

/// When its oldest connection was opened. With none, there is no telling.
fn started_ns(source: &Source) -> u64 {
    let opened = statuses(source).flat_map(|status| {
        status.sessions.iter().map(|it| status.time_ns.saturating_sub(it.age_ms.saturating_mul(NS_PER_MS)))
    });
    source.dump_started_ns.or(opened.min()).unwrap_or(0)
}
