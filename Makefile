PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Packages are installed uncompiled, so without bytecode each test process would parse JAX anew.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-exhaustive test-paths test-optimized lint docs
.PHONY: bench bench-host bench-tiny accelerators

demo: $(VENV)/.has-demo
	$(BIN)/python examples/dqn.py

test: $(VENV)/.has-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-dev
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: $(VENV)/.has-dev
	$(PYTEST) -m exhaustive

test-paths: $(VENV)/.has-dev
	for path in gpu tpu; do $(PYTEST) -m "varies and not slow" --path $$path tests/core || exit; done

test-optimized: $(VENV)/.has-dev
	JAXREPLAY_TEST_OPTIMIZED=1 $(PYTEST) -m "varies and not slow" tests/core

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/compile_time.py
	$(BIN)/python benchmarks/startup.py

HOST_BENCHMARKS = actors storage saving memory reading opening loading

bench-host: $(VENV)/.has-bench
	for name in $(HOST_BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

bench-tiny: $(VENV)/.has-dev
	for name in $(HOST_BENCHMARKS); do $(BIN)/python benchmarks/$$name.py --tiny || exit; done

PLATFORMS ?= gpu
accelerators: $(PLATFORMS:%=.venv-accelerators/.has-%-compiler)
	PYTHONPATH=benchmarks .venv-accelerators/bin/python \
	    benchmarks/accelerators/check.py --platforms $(PLATFORMS)

# The compilers take 1.5 GB and fit one release of JAX, so they get an environment of their own.
.venv-accelerators/.has-%-compiler: benchmarks/accelerators/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile jax==0.10.2 -e .
	$(@D)/bin/python -m pip install -q --no-compile --no-deps -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[$*]"
	touch $@
