PYTHON ?= python$(shell cat .python-version)
PYTHON_3_15 ?= python3.15
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder --timeout 600
# Spark needs Java 17 or later. Where the machine has none, conda-forge's goes into .java.
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.java/bin:$(PATH)
# The tests start hundreds of interpreters, each of which would otherwise compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-spark demo-embedded test quick test-3.15 test-compatibility lint benchmarks java browser FORCE

demo: $(VENV)/.base
	@if .ci/has-java; then $(MAKE) --no-print-directory demo-spark; \
	else $(MAKE) --no-print-directory demo-embedded; fi

demo-spark: $(VENV)/.spark
	$(call run-demo,demo,test_layers-test_revenue,'p row')

demo-embedded: $(VENV)/.base
	$(call run-demo,demo/test_poll.py,test_poll-test_totals,'p line')

# The arguments are the tests, the name of the artifact to debug, and commands to suggest.
define run-demo
@rm -f oop-artifacts/$2.oop
@$(BIN)/pytest $1 -q -o addopts= --show-capture=no; test $$? -eq 1
@if [ -t 0 ] && [ -t 1 ]; then \
    echo "Opening the debugger. Try $3, 'll' or 'oop'; 'q' exits."; \
    $(BIN)/pytest-oop debug oop-artifacts/$2.oop; \
else test -f oop-artifacts/$2.oop; fi
endef

test: lint java browser
	$(PYTEST) $(PYTEST_ARGS)

quick: $(VENV)/.dev
	$(PYTEST) -q -m "not (spark or browser or packaging) and (smoke or not slow)" $(PYTEST_ARGS)

test-3.15:
	@$(MAKE) --no-print-directory test-compatibility PYTHON=$(PYTHON_3_15) VENV=.venv-3.15

test-compatibility: $(VENV)/.dev java browser
	$(PYTEST) -m "not spark or (smoke and not connect)" $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(MAKE) --no-print-directory -j 2 types-linux types-win32

types-%:
	$(BIN)/mypy --platform $* --cache-dir .mypy_cache/$*

benchmarks: $(VENV)/.dev java browser
	$(INSTALL) --group benchmarks
	$(BIN)/python -m benchmarks

java:
	@.ci/provide-java

browser:
	@.ci/provide-browser

INSTALL := $(BIN)/uv pip install -q --system-certs --python $(VENV)

# The script rewrites this file only when it creates the environment.
$(VENV)/.python: FORCE
	@.ci/provide-venv "$(PYTHON)" $(VENV)

$(VENV)/.base: $(VENV)/.python pyproject.toml
	$(INSTALL) -e .
	touch $@

$(VENV)/.spark: $(VENV)/.base
	$(INSTALL) -e '.[spark]'
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) -e . --group dev
	touch $@
