# Each target sets up the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# The other Pythons of test-wheel and test-all.
NEWER ?= python3.12
NEWEST ?= python3.13
# Further flags of `python -m bench`, such as --report FOLDER or --data FOLDER.
FLAGS ?=
# The benchmarks use an NVIDIA GPU if there is one. For another accelerator, name JAX's extra.
ACCELERATOR ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda13)

# uv installs several times as fast as pip, which is used where uv is not found.
UV ?= $(shell command -v uv)
# uv compiles no bytecode, so let Python keep what it compiles; and it does not read pip's settings.
unexport PYTHONDONTWRITEBYTECODE
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
export UV

PYTEST = $(VENV)/bin/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-all test-newer test-gymnax test-wheel test-floors
.PHONY: lint fuzz docs site notebooks bench bench-accelerator bench-learning

demo: $(VENV)/.with-plot
	$(VENV)/bin/jaxrl train dqn --env CartPole-v1 --seeds 4 --eval-episodes 100 \
		--out runs/demo --plot runs/demo/curve.png

test: $(VENV)/.with-dev
	$(PYTEST) -m "not slow and not thorough"

test-slow: $(VENV)/.with-dev
	$(PYTEST) -m "slow and not thorough"

# Ten minutes of damaged files for the readers. FLAGS may give --minutes and --seed.
fuzz: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.fuzz $(FLAGS)

# What a newer Python and its newer JAX could break. Give it a PYTHON and a VENV of its own.
test-newer: $(VENV)/.with-test
	$(PYTEST) -m "not slow" tests/loops tests/test_settings.py
	$(PYTEST) tests/test_promises.py \
		$(foreach name,dqn bc,"tests/algorithms/test_contract.py::test_the_contract[$(name)]") \
		tests/experiment/test_processes.py::test_four_devices_agree_with_one_which_resumes_their_run

# All that CI runs, and all that it leaves out. Tests that need PyTorch skip where it is absent.
test-all: $(VENV)/.with-dev $(VENV)/.with-playground test-gymnax test-floors
	$(PYTEST) --full-budgets
	$(MAKE) PYTHON=$(NEWER) VENV=.venv-newer .venv-newer/.with-test
	.venv-newer/bin/pytest -n auto --maxprocesses 4 --dist worksteal -k "not test_examples_run and not test_a_notebook_runs"
	$(PYTHON) -m tools.installation --train-all $(PYTHON) $(NEWER) $(NEWEST)

# The wheel, with no extras.
test-wheel:
	$(PYTHON) -m tools.installation $(PYTHON) $(NEWER) $(NEWEST)

# gymnax and JaxMARL hold gymnasium and JAX back, so they get an environment of their own.
test-gymnax: VENV = .venv-gymnax
test-gymnax:
	$(MAKE) VENV=$(VENV) $(VENV)/.with-jaxmarl $(VENV)/.with-test
	$(VENV)/bin/python -c "import gymnax, jaxmarl"
	$(PYTEST) tests/envs/test_gymnax.py tests/envs/test_jaxmarl.py tests/envs/test_hosted.py \
		tests/test_docs.py -k "not test_docs or envs.md"

# Every dependency at the lowest version that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv .venv-floors
	$(PYTHON) -m tools.floors > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --constraint .venv-floors/floors.txt --editable ".[test]"
	.venv-floors/bin/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow"

lint: $(VENV)/.with-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.surface
	$(VENV)/bin/python -m tools.api_reference
	$(VENV)/bin/python -m tools.settings_tables

site: $(VENV)/.with-dev
	$(VENV)/bin/mkdocs build --quiet

notebooks: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.notebooks

bench: $(VENV)/.with-bench .venv-peers/.ready
	$(MAKE) VENV=.venv-gymnax .venv-gymnax/.with-gymnax
	$(MAKE) PYTHON=$(NEWER) VENV=.venv-newer .venv-newer/.with-test
	$(foreach venv,$(VENV) .venv-peers .venv-gymnax .venv-newer,$(call accelerate,$(venv)))
	$(VENV)/bin/python -m bench speed $(FLAGS)

bench-accelerator: $(VENV)/.with-dev
	$(call accelerate,$(VENV))
	$(VENV)/bin/python -m bench.accelerator $(FLAGS)

bench-learning: $(VENV)/.with-bench
	$(VENV)/bin/python -m bench learning $(FLAGS)

# Adds the accelerator's plugin to an environment, for the JAX that it has.
accelerate = $(if $(ACCELERATOR),$(1)/bin/pip install --quiet "jax[$(ACCELERATOR)]" || exit;)

$(VENV)/.with-%: pyproject.toml
	test -x $(VENV)/bin/pip || $(if $(UV),$(UV) venv --quiet --seed --python $(PYTHON),$(PYTHON) -m venv) $(VENV)
	$(if $(UV),$(UV) pip install --python $(VENV)/bin/python,$(VENV)/bin/pip install) --quiet --editable ".[$*]"
	touch $@

.venv-peers/.ready: bench/speed/peers.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement bench/speed/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps d3rlpy==2.8.1
	touch $@
