//! Values that NCCL's own transport ignores, and that would leave Keel nothing to use.

use crate::job::Job;

const STEPS: &str = "init all-reduce=1000 destroy";

/// Each of the two ranks gives one warning.
#[track_caller]
fn runs_with_a_warning(options: &str, variable: &str, value: &str) {
    let job = Job::new(options).env(variable, value);
    job.run("IB", STEPS).assert_passed();
    let outcome = job.run("keel", STEPS);
    let warnings =
        outcome.assert_passed().lines().filter(|line| line.contains("NCCL WARN") && line.contains(variable));
    assert_eq!(warnings.count(), 2, "{}", outcome.output);
}

#[test]
fn a_missing_partition_key_before_2_32() {
    runs_with_a_warning("--nccl 2.27.3", "NCCL_IB_PKEY_VALUE", "0x8005");
}

/// This release reads it as 0, and the newest as unset.
#[test]
fn a_quoted_index_of_an_empty_gid() {
    runs_with_a_warning("--nccl 2.28.3 --machine hgx-roce", "NCCL_IB_GID_INDEX", "\"7\"");
}
