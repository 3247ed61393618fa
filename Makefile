PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
# These are the latest Python versions that ONNX Runtime with Ray, and MindSpore, have builds for.
DEVELOPMENT_VERSION := $(shell cat .python-version)
MINDSPORE_VERSION := 3.12
export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
# Packages are installed without bytecode, so that only the modules in use are compiled.
unexport PYTHONDONTWRITEBYTECODE

# uv finds the Python version $(1) on PATH, or downloads it. Where pyenv is used, its shims need PYENV_VERSION.
create_environment = PYENV_VERSION=$(1) $(UV) venv --quiet --allow-existing --no-project --python $(1) $(@D)
install = $(UV) pip install --quiet --python $(@D)
compile_lock = $(UV) pip compile --quiet --upgrade --no-header --no-annotate pyproject.toml

.PHONY: demo test lint benchmark lock

demo: .venv-demo/installed
	.venv-demo/bin/opscope demo

test: .venv/installed
	@$(MAKE) --silent .venv-mindspore/installed || echo "MindSpore could not be installed, so its tests are skipped."
	$(BIN)/pytest -n auto --dist worksteal --durations 15

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lock: | $(UV)
	$(compile_lock) --extra dev --extra torch --universal --python-version $(DEVELOPMENT_VERSION) -o requirements/dev.lock
	$(compile_lock) --extra mindspore requirements/msprobe.in --python-version $(MINDSPORE_VERSION) -o requirements/mindspore.lock

# The peers get an environment of their own, since they patch PyTorch and pin other packages.
benchmark: .venv/installed .venv-peers/installed
	-$(BIN)/python benchmarks/recording_overhead.py --peers .venv-peers/bin/python
	-$(BIN)/python benchmarks/compare_speed.py --peers .venv-peers/bin/python
	-$(BIN)/python benchmarks/model_compare_speed.py --peers .venv-peers/bin/python
	-$(BIN)/python benchmarks/replay_accuracy.py
	-$(BIN)/python benchmarks/culprit_accuracy.py --seed 29
	-$(BIN)/python benchmarks/command_latency.py
	-$(BIN)/python benchmarks/dump_import_speed.py
	-$(BIN)/python benchmarks/viewer_latency.py
	-$(BIN)/python benchmarks/analysis_scalability.py
	-$(BIN)/python benchmarks/gpu_overhead.py --peers .venv-peers/bin/python

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

# The demo needs only PyTorch, so it runs on $(PYTHON), whichever supported version that is. PyTorch's own index
# has a build without CUDA, which is several gigabytes smaller. Behind a PyPI mirror, only the default one is available.
.venv-demo/installed: pyproject.toml | $(UV)
	$(PYTHON) -m venv --without-pip $(@D)
	$(install) --torch-backend cpu -e '.[torch]' 2>/dev/null || $(install) -e '.[torch]'
	touch $@

.venv/installed: pyproject.toml requirements/dev.lock | $(UV)
	$(call create_environment,$(DEVELOPMENT_VERSION))
	$(install) -r requirements/dev.lock -e .
	touch $@

# MindSpore needs NumPy 1. The tests run its programs, and msprobe, with this environment's Python.
.venv-mindspore/installed: pyproject.toml requirements/mindspore.lock | $(UV)
	$(call create_environment,$(MINDSPORE_VERSION))
	$(install) -r requirements/mindspore.lock -e .
	touch $@

.venv-peers/installed: requirements/msprobe.in | $(UV)
	$(call create_environment,$(DEVELOPMENT_VERSION))
	$(install) -r requirements/msprobe.in transformers polygraphy onnx onnxruntime
	touch $@
