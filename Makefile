PYTHON ?= python3
BIN := .venv/bin
FLOOR ?= .venv-floor

.PHONY: verify test test-floor lint ggml

# ARGS passes options on: make verify ARGS="-b my_kernel.py:my_rope"
verify: .venv/run-ready
	$(BIN)/rope-bench verify $(ARGS)

# Not reordered, as that would leave the few slow tests that compile to the end, on one core.
test: .venv/dev-ready
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

# The oldest torch and adapted libraries that we claim, in an environment of their own. It takes 8 GB.
test-floor: | $(FLOOR)/bin/pip
	$(FLOOR)/bin/pip install --quiet -c constraints-floor.txt '.[cuda,triton,opencl-cpu,dev]'
	$(FLOOR)/bin/rope-bench verify -s smoke --out $$(mktemp -d)/smoke.jsonl
	$(FLOOR)/bin/pytest tests/backends tests/harness $(ARGS)

# A real ggml for the tests, and a Vulkan driver that needs no GPU.
ggml: | $(BIN)/pip
	test -e .venv/ggml/lib/libggml.so || \
		micromamba create --quiet --yes -p $(CURDIR)/.venv/ggml -c conda-forge 'llama.cpp=9222=cpu*' mesa-lavapipe

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With a current pip, which is a third quicker than Python 3.11's. A Python may lack either pip or ensurepip.
$(BIN)/pip $(FLOOR)/bin/pip: %/bin/pip:
	$(PYTHON) -m venv --without-pip $* && $(PYTHON) -m pip --python $*/bin/python install --quiet pip || $(PYTHON) -m venv --upgrade-deps $*

.venv/run-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cuda,triton,opencl-cpu]'
	touch $@

.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cuda,triton,opencl-cpu,dev]'
	$(BIN)/pip install --quiet --no-deps xformers==0.0.36  # its adapter needs one file, and none of its dependencies
	touch .venv/run-ready $@
