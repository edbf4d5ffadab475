//! Writes docs/settings.md from the table of settings.

use super::variables::KEEL_PREFIX;
use super::{Setting, settings};

const INTRODUCTION: &str = "\
# Settings

<!-- Made by `keel settings --markdown` from src/config.rs. -->

Keel reads environment variables when NCCL initialises it. By then NCCL has added those from `nccl.conf`.
`keel settings` shows the values in force for a job started from your shell, and where each comes from.
[doctor.md](doctor.md#configuration-files) says how NCCL reads its files.

- An empty value means the default. Spaces, quotes and a carriage return around a value are ignored, as is the case of a keyword.
- Integers may be decimal, hexadecimal (`0x10`) or octal (`020`). K, M, G and T are powers of 1024.
- A switch also takes `on`, `off`, `true`, `false`, `yes` and `no`. Any positive integer means on.
- A bad value fails initialisation, with a message that names the variable and what it accepts.
- Any other `NCCL_KEEL_*` or `NCCL_IB_*` variable has no effect, and gets one warning.
- `NCCL_IB_DISABLE` turns off NCCL's built-in transport only. Keel ignores it without a warning.
";

pub fn markdown() -> String {
    let (nccl, keel): (Vec<_>, Vec<_>) = settings().into_iter().partition(|setting| {
        setting.variable.starts_with("NCCL_") && !setting.variable.starts_with(KEEL_PREFIX)
    });
    [INTRODUCTION, &section("NCCL's settings", &nccl), &section("Keel's own settings", &keel)].join("\n")
}

fn section(title: &str, settings: &[Setting]) -> String {
    let rows: String = settings.iter().map(row).collect();
    format!("## {title}\n\n| Variable | Default | Meaning | Accepts |\n|---|---|---|---|\n{rows}")
}

fn row(Setting { variable, default, accepts, help }: &Setting) -> String {
    let default = if default.is_empty() { "unset" } else { default };
    format!("| `{variable}` | {default} | {} | {accepts} |\n", help.trim())
}
