# Every target installs what it needs. Only `test` runs in CI on each change; the rest take minutes.
PYTHON ?= python3

TORCH := torch==2.13.0
VENV := .venv
BIN := $(VENV)/bin
CUDA_VENV := .venv-2.14.1
XLA_VENV := .venv-2.9.0

export OMP_NUM_THREADS := 1
# So that torch-xla runs on the CPU, and looks for no TPU.
export PJRT_DEVICE := CPU
export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo test test-slow lint

# The example has a stray, so `dry-run` ends with status 1. Anything else is a failure of the demo.
demo: $(VENV)/.product
	$(BIN)/torchstray dry-run examples/long_job.py; test $$? -eq 1

test: lint test-2.13.0

test-slow: $(VENV)/.tools
	$(BIN)/pytest -n auto -q -m slow

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Versions

.PHONY: matrix test-2.9.0 test-2.13.0 test-2.14.1

matrix: test-2.9.0 test-2.13.0 test-2.14.1 test-linter-3.11 test-linter-3.13

test-2.9.0: $(XLA_VENV)/.tools
test-2.13.0: $(VENV)/.tools
test-2.14.1: $(CUDA_VENV)/.tools
test-2.9.0 test-2.13.0 test-2.14.1:
	$(<D)/bin/pytest -n auto -q -m "not slow"

# With no torch installed, which also shows that the linter needs none. Set LINT_PYTHON if it is not on the path.
test-linter-%:
	$(or $(LINT_PYTHON),python$*) -m venv .venv-lint-$*
	.venv-lint-$*/bin/pip install -q -c requirements-dev.txt click pathspec rich hypothesis pytest
	.venv-lint-$*/bin/pip install -q --no-deps -e .
	.venv-lint-$*/bin/pytest -q tests/lint tests/report tests/cli/test_check.py tests/cli/test_explain.py

# Conformance: see docs/conformance.md

.PHONY: conformance conformance-one-device record-cuda record-xla
.PHONY: conformance-mps conformance-refusals record-refusals

# OpInfo makes some samples in the order of a set.
conformance conformance-refusals record-cuda record-refusals record-xla: export PYTHONHASHSEED := 0

conformance: conformance-one-device conformance-memory conformance-refusals conformance-mps conformance-selfcheck $(XLA_VENV)/.tools
	$(BIN)/python -m conformance.mixes.compare cuda
	$(XLA_VENV)/bin/python -m conformance.mixes.record --check xla
	$(XLA_VENV)/bin/python -m conformance.xla_moves check
	$(BIN)/python -m conformance.mixes.compare xla
	$(BIN)/python -m conformance.xla_moves compare

conformance-one-device: $(VENV)/.tools
	$(BIN)/python conformance/one_device.py
	$(BIN)/python -m conformance.hollow

record-cuda: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.mixes.record cuda

.PHONY: conformance-selfcheck

conformance-selfcheck: $(CUDA_VENV)/.tools $(XLA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.selfcheck cuda
	$(XLA_VENV)/bin/python -m conformance.selfcheck xla

.PHONY: conformance-memory record-memory

# On the torch that was recorded, since the choice of attention's kernel depends on the version.
conformance-memory: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.memory.compare
	$(CUDA_VENV)/bin/python -m conformance.memory.published

record-memory: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.memory.record

conformance-refusals: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.refusals.compare

conformance-mps: $(VENV)/.tools
	$(BIN)/python -m conformance.mps

record-refusals: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/python -m conformance.refusals.record
	$(CUDA_VENV)/bin/python -m conformance.refusals.derive

record-xla: $(XLA_VENV)/.tools
	$(XLA_VENV)/bin/python -m conformance.mixes.measure_xla
	$(XLA_VENV)/bin/python -m conformance.mixes.record xla
	$(XLA_VENV)/bin/python -m conformance.xla_moves record

# Other people's code: see docs/figures.md

.PHONY: field field-check field-confirm field-architectures libraries pretrained

FIELD_CHECK := .cache/field-check/libraries

field: field-check field-confirm field-architectures

field-check: $(VENV)/.product
	$(BIN)/python field/check.py

field-confirm: $(FIELD_CHECK)/.ready
	HF_HUB_OFFLINE=1 PYTHONPATH=$(FIELD_CHECK) $(CUDA_VENV)/bin/python field/check_confirm.py

field-architectures: $(CUDA_VENV)/.tools
	HF_HUB_OFFLINE=1 $(CUDA_VENV)/bin/python field/architectures.py

libraries: $(VENV)/.tools
	$(BIN)/python field/libraries.py

pretrained: $(VENV)/.tools
	$(BIN)/python field/pretrained.py

# Speed and stress

.PHONY: bench stress fuzz

bench: $(VENV)/.tools $(FIELD_CHECK)/.ready
	$(BIN)/python benchmarks/simulator.py
	$(BIN)/python benchmarks/hollow.py
	$(BIN)/python benchmarks/many_gpus.py
	$(BIN)/python benchmarks/short_loops.py
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/repair.py
	$(BIN)/python benchmarks/check.py

stress: fuzz
	$(BIN)/python benchmarks/walk.py

fuzz: $(VENV)/.product
	$(BIN)/python tests/lint/fuzzing.py
	$(BIN)/python tests/lint/fix_harness.py

# Environments

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH) numpy -e .
	touch $@

$(VENV)/.tools: $(VENV)/.product requirements-dev.txt tests/stacks/requirements-vision.txt
	$(BIN)/pip install -q $(TORCH) -r requirements-dev.txt
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/vision -r tests/stacks/requirements-vision.txt
	touch $@

$(CUDA_VENV)/.tools: PINS := torch==2.14.1 torchvision==0.29.1
$(XLA_VENV)/.tools: PINS := torch==2.9.0 torchvision==0.24.0 torch-xla==2.9.0
$(CUDA_VENV)/.tools $(XLA_VENV)/.tools: pyproject.toml requirements-dev.txt
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PINS) timm==1.0.32 -r requirements-dev.txt -e .
	touch $@

$(FIELD_CHECK)/.ready: $(CUDA_VENV)/.tools
	$(CUDA_VENV)/bin/pip install -q --no-deps --no-compile --upgrade --target $(FIELD_CHECK) transformers==5.27.1 \
		timm==1.0.31 kornia==0.9.2 gpytorch==1.15.2 torchmetrics==1.9.0 linear_operator kornia-rs lightning-utilities scipy
	touch $@
