# Each target first makes the virtual environment that it needs. To use one that you already have,
# name its interpreter: `make test PYTHON=python3` installs nothing.

BASE_PYTHON ?= python3
PYTEST_ARGS ?=

ifeq ($(origin PYTHON),command line)
DEMO_PYTHON := $(PYTHON)
else
PYTHON := .venv/bin/python
DEMO_PYTHON := .venv-demo/bin/python
TEST_ENV := .venv/.installed
DEMO_ENV := .venv-demo/.installed
endif

# Empty without an NVIDIA driver.
EXTRA = $(shell $(BASE_PYTHON) cukern/_runtime/install.py)
CUDA_FILES = $(shell find cuda_src -type f \( -name '*.cuh' -o -name '*.h' -o -name '*.cpp' \))
PYTEST_IN_PARALLEL = $(PYTHON) -m pytest -n auto --maxprocesses 12 --dist worksteal
SANITIZERS := memcheck racecheck initcheck synccheck

.PHONY: demo test test-long lint format sanitize $(SANITIZERS)

demo: $(DEMO_ENV)
	$(DEMO_PYTHON) -m cukern

test: $(TEST_ENV)
	$(PYTEST_IN_PARALLEL) --nbmake tests $(wildcard notebooks) $(PYTEST_ARGS)

# The property tests on more than 20,000 examples. The last lines give the count.
test-long: $(TEST_ENV)
	$(PYTEST_IN_PARALLEL) -m hypothesis --hypothesis-profile long \
	    $(shell grep -rl --include='test_*.py' '@given' tests) $(PYTEST_ARGS)

lint: $(TEST_ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	@$(dir $(shell command -v $(PYTHON)))clang-format --dry-run --Werror $(CUDA_FILES)

format: $(TEST_ENV)
	$(PYTHON) -m ruff format .
	@$(dir $(shell command -v $(PYTHON)))clang-format -i $(CUDA_FILES)

# Needs a GPU and the CUDA toolkit's compute-sanitizer. `make -j4 sanitize` runs the four at once.
sanitize: $(SANITIZERS)

# initcheck must see every kernel's writes, or it takes what another library wrote for garbage.
memcheck racecheck synccheck: SANITIZER_ARGS += --kernel-name kns=cukern_
# Libraries probe the driver with calls that may fail, and cukern checks the status of its own.
memcheck: SANITIZER_ARGS += --report-api-errors no --padding 256
# It cannot work out by itself how many mbarriers a cluster kernel has.
synccheck: SANITIZER_ARGS += --num-cuda-barriers 512

# Only files that use the mark are collected: the others import libraries that are slow to load.
$(SANITIZERS): $(TEST_ENV)
	compute-sanitizer --tool $@ --error-exitcode 1 --prefix '[$@]' --show-backtrace device \
	    --print-limit 20 $(SANITIZER_ARGS) \
	    $(PYTHON) -m pytest -q -m strategies -p tests.support.unpooled -p no:cacheprovider \
	    $(shell grep -rl --include='test_*.py' 'mark\.strategies' tests) $(PYTEST_ARGS)

# PyPI's PyTorch installs beside cuda13 only. Without a GPU, the tests still use the extra's NVRTC.
.venv/.installed: pyproject.toml
	test -x $(@D)/bin/python || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --editable '.[cuda13]' --group test
	touch $@

.venv-demo/.installed: pyproject.toml
	test -x $(@D)/bin/python || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.$(if $(EXTRA),[$(EXTRA)])'
	touch $@
