PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-core test-slow test-jax test-torch test-gate test-versions lint docs benchmark

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-test
	$(BIN)/python -m pytest -q -n 2 -m 'not slow'

test-core: .venv/installed-test
	$(BIN)/python -m pytest -q --core -m 'not slow'

test-slow: .venv/installed-test
	$(BIN)/python -m pytest -q -n 2 -m slow

test-jax: .venv/installed-test
	KERAS_BACKEND=jax $(BIN)/python -m pytest -q -n 2 -m backend

test-torch: .venv/installed-test
	$(PIP) torch
	KERAS_BACKEND=torch $(BIN)/python -m pytest -q -n 2 -m backend

test-gate: .venv/installed-test
	.ci/gate

test-versions: .venv/installed-test
	.ci/versions

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-test
	$(BIN)/mkdocs build --strict

# Without MNIST=mnist.npz, certifying is left out.
benchmark: .venv/installed-test .peers/installed
	$(PIP) torch
	$(BIN)/python benchmarks/speed --peers .peers/bin/python $(if $(MNIST),--data $(MNIST))

.peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet -c constraints.txt -r benchmarks/peers.txt
	.peers/bin/pip install --quiet --no-deps bayesian-torch==0.5.0 pacbb==0.1.2
	touch $@

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e '$(if $(filter test,$*),.[test],.)'
	touch $@
