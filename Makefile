PYTHON ?= python3
BIN := .venv/bin

.PHONY: install browser demo lint test test-slow test-gpu

install: .venv/installed

# A CUDA build of torch brings its own Triton. A CPU build needs one for the kernel tests.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet 'triton==3.6.*; sys_platform == "linux"'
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

test: lint
	$(BIN)/pytest -n 2 -m 'not slow'

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest tests/kernels tests/gpu tests/train/test_fp8.py tests/parallel/test_one_shard.py
