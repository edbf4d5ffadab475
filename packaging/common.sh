# What the scripts that build and install Keel share with those of the test bed.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
built=$root/target/release
# Downloads live outside the checkout, so that `cargo clean` keeps them.
cache=${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}
# The oldest that the packages run on.
glibc=2.28
PATH=$PATH:/usr/sbin:/sbin

# fail MESSAGE [STATUS]
fail() {
  echo "${0##*/}: $1" >&2
  exit "${2:-1}"
}

# Sets $work to a new folder, which goes when the script ends. It is in the cache, so a finished download moves at once.
work_in_cache() {
  mkdir -p "$cache"
  work=$(mktemp -d "$cache/work.XXXXXX")
  trap 'rm -rf "$work"' EXIT
}

# python_tools NAME==VERSION...: prints a folder for PYTHONPATH, and first installs them there if they are missing.
python_tools() (
  set -e
  tools=$cache/$(IFS=- && echo "${*/==/-}")-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
  if [[ ! -d $tools ]]; then
    echo "Fetching $*" >&2
    work_in_cache
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-cache-dir \
      --no-compile --no-warn-conflicts --only-binary :all: --target "$work/tools" "$@" >&2
    # Another run may have finished first.
    mv -T "$work/tools" "$tools" || [[ -d $tools ]]
  fi
  echo "$tools"
)

# from_conda FOLDER OTHER_REMEDY PACKAGE...
from_conda() {
  local conda
  [[ ! -f $1/complete ]] || return 0
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  [[ $conda ]] || fail "put micromamba on PATH, which can fetch ${*:3} from conda-forge, or $2" 3
  echo "Fetching ${*:3}" >&2
  rm -rf "$1"
  "$conda" create --quiet --yes --prefix "$1" --channel conda-forge "${@:3}" >&2
  touch "$1/complete"
}

# Prints the comment at the top of the running script.
usage() {
  sed -n '2,/^set /s/^# \?//p' "$0" >&2
  exit 2
}
