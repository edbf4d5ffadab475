//! What the plugin told NCCL's logger.

use keel_driver::{Code, Raw, Result, log};

const CONTINUED: &str = "NET/Keel: (continued)";

/// How many warnings have all of `parts`.
pub fn count_warnings(parts: &[&str]) -> usize {
    let mut warnings: Vec<String> = Vec::new();
    for line in log::warnings() {
        match line.strip_prefix(CONTINUED).zip(warnings.last_mut()) {
            Some((rest, begun)) => begun.push_str(rest),
            None => warnings.push(line),
        }
    }
    warnings.iter().filter(|warning| parts.iter().all(|part| warning.contains(part))).count()
}

#[track_caller]
pub fn warned(parts: &[&str]) {
    assert!(count_warnings(parts) > 0, "no warning has all of {parts:?}");
}

/// Checks the code of a failure and that a warning has its cause, and then forgets the log.
#[track_caller]
pub fn refused<T>(outcome: Result<T>, code: Code, cause: &[&str]) {
    let error = outcome.err().unwrap_or_else(|| panic!("it succeeded, and {cause:?} was expected"));
    assert_eq!(error.code(), Some(code), "{error}");
    warned(cause);
    log::take();
}

/// As [`refused`], for a raw call, which must also leave NULL in its output.
#[track_caller]
pub fn rejected((found, output): (Code, Raw), code: Code, cause: &[&str]) {
    refused(found.check("the call"), code, cause);
    assert_eq!(output, Raw::NULL);
}

/// A NIC or a pair of NICs as the log names it, with this host beside each.
pub fn with_hosts(nics: &str) -> String {
    let host = keel::observe::origin::Origin::here().host;
    nics.split(" -> ").map(|nic| format!("{nic}@{host}")).collect::<Vec<_>>().join(" -> ")
}
