# What the test bed's scripts share.
# shellcheck shell=bash disable=SC2034
# shellcheck source=packaging/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../packaging/common.sh"

# The releases whose own transport the benchmark measures.
nccl_releases=(2.21.5 2.32.3)
# One for each table, and for each way of unloading: RELEASE TABLE UNLOADS
loader_releases=(
  '2.18.3 6 no' '2.19.3 7 no' '2.21.5 8 no' '2.23.4 8 yes' '2.25.1 9 yes' '2.27.3 10 no'
  '2.28.3 11 yes' '2.29.7 11 yes' '2.32.3 12 yes'
)
# Keeps the tests apart from real jobs in `keel status`.
export NCCL_KEEL_QUERY_DIR=${NCCL_KEEL_QUERY_DIR:-$root/target/sockets}

heading() {
  printf '\n== %s\n' "$*"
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
