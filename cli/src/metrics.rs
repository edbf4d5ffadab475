//! `keel metrics`

mod catalogue;
mod exposition;
mod host;
mod http;
mod ports;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use self::exposition::Families;
use self::host::Host;
use crate::history;
use crate::live::Selection;
use crate::output::{Report, pretty, remark};

/// Print the counters of this host's NICs and Keel processes for Prometheus, once or over HTTP
#[derive(Args)]
#[command(after_help = "Examples:
  keel metrics
  keel metrics --listen                 # http://127.0.0.1:9473/metrics
  keel metrics --listen 0.0.0.0:9473    # for a Prometheus on another host
  keel metrics --host --listen          # for a fleet: no series for processes or peers
  keel metrics --peers 0 --json")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Serve /metrics until ended, on a port of loopback or on ADDRESS:PORT. There is no authentication
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "9473", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Only the series of the host and its NICs, which are few, outlast jobs and exist with none
    #[arg(long, conflicts_with = "peers")]
    host: bool,
    /// Read the fault history in this directory; may be repeated [default: as `keel history`, and each --dir]
    #[arg(long = "history-dir", value_name = "DIR")]
    history_dirs: Vec<PathBuf>,
    /// The most peers of each process that get series of their own
    #[arg(long, value_name = "COUNT", default_value_t = 16)]
    peers: usize,
    /// Print JSON
    #[arg(long, conflicts_with = "listen")]
    json: bool,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = on_loopback.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "give a port, or an address and a port as in 0.0.0.0:9473 or [::]:9473")
}

pub fn report(arguments: Arguments) -> Report {
    Report::of(run(&arguments), arguments.json)
}

fn run(arguments: &Arguments) -> Result<Report> {
    let history_dirs = match &arguments.history_dirs[..] {
        [] => [&arguments.selection.dirs[..], &[history::files::default_dir()]].concat(),
        given => given.to_vec(),
    };
    let mut host = Host::new(ports::sysfs_root(), arguments.selection.parents(), history_dirs);
    let mut gather = || -> Result<Families> {
        let document = arguments.selection.collect_status()?;
        let mut all = if arguments.host {
            catalogue::census(&document)
        } else {
            catalogue::of(&document, arguments.peers)
        };
        host.add_series(&mut all, &document)?;
        Ok(all)
    };
    let Some(address) = arguments.listen else {
        let families = gather()?;
        return Ok(Report::success(match arguments.json {
            true => pretty(json!({ "format": "keel-metrics", "version": 1, "metrics": families })),
            false => families.to_string(),
        }));
    };
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    remark(&format!("serving http://{}/metrics", listener.local_addr()?));
    http::serve(&listener, || Ok(gather()?.to_string()))
}
