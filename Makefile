# Development targets. The benchmark's own (install, prepare, single, ...) come from the pack.
include benchmarks/torch_ppo_atari_envpool/Makefile

BIN := .venv/bin

define DEVELOPMENT_HELP

Development
  make test          linters, type checks and tests
  make test-quick    the same, without the tests that start processes
  make lint          linters and type checks
  make perf          speed beside other trainers, or another commit
  make perf-gpu      speed on a GPU, beside other trainers, and of each workload
  make perf-verdicts how often fleet is wrong, on made-up fleets
  make check-wheel   build the wheel, and run it in a clean environment
endef

.PHONY: test test-quick lint test-tools perf perf-gpu perf-verdicts check-wheel

help::
	@:$(info $(DEVELOPMENT_HELP))

# Tests run side by side, where OpenMP's threads would spin while they wait for a core.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadgroup

test: lint
	$(PYTEST)

test-quick: lint
	$(PYTEST) -m "not slow"

lint: test-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test-tools:
	@$(TARGETS) extra test

perf:
	@$(TARGETS) extra peers
	$(BIN)/python -m perf $(value ARGS)

perf-gpu:
	@$(TARGETS) extra peers
	$(BIN)/python -m perf.gpu $(value ARGS)

perf-verdicts: test-tools
	@$(BIN)/python -m perf.verdicts $(value ARGS)

check-wheel:
	$(PYTHON) .ci/check_wheel.py
