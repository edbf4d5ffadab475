//! The list of cases. Those under `reference::` match RCCL's tests of its own verbs transport, name for name.

mod arguments;
mod connections;
mod devices;
mod fusion;
mod gpu;
mod groups;
mod stress;
mod topologies;
mod transfers;

use anyhow::Result;

use crate::job::Job;

pub struct Case {
    pub name: &'static str,
    pub ranks: usize,
    /// NVIDIA's transport is known not to behave so.
    pub keel_only: bool,
    pub run: fn(&Job) -> Result<()>,
}

impl Case {
    fn new(name: &'static str, run: fn(&Job) -> Result<()>) -> Self {
        Self { name, ranks: 2, keel_only: false, run }
    }

    fn on_four_ranks(self) -> Self {
        Self { ranks: 4, ..self }
    }

    fn keel_only(self) -> Self {
        Self { keel_only: true, ..self }
    }

    pub fn matches(&self, filters: &[String]) -> bool {
        filters.iter().any(|filter| self.name.contains(filter))
    }
}

#[rustfmt::skip]
pub fn all() -> Vec<Case> {
    let case = Case::new;
    vec![
        case("reference::InitializePlugin", devices::initialize),
        case("reference::GetDeviceCount", devices::count),
        case("reference::GetDeviceProperties", devices::properties),
        case("reference::GetDevicePropertiesInvalidDevice", devices::properties_out_of_range),
        case("reference::ListenAndConnect", connections::listen_and_connect),
        // NVIDIA's transport would try to dial whatever address the junk spells.
        case("reference::ConnectWithInvalidHandle", arguments::junk_handle).keel_only(),
        case("reference::RegisterHostMemory", transfers::register_host_memory),
        case("reference::RegisterGpuMemory", gpu::register),
        case("reference::RegisterMemoryNullPointer", arguments::register_null),
        case("reference::DeregisterNullHandle", arguments::deregister_null),
        case("reference::SimpleSendRecv", transfers::simple),
        case("reference::SendRecvMultipleSizes", transfers::several_sizes),
        case("reference::SendRecvZeroSize", transfers::zero_bytes),
        case("reference::FlushAfterRecv", gpu::flush_after_receive),
        case("reference::MultipleSequentialTransfers", transfers::sequential),
        case("reference::LargeTransfer", transfers::large),
        case("reference::CloseWithoutWaitingForCompletion", connections::close_without_waiting),
        case("reference::ListenCloseListen", connections::listen_close_listen),
        case("reference::MultipleSimultaneousListens", connections::simultaneous_listens),
        case("reference::MultipleSequentialConnections", connections::sequential),
        case("reference::RapidConnectDisconnect", connections::rapid_without_leaks),
        case("reference::MultiRecv", groups::in_order),
        case("reference::MultiRecvShuffled", groups::shuffled),
        case("reference::CtsDepthStress", stress::credit_depth),

        case("arguments::NineReceives", arguments::nine_receives),
        case("arguments::CloseNull", arguments::close_null),
        case("arguments::SendLongerThanReceive", arguments::send_longer_than_receive),

        case("fusion::Properties", fusion::properties),
        case("fusion::NoMembers", fusion::no_members),
        // NVIDIA's transport crashes.
        case("fusion::NegativeMemberCount", fusion::negative_count).keel_only(),
        case("fusion::UnknownMember", fusion::unknown_member),
        // NVIDIA's transport reads a setting once per process.
        case("fusion::MergingDisabled", fusion::merging_disabled).keel_only(),
        // NVIDIA's transport counts it twice.
        case("fusion::RepeatedMember", fusion::repeated_member).keel_only(),
        case("fusion::TwoAgainstOne", fusion::two_against_one),
        case("fusion::UnalignedSizes", fusion::unaligned_sizes),
        case("fusion::Transfer64MiB", fusion::huge),
        case("fusion::BothDirections", fusion::both_directions),

        case("stress::RegisterTwice", stress::register_twice),
        case("stress::Registrations512", stress::many_registrations),
        case("stress::TagZeroReused", stress::tag_reuse),
        case("stress::SizeSweep", stress::size_sweep),
        case("stress::Connections1000UnderLoad", stress::connections_under_load),
        case("stress::Transfers10000", stress::endurance),
        case("stress::FanIn", topologies::fan_in).on_four_ranks(),
        case("stress::FanOut", topologies::fan_out).on_four_ranks(),
        case("stress::AllToAll", topologies::all_to_all).on_four_ranks(),
    ]
}
