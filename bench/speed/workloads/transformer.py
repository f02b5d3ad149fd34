"""Decision Transformer at the paper's size, in jaxrl and in the PyTorch reference.

The data has Hopper's shapes. Evaluation is in Pendulum, whose episodes all have 200 steps, so that
every contestant does the same work, or in Hopper-v5 with falling turned off, for the same reason.
"""

from typing import Any

import numpy as np

from bench.harness import machine
from bench.harness.race import Workload

EPISODE_STEPS = 200
_SIZES = {"Pendulum-v1": (3, 1), "Hopper-v5": (11, 3)}


def _episodes(env: str) -> list[dict[str, Any]]:
    rng, (observed, acted) = np.random.default_rng(0), _SIZES[env]
    return [
        {
            "observations": rng.normal(size=(n, observed)).astype(np.float32),
            "actions": rng.uniform(-1, 1, (n, acted)).astype(np.float32),
            "rewards": rng.uniform(0, 5, n).astype(np.float32),
        }
        for n in rng.integers(200, 1000, 200)
    ]


def _gymnasium(env: str) -> Any:
    import gymnasium

    options = {"terminate_when_unhealthy": False} if env == "Hopper-v5" else {}
    return gymnasium.make(env, max_episode_steps=EPISODE_STEPS, **options)


def _jaxrl(env: str, dtype: str = "float32") -> tuple[Any, Any]:
    import jax

    import jaxrl
    from jaxrl.algorithms import decision_transformer as dt

    episodes, config = _episodes(env), dt.Config(return_scale=1000, compute_dtype=dtype)
    columns = {key[:-1]: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}
    data = jaxrl.data.Episodes.from_arrays(**columns, lengths=[len(e["rewards"]) for e in episodes])
    loop = jaxrl.loops.Offline(dt, data, config)
    return loop, loop.init(jax.random.key(0), dt.init(jax.random.key(1), data.spec, config))


def _torch(env: str, threads: int) -> tuple[Any, Any, Any]:

    from tests.reference import decision_transformer as reference

    machine.use_torch(threads)
    settings = reference.Settings(*_SIZES[env])
    model = reference.DecisionTransformer(settings)
    return reference, model, reference.Dataset(_episodes(env), settings)


def jaxrl_updates(steps: int, dtype: str = "float32") -> Workload:
    import jax

    loop, carry = _jaxrl("Hopper-v5", dtype)
    held = [carry]

    def advance() -> None:
        held[0] = jax.block_until_ready(loop.run(held[0], steps))[0]

    return advance, steps


def torch_updates(
    steps: int, threads: int, compiled: bool = False, bfloat16: bool = False
) -> Workload:
    import torch

    reference, model, data = _torch("Hopper-v5", threads)
    device = torch.get_default_device().type
    if compiled:
        model.compile(mode="reduce-overhead" if device == "cuda" else None)  # CUDA graphs.
    if bfloat16:
        model.loss = torch.autocast(device, torch.bfloat16)(model.loss)
    trainer, rng = reference.Trainer(model), np.random.default_rng(0)
    return lambda: [trainer.update(data.sample(rng)) for _ in range(steps)], steps


def jaxrl_evaluation(env: str, episodes: int) -> Workload:
    import jax

    import jaxrl
    from jaxrl.algorithms import decision_transformer as dt

    policy = dt.policy(_jaxrl(env)[1].state, target_return=100)
    source = env
    if env == "Hopper-v5":
        import gymnasium

        source = gymnasium.vector.SyncVectorEnv([lambda: _gymnasium(env)] * 20)
    return (
        lambda: jax.block_until_ready(jaxrl.evaluate(source, policy, episodes=episodes)),
        episodes * EPISODE_STEPS,
    )


def torch_evaluation(env: str, episodes: int, threads: int, compiled: bool = False) -> Workload:
    """One episode after another, as the original does."""
    reference, model, data = _torch(env, threads)
    if compiled:
        model.compile()
    eval_env = _gymnasium(env)

    def advance() -> None:
        for seed in range(episodes):
            agent, ended = reference.Agent(model, data.mean, data.std, 100), False
            observation, _ = eval_env.reset(seed=seed)
            while not ended:
                observation, reward, terminated, truncated, _ = eval_env.step(
                    agent.act(observation)
                )
                agent.earn(reward)
                ended = terminated or truncated

    return advance, episodes * EPISODE_STEPS


def products(library: str, size: int, steps: int) -> Workload:
    """Products of two square float32 matrices, on all cores."""
    matrix = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
    if library == "torch":
        import torch

        tensor = torch.as_tensor(matrix, device=machine.torch_device(machine.CORES))
        return lambda: [(tensor @ tensor).shape for _ in range(steps)], steps
    import jax

    array, product = jax.device_put(matrix), jax.jit(lambda x: x @ x)
    return lambda: [product(array).block_until_ready().shape for _ in range(steps)], steps
