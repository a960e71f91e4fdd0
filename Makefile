# Every target sets up what it needs, in directories named .venv*. Only python3 and make are required.

PYTHON ?= python3
ARGS ?=

MEMBERS := core $(wildcard plugins/*)
PYPROJECTS := pyproject.toml $(MEMBERS:%=%/pyproject.toml)
TOOLS := .venv-tools/bin

.PHONY: help demo test lint format dist bench matrix isolation installs clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-10s %s\n", $$1, $$2}' Makefile

demo: .venv-demo/ready ## Run a trained recurrent model, without TensorFlow
	@.venv-demo/bin/python examples/demo.py $(ARGS)

test: .venv/ready ## Run the tests on all cores (ARGS="plugins/nn -k pool")
	.venv/bin/pytest --numprocesses=auto --dist=worksteal $(ARGS)

lint: .venv/ready ## Check style, types and the layering of imports
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy $(MEMBERS:%=%/src)
	.venv/bin/lint-imports

format: .venv/ready ## Apply ruff's fixes and formatting
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format

dist: .venv-tools/ready ## Build every wheel and sdist into dist/
	$(TOOLS)/uv build --quiet --all-packages --clear --out-dir dist

bench: .venv-bench/ready ## Time graphlax against other engines (ONNX=1 adds ONNX Runtime)
	$(if $(ONNX),$(TOOLS)/uv pip install --quiet --python .venv-bench --group onnx)
	.venv-bench/bin/python -m benchmarks $(ARGS)

matrix: .venv-tools/ready ## Test each member in its own environment (ARGS="-p 3.12 -k linalg")
	$(TOOLS)/nox --session matrix $(ARGS)

isolation: .venv-tools/ready ## Check that each plugin installs and registers alone
	$(TOOLS)/nox --session isolation

installs: .venv-tools/ready ## Test every installation method, with pip and with uv (slow)
	$(TOOLS)/nox --session installs $(ARGS)

clean: ## Remove the environments, builds and caches
	rm -rf .venv .venv-* .nox .*_cache .hypothesis dist

.venv-tools/ready:
	$(PYTHON) -m venv .venv-tools
	$(TOOLS)/pip install --quiet --disable-pip-version-check "uv>=0.9" "nox>=2025.10"
	@touch $@

.venv/ready: EXTRAS := --group test --group lint
.venv-bench/ready: EXTRAS := --group bench
.venv/ready .venv-demo/ready .venv-bench/ready: $(PYPROJECTS) | .venv-tools/ready
	@echo "Setting up $(@D)"
	@$(TOOLS)/uv venv --quiet --allow-existing --python $(PYTHON) $(@D)
	@$(TOOLS)/uv pip install --quiet --compile-bytecode --python $(@D) $(MEMBERS:%=--editable %) $(EXTRAS)
	@touch $@
