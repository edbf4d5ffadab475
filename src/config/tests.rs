use super::*;
use crate::error::Kind;

fn with(variable: &str, text: &str) -> Config {
    Config::from_vars([(variable, text)]).unwrap()
}

fn hca(text: &str) -> NameFilter {
    with("NCCL_IB_HCA", text).hca.unwrap()
}

#[test]
fn the_manual_is_current() {
    let remedy = "run `keel settings --markdown > docs/settings.md`";
    assert!(include_str!("../../docs/settings.md") == markdown(), "{remedy}");
}

#[test]
fn integers_are_read_in_base_0_through_clutter() {
    for text in ["22", "0x16", "0X16", "026", "+22", " 22 ", "\"22\"", "'22'\r", "\t22\r\n"] {
        assert_eq!(with("NCCL_IB_TIMEOUT", text).timeout, 22, "{text:?}");
    }
    for text in ["", " ", "\"\"\r"] {
        assert_eq!(with("NCCL_IB_TIMEOUT", text).timeout, 20, "{text:?}");
    }
}

#[test]
fn keywords_sizes_and_automatic_values() {
    assert_eq!(with("NCCL_IB_ADDR_FAMILY", "af_inet6").addr_family, Family::Ipv6);
    assert!(!with("NCCL_KEEL_RECOVERY", "Off").recovery);
    assert_eq!(with("NCCL_IB_GID_INDEX", "-1").gid_index, None);
    assert_eq!(with("NCCL_IB_GID_INDEX", "0").gid_index, Some(0));
    assert_eq!(with("NCCL_IB_ADAPTIVE_ROUTING", "0").adaptive_routing, Some(false));
    assert_eq!(with("NCCL_IB_RETRY_CNT", "13").retry_cnt, 7);
    assert_eq!(with("NCCL_KEEL_HOLD_MSEC", "1500").hold, Duration::from_millis(1500));
    for (text, bytes) in
        [("3k", 3 << 10), ("2 MiB", 2 << 20), ("5GB", 5 << 30), ("1T", 1 << 40), ("0x1B", 27)]
    {
        assert_eq!(with("NCCL_KEEL_MAX_REGISTERED_BYTES", text).max_registered_bytes, bytes, "{text}");
    }
}

#[test]
fn a_bad_value_of_nccls_gets_a_reading_and_one_warning() {
    let names = |count| (0..count).map(|n| format!("mlx5_{n}")).collect::<Vec<_>>().join(",");
    for (variable, text, taken) in [
        ("NCCL_IB_TIMEOUT", "32", "0"),
        ("NCCL_IB_TIMEOUT", "2x", "2"),
        ("NCCL_IB_TIMEOUT", "--2", "20"),
        ("NCCL_IB_TIMEOUT", "99999999999999999999", "20"),
        ("NCCL_IB_RETRY_CNT", "10000", "7"),
        ("NCCL_IB_GID_INDEX", "$GID", "-1"),
        ("NCCL_IB_GID_INDEX", "3,3", "3"),
        ("NCCL_IB_FIFO_TC", "Auto", "-1"),
        ("NCCL_IB_FIFO_TC", "-1;", "-1"),
        ("NCCL_IB_SL", "-3", "13"),
        ("NCCL_IB_PKEY_VALUE", "-7", "-1"),
        ("NCCL_IB_QPS_PER_CONNECTION", "0", "1"),
        ("NCCL_IB_AR_THRESHOLD", "-2", "8192"),
        ("NCCL_IB_AR_THRESHOLD", "-1", "0"),
        ("NCCL_IB_MERGE_NICS", "-1", "1"),
        ("NCCL_IB_MERGE_NICS", "maybe", "1"),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "-1", "0"),
        ("NCCL_IB_ADDR_FAMILY", "ipv6", "AF_INET"),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.1", ""),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33", ""),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0/8,10.1.0.0/16", "10.0.0.0/8"),
        ("NCCL_IB_HCA", "mlx5_0:one", "mlx5_0"),
        ("NCCL_IB_HCA", "mlx5_0:300,mlx5_1:08", "mlx5_1:8"),
        ("NCCL_IB_HCA", "=mlx5_0:1:0:0:0", "=mlx5_0:1:0:0"),
        ("NCCL_IB_HCA", "mlx5_0::2:16384", "mlx5_0::2"),
        ("NCCL_IB_HCA", "mlx5_0 mlx5_1;mlx5_2", "mlx5_0,mlx5_1,mlx5_2"),
        ("NCCL_IB_HCA", "mlx5_0,mlx5_1;", "mlx5_0"),
        ("NCCL_IB_HCA", "mlx5 # all,of,them", "mlx5"),
        ("NCCL_IB_HCA", "^mlx5_0 mlx5_1", ""),
        ("NCCL_IB_HCA", "=", ""),
        ("NCCL_IB_HCA", &names(33), &names(32)),
        ("NCCL_SOCKET_IFNAME", "^eth0:mgmt,lo", "^eth0,lo"),
        ("NCCL_SOCKET_FAMILY", "IPv4", ""),
        ("NCCL_SOCKET_RETRY_CNT", "-1", "2147483647"),
        ("NCCL_SOCKET_RCVBUF", "big", "-1"),
        ("MINIBATCH_HOOK", "soon", "50"),
    ] {
        let config = with(variable, text);
        let value = config.values.iter().find(|value| value.variable == variable).unwrap();
        assert_eq!(value.text, taken, "{variable}={text}");
        let said =
            format!("{variable}={text:?} is read as {};", if taken.is_empty() { "unset" } else { taken });
        assert!(matches!(&config.warnings[..], [only] if only.starts_with(&said)), "{:?}", config.warnings);
    }
}

proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn numbers_are_read_as_strtoll_reads_them(text in "[ \t]?[-+]{0,2}(0[xX]?)?([0-9a-f]{0,21}|9223372036854775(807|808|809))[-x ;.]?[0-9]?") {
        let c_text = std::ffi::CString::new(text.clone()).unwrap();
        nix::errno::Errno::clear();
        let mut end = std::ptr::null_mut();
        // SAFETY: the text ends in NUL.
        let number = unsafe { libc::strtoll(c_text.as_ptr(), &mut end, 0) };
        let is_taken = nix::errno::Errno::last_raw() != libc::ERANGE && end.cast_const() != c_text.as_ptr();
        assert_eq!(nccl_integer(&text), is_taken.then_some(number));
    }
}

#[test]
fn a_bad_value_of_keels_names_the_variable_and_what_it_accepts() {
    for (variable, text, accepted) in [
        ("NCCL_KEEL_MAX_QPS", "2x", "1 or more"),
        ("NCCL_KEEL_MAX_QPS", "--2", "1 or more"),
        ("NCCL_KEEL_RECOVERY", "-1", "0 (off)"),
        ("NCCL_KEEL_RECOVERY", "maybe", "0 (off)"),
        ("NCCL_KEEL_HOLD_MSEC", "5s", "milliseconds"),
        ("NCCL_KEEL_MAX_REGISTERED_BYTES", "99999999T", "bytes"),
    ] {
        let error = Config::from_vars([(variable, text)]).unwrap_err();
        assert_eq!(error.kind(), Kind::InvalidUsage);
        assert!(error.to_string().contains(variable) && error.to_string().contains(accepted), "{error}");
    }
}

#[test]
fn variables_set_in_vain_get_one_warning_each() {
    let names =
        ["NCCL_KEEL_RECOVER", "NCCL_IB_OOO_RQ", "NCCL_IB_TC ", "NCCL_IB_DISABLE", "NCCL_IB_SL", "HOME"];
    let warnings = Config::from_vars(names.map(|name| (name, "1"))).unwrap().warnings;
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(warnings[0].contains("NCCL_IB_OOO_RQ"));
    assert!(warnings[1].ends_with("did you mean NCCL_IB_TC?"));
    assert!(warnings[2].ends_with("NCCL_KEEL_RECOVERY"));
}

