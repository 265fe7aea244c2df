# `make demo`, `make test`, `make dist` and `make bench` install the system packages that they lack.

export PATH := $(PATH):$(HOME)/.cargo/bin
BUILD := $(or $(CARGO_TARGET_DIR),target)
TARGET := $(shell uname -m)-unknown-linux-gnu
RELEASE := $(BUILD)/$(TARGET)/release
# It saves each process reading 0.7 MB at its start. A static glibc before 2.36 would crash on them.
PACK_RELOCATIONS := -C link-arg=-Wl,-z,pack-relative-relocs
RUFF := $(BUILD)/ruff/bin/ruff
DENY := $(BUILD)/deny/bin/cargo-deny
ADVISORIES := $(or $(CARGO_HOME),$(HOME)/.cargo)/advisory-dbs
# Debian 12 and Ubuntu 24.04 have Node 18.
HAS_NODE_20 := dpkg --compare-versions "$$(node --print process.versions.node)" ge 20

.PHONY: build demo test soak fuzz test-thorough test-agents test-browser test-clients test-jobs test-fs test-cgroup2 test-git-install test-aarch64 test-bare-root test-collector lint docs api-docs check-fuzz deny advisories dist dist-debug bench bench-parts clean

build:
	scripts/install-packages build
	cargo build --locked

demo: build
	scripts/install-packages demo
	scripts/demo $(BUILD)/debug/agentsh

# The licence notices are read from a few crates that no build downloads, and the tests have no network.
# Many tests wait for a timeout, so two more run at a time than there are cores. TESTS chooses some by name.
test:
	scripts/install-packages test
	scripts/install-sdks
	scripts/install-agents
	cargo fetch --locked --target $(TARGET)
	RUST_TEST_THREADS=$$(($$(nproc) + 2)) scripts/offline cargo test --locked -- $(TESTS) $$($(HAS_NODE_20) || echo --skip gemini_cli)
	@$(HAS_NODE_20) || echo "Gemini CLI was NOT tested: it needs Node 20 or later."

# `test` gives each case three of the six pairs of entry point and user. This gives it all, and more work.
test-thorough:
	E2E_THOROUGH=1 $(MAKE) test

# Long runs of the static binaries: CPython's own tests, races, faults and load. SOAK names one of them.
soak: dist
	scripts/install-packages test
	scripts/install-packages soak
	E2E_BINARIES=$(CURDIR)/dist scripts/offline cargo test --locked --test e2e -- --ignored --nocapture \
		--test-threads 1 soak::$(SOAK)

fuzz:
	scripts/install-packages build
	scripts/fuzz

# The HTML report in headless Chromium. It leaves screenshots in $(BUILD)/tmp.
test-browser:
	scripts/install-packages test
	scripts/install-packages test-browser
	scripts/offline cargo test --locked --test e2e -- --ignored --nocapture reports::browser

# opencode and aider against the scripted model. `test` has Claude Code, Codex and Gemini CLI.
test-agents:
	scripts/install-packages test
	scripts/install-agents more
	scripts/offline cargo test --locked --test e2e -- --ignored agents::more mcp::

# Package checks with pnpm, yarn, uv and poetry, which have to be fetched.
test-clients:
	scripts/install-packages test
	scripts/install-clients
	scripts/offline cargo test --locked --test e2e -- --ignored packages_clients:: home::

# The jobs of a coding agent's day that take seconds each. `test` has the others.
test-jobs:
	scripts/install-packages test
	scripts/install-packages test-jobs
	scripts/install-job-tools
	scripts/offline cargo test --locked --test e2e -- --ignored jobs::

# Two file system suites that others wrote. Building and running them takes several minutes.
test-fs:
	scripts/install-packages test-fs
	cargo install --locked --debug --root $(BUILD)/tools pjdfstest@0.2.2 fsx@0.3.2
	scripts/offline cargo test --locked --test e2e -- --ignored --nocapture conformance::

# Boots Debian's kernel under qemu, for a real cgroup v2 hierarchy. It needs no root.
test-cgroup2: build
	scripts/install-packages test-cgroup2
	tests/e2e/fixtures/cgroup2-boot $(BUILD)/debug/agentsh $(BUILD)/kernel

# Cross-builds agentsh and boots Debian's arm64 kernel under qemu. PARTS chooses among smoke, shim and demo.
test-aarch64:
	scripts/install-packages test-aarch64
	tests/aarch64/fetch $(BUILD)/aarch64
	tests/aarch64/build $(BUILD)/aarch64
	tests/aarch64/boot $(BUILD)/aarch64 $(PARTS)

# Runs the README's targets, or those in PARTS, each in a new minimal Debian. It needs root and the network.
test-bare-root:
	scripts/install-packages test-bare-root
	tests/bare-root $(PARTS)

