PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
NEWER_TORCH ?= torch==2.14.1
NEWER_VENV := $(VENV)/newer
# What depends on torch itself, and needs no training framework. Steering's host side is NumPy.
CORE_TESTS := tests/test_torch_names.py tests/measure tests/losses tests/rules/test_gradients.py \
	tests/objective/test_objective.py tests/objective/test_migration.py tests/stacks/test_compile.py \
	tests/checks/test_custom_functions.py tests/checks/test_devices.py \
	tests/checks/test_corpus.py tests/checks/test_state.py
# These start a training framework, a compiler or other processes, or cross every loss with a fault.
INTEGRATION_TESTS := tests/stacks tests/examples tests/benchmarks tests/cli tests/test_docs.py \
	tests/losses/test_compile.py tests/losses/test_kernels.py tests/checks/test_planted.py \
	tests/checks/test_libraries.py tests/checks/test_manual.py
PYTEST := pytest -n 2 --dist worksteal

.PHONY: demo test test-integration test-slow test-newer gpu lint docs reference

demo: $(VENV)/.demo
	$(BIN)/setpoint demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m "not slow" $(addprefix --ignore=,$(INTEGRATION_TESTS)) $(ARGS)

test-integration: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m "not slow" $(INTEGRATION_TESTS) $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m slow $(ARGS)

test-newer: $(NEWER_VENV)/.core
	$(NEWER_VENV)/bin/$(PYTEST) -m "not slow" $(CORE_TESTS) $(ARGS)

gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python -m benchmarks.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

reference: $(VENV)/.dev
	$(BIN)/python -m scripts.reference

# One stamp for each extra, so that the demo does not wait for the development tools.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@

$(NEWER_VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(NEWER_VENV)
	$(NEWER_VENV)/bin/pip install --quiet "$(NEWER_TORCH)" --editable ".[demo]" \
		pytest pytest-xdist griffe kornia monai pytorch-msssim scikit-learn torchmetrics
	touch $@
