PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip
SOURCES := $(shell find src -name __pycache__ -prune -o -type f -print) CMakeLists.txt
CXX_FILES := $(shell find src benchmarks -name '*.h' -o -name '*.cpp')
BENCHMARKS ?= bags gather costs lstm top_k quantize accuracy conversion serving latency shards

.PHONY: install demo test test-emulated test-arm test-sanitized test-package lint format stubs bench clean
.PRECIOUS: $(VENV)/.group-%

install: $(VENV)/.installed

demo: install $(VENV)/.group-demo
	$(VENV)/bin/python examples/demo.py

test: install $(VENV)/.group-test
	$(VENV)/bin/python -m pytest -q -n 2 --dist loadfile $(ARGS)

test-emulated test-arm test-sanitized: install $(VENV)/.group-test
	scripts/test_native.sh $(@:test-%=%) $(ARGS)

test-package: install $(VENV)/.group-test
	scripts/test_package.sh wheel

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

# Runs them all, and then fails if any missed a target.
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
