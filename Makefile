PYTHON ?= python3
DEVICE ?= cuda
LOWEST ?= .venv/lowest
BIN := .venv/bin
WORKERS := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test long quick lowest manual lint census reference gpu-check

demo: .venv/.base
	$(BIN)/selfrec demo

test: .venv/.dev
	$(BIN)/pytest $(WORKERS) --ignore tests/manual -m "not long"

long: .venv/.dev
	$(BIN)/pytest $(WORKERS) --ignore tests/manual -m long

quick: .venv/.dev
	$(BIN)/pytest $(WORKERS) --ignore tests/manual -m "not long and not slow and not real_model"

# The tests, on exactly the lower bounds of pyproject.toml.
lowest: $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pytest $(WORKERS) --ignore tests/manual

manual: .venv/.dev
	$(BIN)/mkdocs build
	$(BIN)/pytest $(WORKERS) tests/manual

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

census: .venv/.dev
	$(BIN)/python -m experiments.census

reference: .venv/.dev
	$(BIN)/python docs/reference.py

gpu-check: .venv/.dev
	$(BIN)/pytest tests/models/test_device.py --device $(DEVICE)
	$(BIN)/python experiments/benchmarks/gpu_check.py --device $(DEVICE)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(LOWEST)/bounds.txt: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(LOWEST)
	grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' | grep -v setuptools > $@.new
	grep trl constraints.txt >> $@.new
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) -c $@.new -e '.[dev,benchmarks]'
	mv $@.new $@
