//! The progress bar, for a terminal only.

use std::fs;
use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::Arguments;
use super::launch::Launch;
use crate::live::procfs::field;

const LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
/// How far up to look for the launcher: a proxy and a wrapper script or two may stand between it and its rank.
const MAX_ANCESTORS: usize = 4;

pub fn bar(args: &Arguments, launch: &Launch) -> ProgressBar {
    if !(args.progress || std::io::stderr().is_terminal() || !launch.is_by_hand && launcher_has_terminal()) {
        return ProgressBar::hidden();
    }
    let target = ProgressDrawTarget::term_like_with_hz(Box::new(console::Term::buffered_stderr()), 5);
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} links, {elapsed}: {msg}")
        .expect("the template is well formed")
        .progress_chars("=> ");
    let bar = ProgressBar::with_draw_target(Some(0), target)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(500));
    bar
}

/// Whether mpirun writes to a terminal. Its ranks get only a pipe, which it forwards.
fn launcher_has_terminal() -> bool {
    let is_launcher = |process: &String| {
        field(process, "Name:").is_some_and(|name| LAUNCHERS.iter().any(|known| name.starts_with(known)))
    };
    let ancestors = std::iter::successors(field("self", "PPid:"), |process| field(process, "PPid:"));
    let launcher = ancestors.take(MAX_ANCESTORS).find(is_launcher);
    let stream = launcher.and_then(|launcher| fs::read_link(format!("/proc/{launcher}/fd/2")).ok());
    stream.is_some_and(|path| {
        ["/dev/pts/", "/dev/tty"].iter().any(|kind| path.to_string_lossy().starts_with(kind))
    })
}
