//! The fabric in the guest: some of the rails that `rxe-fabric` made, left as they were found.

use std::cell::RefCell;
use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::rxe_spines::{self, Trunk};
use super::{Fabric, Fault, Hosts, Layout, Nic, Shape, Side, Wiring};
use crate::wait::wait_until;

pub const ROCE: &str = "protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff";
/// The opcode is the first byte after the IP and UDP headers.
const ACKNOWLEDGE: &str = "match u8 0x11 0xff at 28";
const EVERYTHING: &str = "protocol all u32 match u32 0 0";

pub struct Rxe {
    first_rail: usize,
    layout: Layout,
    present: RefCell<Vec<(Nic, Fault)>>,
    _slot: MutexGuard<'static, ()>,
}

/// Lines for the batch modes of `ip` and `tc`.
#[derive(Default)]
pub struct Script {
    pub ip: Vec<String>,
    pub tc: Vec<String>,
}

impl Rxe {
    /// Each slot has two rails, which one fabric at a time may use.
    pub fn new(slot: usize, layout: Layout) -> Result<Self> {
        ensure!(layout.hosts == Hosts::Plain, "the guest has no such hosts");
        ensure!(layout.spines.is_none() || layout.wiring == Wiring::Flat, "spines need flat wiring");
        static SLOTS: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
        let _slot = SLOTS[slot].lock().unwrap_or_else(PoisonError::into_inner);
        let fabric = Self { first_rail: 2 * slot, layout, present: RefCell::default(), _slot };
        fabric.wire(true)?;
        layout.nics().for_each(|nic| await_port(&fabric.name(nic)));
        Ok(fabric)
    }

    fn trunk(&self) -> Result<Trunk> {
        Ok(Trunk {
            first_rail: self.first_rail,
            spines: self.layout.spines.context("the layout has no spines")?,
        })
    }

    fn link(&self, nic: Nic) -> String {
        format!("{}{}", nic.side.letter(), self.first_rail + nic.rail)
    }

    fn address(&self, nic: Nic, wiring: Wiring) -> String {
        // The wider subnet has just this slot's two rails.
        let prefix = if wiring == Wiring::Rails { 24 } else { 23 };
        format!("{}/{prefix} dev {}", self.ip(77, nic), self.link(nic))
    }

    fn ip(&self, network: u8, nic: Nic) -> String {
        format!("10.{network}.{}.{}", self.first_rail + nic.rail, nic.side as u8 + 1)
    }

    /// Goes from plain rails to the layout, or back if not `apply`.
    fn wire(&self, apply: bool) -> Result<()> {
        let (from, to) = match apply {
            true => (Wiring::Rails, self.layout.wiring),
            false => (self.layout.wiring, Wiring::Rails),
        };
        let mut script = Script::default();
        for nic in self.layout.nics() {
            let link = self.link(nic);
            if from != to {
                let leaf = if self.layout.spines.is_some() { nic.side as usize } else { 0 };
                let switch = self.first_rail + if to == Wiring::Flat { leaf } else { nic.rail };
                script.ip.extend([
                    format!("link set sw{link} master sw{switch}"),
                    format!("address del {}", self.address(nic, from)),
                    format!("address add {}", self.address(nic, to)),
                ]);
            }
            if self.layout.small_mtu == Some(nic) {
                script.ip.push(format!("link set {link} mtu {}", mtu(apply)));
            }
        }
        script.run()?;
        let cables: Vec<_> = self.layout.nics().map(|nic| self.link(nic)).collect();
        self.trunk().map_or(Ok(()), |trunk| if apply { trunk.create(&cables) } else { trunk.remove(&cables) })
    }

    /// What the present faults do to a NIC's cable.
    fn shape_of(&self, nic: Nic) -> Shape {
        let mut shape = Shape::default();
        for (_, fault) in self.present.borrow().iter().filter(|(other, _)| *other == nic) {
            match *fault {
                Fault::Slow { bytes_per_second } => shape.bytes_per_second = Some(bytes_per_second),
                Fault::Lossy { percent } => shape.loss = f64::from(percent) / 100.0,
                Fault::Congested(delay) => shape.delay = delay,
                _ => {}
            }
        }
        shape
    }

