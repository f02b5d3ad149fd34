# Each target sets up the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
# A folder with the public Hopper and Pendulum policies: see docs/contributing.md.
POLICIES ?=
# A folder with ReAgent's CartPole and Pendulum logs, likewise.
LOGS ?=

.PHONY: demo test test-slow test-without-torch test-gymnax lint bench-speed bench-learning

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
	$(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile -k "not test_examples_run"

# gymnax holds gymnasium and JAX back, so it gets an environment of its own.
test-gymnax: VENV = .venv-gymnax
test-gymnax:
	$(MAKE) VENV=$(VENV) $(VENV)/.with-gymnax $(VENV)/.with-test
	$(VENV)/bin/python -c "import gymnax"
	$(VENV)/bin/pytest tests/envs/test_gymnax.py tests/envs/test_hosted.py tests/test_docs.py -k "not test_docs or envs.md"

lint: $(VENV)/.with-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench-speed: $(VENV)/.with-bench $(PEERS)/.ready
	$(MAKE) VENV=.venv-gymnax .venv-gymnax/.with-gymnax
	$(VENV)/bin/python -m bench.dqn_speed --peers $(PEERS)/bin/python
	$(VENV)/bin/python -m bench.sac_speed --peers $(PEERS)/bin/python
	$(PEERS)/bin/python -m bench.baseline_parity
	$(VENV)/bin/python -m bench.baseline_speed --peers $(PEERS)/bin/python
	$(VENV)/bin/python -m bench.transformer_speed
	$(VENV)/bin/python -m bench.imitation_speed
	$(VENV)/bin/python -m bench.load_speed
	$(VENV)/bin/python -m bench.ope_speed
	$(VENV)/bin/python -m bench.scaling --peers $(PEERS)/bin/python

bench-learning: $(VENV)/.with-bench
	$(VENV)/bin/python -m bench.learning
	$(VENV)/bin/python -m bench.learning --suite baselines
	$(VENV)/bin/python -m bench.acrobot_recipe
	$(VENV)/bin/python -m bench.offline_learning $(if $(POLICIES),--policies $(POLICIES))
	$(VENV)/bin/python -m bench.offline_baselines $(if $(POLICIES),--policies $(POLICIES))
	$(if $(POLICIES),$(VENV)/bin/python -m bench.imitation_learning --policies $(POLICIES))
	$(VENV)/bin/python -m bench.ope_accuracy
	$(VENV)/bin/python -m bench.kills
	$(if $(LOGS),$(VENV)/bin/python -m bench.logged_learning --logs $(LOGS))

$(VENV)/.with-%: pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@

$(PEERS)/.ready: bench/peers.txt
	test -x $(PEERS)/bin/pip || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement bench/peers.txt
	$(PEERS)/bin/pip install --quiet --no-deps d3rlpy==2.8.1
	touch $@
