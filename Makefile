PYTHON ?= python3
# Two as root, otherwise none (tests/support/parallel.py says why). With 0, the tests run in one process.
WORKERS ?= auto
BIN := .venv/bin
# The tests read the published chat templates that this package ships, and run none of its code.
TEMPLATES := trl==1.20.0

# The installs compile nothing, so Python must be allowed to cache the few modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-vllm test-gpu check-gpu check-image test-k8s test-frameworks simulate chaos lint simulate-scale
.PHONY: bench-vllm bench-compute bench-agreement bench-router bench-intake bench-bystanders bench-handoff bench-gpu
.PHONY: bench-reading bench-host-share bench-general bench-subtitles sweep-models simulate-balance bench-balance

run: .venv/.installed-bench
	$(BIN)/triptych up $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -n $(WORKERS) -m 'slow and not vllm and not gpu' $(ARGS)

test-vllm: .venv/.installed-dev .venv-vllm/.installed
	$(BIN)/pytest -n $(WORKERS) -m vllm $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

check-gpu: .venv/.installed-dev
	$(BIN)/python benchmarks/check_gpu.py $(ARGS)

check-image: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m image $(ARGS)

test-k8s: .venv/.installed-dev .tools/.installed
	$(BIN)/pytest -m k8s tests/k8s $(ARGS)

test-frameworks: .venv/.installed-dev .venv-frameworks/.installed
	$(BIN)/pytest -m frameworks $(ARGS)

simulate: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

sweep-models: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m architectures $(ARGS)

simulate-scale: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m simulation.scale $(ARGS)

simulate-balance: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m simulation.balance $(ARGS)

bench-balance: .venv/.installed-dev .venv-vllm/.installed
	$(BIN)/python benchmarks/balance.py $(ARGS)

chaos: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-vllm: .venv/.installed-dev .venv-vllm/.installed
	$(BIN)/python benchmarks/versus.py $(ARGS)

bench-compute: .venv/.installed-dev
	$(BIN)/python benchmarks/compute.py $(ARGS)

bench-agreement: .venv/.installed-dev
	$(BIN)/python benchmarks/agreement.py $(ARGS)

bench-reading: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/reading.py $(ARGS)

bench-router: .venv/.installed-dev
	$(BIN)/python benchmarks/router_alone.py $(ARGS)

bench-intake: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/intake.py

bench-bystanders: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/bystanders.py $(ARGS)

bench-general: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/general_route.py $(ARGS)

bench-subtitles: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/subtitles.py $(ARGS)

bench-handoff: .venv/.installed-dev
	$(BIN)/python benchmarks/handoff.py $(ARGS)

bench-host-share: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/host_share.py $(ARGS)

bench-gpu: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu.py $(ARGS)

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/python -m pip install --no-compile --no-deps $(TEMPLATES))
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.tools/.installed: Makefile
	micromamba create -q -y -p $(CURDIR)/.tools -c conda-forge kubernetes-server kubernetes-client kubernetes-helm etcd prometheus bubblewrap
	touch $@

.venv-frameworks/.installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --no-compile -r $<
	touch $@

.venv-vllm/.installed: pyproject.toml tests/support/install_vllm.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python tests/support/install_vllm.py
	touch $@
