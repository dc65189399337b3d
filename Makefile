# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as jax==0.10.2.
PINS ?=
# CI names uv, which unpacks each wheel once for all its environments.
INSTALL_PACKAGES ?= $(python) -m pip install
# Each worker on a GPU holds its own context and buffers.
PYTEST_FLAGS ?= -n auto --maxprocesses 8

# The driver's CUDA version picks the extra. Without a driver, NVRTC alone lets tests compile kernels.
driver_cuda := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version *: *\([0-9][0-9]*\).*/\1/p')
ifneq ($(shell uname -s),Linux)
EXTRA ?=
else ifeq ($(driver_cuda),)
EXTRA ?= nvrtc13
else
EXTRA ?= $(shell [ $(driver_cuda) -ge 13 ] && echo cuda13 || echo cuda12)
endif

comma := ,
python := $(VENV)/bin/python
installed := $(VENV)/installed-$(EXTRA)
native_sources := $(shell find ffi jax_nuvec/kernels tests/emulation -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test harden docs lint install

demo: install
	$(python) -m jax_nuvec

test: install
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(python) -m pytest $(PYTEST_FLAGS)

harden: install
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(python) -m pytest $(PYTEST_FLAGS) --harden tests/hardening

docs: install
	$(python) -m benchmarks report benchmarks/results/h100.jsonl --chart docs/speed-ups.svg --job-chart docs/jobs.svg --update README.md docs/*.md

lint: install
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run -Werror $(native_sources)

install: $(installed)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jax_nuvec needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# An editable install reads Python and kernel sources from the checkout, and the launcher from $(VENV).
$(installed): pyproject.toml CMakeLists.txt ffi $(wildcard ffi/*) | $(VENV)/bin/pip
	$(INSTALL_PACKAGES) --editable ".[test,lint,examples$(if $(EXTRA),$(comma)$(EXTRA))]" $(PINS)
	touch $@
