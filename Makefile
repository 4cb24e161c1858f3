PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench-intake

run: .venv/.installed-bench
	$(BIN)/triptych up $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-intake: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/intake.py

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
