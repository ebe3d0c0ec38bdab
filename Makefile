PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-jax lint

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-test
	$(BIN)/python -m pytest -q -n 2

test-jax: .venv/installed-test
	KERAS_BACKEND=jax $(BIN)/python -m pytest -q -n 2 -m backend

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e '$(if $(filter test,$*),.[test],.)'
	touch $@
