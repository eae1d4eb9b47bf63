PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-heavy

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
	$(BIN)/pytest -n 2 -m 'not heavy'

.venv/runtimes: .venv/installed
	$(BIN)/pip install --quiet --editable '.[aimet,executorch,openvino,qnn,qonnx]'
	touch $@

test-heavy: .venv/runtimes
	$(BIN)/pytest -n 2 -m heavy
