import collections
import gc
import math
import os
import pathlib

import jax
import pytest

from jaxrl._helpers.compiling import make_room

os.environ["MPLBACKEND"] = "agg"
os.environ["SDL_VIDEODRIVER"] = "dummy"
# Tests spend their time compiling, and not running. XLA's older emitters compile faster still,
# but without optimisation they round equal kernels apart, and can even give NaN.
# Tests compare bits, which a GPU's default kernels need not repeat, and its workers share one GPU.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_gpu_deterministic_ops=true"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")  # GPUs default to TF32.
jax.devices()  # Fixes the CPU at one device, whatever a test asks of the command.
gc.set_threshold(100_000)  # Tracing makes many objects, so collect less often.

# The workers, and the processes and kernels that tests start, compile nothing that another has.
_CACHE = pathlib.Path(__file__).parents[1] / ".pytest_cache" / "jax"
for _name, _value in [
    ("jax_compilation_cache_dir", str(_CACHE)),
    ("jax_persistent_cache_min_compile_time_secs", 0),
]:
    os.environ[_name.upper()] = str(_value)
    jax.config.update(_name, _value)


def pytest_addoption(parser):
    parser.addoption(
        "--full-budgets", action="store_true", help="train for as long as the manual's pages say"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the later cases of a test with `tiers`, before `-m` selects among them."""
    counts = collections.Counter()
    for item in items:
        if tiers := item.get_closest_marker("tiers"):
            counts[item.function] += 1
            for limit, marker in (("quick", "slow"), ("ci", "thorough")):
                if counts[item.function] > tiers.kwargs.get(limit, math.inf):
                    item.add_marker(marker)


@pytest.fixture(autouse=True)
def room_to_compile(compilations):
    """`train` does this by itself, but most tests compile without it."""
    yield
    if compilations:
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
