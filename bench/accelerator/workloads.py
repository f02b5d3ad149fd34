"""The main races' loops for any number of seeds and envs, and PyTorch's updates beside them."""

import itertools
from typing import Any

from bench.harness import machine
from bench.harness.race import Workload
from bench.speed.workloads import baselines, dqn, sac

# Small enough for 1,024 seeds to fit a GPU beside the other contestants.
_BUFFER_SIZE = 10_000
ROLLOUT_STEPS = 128


def jaxrl_loop(name: str, turns: int, seeds: int = 1, envs: int = 1, **settings: Any) -> Workload:
    """`loops.Online`, under `vmap` for several seeds, with a donated carry."""
    import jax

    import jaxrl

    algorithm, id = (
        getattr(jaxrl.algorithms, name),
        "Pendulum-v1" if name == "sac" else "CartPole-v1",
    )
    if name == "ppo":
        sizes = {"epochs": baselines.EPOCHS, "minibatches": baselines.MINIBATCHES}
        config = algorithm.Config(rollout_steps=ROLLOUT_STEPS, **sizes)
    else:
        config = {"dqn": dqn, "sac": sac}[name].jaxrl_config().replace(buffer_size=_BUFFER_SIZE)
    config, loop = config.replace(**settings), jaxrl.loops.Online(algorithm, id, num_envs=envs)

    def start(key: jax.Array) -> Any:
        state_key, loop_key = jax.random.split(key)
        return loop.init(loop_key, algorithm.init(state_key, loop.env.spec, config))

    def run(carry: Any, steps: int) -> Any:
        return loop.run(carry, steps)[0]

    key = jax.random.key(0)
    if seeds > 1:
        start, run, key = jax.vmap(start), jax.vmap(run, (0, None)), jax.random.split(key, seeds)
    run = jax.jit(run, donate_argnums=0)
    carry = run(jax.jit(start)(key), getattr(config, "batch_size", 0))  # Up to the first update.

    def advance() -> None:
        nonlocal carry
        carry = jax.block_until_ready(run(carry, turns * envs))

    return advance, turns * envs * seeds


def torch_dqn_updates(turns: int) -> Workload:
    """The reference's updates on one batch that is on the device: no env, acting or sampling."""
    import torch

    from tests.reference import dqn as reference

    machine.use_torch(1)
    network, rows = reference.mlp(4, 64, 64, 2), 64
    optimizer = torch.optim.Adam(network.parameters(), dqn.LEARNING_RATE)
    options = {"discount": dqn.DISCOUNT, "max_grad_norm": dqn.MAX_GRAD_NORM}
    agent = reference.DQN(network, torch.nn.HuberLoss(), optimizer, **options)
    batch = {name: torch.randn(rows, 4) for name in ("observations", "next_observations")}
    batch |= {"actions": torch.randint(2, (rows,)), "rewards": torch.ones(rows)}
    batch |= {"terminated": torch.rand(rows) < 0.05}
    return lambda: list(map(agent.update, itertools.repeat(batch, turns))), turns
