//! Lets NVIDIA's own loader choose a network, and names it and its file. With `--stream`, verified data then goes
//! through the table that it returned. With `--reload`, the communicator is destroyed, and a second does the same.
//! The loader remembers its choice, so each question takes a process.

use std::process::ExitCode;

use keel_driver::abi::Slot;
use keel_driver::{Error, Nccl, Plan, Raw, Result, Table};

fn main() -> ExitCode {
    let outcome = match &std::env::args().collect::<Vec<_>>()[1..] {
        [library, options @ ..] if options.iter().all(|it| it == "--stream" || it == "--reload") => {
            let has = |option: &str| options.iter().any(|given| given == option);
            run(library, has("--stream"), if has("--reload") { 2 } else { 1 })
        }
        _ => Err(Error::Setup("usage: nccl-loader LIBNCCL [--stream] [--reload]".into())),
    };
    outcome
        .inspect_err(|error| eprintln!("nccl-loader: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(library: &str, streams: bool, communicators: usize) -> Result<()> {
    let nccl = Nccl::open(library)?;
    for _ in 0..communicators {
        nccl.with_communicator(|table| {
            let (name, version) = (table.name(), table.version());
            // NCCL's adapters have tables of their own, but take the name from the plugin.
            let file = table.slot(Slot::Name).and_then(Raw::file).expect("no library has the name");
            println!("NCCL {} chose {name} (v{version}) from {file}", nccl.release());
            if streams { stream(table) } else { Ok(()) }
        })?;
    }
    Ok(())
}

fn stream(table: Table) -> Result<()> {
    // The loader's own context is private to its communicator, so this acts as a second communicator.
    // Before v11 it relies on the loader's `init`, which some releases leave out after a reload.
    let net = if table.version() < 11 { table.initialised() } else { table.open()? };
    let pair = net.pair(0, net.devices()? - 1)?;
    let report = pair.stream(Plan::mixed(100, 256 << 10))?;
    pair.close()?;
    println!("{} messages, {} bytes verified", report.messages, report.bytes);
    net.finalize()
}
