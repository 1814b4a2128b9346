PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: release test test-all lint

release: .venv/.installed
	"$(BIN)/planforge" build

test: .venv/.dev
	"$(BIN)/pytest" -q -n 2 --dist loadfile -m 'not extended'

test-all: test .venv/.dev-all
	"$(BIN)/pytest" -q -n 2 --dist loadfile -m extended

lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Building needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	"$(BIN)/pip" install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/.dev-all: .venv/.dev
	"$(BIN)/pip" install --quiet -c constraints.txt -e '.[dev-all]'
	touch $@
