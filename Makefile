PYTHON ?= python3
BIN := .venv/bin
SPHINX := sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs site
# A worker takes whole stretches of tests, so few fixtures are built twice, and neither ends idle.
PYTEST := pytest --numprocesses 2 --dist worksteal -q

.PHONY: demo install docs lint pytest test test-oldest

demo: .venv/installed-onnx
	$(BIN)/python train.py --config demo.yaml

install: .venv/installed-dev

# Installs covnet with one extra. pip would byte-compile on one core, and the libraries' tests too.
# Some libraries ship files for other versions of Python, so errors in compiling are ignored.
.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable ".[$*]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x 'site-packages/.*/tests/' .venv/lib covnet || true
	touch $@

# The developers' tools include those for the manual.
docs: $(or $(wildcard .venv/installed-dev),.venv/installed-docs)
	$(BIN)/$(SPHINX)
	@echo "The manual is site/index.html"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: install
	$(BIN)/$(PYTEST)

test: install
	$(MAKE) --no-print-directory --jobs 3 lint docs pytest

# Needs Python 3.11, the oldest that is supported, and downloads an old torch.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^    "\([a-z0-9-]*\).*>=\(.*\)",/\1==\2/p' pyproject.toml > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --constraint .venv-oldest/bounds.txt --editable ".[dev]"
	.venv-oldest/bin/$(SPHINX)
	.venv-oldest/bin/$(PYTEST)
