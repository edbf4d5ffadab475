# `make` and `make install` build what ships, and only name the Debian packages that they lack. The other targets
# install those that they need. docs/dev/testing.md describes the tests.

export CARGO_TARGET_DIR := $(CURDIR)/target
export NCCL_SOCKET_IFNAME := lo
export NCCL_KEEL_QUERY_DIR ?= $(CURDIR)/target/sockets
OUT := target/release
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO_TEST := RUSTC_WRAPPER=$(CURDIR)/testbed/quick-tests-rustc cargo test --release --workspace
ARCH := $(shell uname -m)

.PHONY: fuzz test-dashboard test-asan test-loom test-tsan
.PHONY: bench bench-page test-bench
.PHONY: gpu-bundle test-gpu test-gpu-harness
.PHONY: guest-programs bench-recovery soak test-faults
.PHONY: all build-packages
.PHONY: cargo-test-programs test-with-cargo test-without-cargo
.PHONY: build demo test test-cargo test-softverbs test-loader test-guest test-nvidia test-programs lint
.PHONY: test-nccl test-why demo-packages install uninstall dist test-install test-packages test-portability test-containers test-launchers
# Tests that run side by side would fight for cores.
.NOTPARALLEL:

all:
	@packaging/packages check build
	@command -v cargo >/dev/null || { echo 'make: cargo is missing. Install Rust with `rustup default stable`, from https://rustup.rs' >&2; exit 1; }
	cargo build --release -p keel -p keel-cli
	install $(OUT)/libkeel.so $(OUT)/libnccl-net-keel.so
	ln -f $(OUT)/libnccl-net-keel.so $(OUT)/librccl-net-keel.so
	packaging/link-aliases $(OUT)

build-packages:
	@packaging/packages install build

build: build-packages all
	testbed/softverbs/build

# After `make`, `sudo make install` builds nothing: root may have no Rust, and must not come to own target/.
install: $(if $(SUDO_USER),,$(if $(shell command -v cargo 2>/dev/null),all))
	@packaging/files install "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

uninstall:
	@packaging/files uninstall "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

# A cross build needs this machine's tool, to write the man page.
dist: $(if $(filter $(shell uname -m),$(ARCH)),,build-packages all)
	packaging/with-sysroot $(ARCH) packaging/dist

test-programs: build
	@testbed/install mpi
	cargo build --release --workspace

# All at once, so that a user who cannot install them gets one list.
demo-packages:
	@testbed/install demo

demo: demo-packages test-programs
	@mpi-tests/demo

test: test-with-cargo test-without-cargo test-loom

# .ci/run compiles beside the second group, which does not wait for cargo's lock once its programs are built.
test-with-cargo: test-cargo test-nccl test-install
test-without-cargo: test-softverbs test-loader test-bench test-faults test-gpu-harness test-guest

cargo-test-programs: test-programs
	$(CARGO_TEST) --no-run
	$(CARGO_TEST) --no-run --test jobs

test-cargo: test-programs
	@testbed/install tool wheels  # wheels for python3, which runs the example in docs/steps.md
	$(CARGO_TEST) --no-fail-fast

# A job waits for much of its time, so more run at once than CI has cores.
test-nccl: test-programs
	@testbed/install wheels
	$(CARGO_TEST) --test jobs -- --test-threads 4

test-why: test-programs
	@testbed/install wheels
	$(CARGO_TEST) --test jobs why:: -- --include-ignored --test-threads 2

test-softverbs: test-programs
	mpi-tests/run softverbs

test-loader: test-programs
	@testbed/install wheels
	testbed/loader-test
	testbed/doctor-test

test-install: test-programs test-packages
	testbed/unprivileged-test
	testbed/demo-test

test-packages: test-programs
	@testbed/install wheels packages
	testbed/install-test

# It installs and fetches much, so it is no part of `test`.
test-portability: test-programs
	@testbed/install wheels guest packages
	testbed/unprivileged-test --guest
	testbed/portability-test libclang
	testbed/portability-test aarch64

