PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip
SOURCES := $(shell find src protos -name __pycache__ -prune -o -type f -print) CMakeLists.txt
CXX_FILES := $(shell find src benchmarks tests -name '*.h' -o -name '*.cpp')
# mlperf needs 14 GB of memory, so it runs only when it is named.
BENCHMARKS ?= $(filter-out mlperf,$(basename $(notdir $(shell grep -l 'run_benchmark.main.$$' benchmarks/*.py))))

.PHONY: install demo test test-aio test-emulated test-arm test-sanitized test-threads test-oldest test-newest test-package test-image test-fleet soak lint format stubs bench clean
.PRECIOUS: $(VENV)/.group-%

install: $(VENV)/.installed

demo: install $(VENV)/.group-demo
	$(VENV)/bin/python examples/demo.py

test: install $(VENV)/.group-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(ARGS)

# `make test` runs most of the server's tests only on the default transport.
test-aio: install $(VENV)/.group-test
	RAGBAG_TRANSPORT=aio $(VENV)/bin/python -m pytest -q -n 2 --dist loadfile tests/server $(ARGS)

test-emulated test-arm test-sanitized: install $(VENV)/.group-test
	scripts/test_native.sh $(@:test-%=%) $(ARGS)

test-threads:
	scripts/test_threads.sh

test-oldest test-newest: install $(VENV)/.group-test
	scripts/test_versions.sh $(@:test-%=%)

test-package: install $(VENV)/.group-test
	scripts/test_package.sh wheel

test-image: install $(VENV)/.group-test $(VENV)/.group-image
	scripts/test_package.sh image

test-fleet: install $(VENV)/.group-test
	scripts/install_fleet_tools.sh
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile tests/fleet $(ARGS)

soak: install $(VENV)/.group-test
	PYTHONPATH=tests $(VENV)/bin/python -m soak $(ARGS)

lint: install $(VENV)/.group-test $(VENV)/.group-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/clang-format --dry-run -Werror $(CXX_FILES)
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

format: $(VENV)/.group-lint
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CXX_FILES)

stubs: $(VENV)/.created
	$(VENV)/bin/python scripts/generate_stubs.py

# Prints every figure in the docs but MLPerf's, redraws docs/images/, and then fails if any missed a target.
bench: install $(VENV)/.group-test $(VENV)/.group-bench
	@status=0; for name in $(BENCHMARKS); do \
	  echo "== $$name"; $(VENV)/bin/python benchmarks/$$name.py || status=1; \
	done; exit $$status

clean:
	rm -rf build dist $(VENV)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q 'pip>=25.1'
	touch $@

$(VENV)/.group-%: pyproject.toml constraints.txt $(VENV)/.created
	$(PIP) install -q -c constraints.txt --group $*
	touch $@

# A real install, so that the tests see what users get. build/native keeps it incremental.
$(VENV)/.installed: $(SOURCES) $(VENV)/.group-build
	$(PIP) install -q -c constraints.txt --no-build-isolation -C build-dir=build/native .
	touch $@
