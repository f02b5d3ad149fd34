"""DQN on CartPole-v1 in each library: one env, and one update after every step.

All use plain DQN with two ReLU layers, Adam, and a hard target copy every 250 steps. jaxrl follows
Stable-Baselines3 in using the Huber loss and clipping the gradient's norm; sbx and rejax offer only
the squared error. Each function imports its own library, as they live in different environments.
"""

from typing import Any

from bench.harness import machine
from bench.harness.race import COMPILED, Workload, in_rounds

LEARNING_RATE, DISCOUNT, TARGET_PERIOD, MAX_GRAD_NORM = 1e-3, 0.99, 250, 10.0
EPSILON = 0.05  # Constant and low, so that every library runs its network to act.


def jaxrl_config(width: int = 64, batch_size: int = 64, buffer_size: int = 100_000) -> Any:
    from jaxrl.algorithms import dqn

    return dqn.Config(
        normalize_observations=False,
        normalize_rewards=False,
        learning_rate=LEARNING_RATE,
        discount=DISCOUNT,
        target_period=TARGET_PERIOD,
        max_grad_norm=MAX_GRAD_NORM,
        epsilon_start=EPSILON,
        epsilon_end=EPSILON,
        double=False,
        loss="huber",
        hidden=(width, width),
        batch_size=batch_size,
        buffer_size=buffer_size,
    )


def jaxrl_loop(steps: int, seeds: int | None = None, full: bool = False, **sizes: int) -> Workload:
    """`loops.Online`, called as a user would.

    With `full`, the buffer is filled first, and the carry is donated: otherwise each call would
    copy the buffer once, which is a cost of the call and not of its steps.
    """
    import jax

    import jaxrl
    from jaxrl.algorithms import dqn

    env, config = jaxrl.envs.make("CartPole-v1"), jaxrl_config(**sizes)
    loop = jaxrl.loops.Online(dqn, env)

    def start(key: jax.Array) -> Any:
        state_key, loop_key = jax.random.split(key)
        carry = loop.init(loop_key, dqn.init(state_key, env.spec, config))
        if full:
            collect = jaxrl.loops.Online(dqn, env, update_every=2 * config.buffer_size)
            carry, _ = collect.run(carry, config.buffer_size)
        return carry

    def run(carry: Any) -> Any:
        return loop.run(carry, steps)[0]

    if seeds is None:
        carry = start(jax.random.key(0))
    else:
        carry = jax.vmap(start)(jax.random.split(jax.random.key(0), seeds))
        run = jax.vmap(run)
    if full:
        run = jax.jit(run, donate_argnums=0)

    def advance() -> None:
        nonlocal carry
        carry = jax.block_until_ready(run(carry))

    return advance, steps * (seeds or 1)


def jaxrl_host(steps: int, inline: bool = False, **sizes: int) -> Workload:
    """`train` on gymnasium's own env. With `inline`, JAX runs each call on the caller's thread."""
    import gymnasium
    import jax

    from jaxrl.algorithms import dqn

    jax.config.update("jax_cpu_enable_async_dispatch", not inline)
    config = jaxrl_config(**sizes)
    return in_rounds(dqn, steps, env=lambda: gymnasium.make("CartPole-v1"), config=config)


def jaxrl_seeds(
    steps: int, seeds: int, devices: int = 1, one_by_one: bool = False, **sizes: int
) -> Workload:
    """Whole calls of `train` with no evaluation: one for all seeds, or one for each."""
    import jax

    import jaxrl
    from jaxrl.algorithms import dqn

    jax.config.update("jax_num_cpu_devices", devices)
    options = {"env": "CartPole-v1", "config": jaxrl_config(**sizes), "steps": steps}
    options |= {"eval_every": steps, "eval_episodes": 0, **COMPILED}
    calls = [{"seed": seed} for seed in range(seeds)] if one_by_one else [{"seeds": seeds}]
    return lambda: [jaxrl.train(dqn, **options, **call) for call in calls], steps * seeds


def jaxrl_host_seeds(steps: int, seeds: int, one_by_one: bool = False) -> Workload:
    """The same in gymnasium's CartPole, on one device."""
    import gymnasium

    import jaxrl
    from jaxrl.algorithms import dqn

    options = {"env": lambda: gymnasium.make("CartPole-v1"), "config": jaxrl_config()}
    options |= {"steps": steps, "eval_every": steps, "eval_episodes": 0, **COMPILED}
    calls = [{"seed": seed} for seed in range(seeds)] if one_by_one else [{"seeds": seeds}]
    return lambda: [jaxrl.train(dqn, **options, **call) for call in calls], steps * seeds


def _learn(library: Any, steps: int, width: int, **settings: Any) -> Workload:
    model = library.DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=LEARNING_RATE,
        gamma=DISCOUNT,
        target_update_interval=TARGET_PERIOD,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        learning_starts=settings["batch_size"],
        train_freq=1,
        gradient_steps=1,
        policy_kwargs={"net_arch": [width, width]},
        seed=0,
        **settings,
    )
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def sb3(threads: int, **settings: Any) -> Workload:
    import stable_baselines3

    machine.torch_device(threads)
    return _learn(stable_baselines3, max_grad_norm=MAX_GRAD_NORM, **settings)


def sbx(**settings: Any) -> Workload:
    import sbx

    return _learn(sbx, **settings)


def rejax(
    steps: int, width: int, batch_size: int, buffer_size: int, seeds: int = 0, devices: int = 1
) -> Workload:
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    import rejax

    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        learning_rate=LEARNING_RATE,
        gamma=DISCOUNT,
        target_update_freq=TARGET_PERIOD,
        polyak=0.0,
        max_grad_norm=MAX_GRAD_NORM,
        eps_start=EPSILON,
        eps_end=EPSILON,
        ddqn=False,
        batch_size=batch_size,
        buffer_size=buffer_size,
        fill_buffer=batch_size,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    agent = algorithm.agent.clone(hidden_layer_sizes=(width, width))  # `create` cannot set it.
    return rejax_workload(algorithm.replace(agent=agent), steps, seeds)


def rejax_workload(algorithm: Any, steps: int, seeds: int = 0) -> Workload:
    """Seeds are spread over all devices, as `jaxrl.train` spreads them."""
    import jax

    algorithm = algorithm.replace(eval_callback=lambda *_: ())
    each, key = jax.vmap if seeds else lambda function: function, jax.random.PRNGKey(0)
    state = each(algorithm.init_state)(jax.random.split(key, seeds) if seeds else key)
    # Its settings are constants here, which lets XLA drop the branch for double DQN.
    train = each(lambda state: algorithm.train(train_state=state)[0])
    if seeds and jax.device_count() > 1:
        mesh, rows = jax.sharding.Mesh(jax.devices(), ("seeds",)), jax.P("seeds")
        train = jax.shard_map(train, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        state = jax.device_put(state, jax.NamedSharding(mesh, rows))
    train = jax.jit(train).lower(state).compile()

    def advance() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    return advance, steps * (seeds or 1)
