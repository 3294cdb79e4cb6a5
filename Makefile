PYTHON ?= python3
BIN := .venv/bin
# Yours if you have it, and otherwise a copy in .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# uv compiles no bytecode, and without any each command takes ten seconds longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test

install: .venv/.installed

demo: install
	$(BIN)/tracetune run quickstart --out runs/quickstart

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.venv/.installed: .python-version pyproject.toml constraints.txt | $(UV)
	$(BIN)/python -V 2>/dev/null | grep -qF "Python $$(cat .python-version)." || $(UV) venv -q --clear
	$(UV) pip install -q --python $(BIN)/python -c constraints.txt -e '.[dev]'
	$(BIN)/python -W ignore -c 'from tracetune import *; import wandb'
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install -qq uv
