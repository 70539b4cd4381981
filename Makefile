PYTHON ?= python3
BIN := .venv/bin

.PHONY: verify test lint

# ARGS passes options on: make verify ARGS="-b my_kernel.py:my_rope"
verify: .venv/run-ready
	$(BIN)/rope-bench verify $(ARGS)

test: .venv/dev-ready
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Debian's Python can make an environment only without pip, unless root installs more.
$(BIN)/pip:
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --clear --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip; }

.venv/run-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cuda,triton,opencl-cpu]'
	touch $@

.venv/dev-ready: .venv/run-ready
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cuda,triton,opencl-cpu,dev]'
	touch $@
