# Each target sets up what it needs in $(VENV). It takes Rust, a C++ compiler and Python 3.11+.
PYTHON ?= python3
VENV ?= .venv
# A requirement such as jax==0.9.0, to test against one version.
JAX ?= jax
# Arguments for pytest, to run a part of the suite.
TESTS ?=
DIST ?= dist
# A wheel from `make dist`, to test in place of a new build.
WHEEL ?=
INSTALL ?= $(BIN)/python -m pip install --quiet
# 12, 13, or empty for no GPU. CUDA 13 needs driver 580.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 ? 13 : 12) }')

comma := ,
BIN := $(abspath $(VENV))/bin
SOURCES := pyproject.toml Cargo.toml build.rs $(shell find src kernels python -type f)
INSTALLED := $(VENV)/installed-$(subst =,,$(JAX))-$(CUDA)
EXTRAS := test$(if $(CUDA),$(comma)cuda$(CUDA))
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test test-python test-gpu lint bench docs dist

demo: $(INSTALLED)
	$(BIN)/python examples/coba.py

test: test-python
	cargo test --quiet

test-python: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(TESTS)

test-gpu: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/on_gpu.sh

lint: $(INSTALLED)
	$(INSTALL) ruff mypy
	cargo fmt --all --check
	cargo clippy --quiet --workspace --all-targets --features fault -- -D warnings
	$(BIN)/ruff format --check . .ci
	$(BIN)/ruff check . .ci
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

docs: $(INSTALLED)
	$(INSTALL) "mkdocs<2" mkdocstrings-python markdown-pycon "pymdown-extensions<11"
	$(BIN)/mkdocs build --strict

# The wheel is built from the sdist. Zig links it against an old glibc, with no container.
dist:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "maturin[zig]>=1.9.4,<2" "ziglang<0.16" jaxlib
	PATH="$(BIN):$$PATH" maturin build --release --sdist --zig --compatibility manylinux_2_28 --out $(DIST)

$(INSTALLED): $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
ifeq ($(WHEEL),)
	MATURIN_PEP517_ARGS="--features fault" $(INSTALL) "$(JAX)" -e ".[$(EXTRAS)]"
else
	$(INSTALL) "$(JAX)" "$(WHEEL)[$(EXTRAS)]"
	install $(VENV)/lib/python*/site-packages/jax_ops/_native.abi3.so jax_ops
endif
	touch $@
