PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
# Or each of the tests' many processes would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-full lint docs bench gpu-kit gpu-check

run: .venv/.ready
	$(BIN)/python -m hydraspeed train comm=fp16 $(ARGS)

test: .venv/.ready
	$(BIN)/python -m pytest -m "not slow and not full" -n $(JOBS) --dist worksteal $(ARGS)

test-slow: .venv/.ready
	$(BIN)/python -m pytest -m "slow and not full" -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

# Every test, with the exhaustive ones that CI leaves out. Run it after work on the engine or the launcher.
test-full: .venv/.ready
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.ready
	$(BIN)/python docs/config_reference.py
	$(BIN)/mkdocs build $(ARGS)

bench: .venv-bench/.ready
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" python -m benchmarks $(ARGS)

# Wheels for a GPU machine without a network.
gpu-kit: .venv/.ready
	$(BIN)/python -m benchmarks.gpu_check.kit $(ARGS)

# No venv: a GPU machine has its own build of torch, and may have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	@# On all cores, where pip would take one. Some packages ship files that are not for this Python.
	@$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

# The peers get an environment of their own, so that the product never comes to need them.
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -c constraints.txt -e .
	.venv-bench/bin/python -m pip install --quiet -c constraints.txt -r benchmarks/requirements.txt \
		|| echo "DeepSpeed could not be installed: the benchmarks will skip it"
	touch $@
