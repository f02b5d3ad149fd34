"""DQN for logged decisions, as in ReAgent (Gauci et al., 2018), with the models that evaluate it.

An update takes these steps in order, and each sees what the earlier ones did:

    y             = r + Γ · (1 − terminated) · Q̄(s′, a′)
    Q               minimises ℓ(Q(s, a), y) + conservatism · (log Σ_b exp Q(s, b) − Q(s, a))
    the reward      minimises (R(s, a) − r)²
    the value       minimises ℓ(V(s, a), r + Γ · (1 − terminated) · Σ_b π(b|s′) · V̄(s′, b))
    the imitator    minimises −log p(a|s)
    the support     minimises the cross-entropy of whether an action had a chance in the logs
    the targets     move towards their networks

a′ is the best action that is possible and supported, or with SARSA the logged one. BCQ (Fujimoto et
al., 2019) rules out the actions that the imitator finds unlikely, and the penalty is CQL's (Kumar
et al., 2020). π is the policy that is served. R and V are for off-policy estimates and for budgets.
The networks learn in units of a typical reward, so that cents and dollars give the same policy.
"""

import functools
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
    items,
    logged,
    networks,
    off_policy,
    optimizers,
    q_learning,
    states,
    support,
)
from jaxrl.algorithms.parts.batches import (
    Batch,
    canonical,
    check_rows,
    check_shape,
    future,
    mean_loss,
    td_target,
)
from jaxrl.algorithms.parts.items import Scores
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.shortlists import Shortlist
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import DecisionSampler, Episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP, Dueling
from jaxrl.settings import setting
from jaxrl.spaces import Candidates, label_of, labels_of, listed
from jaxrl.spaces.distributions import allowed, best, pick
from jaxrl.types import (
    Buffer,
    Metrics,
    Policy,
    PyTree,
    Sampler,
    Spec,
    Transition,
)

__all__ = [
    "Config", "State", "buffer", "forecast", "init", "loss", "observe", "policy", "prepare",
    "q_values", "sampler", "shortlist", "update",
]  # fmt: skip

_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES, _MOST_TRIED = 15, 2000, 20_000, 3000
# The values of `conservatism` to try, as multiples of the rewards' mean size.
_CAUTIONS = (1.0, 0.2, 0.05, 0.01)


def _check_boosts(name: str, boosts: Any) -> None:
    if not isinstance(boosts, tuple) or any(np.shape(pair) != (2,) for pair in boosts):
        raise TypeError(f"{name} must map actions to amounts, got {boosts!r}")
    for action, amount in boosts:
        check_number(f"{name}[{action!r}]", amount)


class Config(logged.Config, kw_only=True):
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
        "The weight of CQL's penalty: more keeps the policy nearer the logged one. Where "
        "`train` does not choose it, it is the rewards' mean size times the share of rows that "
        "bootstrap.",
        low=0,
    )
    fade_conservatism: bool = setting(
        False, "Whether a `conservatism` that is set fades in an env too.", static=True
    )
    fade_steps: int = setting(
        2000,
        "In an env, the default penalty and the rule of support fade by a factor of e over this "
        "many steps.",
        low=1,
    )
    bcq_threshold: float | None = setting(
        None,
        "If set, an action is ruled out, for a′ and when serving, where the imitator's probability "
        "of it is below this share of the likeliest possible one's. Try 0.1.",
        low=0,
        high=1,
    )
    imitator_learning_rate: float = setting(1e-3, "With 0, the imitator keeps its weights.", low=0)
    learn_models: bool = setting(True, "Whether R and V are learned.", static=True)
    loss: Literal["huber", "mse"] | Callable[..., jax.Array] = configs.loss("mse")
    dueling: bool = setting(True, "Whether the default Q-network is a dueling one.", static=True)
    network: nn.Module | None = configs.network(
        "Q: from normalised observations to a value for each action."
    )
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
        if self.metrics and not self.learn_models:
            raise ValueError("metrics need learn_models=True")


