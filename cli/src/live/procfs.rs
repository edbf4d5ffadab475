//! What `/proc` and the cgroup files say about a process.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;

use keel::observe::sockets::{Name, pid_namespace};

/// Translates pids from containers.
#[derive(Default)]
pub struct Pids(OnceCell<HashMap<(u64, u32), u32>>);

impl Pids {
    pub fn here(&self, name: &Name) -> Option<u32> {
        if pid_namespace("self") == Some(name.namespace) {
            return Some(name.pid);
        }
        let translate = |entry: fs::DirEntry| {
            let here = entry.file_name().to_str()?.parse::<u32>().ok()?;
            let inside = field(here, "NSpid:")?.split_whitespace().last()?.parse().ok()?;
            Some(((pid_namespace(&here.to_string())?, inside), here))
        };
        let all = || fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(translate).collect();
        self.0.get_or_init(all).get(&(name.namespace, name.pid)).copied()
    }
}

/// A line of `/proc/PID/status`.
pub fn field(pid: impl std::fmt::Display, name: &str) -> Option<String> {
    // A process's name need not be UTF-8.
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}

pub fn how_stopped(pid: u32) -> Option<&'static str> {
    match field(pid, "State:")?.chars().next()? {
        'T' => Some("stopped by a signal; SIGCONT resumes it"),
        't' => Some("stopped by a debugger"),
        _ => is_frozen(pid).then_some("frozen with its cgroup, as in a paused container"),
    }
}

fn is_frozen(pid: u32) -> bool {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    groups.lines().any(|line| {
        let (file, frozen) = match line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) {
            Some(("", group)) => (format!("/sys/fs/cgroup{group}/cgroup.events"), "frozen 1"),
            Some(("freezer", group)) => (format!("/sys/fs/cgroup/freezer{group}/freezer.state"), "FROZEN"),
            _ => return false,
        };
        fs::read_to_string(file).is_ok_and(|state| state.contains(frozen))
    })
}
