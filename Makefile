# Each target does its own set-up. ARGS goes to the program that it runs.
#   .venv        editable and uncompiled, with the tools for development
#   build/venv   the compiled wheel, installed as a user would install it

PYTHON ?= python3
INTEROP ?= tests/interop
DEV := .venv/bin
COMPILED := build/venv/bin
PIP := -m pip --disable-pip-version-check
PYTEST_FAST := -m pytest -n 2 --dist loadfile --ignore=tests/interop --ignore=tests/install
# Two makes in one checkout take turns at the set-up, where flock exists.
SET_UP := mkdir -p build && $(if $(shell command -v flock),flock build/lock) $(MAKE) -s --no-print-directory

# src/ on the path would hide the compiled install.
unexport PYTHONPATH

.PHONY: help run test test-compiled test-install test-pythons lint interop soak bench bench-scale bench-console wheel dev compiled is-compiled clean FORCE

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 16

run: compiled ## Serve on loopback with the compiled build
	@exec $(COMPILED)/liftmq serve $(ARGS)

test: dev ## Run the tests that need only Python, uncompiled
	$(DEV)/python $(PYTEST_FAST) -m "not system" $(ARGS)

test-compiled: is-compiled ## Run them compiled, with those that need PostgreSQL, etcd, Chromium or user namespaces
	$(COMPILED)/python $(PYTEST_FAST) $(ARGS)

test-install: dev wheel ## Install from a wheel, from git and with no compiler, outside the checkout
	$(DEV)/python -m pytest tests/install $(ARGS)

test-pythons: dev ## Install, serve and restart on conda-forge's oldest supported and newest CPython (needs micromamba)
	$(DEV)/python -m pytest tests/install/pythons.py $(ARGS)

lint: dev ## Check style, types and layers
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict src
	$(DEV)/lint-imports

interop: is-compiled ## Run real RocketMQ clients against the compiled build (needs Java, Maven, Go and Node.js)
	$(COMPILED)/python -m pytest $(INTEROP) $(ARGS)

soak: is-compiled ## Run the simulations at length, 200 real kills and 110 failovers against the compiled build
	$(COMPILED)/python -m tests.faults.simulated.simulation 20000
	LIFTMQ_KILL_ROUNDS=200 $(COMPILED)/python -m pytest -s tests/faults/processes/test_kills.py
	$(COMPILED)/python -m tests.faults.failover.replica_simulation 200
	LIFTMQ_FAILOVERS=110 $(COMPILED)/python -m pytest -s tests/faults/failover/test_failover.py

bench: is-compiled ## Measure the compiled build beside Apache RocketMQ, NATS and Kafka (needs Java, Maven and Go)
	$(COMPILED)/python -m bench $(ARGS)

bench-scale: is-compiled ## Measure how cost grows with backlog, queues, connections and timers (needs 40 GB of disk)
	$(COMPILED)/python -m bench.scale $(ARGS)

bench-console: is-compiled ## Measure what an open console costs the broker
	$(COMPILED)/python -m bench.console $(ARGS)

wheel: ## Build the wheel into dist/
	@+$(SET_UP) dist/.built

# It asks first, so that it need not wait for another make's build of the wheel.
dev: ## Set up .venv
	@+$(MAKE) -q --no-print-directory .venv/.installed || { $(SET_UP) .venv/.installed; }

compiled: ## Set up build/venv
	@+$(SET_UP) build/venv/.installed

is-compiled: compiled
	@$(COMPILED)/liftmq --version | grep -F '(compiled)' \
		|| { echo "This needs the compiled build. Install a C compiler, then run make clean." >&2; exit 1; }

clean: ## Remove all that make has built; messages in liftmq-data/ stay
	rm -rf .venv build dist src/*.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(DEV)/pip $(COMPILED)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("liftmq needs Python 3.11 or newer. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.installed: pyproject.toml setup.py $(wildcard bin/*) | $(DEV)/pip
	@echo "Setting up .venv"
	$(DEV)/python $(PIP) install --quiet --editable '.[test,lint]'
	touch $@

# Rewritten only when a source is changed, added or removed, which timestamps alone would not show.
build/sources: FORCE
	find pyproject.toml setup.py bin src/liftmq -type f ! -name '*.pyc' -exec cksum {} + | sort > $@.new
	if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

dist/.built: build/sources | $(COMPILED)/pip
	@echo "Building the wheel; the first time takes a few minutes"
	rm -f dist/liftmq-*.whl
	$(COMPILED)/python $(PIP) wheel --verbose --no-deps --wheel-dir dist . > build/wheel.log 2>&1 \
		|| { tail -n 60 build/wheel.log; echo "The whole log is in build/wheel.log."; exit 1; } >&2
	sed -n 's/^ *\(liftmq: \)/\1/p' build/wheel.log >&2
	touch $@

build/venv/.installed: dist/.built | $(COMPILED)/pip
	$(COMPILED)/python $(PIP) install --quiet --force-reinstall --no-deps dist/liftmq-*.whl
	$(COMPILED)/python $(PIP) install --quiet "$$(echo dist/liftmq-*.whl)[test]"
	touch $@
