//! Lets NVIDIA's own loader choose a network, and names it. With `--stream`, verified data then goes through the
//! table that it returned. The loader remembers its choice, so each question takes a process.

use std::process::ExitCode;

use keel_driver::{Error, Nccl, Plan, Result, Table};

fn main() -> ExitCode {
    let outcome = match &std::env::args().collect::<Vec<_>>()[1..] {
        [library] => choose(library).map(drop),
        [library, option] if option == "--stream" => choose(library).and_then(stream),
        _ => Err(Error::Setup("usage: nccl-loader LIBNCCL [--stream]".into())),
    };
    outcome
        .inspect_err(|error| eprintln!("nccl-loader: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn choose(library: &str) -> Result<Table> {
    let nccl = Nccl::open(library)?;
    let table = nccl.choose_table()?;
    println!("NCCL {} chose {} (v{})", nccl.release(), table.name(), table.version());
    Ok(table)
}

fn stream(table: Table) -> Result<()> {
    // The loader's own context is private to its communicator, so this acts as a second communicator.
    let net = table.open()?;
    let pair = net.pair(0, net.devices()? - 1)?;
    let report = pair.stream(Plan::mixed(100, 256 << 10))?;
    pair.close()?;
    println!("{} messages, {} bytes verified", report.messages, report.bytes);
    net.finalize()
}
