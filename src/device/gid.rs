//! Choosing a port's GID by what it holds, not by where it sits in the table.

use std::net::{IpAddr, Ipv6Addr};

use crate::config::{Config, Family};
use crate::error::{Result, error};
use crate::verbs::{Address, Gid, LinkLayer};

/// The best GID among the configured entries in `table`. Among equally good ones, the `previous` address stays.
pub(super) fn choose(
    table: &[Gid],
    link_layer: LinkLayer,
    config: &Config,
    previous: Option<[u8; 16]>,
) -> Result<Gid> {
    let at = |index| table.iter().copied().find(|gid| gid.index == index);
    if link_layer == LinkLayer::InfiniBand {
        let routable = at(config.routable_flid_gid_index).filter(|gid| Address::flid(&gid.raw).is_some());
        return routable
            .or_else(|| at(0))
            .ok_or_else(|| error!(PortDown, "it has no GID; check the subnet manager"));
    }
    let best = table.iter().copied().min_by_key(|gid| (drawbacks(gid, config), Some(gid.raw) != previous));
    let best =
        best.ok_or_else(|| error!(PortDown, "its GID table is empty; give its interface an IP address"))?;
    let Some(index) = config.gid_index else { return Ok(best) };
    at(index).or(config.ignored_by_nccl("NCCL_IB_GID_INDEX").map(|_| best)).ok_or_else(|| {
        error!(
            InvalidUsage,
            "NCCL_IB_GID_INDEX={index} is an empty entry of its GID table; unset it, or use {}",
            describe(&best)
        )
    })
}

/// Why a RoCE GID, although usable, may not reach the peers.
pub(super) fn routing_warning(chosen: &Gid, table: &[Gid], config: &Config) -> Option<String> {
    if config.gid_index.is_some() {
        let best = table.iter().min_by_key(|gid| drawbacks(gid, config))?;
        let unroutable = |gid: &Gid| is_link_local(gid) || !gid.roce_v2;
        return (unroutable(chosen) && !unroutable(best)).then(|| {
            let (chosen, best) = (describe(chosen), describe(best));
            format!("NCCL_IB_GID_INDEX picks {chosen}, which no router forwards; unset it, or use {best}")
        });
    }
    let range = config.addr_range.filter(|range| !range.contains(&ip(chosen)))?;
    Some(format!("no address lies in NCCL_IB_ADDR_RANGE={range}, so it uses {}", describe(chosen)))
}

/// A GID's drawbacks, from the gravest to the slightest, so that the smallest array is the best entry.
fn drawbacks(gid: &Gid, config: &Config) -> [bool; 4] {
    [
        config.addr_range.is_some_and(|range| !range.contains(&ip(gid))),
        is_link_local(gid),
        Family::of(ip(gid)) != config.addr_family,
        gid.roce_v2 != (config.roce_version_num == 2),
    ]
}

pub(super) fn ip(gid: &Gid) -> IpAddr {
    Ipv6Addr::from(gid.raw).to_canonical()
}

fn is_link_local(gid: &Gid) -> bool {
    Ipv6Addr::from(gid.raw).is_unicast_link_local()
}

fn describe(gid: &Gid) -> String {
    format!("index {} ({}, RoCE v{})", gid.index, ip(gid), 1 + u8::from(gid.roce_v2))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gid(index: u8, address: &str, version: u8) -> Gid {
        Gid { index, raw: address.parse::<Ipv6Addr>().unwrap().octets(), roce_v2: version == 2 }
    }

    fn pod() -> Vec<Gid> {
        vec![
            gid(0, "fe80::1", 1),
            gid(1, "fe80::1", 2),
            gid(4, "fd00::1", 2),
            gid(6, "::ffff:10.0.0.1", 1),
            gid(7, "::ffff:10.0.0.1", 2),
            gid(11, "::ffff:10.9.0.1", 2),
        ]
    }

    fn config(settings: &[(&str, &str)]) -> Config {
        Config::from_vars(settings.iter().copied()).unwrap()
    }

    fn roce(table: &[Gid], settings: &[(&str, &str)], previous: Option<&Gid>) -> Result<u8> {
        choose(table, LinkLayer::Ethernet, &config(settings), previous.map(|gid| gid.raw))
            .map(|gid| gid.index)
    }

    #[test]
    fn settings_choose_by_address_across_holes() {
        assert_eq!(roce(&pod(), &[], None), Ok(7));
        assert_eq!(roce(&pod(), &[("NCCL_IB_ROCE_VERSION_NUM", "1")], None), Ok(6));
        assert_eq!(roce(&pod(), &[("NCCL_IB_ADDR_FAMILY", "AF_INET6")], None), Ok(4));
        assert_eq!(roce(&pod(), &[("NCCL_IB_ADDR_RANGE", "10.9.0.0/16")], None), Ok(11));
        assert_eq!(roce(&pod(), &[("NCCL_IB_GID_INDEX", "0")], None), Ok(0));
    }

    #[test]
    fn poorer_tables_fall_back_step_by_step() {
        assert_eq!([4, 3, 2, 1].map(|entries| roce(&pod()[..entries], &[], None).unwrap()), [6, 4, 1, 0]);
        assert!(roce(&[], &[], None).unwrap_err().to_string().contains("IP address"));
    }

    #[test]
    fn the_previous_address_stays_unless_a_better_one_is_back() {
        assert_eq!(roce(&pod(), &[], Some(&pod()[5])), Ok(11));
        assert_eq!(roce(&pod(), &[], Some(&pod()[1])), Ok(7));
    }

    #[test]
    fn a_bad_pinned_index_says_which_would_work() {
        let error = roce(&pod(), &[("NCCL_IB_GID_INDEX", "3")], None).unwrap_err().to_string();
        assert!(
            error.contains("=3 is an empty entry") && error.contains("index 7 (10.0.0.1, RoCE v2)"),
            "{error}"
        );
        let warning_at =
            |entry: usize| routing_warning(&pod()[entry], &pod(), &config(&[("NCCL_IB_GID_INDEX", "0")]));
        assert!(warning_at(0).unwrap().contains("index 0 (fe80::1, RoCE v1)"));
        assert_eq!(warning_at(5), None);
    }

    #[test]
    fn infiniband_takes_a_routable_flid_and_ignores_the_pinned_index() {
        let config = config(&[("NCCL_IB_GID_INDEX", "3")]);
        let index = |second| {
            choose(&[gid(0, "fe80::1", 1), gid(1, second, 1)], LinkLayer::InfiniBand, &config, None)
                .unwrap()
                .index
        };
        assert_eq!(index("fec0:0:12:1::1"), 1);
        assert_eq!(index("fec0:0:0:1::1"), 0);
    }
}
