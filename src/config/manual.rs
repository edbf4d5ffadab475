//! Writes docs/settings.md from the table of settings.

use super::variables::KEEL_PREFIX;
use super::{Setting, settings};

const INTRODUCTION: &str = "\
# Settings

<!-- Made by `keel settings --markdown` from src/config.rs. -->

Keel reads environment variables when NCCL initialises it. By then NCCL has added those from `nccl.conf`.
`keel settings` shows the values in force for a job started from your shell, and where each comes from.
[doctor.md](doctor.md#configuration-files) says how NCCL reads its files.

## How values are read

- An empty value means the default. Spaces, quotes and a carriage return around a value are ignored, as is the case of a keyword.
- Integers may be decimal, hexadecimal (`0x10`) or octal (`020`). K, M, G and T are powers of 1024.
- A switch also takes `on`, `off`, `true`, `false`, `yes` and `no`. Any positive integer means on.
- A bad value of a `NCCL_KEEL_*` variable fails initialisation, with a message that says what it accepts.
- A bad value of any other variable does not. Keel reads it as below, and warns once in each process of what it took.

| A bad value of | Is read as | Example |
|---|---|---|
| Any of NCCL's numbers or switches | Its leading digits, to which the rows below then apply. What is still out of range means the default | `22 # note` is 22 |
| The same, with no leading digits | The default, as in NCCL 2.32. Releases up to 2.30 take 0 | `auto` |
| A switch | On unless its leading digits are 0. For `NCCL_IB_PCI_RELAXED_ORDERING` they must be 1 or 2, although a plain 3 is no bad value, and is on | -1 is on |
| `NCCL_IB_TIMEOUT` | Its low byte, where 32 or more means no timeout | 50 is 0 |
| `NCCL_IB_SL`, `_TC`, `_FIFO_TC`, `_PKEY`, `_PKEY_VALUE` | The bits that fit the field. A negative `_PKEY_VALUE` is unset | A class of 362 is 106 |
| `NCCL_IB_QPS_PER_CONNECTION`, `_MQP_RETRY_CNT`, `_AR_THRESHOLD` | The nearest in range. A threshold of -2 is the default | 0 QPs are 1 |
| `NCCL_IB_ROUTABLE_FLID_GID_INDEX` | 0 if it is above 255 | |
| `NCCL_SOCKET_RETRY_CNT` | The largest if it is negative or too large | |
| An address family | The default | `IPv4` |
| `NCCL_IB_ADDR_RANGE` | The first range. An address without a prefix length is ignored | |
| `NCCL_IB_HCA`, `NCCL_SOCKET_IFNAME` | Those of the first 32 entries that NCCL could match. If there is none and the list has no `^`, spaces and semicolons separate names too | `eth0:mgmt` is `eth0` |

NCCL does not ignore spaces and quotes. Where Keel's reading leaves nothing to use, it takes NCCL's, and warns once:

- If no port fits `NCCL_IB_HCA`, or no interface `NCCL_SOCKET_IFNAME` and `NCCL_SOCKET_FAMILY`, it tries them letter for letter.
- A port that lacks the entry of a quoted `NCCL_IB_GID_INDEX`, `NCCL_IB_PKEY` or `NCCL_IB_PKEY_VALUE` ignores that variable.

These variables have no effect on Keel, and get one warning each:

- Any `NCCL_KEEL_*` or `NCCL_IB_*` that is not below, such as `NCCL_IB_OOO_RQ`, `NCCL_IB_RAIL_POLICY` and `NCCL_IB_RESILIENCY_*`.
  `NCCL_IB_DISABLE` gets none: it turns off NCCL's built-in transport only.
- Those of RCCL's own transports: `RCCL_IB_*`, `RCCL_AINIC_*`, `RCCL_CTS_*`, `RCCL_GDR_FLUSH_*` and `RCCL_FORCE_ENABLE_GDRDMA`.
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
