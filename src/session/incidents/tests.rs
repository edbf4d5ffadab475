use super::*;

const TOOK: Duration = Duration::from_millis(40);

/// A log on a virtual clock, which counts milliseconds from when all paths came into use.
struct Log {
    incidents: Incidents,
    start: Instant,
    now: u64,
    warnings: Vec<String>,
}

impl Log {
    fn new() -> Self {
        Self { incidents: Incidents::default(), start: Instant::now(), now: 1, warnings: Vec::new() }
    }

    fn at(&self, time: u64) -> Instant {
        self.start + Duration::from_millis(time)
    }

    fn pass(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds / 100 {
            self.now += 100;
            self.warnings.extend(self.incidents.take_summaries(self.at(self.now)));
        }
    }

    fn join(&mut self, kind: Kind, peer: u128, nics: &[&str], path_since: u64) -> Member {
        let witness = Witness {
            peer: ProcessKey(peer),
            peer_name: &format!("peer {peer}"),
            nics: nics.iter().map(|&nic| nic.to_owned()).collect(),
            path_since: Some(self.at(path_since)),
        };
        let member = self.incidents.join(kind.clone(), witness, self.at(self.now));
        if member.is_first && kind == Kind::Fault {
            self.warnings.push("fault".into());
        }
        member
    }

    fn resume(&mut self, member: Member, nic: &str) {
        if member.resume(&[nic.to_owned()], TOOK, self.at(self.now)) {
            self.warnings.push("resumed".into());
        }
    }

    /// A connection with `peer` moves, and nothing says at which end of its path the reason lies.
    fn move_one(&mut self, kind: Kind, peer: u128, path_since: u64, onto: &str) {
        let member = self.join(kind, peer, &["nic0@here", &format!("nic0@{peer}")], path_since);
        self.resume(member, onto);
    }

    fn starts(&self) -> Vec<&str> {
        self.warnings.iter().map(|line| line.split(" with ").next().unwrap()).collect()
    }
}

#[test]
fn idle_connections_that_follow_in_waves_add_one_summary_each_way() {
    for (peers, expected) in [
        (1, &["fault", "resumed", "resumed"][..]),
        (
            32,
            &[
                "fault",
                "resumed",
                "summary: 32 connections",
                "summary: 320 connections",
                "resumed",
                "summary: 32 connections",
                "summary: 320 connections",
            ],
        ),
    ] {
        let mut log = Log::new();
        for (kind, onto) in [(Kind::Fault, "nic1@here"), (Kind::Failback, "nic0@here")] {
            let since = log.now - 1;
            for _wave in 0..10 {
                (0..peers).for_each(|peer| log.move_one(kind.clone(), peer, since, onto));
                log.pass(12_000);
            }
            log.pass(30_000);
        }
        assert_eq!(log.starts(), expected);
        assert!(log.incidents.0.lock().is_empty());
    }
}

#[test]
fn a_summary_names_the_common_nic_and_counts_each_fate_also_after_a_long_hold() {
    let mut log = Log::new();
    let join = |peer: u128| log.join(Kind::Fault, peer / 2, &["nic0@here", &format!("nic0@{}", peer / 2)], 0);
    let mut members: Vec<_> = (0..10).map(join).collect();
    members.pop();
    members.drain(..6).for_each(|member| log.resume(member, "nic1@here"));
    log.pass(200_000);
    members.drain(..).for_each(|member| log.resume(member, "nic0@here"));
    log.warnings.extend(log.incidents.take_final_summaries());
    let head =
        "summary: 10 connections with 5 peers (peer 0, peer 1, peer 2 and 2 more) met a fault at nic0@here.";
    let tails = [
        "6 have recovered, the slowest in 40 ms, and are on nic1@here; 3 still look for a path; 1 have ended",
        "9 have recovered, the slowest in 40 ms, and are on nic0@here, nic1@here; 1 have ended",
    ];
    assert_eq!(log.warnings[2..], tails.map(|tail| format!("{head} {tail}. NCCL_DEBUG=INFO shows each")));
}

#[test]
fn every_fault_of_one_connection_is_told_however_soon_it_follows() {
    let mut log = Log::new();
    for _ in 0..10 {
        let since = log.now;
        log.pass(100);
        log.move_one(Kind::Fault, 0, since, "nic0@here");
    }
    log.pass(60_000);
    assert_eq!(log.starts(), ["fault", "resumed"].repeat(10));
}

#[test]
fn faults_at_other_nics_are_told_apart_until_there_are_too_many() {
    let mut log = Log::new();
    for peer in 0..32 {
        let member = log.join(Kind::Fault, peer, &[&format!("nic0@{peer}")], 0);
        log.resume(member, "nic0@here");
    }
    log.pass(60_000);
    assert_eq!(log.starts()[..6], ["fault", "resumed"].repeat(3));
    let [summary] = &log.warnings[6..] else { panic!("{:?}", log.warnings) };
    assert!(
        summary.contains("30 connections with 30 peers") && summary.contains("several NICs"),
        "{summary}"
    );

    log.move_one(Kind::Fault, 99, 0, "nic1@here");
    assert_eq!(log.starts()[7..], ["fault", "resumed"], "a fault after a quiet time is news");
}

#[test]
fn a_path_warning_that_many_peers_share_has_one_summary() {
    let mut log = Log::new();
    let mut is_first = |peer, topic: &str| log.join(Kind::PathWarning(topic.into()), peer, &[], 0).is_first;
    assert_eq!(
        [(0, "a"), (1, "a"), (2, "a"), (0, "b")].map(|(peer, topic)| is_first(peer, topic)),
        [true, false, false, true]
    );
    log.pass(60_000);
    let summary =
        "summary: 3 peers (peer 0, peer 1, peer 2) had the warning about a. NCCL_DEBUG=INFO shows each";
    assert_eq!(log.warnings, [summary]);
}
