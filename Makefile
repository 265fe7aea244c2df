# `make demo`, `make test`, `make dist` and `make bench` install the system packages that they lack.

export PATH := $(PATH):$(HOME)/.cargo/bin
BUILD := $(or $(CARGO_TARGET_DIR),target)
TARGET := x86_64-unknown-linux-gnu
RELEASE := $(BUILD)/$(TARGET)/release

.PHONY: build demo test lint dist bench clean

build:
	scripts/install-packages build
	cargo build --locked

demo: build
	scripts/install-packages demo
	scripts/demo $(BUILD)/debug/agentsh

test: build
	scripts/install-packages test
	scripts/offline cargo test --locked

lint:
	scripts/install-packages lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck .ci/run scripts/*

# Without the two LIBSECCOMP variables a static build links, and then crashes.
# The shim has no C library to link, so it is built without those flags.
dist:
	scripts/install-packages build
	LIBSECCOMP_LINK_TYPE=static LIBSECCOMP_LIB_PATH="$$(pkg-config --variable=libdir libseccomp)" \
		RUSTFLAGS="-C target-feature=+crt-static -C relocation-model=pie" \
		cargo build --locked --release --target $(TARGET) --package agentsh
	cargo build --locked --release --package agentsh-shell-shim
	install -D -t dist $(RELEASE)/agentsh $(BUILD)/release/agentsh-shell-shim

bench: dist
	scripts/install-packages bench
	cargo run --locked --package agentsh-benches -- dist
	cargo bench --locked --package agentsh-egress --bench feeds

clean:
	cargo clean
	rm -rf dist
