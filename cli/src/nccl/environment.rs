//! The variables that NCCL and its plugin see: the process's own, then the user's file, then the host's.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use keel::config::{Config, nccl_integer};
use nix::unistd::{Uid, User};
use serde::Serialize;

use super::{Nccl, Release, conf};

const CONF_FILE: &str = "NCCL_CONF_FILE";
const MAX_FILE_BYTES: u64 = 1 << 20;
const PROCESS: &str = "environment";

#[derive(Serialize)]
pub struct Variable {
    #[serde(rename = "variable")]
    pub name: String,
    pub text: String,
    /// `environment`, or `FILE:LINE`.
    pub source: String,
    /// The lines whose other value it overrides.
    pub overrides: Vec<String>,
}

pub struct FileWarning {
    pub text: String,
    pub remedy: String,
}

pub struct Environment {
    variables: BTreeMap<String, Variable>,
    /// The files that were read, in order.
    pub files: Vec<String>,
    /// Where the files do not do what was meant.
    pub file_warnings: Vec<FileWarning>,
}

impl Environment {
    pub fn of(nccl: &Nccl) -> Self {
        let mut environment =
            Self { variables: BTreeMap::new(), files: Vec::new(), file_warnings: Vec::new() };
        for (name, text) in std::env::vars_os() {
            let [name, text] = [name, text].map(|text| text.to_string_lossy().into());
            environment.set_if_unset(name, text, PROCESS.into());
        }
        let mut named = std::env::var_os(CONF_FILE).filter(|file| !file.is_empty()).map(PathBuf::from);
        if named.take_if(|_| nccl.rules() < Release::CONF_FILE).is_some() {
            let remedy = format!("move its lines to ~/.{}.conf, or into the environment", nccl.flavor.stem());
            environment.warn(format!("{nccl} ignores {CONF_FILE}, which came with 2.23"), remedy);
        }
        if let Some(file) = named.as_ref().filter(|file| matches!(file.try_exists(), Ok(false))) {
            let text = format!("{CONF_FILE} names {}, which does not exist", file.display());
            environment.warn(
                text,
                "correct or unset it; it also keeps the file in the home directory from being read".into(),
            );
        }
        let name = format!("{}.conf", nccl.flavor.stem());
        let own = named.or_else(|| Some(home(nccl.rules())?.join(format!(".{name}"))));
        let of_host = Path::new("/etc").join(name);
        for file in own.iter().filter(|&own| *own != of_host).chain([&of_host]) {
            environment.read(file, nccl);
        }
        environment
    }

    fn read(&mut self, path: &Path, nccl: &Nccl) {
        let file = path.display().to_string();
        let bytes = match contents(path) {
            Ok(bytes) => bytes,
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return;
            }
            Err(cause) => {
                let remedy = "make it a text file that the job's user can read".into();
                return self
                    .warn(format!("{file} cannot be read ({cause}), so nothing in it is counted"), remedy);
            }
        };
        for assignment in conf::assignments(&bytes, nccl.rules()) {
            self.set_if_unset(assignment.name, assignment.value, format!("{file}:{}", assignment.line));
        }
        for conf::Misreading { line, text, remedy } in conf::misreadings(&bytes, nccl) {
            let line = line.map_or(String::new(), |line| format!(":{line}"));
            self.warn(format!("{file}{line}: {text}"), remedy);
        }
        self.files.push(file);
    }

    /// Sets a variable unless it has a value, even an empty one.
    fn set_if_unset(&mut self, name: String, text: String, source: String) {
        match self.variables.get_mut(&name) {
            Some(first) => first.overrides.extend((first.text != text).then_some(source)),
            None => drop(
                self.variables.insert(name.clone(), Variable { name, text, source, overrides: Vec::new() }),
            ),
        }
    }

    fn warn(&mut self, text: String, remedy: String) {
        self.file_warnings.push(FileWarning { text, remedy });
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.file_warnings.iter().map(|FileWarning { text, remedy }| format!("{text}; {remedy}"))
    }

    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.variables.get(name)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name).map(|variable| variable.text.as_str())
    }

    /// One of NCCL's switches, as NCCL reads it. `None` means its default.
    pub fn is_on(&self, name: &str) -> Option<bool> {
        self.text(name).and_then(nccl_integer).map(|number| number != 0)
    }

    /// The variables, less those whose names a file has garbled. `file_warnings` covers those.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.variables.values().filter(|variable| !variable.is_from_file() || conf::is_name(&variable.name))
    }

    /// The settings as the plugin would read them.
    pub fn config(&self) -> keel::error::Result<Config> {
        let config = Config::from_vars(self.variables().map(|variable| (&variable.name, &variable.text)))?;
        config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(config)
    }
}

impl Variable {
    pub fn is_from_file(&self) -> bool {
        self.source != PROCESS
    }
}

fn home(release: Release) -> Option<PathBuf> {
    if release >= Release::PORTABLE {
        return std::env::var_os("HOME").map(|home| Path::new("/").join(home));
    }
    Some(User::from_uid(Uid::current()).ok()??.dir)
}

/// Reads a regular file. Opening a pipe could block, and reading one would take the lines from the job.
fn contents(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() && path != Path::new("/dev/null") {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    match File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is larger than 1 MiB")),
    }
}
