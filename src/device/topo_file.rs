//! NCCL's topology file, which shows the PCIe switches that a hypervisor hides from sysfs.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::{fmt, fs};

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::topology::{Described, pci_id};

/// What NCCL reads if `NCCL_TOPO_FILE` is unset.
const DEFAULT_PATH: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
const MAX_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 64;

/// The place of each PCI function that the file lists.
#[derive(Default)]
pub(super) struct TopoFile(HashMap<u64, Described>);

impl TopoFile {
    /// Reads the file that is named, or else the default if that exists. The error is a warning.
    pub fn load(named: Option<&Path>) -> Result<Self, String> {
        let path = named.unwrap_or(DEFAULT_PATH.as_ref());
        let warning = |reason: &dyn fmt::Display| {
            let name = if named.is_some() { "NCCL_TOPO_FILE=" } else { "NCCL's topology file " };
            let reason: String = reason.to_string().escape_debug().take(200).collect();
            format!(
                "{name}{path:?} is ignored, so only sysfs shows which NICs share a PCIe switch ({reason}); correct it"
            )
        };
        match read(path) {
            Ok(text) => Self::parse(&text).map_err(|reason| warning(&reason)),
            Err(cause) if named.is_none() && cause.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(cause) => Err(warning(&cause)),
        }
    }

    pub fn get(&self, pci_id: u64) -> Option<&Described> {
        self.0.get(&pci_id)
    }

    /// Like NCCL, it takes only `system`, `cpu` and `pci` elements that nest in that order, and a bus id's first.
    fn parse(text: &str) -> Result<Self, String> {
        let (mut reader, mut file, mut has_system) = (Reader::from_str(text), Self::default(), false);
        reader.config_mut().expand_empty_elements = true;
        // The open elements, each with a number of its own. One that is ignored has none.
        let mut open = Vec::<Option<u64>>::new();
        loop {
            let number = reader.buffer_position();
            let element =
                match reader.read_event().map_err(|error| format!("after byte {number}, {error}"))? {
                    Event::Start(element) => element,
                    Event::End(_) => {
                        open.pop();
                        continue;
                    }
                    Event::Eof if !open.is_empty() => return Err("it ends inside an element".into()),
                    Event::Eof if !has_system => return Err("it has no system element".into()),
                    Event::Eof => return Ok(file),
                    _ => continue,
                };
            let expected = ["system", "cpu"].get(open.len()).unwrap_or(&"pci");
            let is_taken = element.name().0 == *expected && open.last().is_none_or(Option::is_some);
            open.push(is_taken.then_some(number));
            match open.len() {
                MAX_DEPTH.. => return Err(format!("its elements nest {MAX_DEPTH} deep")),
                1 if is_taken && attribute(&element, "version")? != "1" => {
                    return Err("its version is not 1".into());
                }
                1 => has_system |= is_taken,
                3.. if is_taken => {
                    let chain = || Described::new(open[1..].iter().flatten().copied().collect());
                    if let Some(id) = pci_id(&attribute(&element, "busid")?) {
                        file.0.entry(id).or_insert_with(chain);
                    }
                }
                _ => {}
            }
        }
    }
}

/// Empty if it is missing.
fn attribute(element: &BytesStart, name: &str) -> Result<String, String> {
    let found = element.try_get_attribute(name).map_err(|error| error.to_string())?;
    Ok(found.map(|attribute| attribute.value.into_owned()).unwrap_or_default())
}

fn read(path: &Path) -> io::Result<String> {
    // A pipe would block, and what Keel took from it would be lost to NCCL.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if fs::File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)? as u64 == MAX_BYTES {
        return Err(io::Error::other(format!("it has {} MiB or more", MAX_BYTES >> 20)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::topology::PciLocation;
    use super::*;

    const FILE: &str = r#"<?xml version="1.0"?>
<!-- Two switches on one node -- and a card on the other. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0">
      <pci busid="0101:00:00.0"><nic><net name="a"/></nic></pci>
      <pci busid='010A:00:00.0'/>
      <pci busid="ffff:fe:01.0"><pci busid="0103:00:00.0"/></pci>
      <other><pci busid="0107:00:00.0"/></other>
    </pci>
    <pci busid="ffff:ff:02.0"><pci busid="0104:00:00.0"/><pci busid="0101:00:00.0"/></pci>
  </cpu>
  <cpu numaid="1"><pci busid="0105:00:00.0"/><pci busid="0106:00:00.0"/></cpu>
</system>
"#;

    /// As a hypervisor shows it: alone in its PCI domain.
    fn nic(bus_id: &str) -> PciLocation {
        let location = PciLocation::new(&format!("/sys/devices/pci{}/{bus_id}", &bus_id[..7]), None);
        location.described_by(&TopoFile::parse(FILE).unwrap(), true)
    }

    #[test]
    fn the_file_gives_switches_and_distances() {
        let first = nic("0101:00:00.0");
        let others =
            ["0101:00:00.1", "010a:00:00.0", "0103:00:00.0", "0104:00:00.0", "0105:00:00.0"].map(nic);
        assert!(others.is_sorted_by(|near, far| first.distance(near) < first.distance(far)));
        assert_eq!(others.map(|other| first.shares_switch(&other)), [true, true, true, false, false]);
        assert!(!nic("0105:00:00.0").shares_switch(&nic("0106:00:00.0")), "they meet at the CPU");
        assert!(!first.shares_switch(&nic("0107:00:00.0")), "NCCL ignores that element");
        assert!(nic("0107:00:00.0").shares_switch(&nic("0107:00:00.1")), "sysfs still counts");
    }

    #[test]
    fn a_bad_file_gives_its_reason() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("topo.xml");
        let reason = |path: &Path| TopoFile::load(Some(path)).err().unwrap();
        assert!(
            reason(&path).contains("No such file") && reason(folder.path()).contains("not a regular file")
        );
        for (text, words) in [
            ("", "no system element"),
            ("\0\u{1}\n", "no system element"),
            (&FILE[..FILE.find("</cpu>").unwrap()], "ends inside an element"),
            (&FILE.replace("</cpu>", "</gpu\n>"), "after byte"),
            (&FILE.replace("version=\"1\"", "version=\"2\""), "version is not 1"),
            (&"<a>".repeat(100_000), "nest 64 deep"),
            (&" ".repeat(5 << 20), "4 MiB"),
        ] {
            fs::write(&path, text).unwrap();
            let reason = reason(&path);
            assert!(reason.contains(words) && !reason.contains(char::is_control), "{reason}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_file_never_panics(start in 0..FILE.len(), len in 0..40usize, patch in "[<>/=\"' a-z!?&\\[-]{0,8}") {
            let text = [&FILE[..start], &patch, FILE.get(start + len..).unwrap_or_default()].concat();
            let described = TopoFile::parse(&text).unwrap_or_default();
            prop_assert!(described.0.len() <= text.matches("<pci").count());
        }
    }
}
