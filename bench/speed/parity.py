"""Updates against the training steps of Stable-Baselines3, sb3-contrib and d3rlpy.

Run it in the peers' environment. Both sides start from the same weights, and get the same batch and
draws. They step by plain SGD, so that a weight's change is its gradient: Adam would hide a factor.
"""

import functools
from collections.abc import Mapping
from typing import Any
from unittest import mock

import d3rlpy
import gymnasium
import jax
import numpy as np
import optax
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.torch_layers import BatchRenorm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv

import jaxrl
from bench.harness import report
from jaxrl._helpers.trees import stack
from jaxrl.algorithms import crossq, iql, ppo, qr_dqn, td3, tqc
from jaxrl.envs import spec_of
from jaxrl.networks import from_state_dict

RATE, TOLERANCE = 0.05, 1e-6
PLAIN = {"optimizer": optax.sgd, "normalize_observations": False, "normalize_rewards": False}
FIXED_TEMPERATURE = PLAIN | {"temperature": 0.3, "learn_temperature": False}
RNG = np.random.default_rng(0)


def unit_pendulum() -> gymnasium.Env:
    env = gymnasium.make("Pendulum-v1", max_episode_steps=20)
    return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def weights(like: Any, *modules: torch.nn.Module) -> Any:
    """The layers of some modules, in order, as the parameters of one of our MLPs."""
    parts = [x for module in modules for x in module.modules()]
    layers = [x for x in parts if isinstance(x, torch.nn.Linear)]
    named = {f"{2 * i}.{k}": v for i, x in enumerate(layers) for k, v in x.state_dict().items()}
    for i, x in enumerate(x for x in parts if isinstance(x, BatchRenorm)):
        own = {"weight": x.scale, "bias": x.bias, "updates": x.steps}
        own |= {"running_mean": x.ra_mean, "running_var": x.ra_var}
        named |= {f"norm{i}.{name}": value for name, value in own.items()}
    return from_state_dict(named, like)


def row(name: str, before: Any, ours: Any, theirs: Any) -> list[str]:
    def farthest(a: Any, b: Any) -> float:
        return max(jax.tree.leaves(jax.tree.map(lambda x, y: float(np.abs(x - y).max()), a, b)))

    assert farthest(ours, theirs) < TOLERANCE, (name, farthest(ours, theirs))
    return [name, f"{farthest(before, theirs):.2g}", f"{farthest(ours, theirs):.1e}"]


def random_rows(count: int = 256) -> jaxrl.Transition:
    normal = functools.partial(RNG.standard_normal, dtype=np.float32)
    return jaxrl.Transition(
        observation=normal((count, 3)),
        action=np.tanh(normal((count, 1))),
        reward=normal(count),
        next_observation=normal((count, 3)),
        terminated=RNG.random(count) < 0.2,
    )


class Recording(gymnasium.Wrapper):
    """Keeps the transitions, so that jaxrl finds the advantages by itself."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.rows: list[jaxrl.Transition] = []

    def reset(self, **options: Any) -> Any:
        self.shown, info = self.env.reset(**options)
        return self.shown, info

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        names = ("next_observation", "reward", "terminated", "truncated")
        outcome = dict(zip(names, result, strict=False))
        self.rows.append(jaxrl.Transition(observation=self.shown, action=action, **outcome))
        self.shown = result[0]
        return result


def check_ppo(name: str, make: Any, steps: int = 64, count: int = 4) -> list[str]:
    envs = [Recording(make()) for _ in range(count)]
    # With so small a spread no action is clipped, which is where the two differ on purpose.
    options = {"optimizer_class": torch.optim.SGD, "log_std_init": -2}
    model = sb3.PPO(
        "MlpPolicy",
        DummyVecEnv([lambda env=env: env for env in envs]),
        **{"learning_rate": RATE, "n_steps": steps, "batch_size": 64, "n_epochs": 3},
        **{"ent_coef": 0.01, "policy_kwargs": options, "seed": 0},
    )
    raw = {"normalize_observations": False, "normalize_rewards": False, "optimizer": optax.sgd}
    config = ppo.Config(
        learning_rate=RATE, rollout_steps=steps, epochs=3, entropy_weight=0.01, **raw
    )
    state, net = ppo.init(jax.random.key(0), spec_of(make), config), model.policy

    def read() -> Mapping[str, Any]:
        actor = weights(state.params["actor"], net.mlp_extractor.policy_net, net.action_net)
        value = weights(state.params["value"], net.mlp_extractor.value_net, net.value_net)
        spread = {"log_std": np.array(net.log_std.tolist())} if "log_std" in state.params else {}
        return jax.device_put({"actor": actor, "value": value, **spread})

    before, orders = read(), [RNG.permutation(steps * count) for _ in range(3)]
    with mock.patch("numpy.random.permutation", side_effect=orders):
        model.learn(steps * count)
    batch = stack([env.rows[t] for t in range(steps) for env in envs])
    by_step = np.arange(steps * count).reshape(steps, count).T.ravel()  # SB3's rows go by env.
    batch = batch.replace(log_prob=model.rollout_buffer.log_probs.ravel()[np.argsort(by_step)])
    assert batch.truncated.any()
    after, _ = ppo.update(state.replace(params=before), batch, orders=by_step[np.array(orders)])
    return row(f"PPO, {name}, 12 steps", before, after.params, read())


def train_once(model: Any, batch: jaxrl.Transition) -> None:
    """Takes a training step on this batch. PyTorch's next draws are then those that it made."""
    columns = batch.observation, batch.action.reshape(-1, 1), batch.next_observation
    columns += np.float32(batch.terminated[:, None]), batch.reward[:, None]
    samples = ReplayBufferSamples(*map(torch.tensor, columns))
    model.set_logger(Logger(None, []))
    torch.manual_seed(1)
    with mock.patch.object(model.replay_buffer, "sample", return_value=samples):
        model.train(gradient_steps=1, batch_size=len(batch.reward))
    torch.manual_seed(1)


