"""DQN for logged decisions, as in ReAgent (Gauci et al., 2018), with the models that evaluate it.

An update takes these steps in order, and each sees what the earlier ones did:

    y             = r + Γ · (1 − terminated) · Q̄(s′, a′)
    Q               minimises ℓ(Q(s, a), y) + conservatism · (log Σ_b exp Q(s, b) − Q(s, a))
    the reward      minimises (R(s, a) − r)²
    the value       minimises ℓ(V(s, a), r + Γ · (1 − terminated) · Σ_b π(b|s′) · V̄(s′, b))
    the imitator    minimises −log p(a|s)
    the targets     move towards their networks

a′ is the best possible action, or with SARSA the logged one. BCQ (Fujimoto et al., 2019) rules out
the actions that the imitator finds unlikely, and the penalty is CQL's (Kumar et al., 2020). π is
the policy that is served. R and V take no part in it: they are for off-policy estimates. The
networks learn in units of a typical reward, so that cents and dollars give the same policy.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import (
    configs,
    networks,
    off_policy,
    optimizers,
    policies,
    q_learning,
    states,
)
from jaxrl.algorithms.parts.actions import ANY_ACTIONS
from jaxrl.algorithms.parts.batches import (
    Batch,
    canonical,
    check_rows,
    check_shape,
    future,
    mean_loss,
    td_target,
)
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import DecisionSampler, Episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP, Categorical, Dueling
from jaxrl.settings import setting
from jaxrl.spaces import label_of, labels_of, listed
from jaxrl.spaces.distributions import allowed, best, pick
from jaxrl.types import (
    Buffer,
    Discrete,
    Metrics,
    Policy,
    PyTree,
    Sampler,
    Spec,
    TimeStep,
    Transition,
)

__all__ = [
    "Config", "State", "buffer", "forecast", "init", "loss", "observe", "policy", "prepare",
    "q_values", "sampler", "update",
]  # fmt: skip


def _check_boosts(name: str, boosts: Any) -> None:
    if not isinstance(boosts, tuple) or any(np.shape(pair) != (2,) for pair in boosts):
        raise TypeError(f"{name} must map actions to amounts, got {boosts!r}")
    for action, amount in boosts:
        check_number(f"{name}[{action!r}]", amount)


class Config(configs.Config, kw_only=True):
    """The settings of DQN on logged decisions."""

    learning_rate: float = configs.learning_rate(1e-3, doc="The rate of Q, R and V, before decay.")
    discount: float = configs.discount(0.99)
    time_gaps: bool = configs.time_gaps(False)
    n_step: int = configs.n_step(
        1, doc="The steps of reward that y sums, within an episode. R and V always take one."
    )
    reward_boost: tuple[tuple[str, float], ...] = setting(
        (),
        'Amounts to add to some actions\' rewards, as in `{"call": -0.5}`.',
        static=True,
        check=_check_boosts,
    )
    scale_rewards: bool = setting(
        True,
        "Whether the networks learn in units of the mean size of the rewards that are not 0, and "
        "likewise for each metric. The losses and `conservatism` are then in those units too.",
        static=True,
    )
    target_rate: float = configs.target_rate(0.02)
    sarsa: bool = setting(False, "Whether a′ is the logged action, and not the best.", static=True)
    double: bool = setting(True, "Whether Q chooses the best a′, and not Q̄.", static=True)
    conservatism: float | None = setting(
        None,
        "The weight of CQL's penalty: more keeps the policy nearer the logged one. By default, the "
        "rewards' mean size times the share of rows that bootstrap, so a bandit log has none.",
        low=0,
    )
    fade_steps: int = setting(
        2000, "In an env, that default falls by a factor of e over this many steps.", low=1
    )
    bcq_threshold: float | None = setting(
        None,
        "If set, an action is ruled out, for a′ and when serving, where the imitator's probability "
        "of it is below this share of the likeliest possible one's. Try 0.1.",
        low=0,
        high=1,
    )
    imitator_learning_rate: float = setting(1e-3, "With 0, the imitator keeps its weights.", low=0)
    policy_temperature: float = setting(0.0, "π is softmax(Q / this), and greedy at 0.", low=0)
    learn_models: bool = setting(True, "Whether R and V are learned.", static=True)
    metrics: tuple[str, ...] = setting((), "A table's metrics that they also predict.", static=True)
    loss: Literal["huber", "mse"] | Callable[..., jax.Array] = configs.loss("mse")
    hidden: tuple[int, ...] = configs.hidden((64, 64))
    dueling: bool = setting(True, "Whether the default Q-network is a dueling one.", static=True)
    network: nn.Module | None = configs.network(
        "Q: from normalised observations to a value for each action."
    )
    clip_observations: float | None = configs.clip_observations(10.0)
    batch_size: int = configs.batch_size(256)
    buffer_size: int = configs.buffer_size(100_000, doc="Rows kept for replay, in an env.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")

    def __post_init__(self) -> None:
        if isinstance(self.reward_boost, Mapping):  # Pairs can be saved with a run.
            pairs = [(label_of(action), amount) for action, amount in self.reward_boost.items()]
            vars(self)["reward_boost"] = pairs
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        if self.bcq_threshold is not None and self.sarsa:
            raise ValueError("bcq_threshold filters the best next action, and sarsa seeks none")
        if "reward" in self.metrics or (self.metrics and not self.learn_models):
            raise ValueError("metrics are those besides the reward, and need learn_models=True")


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: `q`; the `reward` and `value` networks, which have a block of outputs for the reward
            and then for each metric; and with BCQ, the `imitator`.
        target_params: The targets of `q` and `value`.
        metric_units: What a network's output of 1 stands for in each metric.
        default_conservatism: What `prepare` found for it, and 0 before that. It fades in an env.
    """

    config: Config
    metric_units: jax.Array
    default_conservatism: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`. The targets start as copies."""
    _boosts(config, spec)
    names = ["q", *["reward", "value"] * config.learn_models]
    names += [] if config.bcq_threshold is None else ["imitator"]
    key, *keys = draws.split(key, 5)
    units = jnp.ones(len(config.metrics), jnp.float32)
    state = State._blank(key, spec, config, metric_units=units, default_conservatism=jnp.float32(0))
    params = {n: _network(state, n, None).init(k) for n, k in zip(names, keys, strict=False)}
    targets = {name: params[name] for name in names if name in ("q", "value")}
    return optimizers.init_each(state, params).replace(target_params=targets)


def prepare(state: State, data: Episodes) -> State:
    """Types a table's features, or takes other statistics; sizes the rewards and the penalty."""
    preprocessor = state.preprocessor.fit(state.config, state.spec, data)
    decisions.check_data(data)
    outcomes = [decisions.outcome(data._steps.rows, name) for name in _metrics(state.config)]
    sizes = [np.abs(x, dtype=np.float64) * state.config.scale_rewards for x in outcomes]
    units = [size[size > 0].mean() if size.any() else 1 for size in sizes]
    weight = np.abs(data.reward).mean(dtype=np.float64) / units[0] * (1 - data.terminated.mean())
    return state.replace(
        preprocessor=preprocessor.replace(reward_unit=jnp.float32(units[0])),
        metric_units=jnp.array(units[1:], jnp.float32),
        default_conservatism=jnp.float32(weight),
    )


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the decisions that it learns from, by epochs."""
    rows = DecisionSampler(data, config.batch_size, n_step=config.n_step, next_actions=config.sarsa)
    gap_discount = config.discount if config.time_gaps else None
    decisions.check_data(data, gap_discount=gap_discount, metrics=config.metrics)
    return rows


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the replay that it learns from in an env."""
    for name, plain in (("sarsa", False), ("metrics", ()), ("n_step", 1)):
        if getattr(config, name) != plain:
            raise ValueError(
                f"config.{name} is for learning from data; to go on in an env, give "
                f"config=run.config.replace({name}={plain})"
            )
    return off_policy.buffer(config, spec)


def observe(state: State, transitions: Transition) -> State:
    """Lets the default penalty fade, since in an env it can try the actions that the log lacks."""
    kept = jnp.exp(-len(transitions.terminated) / state.config.fade_steps)
    return state.replace(default_conservatism=kept * state.default_conservatism)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, with dropout off."""
    return state.preprocessor.reward_unit * _outputs(state, "q", state.params["q"], observation)


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of the Q-network's `params`, and its metrics. Dropout needs a key."""
    config, start = state.config, _actions(state.spec).start
    batch = _read(state, batch)

    next_values = _outputs(state, "q", state.target_params["q"], batch.next_observation)
    if config.sarsa:
        following = batch.next_action - start
    else:
        online = _outputs(state, "q", params, batch.next_observation)
        options = _options(state, batch.next_observation, batch.next_mask)
        following = best(online if config.double else next_values, options)
    target = td_target(state, batch, pick(next_values, following))

    values = _outputs(state, "q", params, batch.observation, dropout_key)
    value = pick(values, batch.action - start)
    error = mean_loss(batch, q_learning.td_losses(config.loss, value, target))
    penalty = mean_loss(batch, jax.nn.logsumexp(values, -1, where=_legal(batch.mask)) - value)
    weight = state.default_conservatism if config.conservatism is None else config.conservatism
    total, q_value = error + weight * penalty, state.preprocessor.reward_unit * value.mean()
    return total, {"loss": total, "td_loss": error, "cql_penalty": penalty, "q_value": q_value}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets. SARSA needs a Decision.

    Metrics: `loss`, which is `td_loss` + conservatism · `cql_penalty`; `q_value`; and of the
    networks that there are, `reward_loss`, `value_loss` and `imitator_loss`.
    """
    config, rate = state.config, optimizers.learning_rate(state)
    dropout_key = draws.fold_in(state.key, state.updates)
    rows = _one_step(state, batch)
    state = states.observe(state, rows, is_replayed=True)
    state, (_, metrics) = descend(state, "q", rate, loss, batch, dropout_key)

    if config.learn_models:
        state, metrics["reward_loss"] = descend(state, "reward", rate, _reward_loss, rows)
        state, metrics["value_loss"] = descend(state, "value", rate, _value_loss, rows)
    if config.bcq_threshold is not None:
        rate = optimizers.learning_rate(state, config.imitator_learning_rate)
        state, metrics["imitator_loss"] = descend(state, "imitator", rate, _imitation, rows)

    return update_targets(state).replace(updates=optax.safe_increment(state.updates)), metrics


def policy(state: State, *, explore: bool = False, temperature: Any = None) -> Policy:
    """Returns the policy that is served, among the actions that are possible and pass BCQ.

    `temperature` replaces the config's. So does 1 with `explore`, if the config's is 0.
    """
    if temperature is None:
        temperature = state.config.policy_temperature
        temperature = jnp.where(explore & (temperature == 0), 1, temperature)
    check_number("temperature", temperature, 0)
    params = {name: part for name, part in state.params.items() if name in ("q", "imitator")}
    acting = state.replace(params=params, target_params={}, optimizer_state={})
    return _Served(acting, jnp.asarray(temperature, jnp.float32))


def forecast(state: State, transitions: Transition) -> dict[str, dict[str, jax.Array]]:
    """Returns the state's arguments of `jaxrl.ope.Log`, for "reward" and for each metric."""
    rows, config = _one_step(state, transitions), state.config
    target = _probabilities(state, rows.observation, rows.mask, config.policy_temperature)
    blocks = {
        f"model_{name}": _blocks(state, name, state.params[name], rows.observation)
        for name in ("reward", "value") * config.learn_models
    }
    return {
        metric or "reward": {
            "reward": decisions.outcome(rows, metric),
            "discount": rows.discount,
            "target": target,
            **{name: _units(state)[i] * block[:, i] for name, block in blocks.items()},
        }
        for i, metric in enumerate(_metrics(config))
    }


class _Served(Policy):
    state: State
    temperature: jax.Array

    @property
    def spec(self) -> Spec:
        return self.state.spec

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Categorical:
        probs = _probabilities(self.state, timestep.observation, timestep.mask, self.temperature)
        return Categorical(probs, _actions(self.spec).start)


def _reward_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    errors = _taken(state, "reward", params, rows) - _outcomes(state, rows)
    return mean_loss(rows, errors**2)


def _value_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    config, observation = state.config, rows.next_observation
    probs = _probabilities(state, observation, rows.next_mask, config.policy_temperature)
    later = _blocks(state, "value", state.target_params["value"], observation) * probs[:, None]
    target = _outcomes(state, rows) + future(rows, config.discount, later.sum(axis=-1))
    return mean_loss(
        rows, q_learning.td_losses(config.loss, _taken(state, "value", params, rows), target)
    )


def _imitation(params: PyTree, state: State, rows: Transition) -> jax.Array:
    logits = _outputs(state, "imitator", params, rows.observation)
    log_probs = jax.nn.log_softmax(logits, where=_legal(rows.mask))
    return -mean_loss(rows, pick(log_probs, rows.action - _actions(state.spec).start))


def _probabilities(state: State, observation: PyTree, mask: Any, temperature: Any) -> jax.Array:
    return policies.softened(
        q_values(state, observation), _options(state, observation, mask), temperature
    )


def _options(state: State, observation: PyTree, mask: Any) -> Any:
    """The possible actions that BCQ leaves. The likeliest is always one."""
    if state.config.bcq_threshold is None:
        return mask
    logits = _outputs(state, "imitator", state.params["imitator"], observation)
    probs = jax.nn.softmax(logits, where=_legal(mask))
    likely = probs >= state.config.bcq_threshold * probs.max(axis=-1, keepdims=True)
    return likely if mask is None else likely & allowed(mask)


def _legal(mask: Any) -> Any:
    return None if mask is None else allowed(mask)


def _read(state: State, batch: Any) -> Batch:
    """The canonical batch, with each of its rewards boosted."""
    needs = ["mask", "next_mask"] * state.spec.masked + ["next_action"] * state.config.sarsa
    batch = check_rows("batch", state.spec, batch, ["action", "reward", *needs])
    if state.config.sarsa:
        check_shape("batch.next_action", batch.next_action, batch.action.shape)
    if getattr(batch, "span", None) is not None:
        batch = batch.replace(span=batch.span.replace(steps=_boosted(state, batch.span.steps)))
    return canonical(state, _boosted(state, batch))


def _one_step(state: State, batch: Transition) -> Transition:
    """Each row's own step, boosted and with its discount, whatever Q's target spans."""
    config = state.config
    rows = _boosted(state, check_rows("batch", state.spec, batch, ("action", "reward")))
    discount = decisions.discounts(rows, config.discount, config.time_gaps)
    return rows.replace(discount=discount)


def _boosted(state: State, rows: Transition) -> Transition:
    if not state.config.reward_boost:
        return rows
    boosts = jnp.asarray(_boosts(state.config, state.spec))
    return rows.replace(reward=rows.reward + boosts[rows.action - _actions(state.spec).start])


def _boosts(config: Config, spec: Spec) -> Any:
    labels, given = labels_of(_actions(spec)), {label_of(a): x for a, x in config.reward_boost}
    for action in given.keys() - set(labels):
        raise ValueError(f"reward_boost has {action!r}, but the actions are {listed(labels)}")
    return np.array([given.get(label, 0) for label in labels], np.float32)


def _metrics(config: Config) -> list[Any]:
    """The outcome of each block of a model's outputs. None stands for the reward."""
    return [None, *config.metrics]


def _units(state: State) -> jax.Array:
    return jnp.concatenate([state.preprocessor.reward_unit[None], state.metric_units])


def _outcomes(state: State, rows: Transition) -> jax.Array:
    outcomes = [decisions.outcome(rows, name) for name in _metrics(state.config)]
    return jnp.stack(outcomes, axis=1) / _units(state)[None]


def _taken(state: State, name: str, params: PyTree, rows: Transition) -> jax.Array:
    index = rows.action - _actions(state.spec).start
    return pick(_blocks(state, name, params, rows.observation), index[:, None])


def _blocks(state: State, name: str, params: PyTree, observation: PyTree) -> jax.Array:
    outputs = _outputs(state, name, params, observation)
    return outputs.reshape(len(outputs), -1, _actions(state.spec).n)


def _outputs(
    state: State, name: str, params: PyTree, observation: PyTree, dropout_key: Any = None
) -> jax.Array:
    return _network(state, name, params)(observation, key=dropout_key)


def _network(state: State, name: str, params: PyTree) -> Model:
    config, width = state.config, _actions(state.spec).n
    width *= len(_metrics(config)) if name in ("reward", "value") else 1
    if name != "q":
        return networks.model(state, name, None, params, width)
    default = Dueling if config.dueling else MLP
    return networks.model(state, "network", config.network, params, width, default)


def _actions(spec: Spec) -> Discrete:
    if not isinstance(spec.action, Discrete) or spec.num_agents is not None:
        raise ValueError(
            f"logged_dqn needs one agent with Discrete actions, but spec is {spec}; {ANY_ACTIONS}"
        )
    return spec.action
