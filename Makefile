PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install docs test test-oldest

demo: .venv/installed-onnx
	$(BIN)/python train.py --config demo.yaml

install: .venv/installed-dev

# Installs covnet with one extra.
.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[$*]"
	touch $@

docs: .venv/installed-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs site
	@echo "The manual is site/index.html"

test: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 -q

# Needs Python 3.11, the oldest that is supported, and downloads an old torch.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^    "\([a-z0-9-]*\).*>=\(.*\)",/\1==\2/p' pyproject.toml > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --constraint .venv-oldest/bounds.txt --editable ".[dev]"
	.venv-oldest/bin/pytest --numprocesses 2 -q
