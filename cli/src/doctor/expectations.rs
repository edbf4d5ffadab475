//! Whether the host has the ports that the operator expects of it.

use super::devices::Port;
use super::finding::{Check, Finding};
use crate::units::plural;

#[derive(clap::Args)]
pub struct Expectations {
    /// Fail unless this many ports are usable, and as fast as --speed if that is given
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    ports: Option<u16>,
    /// Fail if a usable port is slower than this, unless --ports others are not
    #[arg(long, value_name = "GBIT/S", value_parser = gigabits)]
    speed: Option<f64>,
}

fn gigabits(text: &str) -> Result<f64, String> {
    let speed = text.parse().ok().filter(|speed| (0.001..=100_000.0).contains(speed));
    speed.ok_or_else(|| "give a number of Gbit/s, such as 400".into())
}

impl Expectations {
    pub fn check(&self, usable: &[Port]) -> Option<Finding> {
        let wanted = self.ports.map(usize::from).or(self.speed.map(|_| usable.len().max(1)))?;
        let speed_of = |port: &Port| f64::from(port.speed_mbps) / 1000.0;
        let (good, slow): (Vec<_>, Vec<_>) =
            usable.iter().partition(|port| self.speed.is_none_or(|speed| speed_of(port) >= speed));
        let at_speed = self.speed.map(|speed| format!(" of {speed} Gbit/s")).unwrap_or_default();
        let found = format!("{}{at_speed}", plural(good.len(), "usable port"));
        let slow: String =
            slow.iter().map(|port| format!("; {} has {} Gbit/s", port.name, speed_of(port))).collect();
        Some(match good.len() >= wanted {
            true => Check::Ports.ok(format!("{found}, as expected")),
            false => Check::Ports.fail(
                format!("{found}, and {wanted} expected{slow}"),
                "check the cables and switch ports (`ibstat`), that `lspci` shows every NIC, and NCCL_IB_HCA",
            ),
        })
    }
}
