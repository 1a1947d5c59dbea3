# Every target does its own set-up. Choose the interpreter with PYTHON=; pass options with ARGS=.
PYTHON ?= python3
# The version of CUDA for the targets that need a GPU.
CUDA ?= 13

VERSION := $(shell "$(PYTHON)" -c 'import sys; v = sys.version_info; v < (3, 11) or print("%d.%d" % v[:2])')
ifeq ($(VERSION),)
$(error "$(PYTHON)" is not a working Python 3.11 or later; name one with PYTHON=)
endif

# Dependencies are installed uncompiled. Without bytecode, each new process would compile JAX again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv-$(VERSION)
BIN := $(VENV)/bin

# The tests of a file share compiled programs and servers, so each file goes to one process.
PYTEST_OPTIONS := -n logical --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# What another JAX is likeliest to break: the code that reads its jaxprs, its lowering and its
# compiled programs, and a trainer that uses them all. None of it needs Flax.
VERSION_TESTS := tests/core/tracing tests/core/rowwise tests/cost tests/kernels/test_paths.py tests/tables/mesh/test_costs.py
VERSION_TESTS += $(patsubst %,tests/autodiff/test_%.py,batched_branches explicit_axes finding_lookups grad)
VERSION_TESTS += tests/optim/analysis tests/optim/on_rows tests/store/test_transformations.py
VERSION_TESTS += tests/train/test_trainer.py tests/keys/uses
VERSION_TESTS += tests/train/vocabularies/test_raw_ids.py::test_only_the_tables_that_are_read_by_the_rows_start_afresh
# Each kind of work that has a kernel. `make test` already compares the kernels with XLA, and
# leaves the work to XLA wherever there are several devices.
ROW_TESTS := $(patsubst %,tests/sparse/test_%.py,bags lookup row_sparse) tests/kernels/reference
ROW_TESTS += tests/optim/step/test_precision.py
SANITIZED_TESTS := $(patsubst %,tests/kernels/test_%.py,agreement arithmetic directories starting)
SANITIZED_TESTS += tests/kernels/cuda/test_runs.py tests/keys
SANITIZED_TESTS += tests/batches/test_containers.py::test_slices_of_drawn_texts_have_the_twins_rows
SANITIZED_TESTS += tests/kernels/cpu/test_library.py::test_results_do_not_depend_on_the_number_of_threads

.PHONY: example test test-slow test-version test-newest test-xla test-sanitized lint docs
.PHONY: test-emulated test-gpu benchmark-gpu check-install check-accelerators venv
.PHONY: benchmark benchmark-store benchmark-hosts benchmark-catch-up benchmark-checkpoints
.PHONY: benchmark-serving benchmark-object-stores benchmark-adagrad-start benchmark-keras

example: $(VENV)/installed-examples
	$(BIN)/python examples/movielens.py $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) $(ARGS)

test-version: $(VENV)/installed-test
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) $(VERSION_TESTS) $(ARGS)

# Flax may hold JAX back, so this has an environment without it, which is upgraded at every run.
test-newest: NEWEST := .venv-newest-$(VERSION)
test-newest: | $(BIN)/uv
	test -x $(NEWEST)/bin/python || "$(PYTHON)" -m venv --without-pip $(NEWEST)
	$(BIN)/uv pip install --quiet --upgrade --python $(NEWEST) --editable ".[test-core]" || \
		$(BIN)/python -m pip --python $(NEWEST) install --quiet --no-compile \
			--upgrade --upgrade-strategy eager --editable ".[test-core]"
	$(NEWEST)/bin/python -c 'import jax; print("JAX", jax.__version__)'
	$(NEWEST)/bin/python -m pytest $(PYTEST_OPTIONS) $(VERSION_TESTS) $(ARGS)

test-xla: $(VENV)/installed-test
	JAXKV_KERNELS=0 $(BIN)/python -m pytest $(PYTEST_OPTIONS) $(ROW_TESTS) $(ARGS)

# Python is not built with the sanitizers, so their runtimes come first. It frees little at its end.
test-sanitized: RUNTIMES = $(foreach name,asan ubsan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))
test-sanitized: $(VENV)/installed-test
	CXX="$(CXX) -fsanitize=address,undefined -fno-sanitize-recover=all" \
		LD_PRELOAD="$(RUNTIMES)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/python -m pytest -n logical --maxprocesses 8 --capture=sys -m 'not slow' \
		$(SANITIZED_TESTS) $(ARGS)

test-emulated: $(VENV)/installed-test
	$(BIN)/python -m pytest -n logical --maxprocesses 8 -m 'emulated and not slow' tests/kernels $(ARGS)

# GPU_PYTHON= names an interpreter that has what these need, on a machine that can install nothing.
GPU_VENV := .venv-cuda$(CUDA)-$(VERSION)
GPU_PYTHON ?= $(GPU_VENV)/bin/python
GPU_INSTALLED := $(if $(filter $(GPU_VENV)/%,$(GPU_PYTHON)),$(GPU_VENV)/installed)

# Its processes share the GPU. Each takes memory as it needs it.
test-gpu: $(GPU_INSTALLED)
	"$(GPU_PYTHON)" -c 'import jax; print(jax.devices("cuda"))'
	XLA_PYTHON_CLIENT_PREALLOCATE=false "$(GPU_PYTHON)" -m pytest -n logical --maxprocesses 8 \
		-m on_gpu tests/kernels $(ARGS)

benchmark-gpu: $(GPU_INSTALLED)
	"$(GPU_PYTHON)" -m benchmarks gpu $(ARGS)

$(GPU_VENV)/installed: pyproject.toml
	"$(PYTHON)" -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --editable ".[cuda$(CUDA)]" \
		chex pytest pytest-xdist torch
	touch $@

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -m slow -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxkv

docs: $(VENV)/installed-docs
	$(BIN)/python -m mkdocs build --strict $(ARGS)

venv: $(BIN)/uv

check-install: | $(BIN)/uv
	.ci/check-install $(BIN)/python "$$(.ci/find-python 3.11)"

check-accelerators: | $(BIN)/uv
	$(BIN)/python -m accelerators .venv-accelerators-$(VERSION) $(ARGS)

benchmark: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks step $(ARGS)

benchmark-store: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks store $(ARGS)

benchmark-hosts: $(VENV)/installed-examples $(VENV)/installed-ray
	$(BIN)/python -m benchmarks hosts $(ARGS)

benchmark-catch-up: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks catch-up $(ARGS)
	$(BIN)/python -m benchmarks ratings
	$(BIN)/python -m benchmarks retrieval

benchmark-keras: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks keras $(ARGS)

benchmark-adagrad-start: $(VENV)/installed-examples
	$(BIN)/python -m benchmarks adagrad-start $(ARGS)

benchmark-checkpoints: $(VENV)/installed-test
	$(BIN)/python -m benchmarks checkpoints $(ARGS)

benchmark-serving: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks serving $(ARGS)

benchmark-object-stores: $(VENV)/installed-benchmarks
	$(BIN)/python -m benchmarks object-stores $(ARGS)

# uv comes last, so a set-up that was cut short is done again.
$(BIN)/uv:
	"$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# One stamp for each extra of pyproject.toml. uv is much quicker, but only pip reads pip's
# configuration, which may name the one index that can be reached.
$(VENV)/installed-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]" || \
		$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
