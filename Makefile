# Everything uses the release profile, so each crate is compiled once and the tests run what ships.

SHELL := bash
ROCKSDB_VERSION := 11.8.1
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/coppice

# Compiling RocksDB takes 10 to 20 minutes on 2 cores, so conda-forge's build stands in for it where
# micromamba is present. `make MICROMAMBA=` compiles it anyway.
MICROMAMBA ?= $(shell command -v micromamba)
ifeq ($(ROCKSDB_LIB_DIR),)
ifneq ($(MICROMAMBA),)
export ROCKSDB_LIB_DIR := $(CACHE)/rocksdb-$(ROCKSDB_VERSION)
export ROCKSDB_STATIC := 1
FETCH_ROCKSDB := [ -d "$$ROCKSDB_LIB_DIR" ] || scripts/prebuilt-rocksdb $(ROCKSDB_VERSION) "$$ROCKSDB_LIB_DIR"
endif
endif

# Debian has no MinIO, so the tests take conda-forge's unless one is installed.
MINIO_PREFIX := $(CACHE)/minio
SUITES_PREFIX := $(CACHE)/suites
S3_CLIENTS_PREFIX := $(CACHE)/s3-clients
EMULATORS_PREFIX := $(CACHE)/emulators
export PATH := $(S3_CLIENTS_PREFIX)/links:$(EMULATORS_PREFIX)/links:$(PATH):$(MINIO_PREFIX)/bin:$(SUITES_PREFIX)/bin

.PHONY: build deb test lint bench soak samples s3s-e2e demo cluster setup setup-build setup-s3-clients
.NOTPARALLEL:

build: setup-build
	cargo build --release --locked

deb: build
	target=$${CARGO_TARGET_DIR:-target}; scripts/deb "$$target/release/coppice" "$$target/debian"

test: setup
	cargo test --release --locked --workspace

lint: setup-build setup-s3-clients
	ruff check --no-cache tests/s3
	ruff format --no-cache --check tests/s3
	cargo fmt --all --check
	cargo clippy --release --locked --workspace --all-targets -- -D warnings

bench: setup
	cargo bench --locked

soak: setup
	cargo run --release --locked -p coppice-sim -- --seeds 10000
	COPPICE_OBJECT_SEEDS=2000 cargo test --release --locked --workspace --test simulation objects::seeded
	COPPICE_POWER_CUTS=200 cargo test --release --locked --test e2e power_cut
	COPPICE_FSX_OPERATIONS=1000000 COPPICE_CONTENTION_SECONDS=60 COPPICE_MOUNT_SEEDS=10 \
		cargo test --release --locked --test e2e -- fsx never_deadlock mounts::model
	COPPICE_SOAK_SECONDS=1800 cargo test --release --locked --workspace --test e2e -- --nocapture soak::

# Writes the newest samples of the stored formats: see docs/format.md.
samples: setup
	COPPICE_KEEP_SAMPLES=1 cargo test --release --locked --workspace --test e2e samples_that_are_written_now

# Apart from `make test`, because it compiles an AWS SDK of its own.
s3s-e2e: build
	command -v s3s-e2e || cargo install --quiet --debug --locked --root "$(SUITES_PREFIX)" s3s-e2e@0.14.1
	scripts/s3s-e2e "$${CARGO_TARGET_DIR:-target}/release/coppice"

demo: build
	scripts/install-packages demo
	scripts/demo "$${CARGO_TARGET_DIR:-target}/release/coppice"

cluster: build
	scripts/install-packages cluster
	scripts/cluster "$${CARGO_TARGET_DIR:-target}/release/coppice"

# What the tests, the benchmark and the demo need.
setup: setup-build setup-s3-clients
	scripts/install-packages tests
	scripts/install-emulators "$(EMULATORS_PREFIX)"
	command -v pjdfstest && command -v fsx || cargo install --quiet --debug --locked \
		--root "$(SUITES_PREFIX)" pjdfstest@0.2.2 fsx@0.3.2
	command -v minio || micromamba create --quiet --yes --prefix "$(MINIO_PREFIX)" \
		--override-channels --channel conda-forge minio-server || \
		echo "The object store's tests will fail until minio is on the PATH." >&2

setup-s3-clients:
	scripts/install-s3-clients "$(S3_CLIENTS_PREFIX)" || \
		echo "The S3 tests need aws, rclone, s5cmd, ruff, and a Python with boto3 as s3-python." >&2

setup-build:
	scripts/install-packages build
	$(FETCH_ROCKSDB)