    fn add(&self, script: &mut Script, nic: Nic, fault: Fault, present: bool) {
        let (link, address) = (self.link(nic), self.address(nic, self.layout.wiring));
        let state = if present { "down" } else { "up" };
        let mut filter = |rules: &[(&str, &str, &str)]| {
            script.tc.push(format!("qdisc {} dev sw{link} clsact", if present { "add" } else { "del" }));
            for (rank, (direction, packets, action)) in (1..).zip(rules).filter(|_| present) {
                script.tc.push(format!(
                    "filter add dev sw{link} {direction} pref {rank} {packets} action {action}"
                ));
            }
        };
        let acks = format!("{ROCE} {ACKNOWLEDGE}");
        match fault {
            Fault::DataLost => filter(&[("ingress", &acks, "pass"), ("ingress", ROCE, "drop")]),
            Fault::AcksLost => filter(&[("egress", &acks, "drop")]),
            Fault::RoceDropped => filter(&[("ingress", ROCE, "drop"), ("egress", ROCE, "drop")]),
            Fault::BlackHole | Fault::Unreachable => {
                filter(&[("ingress", EVERYTHING, "drop"), ("egress", EVERYTHING, "drop")]);
                if fault == Fault::Unreachable {
                    let flush = |nic| format!("neighbour flush dev {}", self.link(nic));
                    script.ip.extend(self.layout.nics().map(flush));
                }
            }
            Fault::Reset => panic!("Linux does not remove an rxe device while a process has it open"),
            Fault::Slow { .. } | Fault::Lossy { .. } | Fault::Congested(_)
                if self.layout.spines.is_some() =>
            {
                script.tc.extend(rxe_spines::shape_cable(&link, self.shape_of(nic)))
            }
            Fault::Lossy { .. } | Fault::Paused | Fault::SlowPcie { .. } => {
                panic!("these rails cannot show {fault:?}")
            }
            Fault::Cable => script.ip.push(format!("link set sw{link} {state}")),
            Fault::InterfaceDown => script.ip.push(format!("link set {link} {state}")),
            Fault::NoAddress => {
                script.ip.push(format!("address {} {address}", if present { "del" } else { "add" }))
            }
            Fault::GidMoved => {
                // A new address takes the first free index.
                let filler = format!("{}/32 dev {link}", self.ip(78, nic));
                script.ip.push(format!("address del {address}"));
                script.ip.extend(present.then(|| format!("address add {filler}")));
                script.ip.push(format!("address add {address}"));
                script.ip.extend(present.then(|| format!("address del {filler}")));
            }
            Fault::VlanOnly => {
                // These filters do not match tagged frames.
                filter(&[("ingress", ROCE, "drop"), ("egress", ROCE, "drop")]);
                script.ip.extend(match present {
                    true => vec![
                        format!("link add {link}.7 link {link} up type vlan id 7"),
                        format!("address add {}/24 dev {link}.7", self.ip(79, nic)),
                    ],
                    false => vec![format!("link del {link}.7")],
                });
            }
            Fault::ArpFlux => {
                let other = self.link(Nic { rail: nic.rail ^ 1, ..nic });
                let arp_ignore = if present { "0" } else { "1" };
                fs::write(format!("/proc/sys/net/ipv4/conf/{other}/arp_ignore"), arp_ignore)
                    .expect("no sysctl");
                // Both NICs answer. These entries settle that race.
                let mac =
                    fs::read_to_string(format!("/sys/class/net/{other}/address")).expect("no such link");
                let (verb, ip, mac) = (if present { "replace" } else { "del" }, self.ip(77, nic), mac.trim());
                let entry = |peer| format!("neighbour {verb} {ip} lladdr {mac} dev {}", self.link(peer));
                script.ip.extend(self.layout.nics_of(nic.side.other()).into_iter().map(entry));
            }
            Fault::SwitchMtu => script.ip.push(format!("link set sw{link} mtu {}", mtu(present))),
            Fault::Slow { .. } | Fault::Congested(_) if !present => {
                script.tc.push(format!("qdisc del dev sw{link} root"))
            }
            Fault::Slow { bytes_per_second } => script.tc.push(format!(
                "qdisc replace dev sw{link} root handle 1: tbf rate {bytes_per_second}bps burst 32k limit 8m"
            )),
            Fault::Congested(delay) => script.tc.push(format!(
                "qdisc replace dev sw{link} root handle 1: netem delay {}ms",
                delay.as_millis()
            )),
        }
    }
}

impl Fabric for Rxe {
    fn name(&self, nic: Nic) -> String {
        format!("rxe_{}", self.link(nic))
    }

    fn softverbs(&self) -> Option<&softverbs_control::Fabric> {
        None
    }

    fn set(&self, faults: &[(Nic, Fault)], present: bool) -> Result<()> {
        let kind = |&(nic, fault): &(Nic, Fault)| (nic, std::mem::discriminant(&fault));
        self.present.borrow_mut().retain(|earlier| faults.iter().all(|fault| kind(fault) != kind(earlier)));
        self.present.borrow_mut().extend(faults.iter().filter(|_| present));
        let mut script = Script::default();
        faults.iter().for_each(|&(nic, fault)| self.add(&mut script, nic, fault, present));
        script.run()
    }

    fn shape_spines(&self, spines: &[usize], shape: Shape) -> Result<()> {
        self.trunk()?.shape(spines, shape)
    }

    fn spine_bytes(&self, from: Side) -> Result<Vec<u64>> {
        self.trunk()?.bytes(from)
    }
}

impl Drop for Rxe {
    fn drop(&mut self) {
        if let Err(error) = self.set(&self.present.take(), false).and_then(|()| self.wire(false)) {
            eprintln!("cannot restore the rails, so later cases may fail: {error:#}");
        }
    }
}

impl Script {
    pub fn run(self) -> Result<()> {
        for (program, lines) in
            [("tc", self.tc), ("ip", self.ip)].iter().filter(|(_, lines)| !lines.is_empty())
        {
            let mut child = Command::new(program).args(["-batch", "-"]).stdin(Stdio::piped()).spawn()?;
            writeln!(child.stdin.take().context("no pipe")?, "{}", lines.join("\n"))?;
            ensure!(child.wait()?.success(), "{program} refused one of {lines:?}");
        }
        Ok(())
    }
}

fn await_port(device: &str) {
    let read = |file| {
        fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/{file}")).unwrap_or_else(|error| {
            panic!("{device}: {error}; each job needs two rails (rxe-fabric --rails)")
        })
    };
    wait_until(device, || read("state").contains("ACTIVE") && read("gids/1").contains(":ffff:"));
}

fn mtu(small: bool) -> u32 {
    if small { 1500 } else { 4200 }
}
