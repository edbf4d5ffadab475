//! Whether each NIC's connections have somewhere to go if it fails.

use keel::config::Config;
use keel::device::{Devices, Nic};

use super::finding::{Check, Finding};
use crate::drain::DrainedPorts;

const REMEDY: &str = "allow another NIC of its speed in NCCL_IB_HCA, or pass one into the container";

pub fn check(devices: &Devices, usable: &[&Nic], config: &Config, drained: &DrainedPorts) -> Option<Finding> {
    let best = |nic: &Nic| drained.standbys(devices, nic).next();
    let names = |nics: Vec<&&Nic>| {
        let names: Vec<_> = nics.iter().map(|nic| &*nic.name).collect();
        (!nics.is_empty())
            .then(|| format!("{} {}", names.join(", "), if nics.len() == 1 { "has" } else { "have" }))
    };
    let alone = names(usable.iter().filter(|nic| best(nic).is_none()).collect());
    let slower = names(usable.iter().filter(|nic| best(nic).is_some_and(|best| best.is_slower)).collect());
    let texts = [
        alone.map(|nics| format!("{nics} no standby, so a dead cable stops the job until it is repaired")),
        slower.map(|nics| format!("{nics} only slower standbys, so a dead cable slows the job")),
    ];
    let texts: Vec<_> = texts.into_iter().flatten().collect();
    (config.recovery && !usable.is_empty()).then(|| match texts.is_empty() {
        true => Check::Standbys.ok("each NIC has a standby of its speed; `keel devices` lists them"),
        false => Check::Standbys.warn(texts.join(". "), REMEDY),
    })
}
