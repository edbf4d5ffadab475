//! Spines in the guest: each side has a switch, and the link between the two has a `tc` class for each spine.
//!
//! Every queue is attached at the start and only changed later, since attaching one drops packets.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use keel_driver::pattern::scramble;
use serde_json::Value;

use super::rxe::{ROCE, Script};
use super::{Shape, Side, Spines};

const SIDES: [Side; 2] = [Side::A, Side::B];
/// `prio` has 16 bands, and the first is for all that is not RoCE.
const MAX_SPINES: u8 = 15;
/// A filter's hash table has no more, so only the low byte of the UDP source port chooses the spine.
const BUCKETS: u64 = 256;

pub struct Trunk {
    /// Its switch is side a's leaf, and the next rail's is side b's.
    pub first_rail: usize,
    pub spines: Spines,
}

impl Trunk {
    /// `cables` are the NICs' interfaces.
    pub fn create(&self, cables: &[String]) -> Result<()> {
        let Spines { count, seed, follow_labels } = self.spines;
        ensure!(
            count <= MAX_SPINES && follow_labels,
            "the guest has at most {MAX_SPINES} spines, which follow labels"
        );
        let [a, b] = SIDES.map(|side| self.uplink(side));
        // The group is the one that `rxe-fabric` deletes.
        let mut ip = vec![format!("link add {a} mtu 4200 group 77 type veth peer name {b} mtu 4200")];
        let mut tc: Vec<_> = cables.iter().flat_map(|link| shape_cable(link, Shape::default())).collect();
        for side in SIDES {
            let link = self.uplink(side);
            ip.push(format!("link set {link} master sw{} up", self.first_rail + side as usize));
            tc.push(format!(
                "qdisc add dev {link} root handle 1: prio bands {} priomap{}",
                count + 1,
                " 0".repeat(16)
            ));
            tc.extend((0..count.into()).map(|spine| self.shape_one(side, spine, Shape::default())));
            let filter = format!("filter add dev {link} parent 1: pref 1");
            tc.push(format!("{filter} handle 2: protocol ip u32 divisor {BUCKETS}"));
            tc.extend((0..BUCKETS).map(|bucket| {
                let spine = scramble(scramble(2 * seed + side as u64) ^ bucket) % u64::from(count);
                format!(
                    "{filter} protocol ip u32 ht 2:{bucket:x}: match u32 0 0 flowid {}",
                    class(spine as usize)
                )
            }));
            tc.push(format!("{filter} {ROCE} hashkey mask 0x00ff0000 at 20 link 2:"));
        }
        Script { ip, tc: Vec::new() }.run()?;
        Script { ip: Vec::new(), tc }.run()
    }

    pub fn remove(&self, cables: &[String]) -> Result<()> {
        let ends = cables.iter().flat_map(|link| ends_of(link));
        let tc = ends.map(|end| format!("qdisc del dev {end} root")).collect();
        Script { ip: vec![format!("link del {}", self.uplink(Side::A))], tc }.run()
    }

    pub fn shape(&self, spines: &[usize], shape: Shape) -> Result<()> {
        let tc = spines.iter().flat_map(|&spine| SIDES.map(|side| self.shape_one(side, spine, shape)));
        Script { ip: Vec::new(), tc: tc.collect() }.run()
    }

    pub fn bytes(&self, from: Side) -> Result<Vec<u64>> {
        let output =
            Command::new("tc").args(["-s", "-j", "qdisc", "show", "dev", &self.uplink(from)]).output()?;
        let queues: Vec<Value> = serde_json::from_slice(&output.stdout)?;
        let bytes = |spine| queues.iter().find(|queue| queue["parent"] == class(spine))?["bytes"].as_u64();
        (0..self.spines.count.into()).map(|spine| bytes(spine).context("a spine has no queue")).collect()
    }

    fn shape_one(&self, side: Side, spine: usize, shape: Shape) -> String {
        format!(
            "qdisc replace dev {} parent {} handle {}: {}",
            self.uplink(side),
            class(spine),
            10 + spine,
            netem(shape)
        )
    }

    fn uplink(&self, side: Side) -> String {
        format!("up{}{}", side.letter(), self.first_rail)
    }
}

/// Lines for `tc` that shape both directions of the cable of a NIC's interface.
pub fn shape_cable(link: &str, shape: Shape) -> [String; 2] {
    ends_of(link).map(|end| format!("qdisc replace dev {end} root handle 1: {}", netem(shape)))
}

fn ends_of(link: &str) -> [String; 2] {
    [link.into(), format!("sw{link}")]
}

fn class(spine: usize) -> String {
    format!("1:{:x}", spine + 2)
}

/// Its queue is too long to overflow, as on a lossless fabric.
fn netem(Shape { bytes_per_second, loss, delay }: Shape) -> String {
    // A rate that is left out would stay as it was.
    let rate = bytes_per_second.unwrap_or(1 << 31);
    format!("netem limit 100000 rate {rate}bps loss {}% delay {}us", 100.0 * loss, delay.as_micros())
}
