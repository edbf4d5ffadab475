//! What one cable under many peers leaves in the log and among the events.

use keel_rig::fabric::{A0, A1, B0, B1, Layout, Wiring};
use keel_rig::{Cluster, ENDLESS, Order, Rank, wait_until};

const PEERS: usize = 10;

fn count(rank: &Rank, words: &str) -> usize {
    rank.warnings().iter().filter(|line| line.contains(words)).count()
}

#[test]
fn a_cable_under_many_peers_gets_a_few_lines_and_stays_among_the_recent_faults_on_softverbs() {
    let cluster = Cluster::with_layout(Layout { is_instant: true, ..Layout::two_rails(Wiring::Flat) }, 0);
    let start = |nics| {
        let rank = cluster.start(nics, &[], &[("NCCL_KEEL_FAILBACK_MSEC", "100")]);
        rank.order(Order::Init { table: 12 });
        rank.order(Order::SetPollInterval(std::time::Duration::from_millis(20)));
        rank
    };
    let hub = start(&[A0, A1]);
    let peers: Vec<_> = (0..PEERS).map(|_| start(&[B0, B1])).collect();
    let both_ways =
        peers.iter().flat_map(|peer| [hub.connect_to(peer, ENDLESS), peer.connect_to(&hub, ENDLESS)]);
    both_ways.collect::<Vec<_>>().into_iter().for_each(|stream| stream.await_messages(1));
    let await_moves = |moves: u32| {
        let have_moved = |rank: &Rank| rank.each("sessions", "recoveries").iter().all(|count| count == moves);
        wait_until("every move", || peers.iter().chain([&hub]).all(have_moved));
    };

    cluster.set_cable(false);
    await_moves(1);
    wait_until("a summary", || count(&hub, "summary:") == 1);
    let counts = format!("{} connections with {PEERS} peers", 2 * PEERS);
    hub.warning(&[&counts, &format!("met a fault at {}@", cluster.name(A0))]);
    let faults = hub.each("recent_faults", "kind");
    assert!(faults.len() == 16 && faults.contains(&"nic_down".into()), "{faults:?}");
    cluster.set_cable(true);
    await_moves(2);
    hub.order(Order::CheckLeaks);

    for rank in peers.iter().chain([&hub]) {
        let lines = [": fault: ", ": recovered after", ": moved to"].map(|words| count(rank, words));
        assert_eq!(lines, [1; 3], "{:#?}", rank.warnings());
    }
    hub.warning(&[&counts, "have moved back"]);
    assert!(hub.warnings().len() <= 8, "{:#?}", hub.warnings());
    assert!(peers.iter().all(|peer| count(peer, "summary:") == 0));
}
