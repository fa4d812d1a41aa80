PYTHON ?= python3
# The release that the tests run on. Any from 2.11 to 2.14 works: make test TORCH=torch==2.14.1
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint setup

demo: setup
	$(BIN)/dryfit run examples/llama3_8b.yaml

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
