"""PPO, the offline baselines and bare rollouts in each library, on equal settings.

PPO plays CartPole with two tanh networks of 64-64, and no normalisation. IQL and TD3+BC have the
papers' 256-256 and batch 256, on data of Hopper's shapes. Each function imports its own library.
"""

import functools
from typing import Any

import numpy as np

from bench.harness import machine
from bench.harness.race import Workload, in_rounds, sb3_envs

EPOCHS, MINIBATCHES = 10, 8


def _cartpole() -> Any:
    import gymnasium

    return gymnasium.make("CartPole-v1")


def jaxrl_ppo(envs: int, length: int, rollouts: int, how: str) -> Workload:
    """The bare loop, as rejax is timed; or `train`, in either kind of env."""
    import jax

    import jaxrl
    from jaxrl.algorithms import ppo

    sizes = {"rollout_steps": length, "epochs": EPOCHS, "minibatches": MINIBATCHES}
    config = ppo.Config(normalize_observations=False, normalize_rewards=False, **sizes)
    steps = envs * length * rollouts
    if how == "loop":
        loop = jaxrl.loops.Online(ppo, "CartPole-v1", num_envs=envs)
        carry = loop.init(jax.random.key(0), ppo.init(jax.random.key(1), loop.env.spec, config))
        return lambda: jax.block_until_ready(loop.run(carry, steps)), steps
    env = _cartpole if how == "hosted" else "CartPole-v1"
    return in_rounds(ppo, steps, env=env, config=config, num_envs=envs)


def sb3_ppo(
    threads: int, envs: int, length: int, rollouts: int, are_apart: bool = False
) -> Workload:
    import stable_baselines3

    machine.torch_device(threads)
    sizes = {"n_steps": length, "n_epochs": EPOCHS, "batch_size": envs * length // MINIBATCHES}
    made = sb3_envs(_cartpole, envs, are_apart)
    model = stable_baselines3.PPO("MlpPolicy", made, seed=0, **sizes)
    steps = envs * length * rollouts
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def rejax_ppo(envs: int, length: int, rollouts: int) -> Workload:
    import rejax

    from bench.speed.workloads.dqn import rejax_workload

    steps = envs * length * rollouts
    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh"},
        **{"num_envs": envs, "num_steps": length},
        **{"num_epochs": EPOCHS, "num_minibatches": MINIBATCHES},
        **{"learning_rate": 3e-4, "ent_coef": 0.0, "max_grad_norm": 0.5},
        **{"total_timesteps": steps, "eval_freq": steps, "skip_initial_evaluation": True},
    )
    return rejax_workload(algorithm, steps)


def _columns(rows: int = 100_000) -> tuple[Any, ...]:
    normal = np.random.default_rng(0).standard_normal
    observation, action, reward = (normal(s, np.float32) for s in ((rows, 11), (rows, 3), rows))
    return observation, np.tanh(action), reward, np.arange(rows) % 1000 == 999


def jaxrl_offline(name: str, steps: int) -> Workload:
    import jax

    import jaxrl

    names = ("observation", "action", "reward", "terminated")
    data = jaxrl.data.Episodes.from_arrays(**dict(zip(names, _columns(), strict=True)))
    algorithm = getattr(jaxrl.algorithms, name)
    loop = jaxrl.loops.Offline(algorithm, data, config := algorithm.Config())
    carry = loop.init(jax.random.key(0), algorithm.init(jax.random.key(1), data.spec, config))
    return lambda: jax.block_until_ready(loop.run(carry, steps)), steps


def d3rlpy_offline(name: str, threads: int, steps: int) -> Workload:
    """What `fit` does for each update, without its logging."""
    import d3rlpy

    device = "cuda:0" if machine.torch_device(threads).type == "cuda" else "cpu:0"
    data = d3rlpy.dataset.MDPDataset(*_columns())
    model = {"iql": d3rlpy.algos.IQLConfig, "td3": d3rlpy.algos.TD3PlusBCConfig}[name]().create(
        device
    )
    model.build_with_dataset(data)
    return lambda: [model.update(data.sample_transition_batch(256)) for _ in range(steps)], steps


def jaxrl_rollouts(envs: int, length: int) -> Workload:
    """Random actions in CartPole, with every transition kept. So are the others'."""
    import jax

    import jaxrl

    env, key = jaxrl.envs.make("CartPole-v1"), jax.random.key(0)

    def advance() -> None:
        rows = jaxrl.loops.rollout(
            env, jaxrl.random_policy(env.spec), length=length, key=key, num_envs=envs
        )
        jax.block_until_ready(rows)

    return advance, envs * length


def gymnax_rollouts(envs: int, length: int) -> Workload:
    import gymnax
    import jax

    env, params = gymnax.make("CartPole-v1")

    def step(carry: Any, key: jax.Array) -> Any:
        (observation, state), (action_key, step_key) = carry, jax.random.split(key)
        action = env.action_space(params).sample(action_key)
        following, state, *outcome, _ = env.step(step_key, state, action, params)
        return (following, state), (observation, action, following, *outcome)

    def one_env(key: jax.Array) -> Any:
        start_key, key = jax.random.split(key)
        return jax.lax.scan(step, env.reset(start_key, params), jax.random.split(key, length))[1]

    run, keys = jax.jit(jax.vmap(one_env, out_axes=1)), jax.random.split(jax.random.key(0), envs)
    return lambda: jax.block_until_ready(run(keys)), envs * length


def gymnax_drawn_rollouts(envs: int, length: int) -> Workload:
    """With all actions and first states drawn before the scan. The draws are timed too."""
    import gymnax
    import jax

    env, params = gymnax.make("CartPole-v1")

    def step(carry: Any, drawn: Any) -> Any:
        (observation, state), (action, fresh) = carry, drawn
        following, state, reward, terminated, _ = env.step_env(None, state, action, params)
        truncated = env.is_truncated(state, params)
        choose = functools.partial(jax.lax.select, terminated | truncated)
        row = observation, action, following, reward, terminated, truncated
        return jax.tree.map(choose, fresh, (following, state)), row

    def one_env(key: jax.Array) -> Any:
        start_key, action_key, reset_key = jax.random.split(key, 3)
        actions = jax.random.randint(action_key, (length,), 0, env.num_actions)
        fresh = jax.vmap(env.reset_env, (0, None))(jax.random.split(reset_key, length), params)
        return jax.lax.scan(step, env.reset(start_key, params), (actions, fresh))[1]

    run, keys = jax.jit(jax.vmap(one_env, out_axes=1)), jax.random.split(jax.random.key(0), envs)
    return lambda: jax.block_until_ready(run(keys)), envs * length


def gymnasium_rollouts(envs: int, length: int) -> Workload:
    """Its fastest CartPole, which steps all envs at once in NumPy."""
    import gymnasium

    env, rng = (
        gymnasium.make_vec("CartPole-v1", envs, "vector_entry_point"),
        np.random.default_rng(0),
    )
    env.reset(seed=0)
    return lambda: [env.step(a) for a in rng.integers(0, 2, (length, envs))], envs * length
