# Each target sets up the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# Further flags of `python -m bench`, such as --report FILE or --data FOLDER.
FLAGS ?=
# The benchmarks use an NVIDIA GPU if there is one. For another accelerator, name JAX's extra.
ACCELERATOR ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda13)

.PHONY: demo test test-slow test-without-torch test-gymnax test-floors lint docs notebooks
.PHONY: bench bench-learning

# Several seeds, because about one DQN run in eight ends on a poor policy.
demo: $(VENV)/.with-plot
	$(VENV)/bin/jaxrl train dqn --env CartPole-v1 --seeds 4 --eval-episodes 100 \
		--out runs/demo --plot runs/demo/curve.png

test: $(VENV)/.with-dev
	$(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

test-slow: $(VENV)/.with-dev
	$(VENV)/bin/pytest -n auto --maxprocesses 4 -m slow

# Tests that need PyTorch skip where it is absent.
test-without-torch: $(VENV)/.with-test
	$(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile -k "not test_examples_run and not test_a_notebook_runs"

# gymnax holds gymnasium and JAX back, so it gets an environment of its own.
test-gymnax: VENV = .venv-gymnax
test-gymnax:
	$(MAKE) VENV=$(VENV) $(VENV)/.with-gymnax $(VENV)/.with-test
	$(VENV)/bin/python -c "import gymnax"
	$(VENV)/bin/pytest tests/envs/test_gymnax.py tests/envs/test_hosted.py tests/test_docs.py -k "not test_docs or envs.md"

# Every dependency at the lowest version that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) -m tools.floors > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --constraint .venv-floors/floors.txt --editable ".[test]"
	.venv-floors/bin/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: $(VENV)/.with-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.surface
	$(VENV)/bin/python -m tools.api_reference

notebooks: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.notebooks

bench: $(VENV)/.with-bench .venv-peers/.ready
	$(MAKE) VENV=.venv-gymnax .venv-gymnax/.with-gymnax
	$(foreach venv,$(VENV) .venv-peers .venv-gymnax,$(call accelerate,$(venv)))
	$(VENV)/bin/python -m bench speed $(FLAGS)

bench-learning: $(VENV)/.with-bench
	$(VENV)/bin/python -m bench learning $(FLAGS)

# Adds the accelerator's plugin to an environment, for the JAX that it has.
accelerate = $(if $(ACCELERATOR),$(1)/bin/pip install --quiet "jax[$(ACCELERATOR)]" || exit;)

$(VENV)/.with-%: pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@

.venv-peers/.ready: bench/speed/peers.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement bench/speed/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps d3rlpy==2.8.1
	touch $@
