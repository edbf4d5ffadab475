# Each target first installs the Debian packages that it lacks. docs/testing.md describes the tests.

export CARGO_TARGET_DIR := $(CURDIR)/target
export NCCL_SOCKET_IFNAME := lo
OUT := target/release

.PHONY: build demo test test-cargo test-softverbs test-loader test-guest test-nvidia test-programs lint
# Tests that run side by side would fight for cores.
.NOTPARALLEL:

build:
	@testbed/install build
	cargo build --release -p keel -p keel-cli
	install $(OUT)/libkeel.so $(OUT)/libnccl-net-keel.so
	ln -f $(OUT)/libnccl-net-keel.so $(OUT)/librccl-net-keel.so
	testbed/softverbs/build

test-programs: build
	@testbed/install mpi
	cargo build --release -p keel-mpi-tests -p keel-driver

demo: test-programs
	@mpi-tests/demo

test: test-cargo test-softverbs test-loader test-guest

test-cargo: test-programs
	cargo test --release --workspace

test-softverbs: test-programs
	mpi-tests/run softverbs

test-loader: test-programs
	@testbed/install wheels
	testbed/loader-test

test-guest: test-programs
	@testbed/install guest
	testbed/guest-suites

# Checks the suite itself, on NVIDIA's transport. It is no part of `test`.
test-nvidia: test-programs
	@testbed/install guest wheels
	KEEL_NCCL=$$(testbed/fetch-nccl 2.32.3) && export KEEL_NCCL && \
	    testbed/rxe-vm --flat --timeout 1200 mpi-tests/run nvidia

lint:
	@testbed/install build mpi lint
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets -- -D warnings
	git grep -lzE --untracked '^#(!/.*[ /](ba)?sh$$| shellcheck shell=)' -- ':!*.md' | xargs -0 shellcheck -x
