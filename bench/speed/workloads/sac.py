"""SAC in each library: one env, and one update after every step.

All have twin critics, a learned temperature, two ReLU layers of 256, Adam, and batches of 256.
Each function imports its own library, as they live in different environments.
"""

from typing import Any

from bench.harness import machine
from bench.harness.race import Workload, in_rounds

LEARNING_RATE, DISCOUNT, TARGET_RATE = 3e-4, 0.99, 0.005
HIDDEN, BATCH_SIZE, BUFFER_SIZE = (256, 256), 256, 100_000


def jaxrl_config() -> Any:
    from jaxrl.algorithms import sac

    return sac.Config(
        normalize_observations=False,
        normalize_rewards=False,
        learning_rate=LEARNING_RATE,
        discount=DISCOUNT,
        target_rate=TARGET_RATE,
        hidden=HIDDEN,
        batch_size=BATCH_SIZE,
        buffer_size=BUFFER_SIZE,
    )


def jaxrl_host(env: str, steps: int) -> Workload:
    import gymnasium

    from jaxrl.algorithms import sac

    return in_rounds(sac, steps, env=lambda: gymnasium.make(env), config=jaxrl_config())


def jaxrl_loop(env: str, steps: int) -> Workload:
    import jax

    import jaxrl
    from jaxrl.algorithms import sac

    loop = jaxrl.loops.Online(sac, env)
    carry = loop.init(jax.random.key(1), sac.init(jax.random.key(0), loop.env.spec, jaxrl_config()))
    carry, _ = loop.run(carry, BATCH_SIZE)

    def advance() -> None:
        nonlocal carry
        carry, _ = jax.block_until_ready(loop.run(carry, steps))

    return advance, steps


def _learn(library: Any, env: str, steps: int) -> Workload:
    model = library.SAC(
        "MlpPolicy",
        env,
        learning_rate=LEARNING_RATE,
        gamma=DISCOUNT,
        tau=TARGET_RATE,
        batch_size=BATCH_SIZE,
        buffer_size=BUFFER_SIZE,
        learning_starts=BATCH_SIZE,
        policy_kwargs={"net_arch": list(HIDDEN)},
        seed=0,
    )
    model.learn(BATCH_SIZE)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def sb3(threads: int, env: str, steps: int) -> Workload:
    import stable_baselines3

    machine.torch_device(threads)
    return _learn(stable_baselines3, env, steps)


def sbx(env: str, steps: int) -> Workload:
    import sbx

    return _learn(sbx, env, steps)


def rejax(env: str, steps: int, buffer_size: int = BUFFER_SIZE) -> Workload:
    import rejax

    from bench.speed.workloads.dqn import rejax_workload

    algorithm = rejax.SAC.create(
        env=env,
        hidden_layer_sizes=HIDDEN,
        learning_rate=LEARNING_RATE,
        gamma=DISCOUNT,
        polyak=1 - TARGET_RATE,
        target_update_freq=1,
        batch_size=BATCH_SIZE,
        buffer_size=buffer_size,
        fill_buffer=steps - 1,  # The first call, which is not timed, only fills it.
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    return rejax_workload(algorithm, steps)
