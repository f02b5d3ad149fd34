import collections
import gc
import math
import os
import pathlib
import subprocess
import sys

import jax
import pytest

from jaxrl._helpers.builds import make_room

# Tests spend their time compiling, and not running. They compare bits, which unoptimised code keeps
# only without fused multiply-adds, and so on AVX. A GPU's default kernels need not repeat them.
_CHEAP = (
    "--xla_backend_optimization_level=0 --xla_cpu_max_isa=AVX "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_gpu_deterministic_ops=true "
    "--xla_disable_hlo_passes=while-loop-invariant-code-motion,simplify-while-loops"
)
_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false"


def _is_known(flag):
    """XLA ends a process that gives it an unknown flag."""
    program = "from jaxlib import xla_client; xla_client.CompileOptions()"
    variables = os.environ | {"XLA_FLAGS": flag}
    asked = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    return asked.returncode == 0


if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = (
        f"{_CHEAP} {_OLDER_EMITTERS}" if _is_known(_OLDER_EMITTERS) else _CHEAP
    )
os.environ["MPLBACKEND"] = "agg"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs default to TF32.
jax.devices()  # Fixes the CPU at one device, whatever a test asks of the command.
gc.set_threshold(100_000)  # Tracing makes many objects, so collect less often.

# The workers, and the processes and kernels that tests start, share their larger programs.
_CACHE = pathlib.Path(__file__).parents[1] / ".pytest_cache" / "jax"
for _name, _value in [
    ("jax_compilation_cache_dir", str(_CACHE)),
    ("jax_persistent_cache_min_compile_time_secs", 0.1),
    ("jax_traceback_in_locations_limit", 0),  # Copying a test's deep stack slows each operation.
]:
    os.environ[_name.upper()] = str(_value)
    jax.config.update(_name, _value)

_COMPILED = []


def pytest_addoption(parser):
    parser.addoption(
        "--full-budgets", action="store_true", help="train for as long as the manual's pages say"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the later cases of a test with `tiers`, before `-m` selects among them."""
    # Those make JAX forget all programs, which the others would then compile again.
    items.sort(key=lambda item: "changing" in item.nodeid or "reloaded_module" in item.name)
    counts = collections.Counter()
    for item in items:
        if tiers := item.get_closest_marker("tiers"):
            counts[item.function] += 1
            for limit, marker in (("quick", "slow"), ("ci", "thorough")):
                if counts[item.function] > tiers.kwargs.get(limit, math.inf):
                    item.add_marker(marker)


def pytest_runtest_setup(item):
    if item.get_closest_marker("optimized") and "optimization_level" in os.environ["XLA_FLAGS"]:
        pytest.skip("`make test-optimized` runs it")


def pytest_sessionfinish():
    gc.freeze()  # Or pytest would go five times through all that JAX has kept.


@pytest.fixture(autouse=True)
def room_to_compile(compilations):
    """Each program holds memory maps and a few MB, and most tests compile without `train`."""
    yield
    _COMPILED.extend(compilations)
    if len(_COMPILED) > 2500:
        _COMPILED.clear()
        jax.clear_caches()
        gc.collect()
    elif compilations:
        make_room()


@pytest.fixture
def public_data():
    """The folder of public data and trained policies, which is not part of the repository."""
    folder = os.environ.get("JAXRL_TEST_DATA")
    if not folder:
        pytest.skip("JAXRL_TEST_DATA is not set")
    return pathlib.Path(folder)


@pytest.fixture
def compilations():
    """The names of the programs that XLA is asked to compile during the test, as a growing list."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
