//! Choosing a port's GIDs by what they hold, not by where they sit in the table.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use parking_lot::Mutex;

use super::netns::Ownership;
use crate::config::{Config, Family};
use crate::error::{Result, error};
use crate::verbs::{Address, Gid, LinkLayer};

/// The most addresses of one port that are offered to peers.
pub const MAX_ADDRESSES: usize = 16;

/// What `NCCL_IB_GID_INDEX` has chosen on each port, since NCCL may call `init` again after `finalize`. Nobody waits for
/// it: after a fork, the holder may be a thread that this process does not have.
static PINS: Mutex<BTreeMap<String, Gid>> = Mutex::new(BTreeMap::new());

/// A port's GID table, and what must be remembered of its earlier states.
#[derive(Clone, Default)]
pub(super) struct GidTable {
    /// The ownership is `None` while it cannot be told.
    entries: Vec<(Gid, Option<Ownership>)>,
    /// The strongest that an address has ever had. Entries with less are other namespaces', also while ours is away.
    own: Ownership,
    pin: Pin,
    /// What the pin chose before this `init`. It holds if the port still has that address.
    earlier_pin: Option<Gid>,
}

/// What `NCCL_IB_GID_INDEX` has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Pin {
    /// It is unset, or its entry has been empty so far.
    #[default]
    Nothing,
    /// The entry as it first was. An address that is deleted and added again may get another index.
    Follows(Gid),
    /// Another network namespace's entry, so the variable is ignored.
    Foreign(Gid),
}

impl GidTable {
    /// An empty table for the port of this name.
    pub fn of_port(name: &str, config: &Config) -> Self {
        let earlier = PINS.try_lock().and_then(|pins| pins.get(name).copied());
        Self { earlier_pin: earlier.filter(|gid| Some(gid.index) == config.gid_index), ..Self::default() }
    }

    /// Keeps the pin for a later [`Self::of_port`].
    pub fn save_pin(&self, name: &str) {
        if let (Pin::Follows(gid), Some(mut pins)) = (self.pin, PINS.try_lock()) {
            pins.insert(name.to_owned(), gid);
        }
    }

    /// Takes in the entries that the port has now.
    pub fn update(&mut self, gids: Vec<Gid>, config: &Config, ownership: impl Fn(&Gid) -> Option<Ownership>) {
        // A listing of the interfaces can miss an address while others change, so evidence is not taken back.
        let judge =
            |gid: Gid| match self.entries.iter().find(|(known, _)| *known == gid).and_then(|entry| entry.1) {
                Some(Ownership::Own) => (gid, Some(Ownership::Own)),
                earlier => (gid, ownership(&gid).into_iter().chain(earlier).min()),
            };
        self.entries = gids.into_iter().map(judge).collect();
        let addresses = self.entries.iter().filter(|(gid, _)| !is_ipv6_link_local(gid));
        self.own = addresses.filter_map(|entry| entry.1).fold(self.own, Ownership::min);
        if let Some(earlier) = self.earlier_pin.take().filter(|&earlier| self.follow(earlier).is_ok()) {
            self.pin = Pin::Follows(earlier);
        }
        let at_pin = self.all().find(|gid| Some(gid.index) == config.gid_index);
        if let (Pin::Nothing | Pin::Foreign(_), Some(gid)) = (self.pin, at_pin) {
            self.pin =
                if self.usable().any(|own| own == gid) { Pin::Follows(gid) } else { Pin::Foreign(gid) };
        }
    }

    pub fn pin(&self) -> Pin {
        self.pin
    }

    pub fn all(&self) -> impl Iterator<Item = Gid> {
        self.entries.iter().map(|entry| entry.0)
    }

    /// The entries that are not another namespace's.
    pub fn usable(&self) -> impl Iterator<Item = Gid> {
        // A port's default GID is on no interface.
        let needed = |gid| if is_ipv6_link_local(gid) { self.own.max(Ownership::InSysfs) } else { self.own };
        self.entries
            .iter()
            .filter(move |(gid, ownership)| *ownership <= Some(needed(gid)))
            .map(|entry| entry.0)
    }

