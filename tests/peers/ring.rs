//! A communicator that loses a rank, shrinks, and goes on in the same processes.

use keel_driver::Code;
use keel_driver::pattern::scramble;
use keel_rig::{Cluster, Order, Rank, Reduction, Side, Stream};

/// Three and four both divide it.
const LEN: u64 = 12 * 128;

/// Each connection leads from a rank to the next.
struct Ring<'a>(Vec<Stream<'a>>);

fn input(rank: &Rank, step: u64) -> Vec<u32> {
    (0..LEN).map(|index| scramble(u64::from(rank.pid) << 32 | step << 16 | index) as u32).collect()
}

impl<'a> Ring<'a> {
    fn form(ranks: &[&'a Rank]) -> Self {
        let next = ranks.iter().cycle().skip(1);
        let links: Vec<_> = ranks.iter().zip(next).map(|(rank, next)| rank.connect_to(next, 0)).collect();
        links.iter().for_each(|link| link.await_messages(0));
        Self(links)
    }

    fn begin(&self, step: u64, victim: Option<&Rank>) {
        let ranks = self.0.len();
        for (position, link) in self.0.iter().enumerate() {
            let rank = link.send.rank;
            rank.tell(Order::Reduce(Reduction {
                values: input(rank, step),
                position,
                ranks,
                from_left: self.0[(position + ranks - 1) % ranks].recv.number,
                to_right: link.send.number,
                dies_at: victim.filter(|victim| victim.pid == rank.pid).map(|_| 2),
            }));
        }
    }

    fn run(&self, step: u64) {
        self.begin(step, None);
        let ranks = || self.0.iter().map(|link| link.send.rank);
        let add =
            |sum: Vec<u32>, more: Vec<u32>| sum.iter().zip(more).map(|(a, b)| a.wrapping_add(b)).collect();
        let sum = ranks().map(|rank| input(rank, step)).reduce(add).unwrap();
        for rank in ranks() {
            assert!(rank.answer::<Vec<u32>>() == sum, "a wrong sum at step {step}");
        }
    }
}

#[test]
fn three_survivors_redo_the_step_in_a_new_ring() {
    let cluster = Cluster::new();
    let [first, second, victim, last] =
        [Side::A, Side::B, Side::A, Side::B].map(|side| cluster.rank(side, &[]));
    let ring = Ring::form(&[&first, &second, &victim, &last]);
    (0..3).for_each(|step| ring.run(step));

    ring.begin(3, Some(&victim));
    let survivors = [&first, &second, &last];
    for rank in survivors {
        assert_eq!(rank.outcome::<Vec<u32>>(), Err(Code::REMOTE_ERROR));
    }
    let names_victim = |text: &String| text.contains(&format!("{} has exited or was killed", victim.name()));
    assert!(survivors.iter().any(|rank| rank.warnings().iter().any(names_victim)));

    let ring = Ring::form(&survivors);
    (3..6).for_each(|step| ring.run(step));
    survivors.into_iter().for_each(Rank::shut_down);
}