class State(logged.State, kw_only=True):
    """All that the next update needs.

    Attributes:
        params: `q`; the `reward` and `value` networks, which have a block of outputs for the reward
            and then for each metric; with BCQ, the `imitator`; and the `support`.
        target_params: The targets of `q` and `value`.
        default_conservatism: What `prepare` found for it, and 0 before that. It fades in an env.
        wariness: 1 until it acts in an env, where it fades likewise.
    """

    config: Config
    default_conservatism: jax.Array
    wariness: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`. The targets start as copies."""
    _boosts(config, spec)
    if (has_towers := items.have_features(spec.action)) and config.network is not None:
        raise ValueError("network gives a value for each action, so it cannot read their features")
    names = ["q", *["reward", "value"] * config.learn_models]
    names += ["imitator"] * (config.bcq_threshold is not None) + ["support"] * config.supported_only
    key, *keys = draws.split(key, 6)
    fading = {"default_conservatism": jnp.float32(0), "wariness": jnp.float32(1)}
    state = logged.blank(State, key, spec, config, has_towers=has_towers, **fading)
    params = {n: _network(state, n, None).init(k) for n, k in zip(names, keys, strict=False)}
    targets = {name: params[name] for name in names if name in ("q", "value")}
    return optimizers.init_each(state, params).replace(target_params=targets)


def shortlist(config: Config, data: Episodes, steps: int | None) -> Shortlist:
    """Returns the budget and the settings that suit the data, and the cautions to try."""
    suited = int(np.clip(_EPOCHS * data.steps / config.batch_size, _FEWEST_UPDATES, _MOST_UPDATES))
    tried = min(steps or suited, _MOST_TRIED)
    # A longer run forgets at such a rate that it overfits no more than one of the suited length.
    forgetting = max(1 / suited - 1 / (steps or suited), 0)
    size = np.abs(data.reward).mean(dtype=np.float64) / _units(config, data)[0] or 1
    return Shortlist(
        steps=suited,
        settings={
            "decay_updates": steps or suited,
            "decay_to": 0.1,
            "weight_decay": float(f"{forgetting / (config.learning_rate or 1):.2g}"),
            "fade_conservatism": config.conservatism is None,
            "supported_only": support.least(data) > 0,
        },
        choices={"conservatism": [float(f"{size * x:.2g}") for x in _CAUTIONS]},
        in_trials={"decay_updates": tried, "metrics": (), "learn_models": False},
        trial_steps=tried,
    )


def prepare(state: State, data: Episodes) -> State:
    """Types a table's features, or takes other statistics; sizes the rewards and the penalty."""
    decisions.check_data(data)
    units = _units(state.config, data)
    weight = np.abs(data.reward).mean(dtype=np.float64) / units[0] * (1 - data.terminated.mean())
    return logged.prepared(state, data, units).replace(default_conservatism=jnp.float32(weight))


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
    """Lets its caution fade, since in an env it can try the actions that the log lacks."""
    kept = jnp.exp(-len(transitions.terminated) / state.config.fade_steps)
    return state.replace(
        default_conservatism=kept * state.default_conservatism, wariness=kept * state.wariness
    )


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, with dropout off."""
    return state.preprocessor.reward_unit * _outputs(state, "q", state.params["q"], observation)


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of the Q-network's `params`, and its metrics. Dropout needs a key."""
    config, start = state.config, logged.actions(state.spec).start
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
    total = error + _conservatism(state) * penalty
    q_value = state.preprocessor.reward_unit * value.mean()
    return total, {"loss": total, "td_loss": error, "cql_penalty": penalty, "q_value": q_value}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets. SARSA needs a Decision.

    Metrics: `loss`, which is `td_loss` + conservatism · `cql_penalty`; `q_value`; and of the
    networks that there are, `reward_loss`, `value_loss`, `imitator_loss` and `support_loss`.
    """
    config, rate = state.config, optimizers.learning_rate(state)
    dropout_key = draws.fold_in(state.key, state.updates)
    rows = _one_step(state, batch)
    state = states.observe(state, rows, is_replayed=True)
    step = functools.partial(descend, shrink=rate * config.weight_decay)
    state, (_, metrics) = step(state, "q", rate, loss, batch, dropout_key)

    if config.learn_models:
        state, metrics["reward_loss"] = step(state, "reward", rate, _reward_loss, rows)
        state, metrics["value_loss"] = step(state, "value", rate, _value_loss, rows)
    if config.bcq_threshold is not None:
        rate = optimizers.learning_rate(state, config.imitator_learning_rate)
        state, metrics["imitator_loss"] = descend(state, "imitator", rate, _imitation, rows)
    if config.supported_only:
        rate = optimizers.learning_rate(state, support.LEARNING_RATE)
        state, metrics["support_loss"] = descend(state, "support", rate, _support_loss, rows)

    return update_targets(state).replace(updates=optax.safe_increment(state.updates)), metrics


def policy(
    state: State,
    *,
    explore: bool = False,
    temperature: Any = None,
    prices: Mapping[str, float] | None = None,
) -> Policy:
    """Returns the policy that is served, among the possible actions that are not ruled out.

    Args:
        state: The state.
        explore: Whether a temperature of 0 becomes 1.
        temperature: One in place of the config's, in the reward's unit.
        prices: For some of the config's metrics, the reward that a unit of it is to cost.
    """
    unread = ["reward", *["value"] * (not state.config.metrics)]
    params = {name: part for name, part in state.params.items() if name not in unread}
    return _Served.of(state.replace(params=params), explore, temperature, prices)


def forecast(state: State, transitions: Transition) -> dict[str, dict[str, jax.Array]]:
    """Returns the state's arguments of `jaxrl.ope.Log`, for "reward" and for each metric."""
    rows, config = _one_step(state, transitions), state.config
    target = _Served(state, config.policy_temperature).probabilities(rows.observation, rows.mask)
    blocks = {
        f"model_{name}": _blocks(state, name, state.params[name], rows.observation)
        for name in ("reward", "value") * config.learn_models
    }
    return {
        metric: {
            "reward": outcome,
            "discount": rows.discount,
            "target": target,
            **{name: logged.units(state)[i] * block[:, i] for name, block in blocks.items()},
        }
        for i, (metric, outcome) in enumerate(logged.outcomes(config, rows).items())
    }


class _Served(logged.Served):
    def _values(self, observation: PyTree) -> jax.Array:
        return q_values(self.state, observation)

    def _metrics(self, observation: PyTree) -> jax.Array:
        blocks = _blocks(self.state, "value", self.state.params["value"], observation)
        return jnp.einsum("...mk,m->...mk", blocks[..., 1:, :], self.state.metric_units)

    def _options(self, observation: PyTree, mask: Any) -> Any:
        return _options(self.state, observation, mask)


def _units(config: Config, data: Episodes) -> list[float]:
    outcomes = logged.outcomes(config, data._steps.rows).values()
    sizes = [np.abs(x, dtype=np.float64) * config.scale_rewards for x in outcomes]
    return [size[size > 0].mean() if size.any() else 1 for size in sizes]


def _conservatism(state: State) -> Any:
    if (given := state.config.conservatism) is None:
        return state.default_conservatism
    return given * state.wariness if state.config.fade_conservatism else given


def _reward_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    errors = _taken(state, "reward", params, rows) - _outcomes(state, rows)
    return mean_loss(rows, errors**2)


def _value_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    config, observation = state.config, rows.next_observation
    probs = _Served(state, config.policy_temperature).probabilities(observation, rows.next_mask)
    later = _blocks(state, "value", state.target_params["value"], observation) * probs[:, None]
    target = _outcomes(state, rows) + future(rows, config.discount, later.sum(axis=-1))
    return mean_loss(
        rows, q_learning.td_losses(config.loss, _taken(state, "value", params, rows), target)
    )


def _support_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    logits = _outputs(state, "support", params, rows.observation)
    return support.loss(logits, rows, logged.actions(state.spec))


def _imitation(params: PyTree, state: State, rows: Transition) -> jax.Array:
    logits = _outputs(state, "imitator", params, rows.observation)
    log_probs = jax.nn.log_softmax(logits, where=_legal(rows.mask))
    return -mean_loss(rows, pick(log_probs, rows.action - logged.actions(state.spec).start))


def _options(state: State, observation: PyTree, mask: Any) -> Any:
    """The possible actions that have support, and that BCQ leaves. There is always one."""
    if state.config.supported_only:
        logits = _outputs(state, "support", state.params["support"], observation)
        mask = support.among(logits, mask, state.wariness * state.least_support)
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
    return rows.replace(reward=rows.reward + boosts[rows.action - logged.actions(state.spec).start])


def _boosts(config: Config, spec: Spec) -> Any:
    if config.reward_boost and isinstance(spec.action, Candidates):
        raise ValueError("reward_boost needs actions with names, and candidates have none")
    labels, given = (
        labels_of(logged.actions(spec)),
        {label_of(a): x for a, x in config.reward_boost},
    )
    for action in given.keys() - set(labels):
        raise ValueError(f"reward_boost has {action!r}, but the actions are {listed(labels)}")
    return np.array([given.get(label, 0) for label in labels], np.float32)


def _outcomes(state: State, rows: Transition) -> jax.Array:
    outcomes = jnp.stack([*logged.outcomes(state.config, rows).values()], axis=1)
    return outcomes / logged.units(state)[None]


def _taken(state: State, name: str, params: PyTree, rows: Transition) -> jax.Array:
    if isinstance(network := _network(state, name, params), Scores):
        return network(rows.observation, rows.action)
    index = rows.action - logged.actions(state.spec).start
    return pick(_blocks(state, name, params, rows.observation), index[:, None])


def _blocks(state: State, name: str, params: PyTree, observation: PyTree) -> jax.Array:
    outputs = _outputs(state, name, params, observation)
    return outputs.reshape(*outputs.shape[:-1], -1, logged.actions(state.spec).n)


def _outputs(
    state: State, name: str, params: PyTree, observation: PyTree, dropout_key: Any = None
) -> jax.Array:
    if isinstance(network := _network(state, name, params), Scores):
        return jax.lax.collapse(scores := network(observation), scores.ndim - 2)
    return network(observation, key=dropout_key)


def _network(state: State, name: str, params: PyTree) -> networks.Model | Scores:
    config = state.config
    blocks = 1 + len(config.metrics) if name in ("reward", "value") else 1
    if state.items is not None:
        return Scores(state, params, blocks)
    width = blocks * logged.actions(state.spec).n
    if name != "q":
        return networks.model(state, name, None, params, width)
    default = Dueling if config.dueling else MLP
    return networks.model(state, "network", config.network, params, width, default)
