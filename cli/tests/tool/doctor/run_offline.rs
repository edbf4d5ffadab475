//! `keel run`, and the doctor in a Python environment. `testbed/install-test` has both under real NCCL.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Diagnosis, Host, PLUGIN, built_plugin, stub};
use crate::harness::Run;

const WHEELS_NCCL: &str = "lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2";

impl Host {
    /// A host whose user has set nothing for Keel.
    fn unprepared() -> Self {
        let mut host = Self::simple();
        host.unset("LD_LIBRARY_PATH").unset("NCCL_NET_PLUGIN").unset("NCCL_NET");
        host
    }

    /// Installs the tool alone under a prefix.
    fn install_tool(&self, prefix: &str) -> PathBuf {
        let tool = self.place(format!("{prefix}/bin/keel"));
        // Another program writes it, since a child that this one forked meanwhile would keep the file busy.
        assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_keel")).arg(&tool).status().unwrap().success());
        tool
    }

    fn installed(&self, tool: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(tool);
        command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin").envs(&self.variables);
        command
    }

    /// What `keel run` makes of these variables, with `-` for an unset one, and what it remarks.
    fn variables_of_job(&self, names: &[&str]) -> (String, String) {
        let script: String = names.iter().map(|name| format!(" \"${{{name}--}}\"")).collect();
        let run = Run::of(&mut self.command(&["run", "--", "sh", "-c", &format!("echo{script}")]));
        (run.out.trim_end().into(), run.err)
    }
}

#[test]
fn the_doctor_passes_under_keel_run_and_else_names_it() {
    let host = Host::unprepared();
    host.doctor(&[]).fails("plugin", &["-> `keel run --`"]);
    Diagnosis::of(&mut host.command(&["run", env!("CARGO_BIN_EXE_keel"), "doctor", "--json"])).is_healthy();
}

#[test]
fn keel_run_keeps_the_users_settings() {
    let (mut host, dir) = (Host::unprepared(), keel_driver::build_dir().display().to_string());
    let names = ["NCCL_NET_PLUGIN", "NCCL_NET", "NCCL_DEBUG", "LD_LIBRARY_PATH"];
    let quietly = |values: &str| (values.to_owned(), String::new());
    assert_eq!(host.variables_of_job(&names), quietly(&format!("keel keel WARN {dir}")));
    host.set("LD_LIBRARY_PATH", "").set("NCCL_NET", "").write(".nccl.conf", "NCCL_DEBUG=INFO\nNCCL_NET=IB\n");
    assert_eq!(host.variables_of_job(&names), quietly(&format!("keel keel - {dir}")));
    host.set("LD_LIBRARY_PATH", format!("/a:{dir}:/b"))
        .set("NCCL_NET_PLUGIN", "keel,x")
        .set("NCCL_DEBUG", "TRACE");
    assert_eq!(host.variables_of_job(&names), quietly(&format!("keel,x keel TRACE {dir}:/a:/b")));

    for (name, values) in [("NCCL_NET", "- other"), ("NCCL_NET_PLUGIN", "other -")] {
        let (found, remark) = Host::unprepared().set(name, "other").variables_of_job(&names[..2]);
        assert!(found == values && remark.contains(&format!("{name}=other is set")), "{found} {remark}");
    }
}

#[test]
fn keel_run_becomes_the_command() {
    let host = Host::unprepared();
    let script = r#"printf '%s|' $$ "$@"; grep SigIgn /proc/self/status; exit 7"#;
    let mut command = host.command(&["run", "sh", "-c", script, "sh", "--help", "--", "", "a b"]);
    let child = command.arg(OsStr::from_bytes(b"\xff")).stdout(Stdio::piped()).spawn().unwrap();
    let (pid, output) = (child.id(), child.wait_with_output().unwrap());
    let rest = output
        .stdout
        .strip_prefix(&[format!("{pid}|--help|--||a b|").as_bytes(), b"\xff|SigIgn:"].concat()[..]);
    let ignored = u64::from_str_radix(str::from_utf8(rest.unwrap()).unwrap().trim(), 16).unwrap();
    assert_eq!((output.status.code(), ignored >> (libc::SIGPIPE - 1) & 1), (Some(7), 0));

    for (arguments, status) in
        [(&["run"][..], 2), (&["run", "--", "/"], 126), (&["run", "--", "absent"], 127)]
    {
        let run = Run::of(&mut host.command(arguments));
        assert!(run.status == Some(status) && run.out.is_empty() && !run.err.is_empty(), "{run:?}");
    }
}

#[test]
fn keel_run_starts_nothing_without_a_plugin_that_nccl_could_find() {
    let mut host = Host::unprepared();
    let refuses = |host: &Host, tool, words| {
        let run = Run::of(&mut host.installed(tool, &["run", "echo", "started"]));
        assert!(run.status == Some(125) && run.out.is_empty() && run.err.contains(words), "{run:?}");
    };
    let tool = host.install_tool("a:b");
    refuses(&host, &tool, "no usable libnccl-net-keel.so");
    let lib = host.path("lib");
    let run =
        Run::of(&mut host.set("LD_LIBRARY_PATH", lib).installed(&tool, &["run", "printenv", "NCCL_NET"]));
    assert_eq!(run.out, "keel\n");
    host.link(format!("a:b/libexec/keel/{PLUGIN}"), &built_plugin());
    refuses(&host, &tool, "has a colon");
}

#[test]
fn the_doctor_prefers_the_nccl_of_a_python_environment() {
    let mut host = Host::simple();
    let tool = host.install_tool("own");
    let finds = |host: &Host, file: &str| {
        let report = Diagnosis::of(&mut host.installed(&tool, &["doctor", "--json"]));
        assert_eq!(report.0["library"]["file"], *host.path(file).to_string_lossy());
    };
    // Each takes precedence over those before it.
    let files = [
        "lib/libnccl.so.2",
        &format!("own/{WHEELS_NCCL}"),
        "conda/lib/libnccl.so.2",
        &format!("venv/{WHEELS_NCCL}"),
    ];
    fs::create_dir_all(host.path("conda/conda-meta")).unwrap();
    for (file, activation) in
        files.into_iter().zip([None, None, Some(("CONDA_PREFIX", "conda")), Some(("VIRTUAL_ENV", "venv"))])
    {
        host.link(file, stub());
        if let Some((name, prefix)) = activation {
            let prefix = host.path(prefix);
            host.set(name, prefix);
        }
        finds(&host, file);
    }
    host.write("own/pyvenv.cfg", "");
    finds(&host, files[1]);

    let rccl = host.link("venv/lib/python3.12/site-packages/torch/lib/librccl.so", stub());
    assert_eq!(host.doctor(&["--rccl"]).0["library"]["file"], *rccl.to_string_lossy());
}
