use super::*;
use crate::why::render;

#[test]
fn an_idle_job_and_short_waits_are_not_stuck() {
    let mut job = Job::ring(4);
    assert_eq!(job.roots(), []);
    (0..4).for_each(|rank| job.wait(rank, "receiver", (rank + 3) % 4, "data").waiting_ms = 1999);
    assert_eq!((job.roots(), job.verdict().longest_wait_ms), (vec![], 1999));
}

#[test]
fn a_chain_leads_to_the_rank_that_waits_for_nobody() {
    let mut job = Job::waiting_ring(4, &[2]);
    (job.process(2).step, job.process(3).step) = (Some(6), Some(7));
    let root = job.only_root(Kind::NeverPosted, &[2]);
    assert_eq!((held_up(&root), root.unposted), (vec![3, 0, 1], vec!["send"]));
    assert!(root.evidence.concat().contains("at step 6"), "{:?}", root.evidence);
}

#[test]
fn a_cycle_with_a_way_out_is_no_deadlock() {
    let mut job = Job::ring(4);
    job.connect(1, 0);
    job.wait_for_data(0, 1);
    job.wait_for_data(1, 0);
    job.wait(1, "sender", 2, "credit");
    let root = job.only_root(Kind::NeverPosted, &[2]);
    assert_eq!((held_up(&root), root.unposted), (vec![1, 0], vec!["receive"]));
}

#[test]
fn a_closed_cycle_is_a_deadlock_of_its_members_alone() {
    let mut job = Job::of(4);
    for (sender, receiver) in [(0, 1), (1, 2), (2, 0), (2, 3)] {
        job.connect(sender, receiver);
        job.wait_for_data(receiver, sender);
    }
    assert_eq!(held_up(&job.only_root(Kind::Deadlock, &[0, 1, 2])), [3]);
}

#[test]
fn a_wait_just_under_the_threshold_is_followed_and_a_passing_one_is_not() {
    let mut job = Job::waiting_ring(4, &[1]);
    job.end(2, "receiver", 1).waiting_ms = 1900;
    job.only_root(Kind::NeverPosted, &[1]);
    job.end(2, "receiver", 1).waiting_ms = 20;
    job.only_root(Kind::NeverPosted, &[2]);
}

#[test]
fn when_both_ends_of_a_connection_wait_the_receiver_is_to_blame() {
    let mut job = Job::waiting_ring(2, &[0]);
    job.wait(0, "sender", 1, "credit");
    job.only_root(Kind::NeverPosted, &[1]);
}

#[test]
fn independent_roots_come_most_serious_first_and_the_most_serious_takes_shared_waiters() {
    let mut job = Job::waiting_ring(6, &[0, 3]);
    job.connect(3, 1);
    job.wait_for_data(1, 3);
    job.stop(3);
    assert_eq!(job.roots(), [(Kind::Stopped, vec![3]), (Kind::NeverPosted, vec![0])]);
    let held: Vec<_> = job.verdict().roots.iter().map(held_up).collect();
    assert_eq!(held, [vec![1, 4, 2, 5], vec![1]]);
}

#[test]
fn a_stop_breaks_a_cycle_although_an_older_file_shows_the_rank_waiting() {
    let mut job = Job::waiting_ring(4, &[]);
    job.shift(2, -5000);
    job.0.push(job.0[2].clone());
    job.stop(2);
    job.only_root(Kind::Stopped, &[2]);
}

#[test]
fn a_process_that_is_slow_to_answer_is_a_root_only_if_it_is_waited_for() {
    let mut job = Job::ring(4);
    job.stop(2);
    job.only_root(Kind::Stopped, &[2]);
    job.0[2].stopped[0].state = "silent".into();
    assert!(job.roots().is_empty() && job.verdict().notes[0].contains("rank 2"));
    job.wait_for_data(3, 2);
    job.0[2].stopped[0].origin.host_pid = Some(7);
    assert!(job.only_root(Kind::Stopped, &[2]).summary.contains("runs, but does not answer"));
}

#[test]
fn a_missing_host_is_named_with_what_its_peers_say() {
    for (standing, kind) in
        [("responsive", Kind::NotSeen), ("stopped", Kind::Stopped), ("unreachable", Kind::Unreachable)]
    {
        let mut job = Job::waiting_ring(4, &[]);
        job.reports_peer(3, 2, standing);
        job.remove(2);
        let root = job.only_root(kind, &[2]);
        assert!(root.remedy.contains("host2") && held_up(&root) == [3, 0, 1], "{root:?}");
    }
}