# These two need root, and fetch Slurm, PyTorch and Kubernetes, so they are no part of `test`.
test-containers: test-programs dist
	@testbed/install wheels containers
	testbed/container-test target/dist

test-launchers: test-programs dist
	@testbed/install wheels launchers
	testbed/launcher-test target/dist

test-bench: test-programs
	@testbed/install bench wheels
	testbed/bench/check softverbs

test-faults: test-programs
	$(OUT)/keel-faults test --jobs 24
	$(OUT)/keel-faults soak --jobs 12 --faults 96

gpu-bundle: build
	gpu-tests/bundle

# It builds only where there are a GPU and cargo. `make test-gpu ARGS=--help` lists the options.
test-gpu:
	@gpu-tests/run $(ARGS)

test-gpu-harness: test-programs gpu-bundle
	@testbed/install wheels
	PYTHONPATH=gpu-tests $${PYTHON:-python3} -B -m unittest discover -v -s gpu-tests/tests

# It waits for a real Prometheus, so it is no part of `test`.
test-dashboard: test-programs
	$(CARGO_TEST) --test tool -- --ignored --nocapture monitoring::

test-loom:
	cargo test --manifest-path testbed/loom/Cargo.toml

test-asan: build
	testbed/sanitize address

test-tsan: build
	testbed/sanitize thread

# `make fuzz FUZZ_SECONDS=30 FUZZERS="frames signals"` runs less.
FUZZ_SECONDS := 600
fuzz: build
	@testbed/install fuzz
	fuzz/run $(FUZZ_SECONDS) $(FUZZERS)

# `make soak SEED=1000` draws other faults.
SEED := 1
soak: test-programs
	@testbed/install guest wheels
	$(OUT)/keel-faults soak --jobs 18 --faults 792 --kinds pair,pair,star --slow-verbs --seed $(SEED)
	$(OUT)/keel-faults test --all --jobs 4 hgx::
	$(OUT)/keel-faults soak --jobs 4 --faults 88 --kinds nccl --slow-verbs --seed $(SEED)
	testbed/rxe-vm --rails 8 $(OUT)/keel-faults soak --jobs 4 --faults 120 --kinds pair,pair,pair,star --seed $(SEED)

bench-recovery: test-programs
	@testbed/install guest
	$(CARGO_TEST) --lib -- --ignored --nocapture recovery::tests::many_peers::at_full_size
	$(OUT)/keel-faults bench scale:: spreading:: staging::
	$(OUT)/keel-faults bench routes:: --repeats 1 --jobs 16
	testbed/rxe-vm --rails 2 --timeout 1200 $(OUT)/keel-faults bench --draws 0

# Gives the test programs that the guest runs names that do not change.
guest-programs: test-programs
	for name in peers tool; do \
	    install "$$($(CARGO_TEST) --test $$name --no-run --message-format json-render-diagnostics | \
	        grep -o "$(OUT)/deps/$$name-[0-9a-f]*" | tail -n 1)" $(OUT)/keel-$$name-tests || exit; \
	done

test-guest: guest-programs
	@testbed/install bench guest tool wheels
	testbed/guest-suites

# Checks the suite itself, on NVIDIA's transport. It is no part of `test`.
test-nvidia: test-programs
	@testbed/install guest wheels
	KEEL_NCCL=$$(testbed/fetch-nccl 2.32.3) && export KEEL_NCCL && \
	    testbed/rxe-vm --flat --timeout 1200 mpi-tests/run nvidia

bench: test-programs
	@testbed/install bench guest wheels
	testbed/bench/run

bench-page:
	@testbed/install build
	cargo build --release -p keel-bench
	$(OUT)/keel-bench render docs/performance.md $(wildcard target/bench/results.json)

lint:
	@testbed/install build mpi lint wheels
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets -- -D warnings
	git grep -lzE --untracked '^#(!/.*[ /](ba)?sh$$| shellcheck shell=)' -- ':!*.md' | xargs -0 shellcheck -x --source-path=SCRIPTDIR
	gpu-tests/lint
