PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --dist worksteal

# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser demo lint test test-quick test-slow test-full test-gpu

install: .venv/installed

# A CUDA build of torch brings its own Triton. A CPU build needs one for the kernel tests.
# pip would compile the bytecode on one core. Some libraries ship files for a later Python, which fail to compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet 'triton==3.6.*; sys_platform == "linux"'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

# For the tests of the report's page, which skip without it. Needs root, on Debian.
browser:
	command -v chromium || (apt-get update -qq && apt-get install -qq --no-install-recommends chromium fonts-dejavu-core)
	chromium --version

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Side by side, since mypy takes a minute on one core until it has a cache.
test: install
	$(MAKE) --no-print-directory --jobs 2 lint test-quick

test-quick: install
	$(PYTEST) -n 2 -m 'not slow and not full'

# These tests also wait, for downloads and for ranks, so three of them keep two cores busy.
test-slow: install
	$(PYTEST) -n 3 -m 'slow and not full'

test-full: install
	$(PYTEST) -n 3

test-gpu: install
	$(BIN)/pytest tests/ops tests/layers tests/gpu tests/engine/test_fp8.py tests/distributed/test_one_shard.py
	$(BIN)/pytest tests/models -m gpu