    /// The GIDs that the settings allow, best first, and at least one. Among equally good ones, the `previous` stays
    /// first.
    pub fn choose(
        &self,
        link_layer: LinkLayer,
        config: &Config,
        previous: Option<[u8; 16]>,
    ) -> Result<Vec<Gid>> {
        if link_layer == LinkLayer::InfiniBand {
            let at = |index| self.all().find(|gid| gid.index == index);
            let routable = at(config.routable_flid_gid_index).filter(|gid| Address::flid(&gid.raw).is_some());
            let chosen = routable.or_else(|| at(0));
            return Ok(vec![
                chosen.ok_or_else(|| error!(PortDown, "it has no GID; check the subnet manager"))?,
            ]);
        }
        if let Pin::Follows(pinned) = self.pin {
            return self.follow(pinned).map(|gid| vec![gid]);
        }
        let mut ranked: Vec<_> = self.usable().collect();
        ranked.sort_by_key(|gid| (drawbacks(gid, config), Some(gid.raw) != previous));
        let best = *ranked
            .first()
            .ok_or_else(|| error!(PortDown, "its GID table is empty; give its interface an IP address"))?;
        if let (Some(index), Pin::Nothing, None) =
            (config.gid_index, self.pin, config.ignored_by_nccl("NCCL_IB_GID_INDEX"))
        {
            return Err(error!(
                InvalidUsage,
                "NCCL_IB_GID_INDEX={index} is an empty entry of its GID table; unset it, or use {}",
                describe(&best)
            ));
        }
        let kind = |gid: &Gid| {
            let family = config.is_set("NCCL_IB_ADDR_FAMILY").then(|| Family::of(ip(gid)));
            (is_out_of_range(gid, config), is_ipv6_link_local(gid), gid.roce_v2, family)
        };
        ranked.retain(|gid| kind(gid) == kind(&best));
        ranked.truncate(MAX_ADDRESSES);
        Ok(ranked)
    }

    fn follow(&self, pinned: Gid) -> Result<Gid> {
        let alike = self.all().filter(|gid| (gid.raw, gid.roce_v2) == (pinned.raw, pinned.roce_v2));
        alike.min_by_key(|gid| gid.index != pinned.index).ok_or_else(|| {
            let (address, index) = (ip(&pinned), pinned.index);
            error!(PortDown, "{address}, which NCCL_IB_GID_INDEX={index} chose, is gone; check `ip address`")
        })
    }

    /// Why a RoCE GID, although usable, may not reach the peers.
    pub fn routing_warning(&self, chosen: &Gid, config: &Config) -> Option<String> {
        if let Pin::Follows(_) = self.pin {
            let best = self.usable().min_by_key(|gid| drawbacks(gid, config))?;
            let unroutable = |gid: &Gid| is_ipv6_link_local(gid) || is_ipv4_link_local(gid) || !gid.roce_v2;
            return (unroutable(chosen) && !unroutable(&best)).then(|| {
                let (chosen, best) = (describe(chosen), describe(&best));
                format!("NCCL_IB_GID_INDEX picks {chosen}, which no router forwards; unset it, or use {best}")
            });
        }
        let range = config.addr_range.filter(|_| is_out_of_range(chosen, config))?;
        Some(format!("no address lies in NCCL_IB_ADDR_RANGE={range}, so it uses {}", describe(chosen)))
    }
}

/// A GID's drawbacks, from the gravest to the slightest, so that the smallest array is the best entry.
fn drawbacks(gid: &Gid, config: &Config) -> [bool; 5] {
    [
        is_out_of_range(gid, config),
        is_ipv6_link_local(gid),
        Family::of(ip(gid)) != config.addr_family,
        gid.roce_v2 != (config.roce_version_num == 2),
        is_ipv4_link_local(gid),
    ]
}

pub(super) fn ip(gid: &Gid) -> IpAddr {
    Ipv6Addr::from(gid.raw).to_canonical()
}

fn is_out_of_range(gid: &Gid, config: &Config) -> bool {
    config.addr_range.is_some_and(|range| !range.contains(&ip(gid)))
}

fn is_ipv6_link_local(gid: &Gid) -> bool {
    Ipv6Addr::from(gid.raw).is_unicast_link_local()
}

fn is_ipv4_link_local(gid: &Gid) -> bool {
    matches!(ip(gid), IpAddr::V4(ip) if ip.is_link_local())
}

