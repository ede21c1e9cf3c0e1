# The first interpreter on PATH that is 3.11 or newer. Choose another with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
# For gpu-check: the device, and the shape of the model that is timed.
DEVICE ?= auto
SHAPE ?= 135m
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-oldest lint bench gpu-check install

run: $(INSTALLED)
	$(BIN)/prefix-inspect

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# In an environment of its own. It may download a CUDA build of torch, of several GB.
test-oldest:
	$(PYTHON) -m venv build/oldest
	sed -nE 's/^    "([a-z0-9-]+)(\[[a-z]+\])?>=([0-9.]+).*/\1==\3/p' pyproject.toml > build/oldest.txt
	build/oldest/bin/pip install --constraint build/oldest.txt --editable '.[dev]'
	build/oldest/bin/pip install --constraint constraints.txt --no-deps trl
	build/oldest/bin/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/analyze.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/other_logs.py
	$(BIN)/python benchmarks/engine_speed.py
	$(BIN)/python benchmarks/first_token.py
	$(BIN)/python benchmarks/dashboard.py
	$(BIN)/python benchmarks/proxy.py

# All weights are random, so this needs no network. The figures come even if a test fails.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: export PREFIX_INSPECT_TEST_DEVICE = $(DEVICE)
gpu-check: $(INSTALLED)
	$(BIN)/pytest --verbose --tb=short --show-capture=no -k 'not default_model' \
		tests/engine/test_logits.py tests/engine/test_plan.py tests/engine/test_devices.py; tests=$$?; \
	$(BIN)/python benchmarks/engine_speed.py --device $(DEVICE) --shape $(SHAPE) --attention gather --attention flex \
		&& { test $$tests = 0 || { echo "But a test FAILED: see above."; false; }; }

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer is needed: make PYTHON=/path/to/python"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# Few of torch's and transformers' modules are ever imported, and those are compiled then.
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@# Only for the chat templates it ships, which the tests render.
	$(BIN)/pip install --no-compile --constraint constraints.txt --no-deps trl
	touch $@
