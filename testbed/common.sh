# What the test bed's scripts share.
# shellcheck shell=bash disable=SC2034
# shellcheck source=packaging/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../packaging/common.sh"

# The releases whose own transport the benchmark measures.
nccl_releases=(2.21.5 2.32.3)
# Keeps the tests apart from real jobs in `keel status`.
export NCCL_KEEL_QUERY_DIR=${NCCL_KEEL_QUERY_DIR:-$root/target/sockets}

heading() {
  printf '\n== %s\n' "$*"
}

# Sets $work to a new folder, which goes when the script ends. It is in the cache, so a finished download moves at once.
work_in_cache() {
  mkdir -p "$cache"
  work=$(mktemp -d "$cache/work.XXXXXX")
  trap 'rm -rf "$work"' EXIT
}

in_guest() {
  [[ -f /run/keel-guest ]]
}

is_x86_64() {
  [[ $(uname -m) == x86_64 ]]
}

has_active_port() {
  grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state
}

# Makes this script's children find softverbs in place of libibverbs.
use_softverbs() {
  export LD_LIBRARY_PATH=$built/softverbs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}