#[test]
fn a_rank_that_answers_is_not_stopped_by_a_peers_report() {
    let mut job = Job::waiting_ring(4, &[2]);
    job.reports_peer(3, 2, "stopped");
    job.shift(3, 100);
    job.only_root(Kind::NeverPosted, &[2]);
}

#[test]
fn the_newest_file_of_a_process_counts_in_any_order_and_however_often() {
    let (mut old, new) = (Job::waiting_ring(4, &[0]), Job::waiting_ring(4, &[2]));
    (0..4).for_each(|rank| old.shift(rank, -60_000));
    for files in [[&old, &new, &new], [&new, &old, &old]] {
        let job = Job(files.map(|job| job.0.clone()).concat());
        job.only_root(Kind::NeverPosted, &[2]);
        assert_eq!((job.verdict().processes, job.verdict().sessions), (4, 8));
    }
}

#[test]
fn a_file_from_before_the_wait_blames_nobody() {
    let mut job = Job::waiting_ring(4, &[2]);
    job.shift(2, -40_000);
    job.only_root(Kind::Outdated, &[2]);
    assert!(job.verdict().notes[0].contains("40.0 s apart"));
}

#[test]
fn a_wait_is_over_if_a_later_file_shows_the_connection_further_on() {
    let mut job = Job::ring(2);
    job.wait_for_data(1, 0);
    job.shift(0, 10_000);
    job.only_root(Kind::NeverPosted, &[0]);
    job.end(0, "sender", 1).counters.messages = 1000;
    assert_eq!(job.roots(), []);
}

#[test]
fn containers_with_one_name_are_told_apart() {
    let mut job = Job::waiting_ring(4, &[2]);
    for rank in 0..4 {
        job.process(rank).name = name(0);
        job.process(rank).sessions.iter_mut().for_each(|session| session.peer = name(0));
    }
    assert_eq!(held_up(&job.only_root(Kind::NeverPosted, &[2])), [3, 0, 1]);
}

#[test]
fn ten_thousand_ranks_need_no_deep_stack_and_print_briefly() {
    const RANKS: usize = 10_000;
    let job = Job::waiting_ring(RANKS, &[77]);
    assert_eq!(job.only_root(Kind::NeverPosted, &[77]).held_up.len(), RANKS - 1);
    assert!(render::text(&job.verdict(), render::MAX_ROWS).lines().count() < 30);

    assert_eq!(Job::waiting_ring(RANKS, &[]).verdict().roots[0].processes.len(), RANKS);
}

#[test]
fn a_chain_behind_thousands_of_roots_is_listed_once() {
    const HALF: usize = 5000;
    let mut job = Job::of(2 * HALF);
    for (sender, receiver) in
        (0..HALF).map(|root| (root, HALF)).chain((HALF + 1..2 * HALF).map(|at| (at - 1, at)))
    {
        job.connect(sender, receiver);
        let session = job.process(receiver).sessions.last_mut().unwrap();
        (session.waiting_for, session.waiting_ms) = (Some("data".into()), LONG_MS);
    }
    let roots = job.verdict().roots;
    assert_eq!(
        (roots.len(), roots.iter().map(|root| root.held_up.len()).sum::<usize>()),
        (HALF, 2 * HALF - 1)
    );
}

#[test]
fn names_stay_text() {
    let mut job = Job::waiting_ring(3, &[2]);
    (0..3).for_each(|rank| job.process(rank).name = "\x1b[2J\nforged pid 1".into());
    let text = render::text(&job.verdict(), render::MAX_ROWS);
    assert!(text.contains("forged") && !text.contains('\x1b') && !text.contains("\nforged"), "{text}");
}

#[test]
fn a_late_rank_comes_before_the_closed_rings_of_other_rails() {
    let mut job = Job::of(4);
    for (from, to) in [(0, 1), (1, 0), (2, 3), (3, 2)] {
        job.connect(from, to);
    }
    [(0, 1), (1, 0), (2, 3)].into_iter().for_each(|(rank, sender)| job.wait_for_data(rank, sender));
    assert_eq!(job.roots(), [(Kind::NeverPosted, vec![3]), (Kind::Deadlock, vec![0, 1])]);
}

#[test]
fn an_abort_that_the_job_outlived_hides_no_later_root() {
    let mut job = Job::waiting_ring(4, &[2]);
    job.connect(0, 3);
    job.fail(0, "sender", 3, Some((Cause::BufferDeregistered, End::Peer)), 600_000);
    job.only_root(Kind::NeverPosted, &[2]);
}
