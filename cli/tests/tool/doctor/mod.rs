//! `keel doctor` on hosts with one thing wrong each.

mod conf_offline;
mod features_on_softverbs;
mod guest;
mod hardware_on_softverbs;
mod loader_offline;
mod output_offline;
mod run_offline;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use softverbs_control::{Fabric, Topology};
use tempfile::TempDir;

use crate::harness::{Run, keel};

const PLUGIN: &str = "libnccl-net-keel.so";

fn built_plugin() -> PathBuf {
    keel_driver::build_dir().join(PLUGIN)
}

fn stub() -> &'static Path {
    static STUB: LazyLock<PathBuf> = LazyLock::new(|| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tool/doctor/stub.c");
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("doctor-stub.so");
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", source, "-o"])
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
        library
    });
    &STUB
}

/// A home directory with Keel installed in its `lib`, and the variables of a job that is set up well.
struct Host {
    home: TempDir,
    fabric: Option<Fabric>,
    variables: BTreeMap<String, OsString>,
}

impl Host {
    fn with_real_verbs() -> Self {
        let mut host = Self { home: TempDir::new().unwrap(), fabric: None, variables: BTreeMap::new() };
        host.link(format!("lib/{PLUGIN}"), &built_plugin());
        let (home, lib) = (host.home.path().to_owned(), host.path("lib"));
        host.set("HOME", home).set("LD_LIBRARY_PATH", lib);
        host.set("NCCL_NET_PLUGIN", "keel").set("NCCL_NET", "keel").set("NCCL_SOCKET_IFNAME", "lo");
        host
    }

    fn on(topology: Topology) -> Self {
        let (mut host, fabric) = (Self::with_real_verbs(), topology.start());
        for (name, value) in fabric.environment().into_iter().filter(|(name, _)| *name != "LD_LIBRARY_PATH") {
            host.set(name, value);
        }
        Self { fabric: Some(fabric), ..host }
    }

    fn simple() -> Self {
        Self::on(Topology::roce(1))
    }

    fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().unwrap()
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) -> &mut Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    fn unset(&mut self, name: &str) -> &mut Self {
        self.variables.remove(name);
        self
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    /// A path at which a file can be made: its directory exists, and it does not. An absolute name stays as it is.
    fn place(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::remove_file(&path).ok();
        path
    }

    fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.place(name);
        fs::write(&path, contents).unwrap();
        path
    }

    fn link(&self, name: impl AsRef<Path>, target: &Path) -> PathBuf {
        let path = self.place(name);
        symlink(target, &path).unwrap();
        path
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = keel(arguments);
        command.envs(&self.variables);
        command
    }

    fn doctor(&self, options: &[&str]) -> Diagnosis {
        Diagnosis::of(&mut self.command(&[&["doctor", "--json"], options].concat()))
    }

    /// Runs `script` first, in a shell that `wrapper` starts. It ends with `exec "$@"`.
    fn doctor_after(&self, wrapper: &[&str], script: &str, options: &[&str]) -> Diagnosis {
        Diagnosis::of(&mut self.command_after(wrapper, script, &[&["doctor", "--json"], options].concat()))
    }

    fn command_after(&self, wrapper: &[&str], script: &str, arguments: &[&str]) -> Command {
        let tool = self.command(arguments);
        let mut command = Command::new(wrapper[0]);
        command
            .args(&wrapper[1..])
            .args(["bash", "-ec", script, "bash"])
            .arg(tool.get_program())
            .args(tool.get_args());
        command.env_clear().envs(tool.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }
}

struct Diagnosis(Value);

impl Diagnosis {
    /// Runs the doctor, and checks what holds for every report.
    fn of(command: &mut Command) -> Self {
        let run = Run::of(command);
        let report = Self(run.json());
        let passed = report.matching("failure", "", &[]) == 0;
        assert_eq!((run.status, &report.0["passed"]), (Some(i32::from(!passed)), &passed.into()), "{run:?}");
        assert_eq!(run.err.lines().count(), usize::from(!passed), "{}", run.err);
        for finding in
            report.findings().filter(|finding| finding["level"] == "warning" || finding["level"] == "failure")
        {
            assert!(finding["remedy"].as_str().is_some_and(|remedy| !remedy.is_empty()), "{finding}");
        }
        report
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.0["findings"].as_array().unwrap_or_else(|| panic!("{}", self.0)).iter()
    }

    /// Counts findings. An empty check matches any. A word that begins with `-> ` must be in the remedy, and any other
    /// in the text.
    fn matching(&self, level: &str, check: &str, words: &[&str]) -> usize {
        let has = |finding: &Value, word: &str| {
            let (field, word) = word.strip_prefix("-> ").map_or(("text", word), |word| ("remedy", word));
            finding[field].as_str().is_some_and(|text| text.contains(word))
        };
        let alike = self
            .findings()
            .filter(|finding| finding["level"] == level && (check.is_empty() || finding["check"] == check));
        alike.filter(|finding| words.iter().all(|word| has(finding, word))).count()
    }

    #[track_caller]
    fn count(&self, count: usize, level: &str, check: &str, words: &[&str]) -> &Self {
        assert_eq!(
            self.matching(level, check, words),
            count,
            "{level} {check} {words:?} in {:#}",
            self.0["findings"]
        );
        self
    }

    #[track_caller]
    fn has(&self, level: &str, check: &str, words: &[&str]) -> &Self {
        self.count(1, level, check, words)
    }

    /// Asserts that exactly one failure has the words.
    #[track_caller]
    fn fails(&self, check: &str, words: &[&str]) -> &Self {
        self.has("failure", check, words)
    }

    /// Asserts that exactly one warning has the words, and that nothing fails.
    #[track_caller]
    fn warns(&self, check: &str, words: &[&str]) -> &Self {
        self.count(0, "failure", "", &[]).has("warning", check, words)
    }

    /// Asserts that the only warnings are that the tests keep to loopback, and that a host's one NIC has no standby.
    #[track_caller]
    fn is_healthy(&self) -> &Self {
        self.warns("sockets", &["lo (127.0.0.1)", "-> NCCL_SOCKET_IFNAME"]);
        let is_alone = self.matching("ok", "devices", &["offered 1 port"]);
        self.count(is_alone, "warning", "standbys", &[]).count(1 + is_alone, "warning", "", &[])
    }
}
