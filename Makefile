# Each target sets up the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# The other Pythons of test-newer, test-wheel and test-all.
NEWER ?= python3.12
NEWEST ?= python3.13
# Further flags of `python -m bench`, such as --report FOLDER or --data FOLDER.
FLAGS ?=
# The benchmarks use an NVIDIA GPU if there is one. For another accelerator, name JAX's extra.
ACCELERATOR ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),cuda13)

# The versions to install, so that no other project's release breaks a target. Empty for the latest.
PINS ?= pins/main.txt

# uv installs several times as fast as pip, which is used where uv is not found.
UV ?= $(shell command -v uv)
# uv compiles no bytecode, so let Python keep what it compiles; and it does not read pip's settings.
unexport PYTHONDONTWRITEBYTECODE
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
export UV

INSTALL = $(if $(UV),$(UV) pip install --python $(VENV)/bin/python,$(VENV)/bin/pip install) --quiet
INSTALL_NEWER = $(MAKE) PYTHON=$(NEWER) VENV=.venv-newer PINS=pins/newer.txt .venv-newer/.with-test
# The processes that run tests; 0 for pytest's own.
WORKERS ?= auto
# Which of test-gpu-compile's cases run. Empty for all.
GPU_CASES ?= not thorough
PYTEST = $(VENV)/bin/pytest -n $(WORKERS) --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-all test-newer test-gymnax test-wheel test-floors
.PHONY: test-optimized test-gpu-compile test-latest pins
.PHONY: lint fuzz docs site notebooks bench bench-accelerator bench-learning

demo: $(VENV)/.with-plot
	$(VENV)/bin/jaxrl train dqn --env CartPole-v1 --seeds 4 --eval-episodes 100 \
		--out runs/demo --plot runs/demo/curve.png

test: $(VENV)/.with-dev
	$(PYTEST) -m "not slow and not thorough and not optimized"

test-slow: $(VENV)/.with-dev
	$(PYTEST) -m "slow and not thorough and not optimized"

# The tests compile cheaply unless XLA_FLAGS is set. These need the code that users get.
test-optimized: $(VENV)/.with-dev
	XLA_FLAGS=--xla_gpu_deterministic_ops=true $(PYTEST) -m optimized \
		$$(grep -rl --include='test_*.py' mark.optimized tests)

# The real GPU compiler, for a GPU that is only described. Nothing runs, so it needs no driver.
test-gpu-compile: $(VENV)/cuda
	JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 PYTHONPATH=$(VENV)/cuda \
		XLA_FLAGS="--xla_gpu_cuda_data_dir=$(VENV)/cuda/nvidia/cu13 \
		--xla_gpu_disable_gpuasm_optimizations=true --xla_llvm_disable_expensive_passes=true" \
		$(PYTEST) -m "$(GPU_CASES)" tests/test_gpu_compile.py

# Ten minutes of damaged files for the readers. FLAGS may give --minutes and --seed.
fuzz: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.fuzz $(FLAGS)

# What a newer Python and its newer JAX could break.
test-newer: VENV = .venv-newer
test-newer:
	$(INSTALL_NEWER)
	$(PYTEST) -m "not slow and not optimized" tests/test_promises.py tests/test_settings.py \
		tests/loops/test_rounds.py tests/experiment/test_quick_start.py tests/algorithms/test_contract.py \
		-k "not acts_as_it_did or 0.1.0-dqn or 0.2.0"

# All that CI runs, and all that it leaves out. Tests that need PyTorch skip where it is absent.
test-all: GPU_CASES =
test-all: $(VENV)/.with-dev $(VENV)/.with-playground test-optimized test-gpu-compile test-gymnax test-floors
	$(PYTEST) --full-budgets
	$(INSTALL_NEWER)
	.venv-newer/bin/pytest -n auto --maxprocesses 4 --dist worksteal -k "not test_examples_run and not test_a_notebook_runs"
	$(PYTHON) -m tools.installation --train-all $(PYTHON) $(NEWER) $(NEWEST)

# The wheel, with no extras.
test-wheel:
	$(PYTHON) -m tools.installation $(PYTHON) $(NEWER) $(NEWEST)

# gymnax and JaxMARL hold gymnasium and JAX back, so they get an environment of their own.
test-gymnax: VENV = .venv-gymnax
test-gymnax:
	$(MAKE) VENV=$(VENV) PINS=pins/gymnax.txt $(VENV)/.with-jaxmarl $(VENV)/.with-test
	$(VENV)/bin/python -c "import gymnax, jaxmarl"
	$(PYTEST) tests/envs/test_gymnax.py tests/envs/test_jaxmarl.py tests/envs/test_hosted.py \
		tests/test_docs.py -k "not test_docs or gymnax or jaxmarl"

# The quick tests with the latest version of every dependency. If they pass, run `make pins`.
test-latest:
	rm -rf .venv-latest
	$(MAKE) VENV=.venv-latest PINS= test

# Moves the pins to the latest versions. It needs uv.
pins:
	$(call pin,main,3.11,--extra dev)
	$(call pin,newer,3.12,--extra test)
	$(call pin,gymnax,3.11,--extra test --extra jaxmarl)
	sed -i.old "s/^\(jax-.*\)==.*/\1==$$(sed -n 's/^jax==//p' pins/main.txt)/" pins/cuda.txt
	rm pins/cuda.txt.old

pin = $(UV) pip compile --quiet --no-header --no-annotate --python-version $(2) $(3) pyproject.toml \
	> pins/$(1).new && sed 's/+.*//' pins/$(1).new > pins/$(1).txt && rm pins/$(1).new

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
	$(VENV)/bin/python -m tools.api_reference
	$(VENV)/bin/python -m tools.settings_tables

site: $(VENV)/.with-dev
	$(VENV)/bin/mkdocs build --quiet

notebooks: $(VENV)/.with-dev
	$(VENV)/bin/python -m tools.notebooks

bench: $(VENV)/.with-bench $(VENV)/cuda .venv-peers/.ready
	$(MAKE) VENV=.venv-gymnax PINS=pins/gymnax.txt .venv-gymnax/.with-gymnax
	$(INSTALL_NEWER)
	$(foreach venv,$(VENV) .venv-peers .venv-gymnax .venv-newer,$(call accelerate,$(venv)))
	$(VENV)/bin/python -m bench speed $(FLAGS)

bench-accelerator: $(VENV)/.with-dev
	$(call accelerate,$(VENV))
	$(VENV)/bin/python -m bench.accelerator $(FLAGS)

bench-learning: $(VENV)/.with-bench
	$(VENV)/bin/python -m bench learning $(FLAGS)

# Adds the accelerator's plugin to an environment, for the JAX that it has.
accelerate = $(if $(ACCELERATOR),$(1)/bin/pip install --quiet "jax[$(ACCELERATOR)]" || exit;)

$(VENV)/.with-%: pyproject.toml $(PINS)
	test -x $(VENV)/bin/pip || $(if $(UV),$(UV) venv --quiet --seed --python $(PYTHON),$(PYTHON) -m venv) $(VENV)
	$(INSTALL) $(if $(PINS),--constraint $(PINS)) --editable ".[$*]"
	touch $@

# JAX's CUDA plugin and ptxas, apart from the other packages so that nothing else loads them.
$(VENV)/cuda: $(VENV)/.with-dev pins/cuda.txt
	rm -rf $@
	$(INSTALL) --no-deps --target $@ --requirement pins/cuda.txt

.venv-peers/.ready: bench/speed/peers.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement bench/speed/peers.txt
	.venv-peers/bin/pip install --quiet --no-deps d3rlpy==2.8.1
	touch $@
