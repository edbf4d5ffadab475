# What the scripts that build and install Keel share with those of the test bed.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
built=$root/target/release
# Downloads live outside the checkout, so that `cargo clean` keeps them.
cache=${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}
PATH=$PATH:/usr/sbin:/sbin

# fail MESSAGE [STATUS]
fail() {
  echo "${0##*/}: $1" >&2
  exit "${2:-1}"
}

# Prints the comment at the top of the running script.
usage() {
  sed -n '2,/^set /s/^# \?//p' "$0" >&2
  exit 2
}
