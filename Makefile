PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-slow lint bench

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

demo: install
	PATH="$(abspath $(BIN)):$$PATH" bash examples/demo.sh out/demo

# Two processes share the cores, so idle threads must not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -q -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# JOBS chooses rows of docs/results.md, as in `make bench JOBS="speed tfa"`.
bench: install
	$(BIN)/pip install --quiet -e '.[bench]'
	PYTHONPATH=examples $(BIN)/python -m bench $(JOBS)
