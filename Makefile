PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
OLDEST_FLOWER := 1.30.0

.PHONY: run test test-flower lint benchmark

run: .venv/.installed
	$(BIN)/floa

# More workers than two cores, since the tests of Flower's daemons mostly wait. tests/conftest.py orders the files.
test: .venv/.installed
	$(BIN)/pytest --numprocesses=4 --dist=loadfile --no-loadscope-reorder

# The plugin alone, beside the oldest Flower that it allows and the newest.
test-flower:
	$(PYTHON) -m venv build/flower
	build/flower/bin/pip install --quiet -e . array-api-strict hypothesis pytest "flwr==$(OLDEST_FLOWER)"
	build/flower/bin/pytest tests/flower tests/test_every_scheme.py
	build/flower/bin/pip install --quiet --upgrade "flwr<2"
	build/flower/bin/pytest tests/flower tests/test_every_scheme.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/.installed
	$(BIN)/python -m benchmarks

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[simulation,dev]"
	touch $@