# Sends events to the OpenTelemetry Collector's receiver. It needs micromamba.
test-collector: $(BUILD)/collector
	scripts/install-packages test
	scripts/offline cargo test --locked --test e2e -- --ignored sinks::a_real_collector

$(BUILD)/collector:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge otel-tui=0.7.1

# Installs the last commit as a user would, which compiles it again, and so is not part of `test`.
test-git-install:
	scripts/install-packages test
	cargo install --git file://$(CURDIR) --rev $$(git rev-parse HEAD) --locked --debug --force \
		--target-dir $(BUILD) --root $(BUILD)/git-install agentsh
	scripts/offline cargo test --locked --test e2e -- --ignored packaging::the_git_install

lint: $(RUFF)
	scripts/install-packages lint
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --release --package agentsh-shell-shim --features program -- -D warnings
	shellcheck .ci/run scripts/* tests/aarch64/* tests/bare-root packaging/agentsh-unixwrap packaging/deb/p* tests/e2e/fixtures/cgroup2-* tests/e2e/fixtures/publish tests/e2e/fixtures/throwaway-root
	$(RUFF) check --no-cache --line-length 130 tests tests/e2e/fixtures/toy-agent fuzz/seed.py

$(RUFF):
	scripts/install-packages lint
	/usr/bin/python3 -m venv $(BUILD)/ruff
	$(BUILD)/ruff/bin/pip install --quiet --disable-pip-version-check ruff==0.14.0

# Writes the two pages of the reference that come from the code. `test` fails if they are out of date.
docs:
	scripts/install-packages test
	UPDATE_DOCS=1 scripts/offline cargo test --locked --test e2e manual::generated

api-docs:
	scripts/install-packages build
	cargo doc --locked --workspace --lib --no-deps

# With the workspace's own profile it can reuse much of what `lint` has checked. Nothing is linked, so
# libFuzzer need not be compiled.
check-fuzz:
	scripts/install-packages build
	CUSTOM_LIBFUZZER_PATH=/nowhere/libfuzzer.a cargo check --locked --manifest-path fuzz/Cargo.toml --target-dir $(BUILD) \
		--config profile.dev.opt-level=0 --config 'profile.dev.package."*".debug-assertions=false'

deny: $(DENY)
	$(DENY) --locked check licenses sources
	@if [ -d $(ADVISORIES) ]; then $(DENY) --locked check --disable-fetch advisories; \
		else echo "Advisories were NOT checked: there is no database. 'make advisories' fetches one."; fi

advisories: $(DENY)
	$(DENY) --locked check advisories

# conda-forge has it built, which saves some minutes.
$(DENY):
	micromamba create --quiet --yes --prefix $(abspath $(BUILD)/deny) --channel conda-forge cargo-deny=0.19 || \
		cargo install --locked --debug --root $(BUILD)/deny cargo-deny@0.22.3

# Without the two LIBSECCOMP variables a static build links, and then crashes.
# The shell asks pkg-config, since make would do so before the library is installed.
# The shim has no C library to link, so it is built without those flags.
dist:
	scripts/install-packages dist
	LIBSECCOMP_LINK_TYPE=static LIBSECCOMP_LIB_PATH="$${LIBSECCOMP_LIB_PATH:-$$(pkg-config --variable=libdir libseccomp)}" \
		RUSTFLAGS="-C target-feature=+crt-static -C relocation-model=pie" \
		cargo rustc --locked --release --target $(TARGET) --package agentsh --bin agentsh -- \
			$$(dpkg --compare-versions "$$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)" lt 2.36 || echo $(PACK_RELOCATIONS))
	cargo build --locked --release --package agentsh-shell-shim --features program
	install -D -t dist $(RELEASE)/agentsh $(BUILD)/release/agentsh-shell-shim
	scripts/package dist dist

# The same packages, in $(BUILD)/dist, from the agentsh that the tests are built with.
dist-debug:
	scripts/install-packages dist
	cargo test --locked --no-run
	cargo build --locked --release --package agentsh-shell-shim --features program
	rm -rf $(BUILD)/dist
	install --strip -D -t $(BUILD)/debug/stripped $(BUILD)/debug/agentsh $(BUILD)/release/agentsh-shell-shim
	DPKG_DEB_COMPRESSOR_LEVEL=0 scripts/package $(BUILD)/debug/stripped $(BUILD)/dist

bench: dist
	scripts/install-packages bench
	cargo run --locked --package agentsh-benches -- dist
	cargo bench --locked --package agentsh-egress --bench gateway

# The figures that need no other runner: package checks, file decisions and threat feeds.
bench-parts: dist
	scripts/install-packages bench
	cargo run --locked --package agentsh-benches -- dist 'package check' default
	cargo bench --locked --package agentsh-policy --bench decide
	cargo bench --locked --package agentsh-egress --bench feeds

clean:
	cargo clean
	rm -rf dist
