//! What a queue pair needs to know to reach its peer.

use std::io;
use std::time::{Duration, Instant};

use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};

use super::{Address, LinkLayer};

/// The attributes for the RTR and RTS transitions.
#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    pub local: &'a Address,
    pub remote: &'a Address,
    pub remote_qpn: u32,
    /// The first packet sequence number. Only the low 24 bits count.
    pub local_psn: u32,
    pub remote_psn: u32,
    /// The path MTU in bytes. It is rounded down to one that verbs knows.
    pub mtu: u32,
    pub sl: u8,
    pub traffic_class: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
}

impl Route<'_> {
    pub(super) fn path_mtu(&self) -> u32 {
        self.mtu.clamp(256, 4096).ilog2() - 7
    }

    pub(super) fn address_vector(&self, port: u8, flow_label: u16) -> ibv_ah_attr {
        let Self { local, remote, .. } = self;
        let (dlid, global) = match local.link_layer {
            LinkLayer::Ethernet => (0, true),
            LinkLayer::InfiniBand if local.same_subnet(remote) => {
                (remote.lid, local.needs_grh || remote.needs_grh)
            }
            LinkLayer::InfiniBand => (Address::flid(&remote.gid).unwrap_or(remote.lid), true),
        };
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: remote.gid },
                flow_label: flow_label.into(),
                sgid_index: local.gid_index,
                hop_limit: 255,
                traffic_class: self.traffic_class,
            },
            dlid,
            sl: self.sl,
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: port,
        }
    }
}

/// How a failed transition is tried again: the `NCCL_IB_MQP_RETRY_*` settings, and a deadline.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    pub count: u32,
    /// The first pause. The nth is n times as long.
    pub sleep: Duration,
    /// Retries any error, and not only `ETIMEDOUT`.
    pub all_errors: bool,
    pub deadline: Instant,
}

impl RetryPolicy {
    pub(super) fn run(&self, mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        let mut result = attempt();
        for retry in 1..=self.count {
            let Err(cause) = &result else { break };
            let pause = self.sleep.saturating_mul(retry);
            let retriable = self.all_errors || cause.raw_os_error() == Some(libc::ETIMEDOUT);
            if !retriable || pause >= self.deadline.saturating_duration_since(Instant::now()) {
                break;
            }
            std::thread::sleep(pause);
            result = attempt();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dlid_and_grh(local: &Address, remote: &Address) -> (u16, u8) {
        let (remote_qpn, local_psn, remote_psn, mtu) = (1, 0, 0, 4096);
        let (sl, traffic_class, timeout, retry_cnt) = (0, 0, 20, 7);
        let route = Route {
            local,
            remote,
            remote_qpn,
            local_psn,
            remote_psn,
            mtu,
            sl,
            traffic_class,
            timeout,
            retry_cnt,
        };
        let vector = route.address_vector(1, 0);
        (vector.dlid, vector.is_global)
    }

    #[test]
    fn infiniband_routes_globally_only_when_it_must() {
        let at = |gid| Address::example(LinkLayer::InfiniBand, gid);
        let local = at("fec0:0:11:1::1");
        assert_eq!(dlid_and_grh(&local, &at("fec0:0:22:1::2")), (7, 0));
        assert_eq!(dlid_and_grh(&local, &at("fec0:0:22:2::2")), (0x22, 1));
        assert_eq!(dlid_and_grh(&local, &at("fec0:0:0:2::2")), (7, 1));
        assert_eq!(dlid_and_grh(&Address { needs_grh: true, ..local }, &at("fec0:0:22:1::2")), (7, 1));
    }

    #[test]
    fn retries_stop_at_the_count_the_deadline_or_another_error() {
        let attempts = |policy: RetryPolicy, errno| {
            let mut attempts = 0;
            let result = policy.run(|| {
                attempts += 1;
                Err(io::Error::from_raw_os_error(errno))
            });
            assert!(result.is_err());
            attempts
        };
        let hour = Duration::from_secs(3600);
        let policy = RetryPolicy {
            count: 3,
            sleep: Duration::ZERO,
            all_errors: false,
            deadline: Instant::now() + hour,
        };
        assert_eq!(attempts(policy, libc::ETIMEDOUT), 4);
        assert_eq!(attempts(policy, libc::EINVAL), 1);
        assert_eq!(attempts(RetryPolicy { all_errors: true, ..policy }, libc::EINVAL), 4);
        assert_eq!(attempts(RetryPolicy { deadline: Instant::now(), ..policy }, libc::ETIMEDOUT), 1);
    }
}
