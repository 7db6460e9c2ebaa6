PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Reordering would leave the files with few, long tests to the end, with one core idle.
PYTEST = $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-optimised lint docs notebooks wheel bench bench-quick device-report

demo: $(VENV)/.base
	$(BIN)/jaxcode

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) -m "" $(ARGS)

# The other tests skip XLA's optimiser, which changes rounding. These run as users' programs do.
OPTIMISED = tests/solvers/test_hard_encoding.py tests/encoding/test_derivatives.py \
	tests/certificates/test_certify.py tests/learning/test_planted_answers.py

test-optimised: $(VENV)/.dev
	JAXCODE_TEST_OPTIMISED=1 $(PYTEST) $(OPTIMISED) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees \
		--conf-dir docs . build/site

notebooks: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --timeout 600 $(ARGS) notebooks/*.ipynb

wheel:
	PYTHON="$(PYTHON)" .ci/wheel

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Most of a quick run is compilation, and the flag skips the costly last stage of that.
bench-quick: $(VENV)/.bench
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/python -m benchmarks --quick $(ARGS)

device-report: $(VENV)/.bench
	$(BIN)/python -m benchmarks.device_report $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
