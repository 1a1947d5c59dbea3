# Every target does its own set-up. Choose the interpreter with PYTHON=; pass options with ARGS=.
PYTHON ?= python3

VERSION := $(shell "$(PYTHON)" -c 'import sys; v = sys.version_info; v < (3, 11) or print("%d.%d" % v[:2])')
ifeq ($(VERSION),)
$(error "$(PYTHON)" is not a working Python 3.11 or later; name one with PYTHON=)
endif

VENV := .venv-$(VERSION)
BIN := $(VENV)/bin

.PHONY: example test test-slow lint benchmark benchmark-store benchmark-hosts benchmark-catch-up

example: $(VENV)/installed-examples
	$(BIN)/python examples/movielens.py $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n auto --dist loadgroup $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -m slow $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxkv

benchmark: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks $(ARGS)

benchmark-store: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks.kvstore $(ARGS)

benchmark-hosts: $(VENV)/installed-examples $(VENV)/installed-ray
	$(BIN)/python -m benchmarks.hosts $(ARGS)

benchmark-catch-up: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks.catch_up $(ARGS)
	$(BIN)/python -m benchmarks.sparse_modes

# venv writes pip last, so a set-up that was cut short is done again.
$(BIN)/pip:
	"$(PYTHON)" -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
