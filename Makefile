PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
NEWER_TORCH ?= torch==2.14.1
NEWER_VENV := $(VENV)/newer
# What depends most on torch itself, and needs no training framework.
CORE_TESTS := tests/test_torch_names.py tests/objective tests/measure tests/losses tests/checks tests/cli \
	--ignore tests/checks/test_libraries.py --ignore tests/objective/test_convergence.py

.PHONY: demo test test-newer lint docs reference

demo: $(VENV)/.demo
	$(BIN)/setpoint demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-newer: $(NEWER_VENV)/.core
	$(NEWER_VENV)/bin/pytest -n 2 --dist worksteal $(CORE_TESTS) $(ARGS)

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
