use super::*;

const DIED: (Cause, End) = (Cause::PeerDied, End::Peer);

#[test]
fn a_death_outranks_the_waits_around_it() {
    let mut job = Job::waiting_ring(4, &[]);
    job.fail(3, "receiver", 2, Some(DIED), 9000);
    job.fail(1, "sender", 2, Some(DIED), 9000);
    // Its last file shows it waiting too.
    job.shift(2, -20_000);
    assert_eq!(held_up(&job.only_root(Kind::Dead, &[2])), [1, 3, 0]);
}

#[test]
fn the_first_death_is_the_root_and_later_ones_are_knock_ons() {
    let mut job = Job::ring(6);
    job.fail(1, "sender", 2, Some(DIED), 9000);
    job.fail(4, "receiver", 3, Some(DIED), 7000);
    // A close can overtake the news of the death.
    job.fail(5, "sender", 0, None, 9100);
    [2, 3].into_iter().for_each(|rank| job.remove(rank));
    let root = job.only_root(Kind::Dead, &[2]);
    assert!(root.evidence.concat().contains("rank 3 (host3 pid 1) died 2.00 s later"), "{root:?}");
    assert_eq!(root.held_up.len(), 5);
}

#[test]
fn deaths_at_once_or_in_separate_jobs_are_separate_roots() {
    for (second_ago_ms, is_one_job) in [(8900, true), (1000, false)] {
        let mut job = Job::of(4);
        [(0, 1), (2, 3)].into_iter().chain(is_one_job.then_some((0, 2))).for_each(|(a, b)| job.connect(a, b));
        job.fail(0, "sender", 1, Some(DIED), 9000);
        job.fail(2, "sender", 3, Some(DIED), second_ago_ms);
        [1, 3].into_iter().for_each(|rank| job.remove(rank));
        assert_eq!(job.roots(), [(Kind::Dead, vec![1]), (Kind::Dead, vec![3])]);
    }
}

#[test]
fn a_close_is_early_only_if_a_call_has_failed_for_it() {
    let mut job = Job::ring(3);
    job.remove(2);
    job.fail(1, "sender", 2, None, 9000).has_failed_a_call = false;
    job.fail(0, "receiver", 2, None, 9000).has_failed_a_call = false;
    assert_eq!((job.roots(), job.verdict().notes), (vec![], vec![]));
    job.fail(0, "receiver", 2, None, 9000);
    assert_eq!(held_up(&job.only_root(Kind::ClosedEarly, &[2])), [0]);
}

#[test]
fn an_abort_is_a_close_and_no_error_of_its_own() {
    let mut job = Job::ring(3);
    job.fail(1, "sender", 2, Some((Cause::BufferDeregistered, End::Local)), 9000);
    job.fail(2, "receiver", 1, Some((Cause::BufferDeregistered, End::Peer)), 9000);
    job.only_root(Kind::ClosedEarly, &[1]);
}

#[test]
fn an_error_is_put_down_to_the_end_that_had_it() {
    let mut job = Job::waiting_ring(3, &[]);
    job.fail(1, "sender", 2, Some((Cause::MemoryAccess, End::Local)), 9000);
    job.fail(2, "receiver", 1, Some((Cause::MemoryAccess, End::Peer)), 9000);
    let root = job.only_root(Kind::Failed, &[1]);
    assert!(root.evidence[0].contains("any words") && held_up(&root) == [2, 0], "{root:?}");
}

#[test]
fn a_lost_path_is_the_root_of_the_crash_that_follows() {
    let mut job = Job::ring(4);
    job.fail(1, "sender", 2, Some((Cause::HoldExpired, End::Path)), 9000);
    job.fail(3, "receiver", 2, Some(DIED), 8000);
    job.remove(2);
    assert!(job.only_root(Kind::PathDown, &[1, 2]).remedy.contains("restart"));
}

#[test]
fn a_crash_just_after_a_lost_path_is_still_a_knock_on() {
    let mut job = Job::ring(4);
    job.fail(1, "sender", 2, Some((Cause::HoldExpired, End::Path)), 9000);
    job.fail(3, "receiver", 2, Some(DIED), 8950);
    job.remove(2);
    job.only_root(Kind::PathDown, &[1, 2]);
}
