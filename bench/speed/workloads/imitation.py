"""DILO's and ReCOIL's updates in jaxrl and in the PyTorch reference, sampling included.

The data has Hopper's sizes: 200,000 offline steps, and one demonstration of 1,000.
"""

from typing import Any

import numpy as np

from bench.harness import machine
from bench.harness.race import Workload

OBSERVATION, ACTION, LENGTH = 11, 3, 1000
EPISODES = {"offline": 200, "expert": 1}


def _episodes(part: str) -> tuple[Any, Any]:
    rng, episodes = np.random.default_rng(0), EPISODES[part]
    seen = rng.standard_normal((episodes, LENGTH + 1, OBSERVATION), np.float32)
    return seen, rng.uniform(-1, 1, (episodes, LENGTH, ACTION)).astype(np.float32)


def jaxrl_loop(name: str, width: int, batch_size: int, steps: int) -> Workload:
    """With all of the library's other defaults."""
    import jax

    import jaxrl

    def dataset(part: str) -> jaxrl.data.Episodes:
        seen, done = _episodes(part)
        return jaxrl.data.Episodes.from_arrays(
            observation=seen[:, :-1].reshape(-1, OBSERVATION),
            final_observation=seen[:, -1],
            action=done.reshape(-1, ACTION),
            lengths=[LENGTH] * len(seen),
            env=spec,
        ).with_endings("truncated")

    spec = jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (OBSERVATION,)), jaxrl.Box(-1, 1, (ACTION,)))
    offline = dataset("offline")
    data = {"offline": jaxrl.data.mix(offline[30:], expert=offline[:30])}
    algorithm = getattr(jaxrl.algorithms, name)
    config = algorithm.Config(hidden=(width, width), batch_size=batch_size)
    loop = jaxrl.loops.Offline(algorithm, data | {"expert": dataset("expert")}, config)
    carry = loop.init(jax.random.key(1), algorithm.init(jax.random.key(0), spec, config))

    def advance() -> None:
        nonlocal carry
        carry, _ = jax.block_until_ready(loop.run(carry, steps))

    return advance, steps


def pytorch(name: str, width: int, batch_size: int, steps: int, threads: int) -> Workload:
    """Its data is already in tensors, a column for each field of a batch."""
    import torch

    from tests.reference.imitation import DILO, ReCOIL

    machine.use_torch(threads)
    settings = {"obs_dim": OBSERVATION, "act_dim": ACTION, "hidden": [width, width]}
    settings |= {"discount": 0.99, "target_rate": 0.005, "schedule_steps": 1_000_000}
    settings |= {"value_learning_rate": 3e-4, "policy_learning_rate": 3e-4}
    settings |= {"lam": 0.8, "beta": 0.5, "eta": 0.5, "temperature": 0.06, "tau": 5, "alpha": 3}
    learner = {"dilo": DILO, "recoil": ReCOIL}[name](settings)

    def table(part: str) -> dict[str, torch.Tensor]:
        seen, done = map(torch.as_tensor, _episodes(part))
        columns = {"observations": seen[:, :-2]}
        if part == "offline" or name == "recoil":
            columns["actions"] = done[:, :-1]
        if part == "offline" or name == "dilo":
            columns["next_observations"] = seen[:, 1:-1]
            columns["masks"] = torch.ones(len(seen), LENGTH - 1)
        if name == "dilo":
            columns["next_next_observations"] = seen[:, 2:]
        if part == "offline":
            columns["is_expert"] = (torch.arange(len(seen)) < 30)[:, None].repeat(1, LENGTH - 1)
        return {key: column.flatten(0, 1).contiguous() for key, column in columns.items()}

    def sample(columns: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        rows = torch.randint(len(columns["observations"]), (batch_size,))
        return {key: column.index_select(0, rows) for key, column in columns.items()}

    offline, expert = table("offline"), table("expert")

    def advance() -> None:
        for _ in range(steps):
            learner.update(sample(offline), sample(expert))

    return advance, steps
