# Each target sets up .venv by itself. Pass options with ARGS, as in: make quickstart ARGS="--seed 1"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-ci-slow test-slow lint

quickstart: .venv/.installed
	$(BIN)/ramet rl @ examples/reverse-words/rl.toml $(ARGS)

test: .venv/.installed-dev
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The few slow tests that CI runs too. They need no GPU, Slurm, vLLM or large model.
test-ci-slow: .venv/.installed-dev
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -m ci $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