def check_qr_dqn() -> list[str]:
    env = gymnasium.wrappers.DiscretizeAction(unit_pendulum(), 3)
    options = {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}, "n_quantiles": 25}
    model = sb3_contrib.QRDQN("MlpPolicy", env, RATE, 1000, policy_kwargs=options, seed=0)
    config = qr_dqn.Config(learning_rate=RATE, double=False, **PLAIN)
    state = qr_dqn.init(jax.random.key(0), spec_of(env), config)
    batch = random_rows().replace(action=RNG.integers(0, 3, 256))

    def read() -> Any:
        """Its outputs go quantile by quantile, and ours action by action."""
        own, order = weights(state.params, model.quantile_net), np.arange(75).reshape(25, 3).T
        return own | {"4": jax.tree.map(lambda x: x[..., order.ravel()], own["4"])}

    before = read()
    train_once(model, batch)
    after, _ = qr_dqn.update(state.replace(params=before, target_params=before), batch)
    return row("QR-DQN", before, after.params, read())


def soft_actor(like: Any, actor: torch.nn.Module) -> Any:
    """Its two heads side by side, as our last layer."""
    head = torch.nn.Linear(actor.mu.in_features, 2, device="meta")
    for name in ("weight", "bias"):
        both = torch.cat([getattr(own, name) for own in (actor.mu, actor.log_std)])
        setattr(head, name, torch.nn.Parameter(both))
    return weights(like, actor.latent_pi, head)


def check_tqc() -> list[str]:
    options = {"policy_kwargs": {"optimizer_class": torch.optim.SGD}, "ent_coef": 0.3, "seed": 0}
    model = sb3_contrib.TQC("MlpPolicy", unit_pendulum(), RATE, 1000, tau=0.1, **options)
    # Its loss is the mean of the two critics' losses, so they step half as far as ours would.
    model.critic.optimizer.register_step_pre_hook(
        lambda own, *_: own.param_groups[0].update(lr=2 * RATE)
    )
    config = tqc.Config(learning_rate=RATE, target_rate=0.1, **FIXED_TEMPERATURE)
    state, batch = tqc.init(jax.random.key(0), spec_of(unit_pendulum), config), random_rows()

    def read() -> list[Any]:
        critics, targets = (
            {f"q{i + 1}": weights(state.params["q1"], net) for i, net in enumerate(own.q_networks)}
            for own in (model.critic, model.critic_target)
        )
        return [critics | {"actor": soft_actor(state.params["actor"], model.actor)}, targets]

    before = read()
    train_once(model, batch)
    noise = np.stack([torch.randn(256, 1) for _ in range(2)])[::-1]  # It draws ã first.
    after, _ = tqc.update(
        state.replace(params=before[0], target_params=before[1]), batch, noise=noise
    )
    return row("TQC", before, [after.params, after.target_params], read())


