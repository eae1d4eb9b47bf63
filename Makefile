PYTHON ?= python3
BIN := .venv/bin

# Test workers share the cores, and idle threads would otherwise spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2

.PHONY: demo test test-heavy gpu-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/bittrue demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m 'not heavy'

.venv/runtimes: .venv/installed
	$(BIN)/pip install --quiet --editable '.[aimet,dali,executorch,openvino,qnn,qonnx]'
	touch $@

test-heavy: .venv/runtimes
	$(PYTEST) -m heavy --durations 10

# It installs nothing, because GPU machines bring their own torch and may have no network.
gpu-check:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest -m gpu tests/gpu tests/data
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) benchmarks/step.py resnet18 mobilenet_v2 --device cuda --batch-size 256
