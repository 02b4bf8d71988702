# Each target sets up its own virtual environment. They need only Python 3.11 or later.
PYTHON ?= python3
PYTEST_ARGS ?= -n 2 --dist loadfile
QUICK = tests/context tests/tracing tests/test_promises.py tests/test_structure.py

.PHONY: demo quick test bench

demo: .venv-demo/ready
	@.venv-demo/bin/bagtag demo

# The core's own tests, with no servers and few subprocesses.
quick: .venv/ready
	.venv/bin/python -m pytest -q $(PYTEST_ARGS) $(QUICK)

test: .venv/ready
	.venv/bin/python -m pytest $(PYTEST_ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(BENCH_ARGS)

.venv/ready: GROUPS = --group test --group neighbours --group services
.venv-bench/ready: GROUPS = --group bench

.venv/ready .venv-demo/ready .venv-bench/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "bagtag needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) -V 2>&1 | grep '^Python' || echo missing)."; \
		echo "Name another one: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.13"; exit 1; } >&2
	@echo "Setting up $(@D) ..."
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	@$(@D)/bin/python -m pip install --quiet --editable ".[demo]" $(GROUPS)
	@touch $@