def check_crossq() -> list[str]:
    options = {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}, "net_arch": [256, 256]}
    model = sb3_contrib.CrossQ(
        "MlpPolicy",
        unit_pendulum(),
        RATE,
        1000,
        policy_kwargs=options,
        ent_coef=0.3,
        policy_delay=1,
        seed=0,
    )
    model.actor.action_dist.epsilon = 0  # It adds this to tanh's slope, which we take exactly.
    config = crossq.Config(learning_rate=RATE, actor_period=1, **FIXED_TEMPERATURE)
    state, batch = crossq.init(jax.random.key(0), spec_of(unit_pendulum), config), random_rows()

    def read() -> Any:
        like = state.params["critics"]["q1"]
        critics = {f"q{i + 1}": weights(like, x) for i, x in enumerate(model.critic.q_networks)}
        return {"critics": critics, "actor": soft_actor(state.params["actor"], model.actor)}

    before = read()
    # Its batch variance divides by n − 1, where the authors' code and ours divide by n.
    with mock.patch.object(
        torch.Tensor, "var", functools.partialmethod(torch.Tensor.var, correction=0)
    ):
        train_once(model, batch)
    noise = np.stack([torch.randn(256, 1) for _ in range(2)])
    after, _ = crossq.update(state.replace(params=before), batch, noise=noise)
    return row("CrossQ", before, after.params, read())


def check_td3() -> list[str]:
    options = {"optimizer_class": torch.optim.SGD, "net_arch": [256, 256]}
    model = sb3.TD3(
        "MlpPolicy", unit_pendulum(), RATE, 1000, tau=0.1, policy_kwargs=options, seed=0
    )
    model._n_updates = 1  # It steps the actor in even updates, counting from 1.
    config = td3.Config(learning_rate=RATE, target_rate=0.1, **PLAIN)
    state, batch = td3.init(jax.random.key(0), spec_of(unit_pendulum), config), random_rows()

    def read() -> list[Any]:
        pairs = (model.actor, model.critic), (model.actor_target, model.critic_target)
        nets = [{"actor": a, "q1": c.qf0, "q2": c.qf1} for a, c in pairs]
        return [{k: weights(state.params[k], net) for k, net in own.items()} for own in nets]

    before = read()
    train_once(model, batch)
    state = state.replace(params=before[0], target_params=before[1])
    after, _ = td3.update(state, batch, noise=torch.randn(256, 1).numpy())
    return row("TD3", before, [after.params, after.target_params], read())


def check_iql() -> list[str]:
    sgd = d3rlpy.optimizers.SGDFactory()
    model = d3rlpy.algos.IQLConfig(
        **{"actor_learning_rate": RATE, "critic_learning_rate": RATE, "tau": 0.1},
        **{"actor_optim_factory": sgd, "critic_optim_factory": sgd},
    ).create()
    model.create_impl((3,), 1)
    config = iql.Config(learning_rate=RATE, actor_learning_rate=RATE, target_rate=0.1, **PLAIN)
    state, batch = iql.init(jax.random.key(0), spec_of(unit_pendulum), config), random_rows()
    nets, like = model.impl.modules, state.params

    # d3rlpy learns x, for a log standard deviation of 7 · sigmoid(x) − 5. At this x that is 0.
    start, slope = np.log(5 / 2), 10 / 7
    torch.nn.init.constant_(nets.policy._logstd, start)

    def read() -> list[Any]:
        critics = [
            {f"q{i + 1}": weights(like["q1"], net) for i, net in enumerate(own)}
            for own in (nets.q_funcs, nets.targ_q_funcs)
        ]
        log_std = np.float32(np.subtract(nets.policy._logstd.tolist()[0], start) / slope)
        actor = {"network": weights(like["actor"]["network"], nets.policy), "log_std": log_std}
        value = weights(like["value"], nets.value_func)
        return [critics[0] | {"actor": actor, "value": value}, critics[1]]

    before = read()
    model.update(
        d3rlpy.dataset.TransitionMiniBatch(
            *(batch.observation, batch.action, batch.reward[:, None], batch.next_observation),
            *(batch.action, np.float32(batch.terminated[:, None]), np.ones((256, 1), "f"), []),
        )
    )
    after, _ = iql.update(state.replace(params=before[0], target_params=before[1]), batch)
    return row("IQL", before, [after.params, after.target_params], read())


if __name__ == "__main__":
    d3rlpy.seed(0)
    jax.config.update("jax_default_matmul_precision", "highest")
    cartpole = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=20)
    rows = [check_ppo("discrete", cartpole), check_ppo("continuous", unit_pendulum)]
    rows += [check_td3(), check_iql(), check_qr_dqn(), check_tqc(), check_crossq()]
    report.table(["one update", "the largest change of a weight", "the largest difference"], rows)
