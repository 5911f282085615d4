# Each target sets up what it needs in $(VENV). It takes Rust, a C++ compiler and Python 3.11+.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as jax==0.9.0, to test against one version.
JAX ?= jax
# Arguments for pytest, to run a part of the suite.
TESTS ?=
DIST ?= dist
# 12, 13, or empty for no GPU. CUDA 13 needs driver 580.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 ? 13 : 12) }')

comma := ,
BIN := $(abspath $(VENV))/bin
SOURCES := pyproject.toml Cargo.toml build.rs $(shell find src kernels python -type f)
INSTALLED := $(VENV)/installed-$(subst =,,$(JAX))-$(CUDA)
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test test-gpu lint bench docs dist

demo: $(INSTALLED)
	$(BIN)/python examples/coba.py

test: $(INSTALLED)
	cargo test --quiet
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(TESTS)

test-gpu: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/on_gpu.sh

lint: $(INSTALLED)
	$(BIN)/python -m pip install --quiet ruff mypy
	cargo fmt --all --check
	cargo clippy --quiet --workspace --all-targets -- -D warnings
	cargo clippy --quiet --all-targets --features portable -- -D warnings
	$(BIN)/ruff format --check . .ci
	$(BIN)/ruff check . .ci
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

docs: $(INSTALLED)
	$(BIN)/python -m docs.make_reference

# The wheel is built from the sdist. Zig links it against an old glibc, with no container.
dist:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "maturin[zig]>=1.9.4,<2" "ziglang<0.16" jaxlib
	PATH="$(BIN):$$PATH" maturin build --release --sdist --zig --compatibility manylinux_2_28 --out $(DIST)

$(INSTALLED): $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(JAX)" -e ".[test$(if $(CUDA),$(comma)cuda$(CUDA))]"
	touch $@
