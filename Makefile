# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0

# `make demo` and `make test` do their own set-up, and need only Python, make and pip's index.

PYTHON ?= python3
VENV ?= .venv
# Which torch the environment gets: cpu, cuda, or system for the one that $(PYTHON) has.
TORCH ?= cpu
VARIANT ?= cuda

BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --no-compile
# pip would compile every module on one core. This uses them all, and leaves out the packages' own tests. Like pip, it
# passes over files that were written for another Python.
COMPILE := "$(BIN)/python" -m compileall -qq -j0 -x 'site-packages/.*/tests/' "$(VENV)/lib" || true
PYTEST := "$(BIN)/python" -m pytest
INSTALL := tools/install
SHELL_FILES = git ls-files -z '*.sh' '*.sbatch' '*.pbs' .ci/run 'tests/cluster/*-lab'

.PHONY: demo test test-cluster test-release drill gates iperf fio simulate simulate-burn-in gpu-proof bench lint render image

demo: $(VENV)/.torch
	"$(BIN)/seatrial" run ddp -n 2 --device cpu --dataset digits --checkpoint_path '{output_dir}/snapshot.pt'
	"$(BIN)/seatrial" run fsdp -n 2 --device cpu
	"$(BIN)/seatrial" accept --device cpu --budget 1m

test: $(VENV)/.test
	$(PYTEST) --numprocesses 2 --dist worksteal $(TESTS)

test-cluster: $(VENV)/.test
	$(PYTEST) -m cluster --numprocesses 2 --dist loadgroup $(TESTS)

test-release: $(VENV)/.test
	$(PYTEST) -m release $(TESTS)

drill: $(VENV)/.test
	"$(BIN)/python" -m tests.cluster.drill $(DRILL)

gates: $(VENV)/.test
	"$(BIN)/python" -m tests.cluster.gates $(GATES)

iperf: $(VENV)/.test
	"$(BIN)/python" -m tests.cluster.against_iperf

fio: $(VENV)/.test
	"$(BIN)/python" -m tests.cluster.against_fio

simulate: $(VENV)/.test
	"$(BIN)/python" -m tests.acceptance.simulate

simulate-burn-in: $(VENV)/.test
	"$(BIN)/python" -m tests.acceptance.burn_in $(BURN_IN)

# It installs nothing: it takes the environment if there is one, and otherwise $(PYTHON) as it is.
gpu-proof:
	PYTHONPATH="$(CURDIR)/tools$${PYTHONPATH:+:$$PYTHONPATH}" "$(or $(wildcard $(BIN)/python),$(PYTHON))" -m tests.proof $(PROOF)

bench: $(VENV)/.test
	"$(BIN)/python" -m tests.benchmarks.run $(BENCH)

lint: $(VENV)/.test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	for case in 3.test_cases/pytorch/*/; do "$(BIN)/mypy" "$$case"*.py || exit; done
	"$(BIN)/lint-imports" --no-cache
	$(SHELL_FILES) | xargs -0 "$(BIN)/shellcheck"
	"$(BIN)/hadolint" 3.test_cases/pytorch/*/Dockerfile
	"$(BIN)/seatrial" render --check

render: $(VENV)/.core
	"$(BIN)/seatrial" render

image: $(VENV)/.core
	"$(BIN)/seatrial" image $(CASE) --variant "$(VARIANT)" $(IMAGE_FLAGS)

$(VENV)/.core: $(INSTALL)/core.txt pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	$(PIP) --requirement $(INSTALL)/core.txt
	$(PIP) --no-deps --editable .
	$(COMPILE)
	touch $@

$(VENV)/.torch: $(VENV)/.core $(INSTALL)/torch.sh
	PIP_COMPILE=0 PYTHON="$(PYTHON)" $(INSTALL)/torch.sh "$(BIN)/python" $(TORCH)
	$(COMPILE)
	touch $@

$(VENV)/.test: $(VENV)/.torch $(wildcard $(INSTALL)/*.txt) tests/collect-seldom.pth
	$(PIP) $(foreach file,$(wildcard $(INSTALL)/*.txt),--requirement $(file))
	cp tests/collect-seldom.pth "$(VENV)"/lib/python*/site-packages
	$(COMPILE)
	touch $@
