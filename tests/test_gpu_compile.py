"""What the real GPU compiler makes of each training program. `make test-gpu-compile` runs these."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl._helpers import platforms
from jaxrl.algorithms import BUILT_IN, dqn
from tests import probes
from tests.algorithms.test_contract import CASES
from tests.datasets import lengths_for, random_episodes
from tests.helpers import ONLY_DISCRETE, TINY, TINY_CONFIGS
from tools import gpu, programs

pytestmark = pytest.mark.skipif(
    "cuda_data_dir" not in os.environ["XLA_FLAGS"], reason="`make test-gpu-compile` runs it"
)

# The rows of replay and of data. Nothing else in these programs comes near that size.
REPLAY, DATA = 2**24, 2**20


class Echo(jaxrl.Settings):
    """It shows the latest action. An env's own kernels would only take time to compile."""

    spec: jaxrl.Spec = jaxrl.static()

    def reset(self, key):
        return (), jaxrl.TimeStep(jnp.zeros(self.spec.observation.shape, self.dtype))

    def step(self, key, state, action):
        shown = jnp.full(self.spec.observation.shape, (total := action.sum()), self.dtype)
        return (), jaxrl.TimeStep(shown, total * 1.0, total > 0)

    @property
    def dtype(self):
        return self.spec.observation.dtype


def env_for(name):
    action = jaxrl.Discrete(3) if name in ONLY_DISCRETE else jaxrl.Box(-1, 1, (2,))
    return Echo(jaxrl.Spec(jaxrl.Box(-1, 1, (3,)), action))


# Each algorithm in an env also brings a feature: its settings, another env, and so on.
ONLINE = {name: {} for name in BUILT_IN if CASES[name].data is None} | {
    "dqn": {
        "settings": {"frame_stack": 2, "convolutions": ((4, 3, 2),)},
        "env": Echo(jaxrl.Spec(jaxrl.Box(0, 255, (9, 9, 2), np.uint8), jaxrl.Discrete(3))),
    },
    "ppo": {
        "settings": {"memory": "gru", "memory_size": 4, "global_critic": True},
        "env": jaxrl.envs.TimeLimit(probes.Leaving(), 3),
    },
    "td3": {"settings": {"compute_dtype": "bfloat16"}},
    "qr_dqn": {"devices": 4, "seeds": 8},
    "sac": {"devices": 4, "num_envs": 8},
}


# Those that bring a feature, and two that learn from data. The others are of their families.
IN_CI = {*(name for name in ONLINE if ONLINE[name]), "decision_transformer", "logged_dqn"}


def cases(names):
    return [pytest.param(x, marks=[pytest.mark.thorough] * (x not in IN_CI)) for x in names]


@pytest.fixture(autouse=True)
def as_users_get_it(monkeypatch):
    monkeypatch.setattr(platforms, "has_accelerator", lambda: True)
    with jax.default_matmul_precision("default"):
        yield


def assert_steady_and_lean(program, rows, searches=False):
    """Blocks of 16 or 64 steps are steady, and temporaries take less than a byte a row.

    But a search walks down its tree for as many steps as that is deep.
    """
    blocks = [loop for loop in program.loops() if loop.trips in (16, 64)]
    assert blocks
    assert searches or all(map(program.is_steady, blocks))
    assert [x.text for x in program.copies(rows // 2)] == []
    assert program.temporaries < rows


@pytest.mark.parametrize("name", cases(ONLINE))
def test_a_step_in_an_env_waits_for_no_host_and_copies_no_replay(name):
    options = {"settings": {}, "env": env_for(name), "devices": 1} | ONLINE[name]
    config = TINY_CONFIGS[name].replace(**options.pop("settings"))
    config = config.replace(buffer_size=REPLAY) if hasattr(config, "buffer_size") else config
    options["devices"] = gpu.devices(options["devices"])
    program = gpu.Program(programs.online(BUILT_IN[name], config=config, **options))
    assert_steady_and_lean(program, REPLAY, searches=name == "alphazero")
    assert program.has_collectives == (name == "sac"), "seeds exchange nothing, and shares do"


@pytest.mark.parametrize("name", cases(name for name in BUILT_IN if name not in ONLINE))
def test_an_update_from_data_waits_for_no_host_and_copies_no_data(name):
    data = random_episodes(env_for(name).spec, lengths_for(name, [DATA // 64] * 64))
    if hasattr(BUILT_IN[name], "DATASETS"):
        data = {"offline": jaxrl.data.mix(data, expert=data), "expert": data}
    config = TINY_CONFIGS[name]
    if name == "decision_transformer":  # With no GPU to tune on, XLA finds no tiling for 12 rows.
        config = config.replace(width=16, context=16)
    lowered = programs.on_data(BUILT_IN[name], data, config, gpu.devices())
    assert_steady_and_lean(gpu.Program(lowered), DATA)


def test_evaluation_looks_for_its_end_once_in_a_block_of_steps():
    program = gpu.Program(programs.evaluation(dqn, env_for("dqn"), TINY, gpu.devices()))
    assert max(x.trips for x in program.steady_loops()) > 1


def test_the_checks_see_a_branch_and_a_copy():
    def step(rows, i):
        return jax.lax.cond(rows[i] > 0, lambda: jnp.roll(rows, i), lambda: rows), None

    there = jax.sharding.SingleDeviceSharding(gpu.devices()[0])
    scan = jax.jit(lambda rows: jax.lax.scan(step, rows + 1, jnp.arange(9))[0])
    program = gpu.Program(scan.lower(jax.ShapeDtypeStruct((DATA,), np.float32, sharding=there)))
    assert program.steady_loops() == []
    assert program.copies(DATA // 2)
    assert program.temporaries >= DATA
