# For scripts that run a list of checks. Source it in place of common.sh, and end with `tally`.
# shellcheck shell=bash
# shellcheck source=testbed/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

passed=0 failed=0 skipped=0
export NCCL_SOCKET_IFNAME=lo
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# check TITLE PATTERN COMMAND...: the program must succeed and print something that matches.
check() {
  expect 0 "$@"
}

# expect STATUS TITLE PATTERN COMMAND...
expect() {
  local output status=0 began=$SECONDS
  output=$(timeout --foreground 900 "${@:4}" 2>&1 </dev/null) || status=$?
  if ((status == $1)) && [[ $output =~ $3 ]]; then
    if ((SECONDS - began < 3)); then echo "ok      $2"; else echo "ok      $2 ($((SECONDS - began)) s)"; fi
    passed=$((passed + 1))
  else
    printf 'FAILED  %s: expected status %s and /%s/, got status %s and:\n%s\n' "$2" "$1" "$3" $status "$output"
    failed=$((failed + 1))
  fi
}

skip() {
  echo "skipped $1"
  skipped=$((skipped + 1))
}

tally() {
  echo "$passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}

# The release that needs the most of an installation: the aliases too.
forgetful_nccl=2.29.7

# works NAME PREFIX LIBDIR LOADER: a job that selects Keel by hand.
works() {
  local moves="chose keel \(v11\) from $3/libnccl-net-keel.so.*verified"
  check "$1: NCCL's loader finds the plugin twice, and data moves" "$moves.*$moves" \
    env NCCL_NET_PLUGIN=keel "$4" "$("$root/testbed/fetch-nccl" $forgetful_nccl)" --stream --reload
  check "$1: keel doctor passes" '' env NCCL_NET_PLUGIN=keel "$2/bin/keel" doctor
}

# runs NAME PREFIX [RELEASE]: a job under `keel run`, which must print no warning.
runs() {
  local release=${3:-$forgetful_nccl} line=$'[^\n]*'
  local moves="NCCL $release chose keel $line from $2/libexec/keel/libnccl-net-keel.so"$'\n'"${line}verified"$'\n'
  check "$1: under keel run, NCCL $release finds the plugin twice, and data moves" "^($moves?){2}\$" \
    "$2/bin/keel" run -- "$built/nccl-loader" "$("$root/testbed/fetch-nccl" "$release")" --stream --reload
}

# exports LIBDIR. tests/plugin/library.rs holds those of the ordinary build to what is documented.
exports() {
  nm --dynamic --defined-only --format=just-symbols "$1/libnccl-net-keel.so"
}

# copy_source FOLDER: the files as they are now, committed or not.
copy_source() {
  mkdir -p "$1"
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from - --ignore-failed-read -c | tar -C "$1" -x
}

# reuse_dependencies FOLDER: in this copy of the source under $work, a build then compiles only the plugin and the
# tool, and those without optimisation.
reuse_dependencies() {
  mkdir -p "$1/target/release" "$work/.cargo"
  (cd "$built" && cp -a --parents .fingerprint build deps/*.{a,rlib,rmeta,so,d} "$1/target/release")
  find "$1"/{compat,testbed/softverbs*} -exec touch --date 2000-01-01 {} +
  printf '[profile.release.package.%s]\nopt-level = 0\ncodegen-units = 16\ndebug = false\nincremental = true\n' \
    keel keel-cli keel-driver >"$work/.cargo/config.toml"
}
