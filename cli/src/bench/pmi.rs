//! Enough of version 1 of the process management interface to learn from MPICH's launcher where rank 0 is.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

const KEY: &str = "keel-bench-host";

#[derive(Debug)]
pub struct Shared {
    pub job: String,
    pub host: String,
}

pub fn inherited(descriptor: usize) -> Result<UnixStream> {
    let target = Path::new("/proc/self/fd").join(descriptor.to_string()).read_link().unwrap_or_default();
    ensure!(target.to_string_lossy().starts_with("socket:"), "descriptor {descriptor} is not a socket");
    // SAFETY: the descriptor is open, and nothing in this process closes what it has inherited.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor.try_into()?) }.try_clone_to_owned()?.into())
}

/// Broadcasts rank 0's host, which only that rank passes as `own_host`. Every rank must call it.
pub fn share_host(launcher: &UnixStream, own_host: Option<&str>, limit: Duration) -> Result<Shared> {
    launcher.set_read_timeout(Some(limit))?;
    let mut answers = BufReader::new(launcher);
    let mut ask = |command: &str, field: &str| -> Result<String> {
        answers.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
        let mut answer = String::new();
        match answers.read_line(&mut answer) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                bail!("not every rank had started `keel bench` after {} s (--timeout)", limit.as_secs())
            }
            outcome => outcome?,
        };
        let value = |name: &str| {
            answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        let found = value(field).filter(|_| value("rc").is_none_or(|code| code == "0"));
        found.map(String::from).with_context(|| format!("it answered `{command}` with {answer:?}"))
    };
    ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
    let job = ask("get_my_kvsname", "kvsname")?;
    if let Some(host) = own_host {
        ask(&format!("put kvsname={job} key={KEY} value={host}"), "cmd")?;
    }
    ask("barrier_in", "cmd")?;
    let host = ask(&format!("get kvsname={job} key={KEY}"), "value")?;
    ask("finalize", "cmd")?;
    Ok(Shared { job, host })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_answers(answers: &str, own_host: Option<&str>) -> Result<Shared> {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        let start = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=kvs_7_0\n";
        write!(launcher, "{start}{answers}").unwrap();
        share_host(&ours, own_host, Duration::from_millis(10))
    }

    #[test]
    fn a_rank_learns_the_job_and_the_host_or_why_not() {
        let answers = "cmd=barrier_out\ncmd=get_result rc=0 msg=success value=node1\ncmd=finalize_ack\n";
        let Shared { job, host } = with_answers(answers, None).unwrap();
        assert_eq!([job, host], ["kvs_7_0", "node1"]);
        let error = |answers, own_host| with_answers(answers, own_host).unwrap_err().to_string();
        assert!(error("cmd=put_result rc=-1\n", Some("node1")).contains("value=node1"));
        assert!(error("", None).contains("not every rank had started"));
    }
}
