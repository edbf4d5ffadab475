//! Holds a fabric for programs that are not written in Rust: `soft0` to `soft3`, which are not on PCI and
//! take no GPU memory.
//!
//! It prints the value for `SOFTVERBS_FABRIC`. Each line of input names a device, which from then on silently
//! loses all that it sends and is sent. The end of input ends it.

use std::io::stdin;
use std::process::ExitCode;

use softverbs_control::{Loss, PeerMemory, Placement, Topology};

fn main() -> ExitCode {
    let placement = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Placement::InOrder,
        [option] if option == "--flags-last" => Placement::FlagsLast,
        _ => {
            eprintln!("usage: softverbs-fabric [--flags-last]");
            return ExitCode::from(2);
        }
    };
    let topology = Topology::infiniband(4).peer_memory(PeerMemory::None);
    let topology = topology.each_device(|_, device| {
        device.dma_buf = false;
        // NCCL would look for a PCI address in the host's own /sys, and fail.
        device.pci_path = None;
    });
    let fabric = topology.start();
    fabric.set_placement(placement, 0);
    println!("{}", fabric.topology().encode());
    for device in stdin().lines().map_while(Result::ok) {
        fabric.link(&device).lose_sent(Loss::Data);
        fabric.link(&device).lose_received(Loss::Data);
    }
    ExitCode::SUCCESS
}