pub(super) fn describe(gid: &Gid) -> String {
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

    fn table(gids: &[Gid], config: &Config) -> GidTable {
        let mut table = GidTable::default();
        table.update(gids.to_vec(), config, |_| Some(Ownership::Own));
        table
    }

    fn indices(table: &GidTable, config: &Config, previous: Option<&Gid>) -> Result<Vec<u8>> {
        let chosen = table.choose(LinkLayer::Ethernet, config, previous.map(|gid| gid.raw))?;
        Ok(chosen.iter().map(|gid| gid.index).collect())
    }

    fn roce(gids: &[Gid], settings: &[(&str, &str)], previous: Option<&Gid>) -> Result<u8> {
        let config = config(settings);
        indices(&table(gids, &config), &config, previous).map(|all| all[0])
    }

    #[test]
    fn other_addresses_stay_within_the_settings() {
        let gids = [vec![gid(2, "::ffff:169.254.0.1", 2)], pod()].concat();
        let allowed = |settings: &[(&str, &str)]| {
            let config = config(settings);
            indices(&table(&gids, &config), &config, None).unwrap()
        };
        assert_eq!(allowed(&[]), [7, 11, 2, 4]);
        assert_eq!(allowed(&[("NCCL_IB_ADDR_FAMILY", "AF_INET")]), [7, 11, 2]);
        assert_eq!(allowed(&[("NCCL_IB_ADDR_RANGE", "10.0.0.0/8")]), [7, 11]);
        assert_eq!(allowed(&[("NCCL_IB_ROCE_VERSION_NUM", "1")]), [6]);
        assert_eq!(allowed(&[("NCCL_IB_GID_INDEX", "2")]), [2]);
    }

    #[test]
    fn a_pin_follows_its_first_address_and_takes_no_other() {
        let config = config(&[("NCCL_IB_GID_INDEX", "7")]);
        let mut table = table(&pod(), &config);
        let mut after = |gids: &[Gid]| {
            table.update(gids.to_vec(), &config, |_| Some(Ownership::Own));
            indices(&table, &config, None)
        };
        let mut gids = vec![gid(7, "::ffff:10.5.0.1", 2), gid(8, "::ffff:10.0.0.1", 1)];
        assert!(
            after(&gids).unwrap_err().to_string().starts_with("10.0.0.1, which NCCL_IB_GID_INDEX=7 chose")
        );
        gids.push(gid(9, "::ffff:10.0.0.1", 2));
        assert_eq!(after(&gids), Ok(vec![9]));
    }

    #[test]
    fn another_namespaces_entries_serve_only_a_process_that_has_never_had_its_own() {
        use Ownership::*;
        for (ours, theirs) in [(Own, InSysfs), (Own, Hidden), (InSysfs, Hidden)] {
            for settings in [&[][..], &[("NCCL_IB_GID_INDEX", "7")]] {
                let config = config(settings);
                let after = |table: &mut GidTable, gids: &[Gid]| {
                    let ownership = |gid: &Gid| Some(if matches!(gid.index, 1 | 11) { ours } else { theirs });
                    table.update(gids.to_vec(), &config, ownership);
                    indices(table, &config, None).unwrap()
                };
                let mut table = GidTable::default();
                assert_eq!(after(&mut table, &pod()), [11]);
                assert_eq!(after(&mut table, &pod()[..5]), [1]);
                assert_eq!(after(&mut table, &pod()[5..]), [11]);
                assert_eq!(after(&mut GidTable::default(), &pod()[..5])[0], 7);
            }
        }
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
        let config = config(&[("NCCL_IB_GID_INDEX", "0")]);
        let warning_at = |entry: usize| table(&pod(), &config).routing_warning(&pod()[entry], &config);
        assert!(warning_at(0).unwrap().contains("index 0 (fe80::1, RoCE v1)"));
        assert_eq!(warning_at(5), None);
    }

    #[test]
    fn infiniband_takes_a_routable_flid_and_ignores_the_pinned_index() {
        let config = config(&[("NCCL_IB_GID_INDEX", "3")]);
        let index = |second| {
            let table = table(&[gid(0, "fe80::1", 1), gid(1, second, 1)], &config);
            table.choose(LinkLayer::InfiniBand, &config, None).unwrap()[0].index
        };
        assert_eq!(index("fec0:0:12:1::1"), 1);
        assert_eq!(index("fec0:0:0:1::1"), 0);
    }
}