#[test]
fn only_the_variables_of_the_replaced_transports_are_said_to_have_no_effect() {
    for (name, words) in [
        ("RCCL_AINIC_ROCE", "replaces RCCL's"),
        ("RCCL_CTS_OFFLOAD_ENABLED", "replaces RCCL's"),
        ("RCCL_IB_QPS_PER_P2P", "replaces RCCL's"),
        ("RCCL_GDR_FLUSH_GPU_MEM", "replaces RCCL's"),
        ("RCCL_FORCE_ENABLE_GDRDMA", "replaces RCCL's"),
        ("RCCL_IB_HCA", "did you mean NCCL_IB_HCA?"),
        ("NCCL_IB_RESILIENCY_PORT_FAILOVER", "own failover"),
        ("NCCL_IB_RAIL_POLICY", "lists the variables"),
        ("NCCL_IB_EVENT_BASED_LB", "lists the variables"),
    ] {
        let warnings = with(name, "1").warnings;
        assert!(
            matches!(&warnings[..], [only] if only.contains(name) && only.contains(words)),
            "{warnings:?}"
        );
    }
    for name in [
        "RCCL_NET_CONTIGUOUS_MEM",
        "RCCL_P2P_NET_THRESHOLD",
        "RCCL_ENABLE_INTRANET",
        "RCCL_MSCCL_ENABLE",
        "NCCL_SOCKET_NTHREADS",
        "NCCL_IB_PKEY_VALUE",
    ] {
        assert_eq!(with(name, "1").warnings, [""; 0]);
    }
}

#[test]
fn name_lists_follow_nccl() {
    let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("mlx5_2", 1)];
    for (text, allowed) in [
        ("mlx5_1", [true, true, true, false]),
        ("=mlx5_1", [true, true, false, false]),
        ("^mlx5_1", [false, false, false, true]),
        ("^=mlx5_1:2, mlx5_2,", [true, false, true, false]),
        ("^mlx5_2,^mlx5_1", [true, true, true, false]),
    ] {
        assert_eq!(ports.map(|(name, port)| hca(text).matches_port(name, port)), allowed, "{text}");
    }
    let filter = hca("a::3,b:1::2");
    assert_eq!(filter.entry("a", 2).map(|entry| (entry.rail, entry.plane)), Some((3, -1)));
    assert_eq!(filter.entry("b", 1).map(|entry| (entry.rail, entry.plane)), Some((-1, 2)));
    let interfaces = with("NCCL_SOCKET_IFNAME", "^docker,lo").socket_ifname.unwrap();
    assert!(interfaces.matches("eth0") && !interfaces.matches("docker0"));
}

#[test]
fn doubtful_entries_are_pointed_out() {
    let review = |text| hca(text).review(&[("mlx5_1", 1), ("mlx5_10", 1)]).join("\n");
    for fine in ["mlx5", "=mlx5_1", "mlx5_1,mlx5_10"] {
        assert_eq!(review(fine), "");
    }
    assert!(review("mlx5_1").contains("also matches mlx5_10"));
    assert!(review("mlx4").contains("matches nothing"));
    assert!(review("=mlx5_1:2").contains("(port 2) matches nothing"));
    assert!(review("=mlx5_1,=mlx5_10").contains("once"));
}

#[test]
fn ll128_counts_as_off_only_when_it_is_off_everywhere() {
    let everywhere = "broadcast:LL;reduce:LL;allgather:LL;reducescatter:LL;allreduce:^LL128";
    for text in ["Simple", "ll,simple", "^LL128", "^LL,LL128", "LL,Simple;allreduce:LL", everywhere] {
        assert!(with("NCCL_PROTO", text).proto_excludes_ll128, "{text}");
    }
    for text in [
        "",
        "LL128",
        "^LL",
        "^LL128;allreduce:LL128",
        "allreduce:Simple",
        "Simple;allreduce:^LL",
        "fast",
        "^",
    ] {
        assert!(!with("NCCL_PROTO", text).proto_excludes_ll128, "{text}");
    }
}
