"""A contextual bandit for one-step logs: regression on the rewards, with two towers.

    R(x, a)       = c(x) + φ(x) · ψ(a), where ψ reads any features of the action
    R               minimises (R(x, a) − r)², or the cross-entropy where r is 0 or 1
    the metrics     are fitted likewise
    the support     minimises the cross-entropy of whether an action had a chance in the logs
    π(x)          = the possible and supported action with the highest R

On held-out rows, `train` chooses the weight decay, and whether the towers are linear. So rare
clicks are not overfitted.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, logged, optimizers, states, support
from jaxrl.algorithms.parts.batches import check_rows, mean_loss
from jaxrl.algorithms.parts.items import Scores
from jaxrl.algorithms.parts.optimizers import descend
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.shortlists import Shortlist
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import DecisionSampler, Episodes
from jaxrl.data.episodes import check_episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks.towers import with_depth
from jaxrl.settings import setting
from jaxrl.spaces import plain_name
from jaxrl.types import Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config", "State", "forecast", "init", "loss", "policy", "prepare", "q_values", "sampler",
    "shortlist", "update",
]  # fmt: skip

_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES, _MOST_TRIED = 15, 1000, 20_000, 3000


class Config(logged.Config, kw_only=True):
    """The settings of a contextual bandit."""

    learning_rate: float = configs.learning_rate(3e-3)
    weight_decay: float = logged.weight_decay(0.5)
    nonlinearity: float = setting(
        1.0, "What the reward's towers multiply their MLPs by. At 0 the model is bilinear.", low=0
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")


class State(logged.State, kw_only=True):
    """All that the next update needs.

    Attributes:
        params: The `reward` network; one for any `metrics`; and with `supported_only`, `support`.
        offsets: What an output of 0 stands for, in the reward and in each metric: the mean, or its
            logit where the outcome is binary.
        is_binary: Whether each of those is always 0 or 1.
    """

    config: Config
    offsets: jax.Array
    is_binary: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    key, *keys = draws.split(key, 4)
    offsets = jnp.zeros(1 + len(config.metrics), jnp.float32)
    state = logged.blank(
        State, key, spec, config, has_towers=True, offsets=offsets, is_binary=offsets > 0
    )
    is_there = {"reward": True, "metrics": config.metrics, "support": config.supported_only}
    named = ((name, own) for name, own in zip(is_there, keys, strict=True) if is_there[name])
    return optimizers.init_each(state, {n: _scores(state, n, None).init(k) for n, k in named})


def shortlist(config: Config, data: Episodes, steps: int | None) -> Shortlist:
    """Returns the budget and the settings that suit the data, and the models to try."""
    suited = int(np.clip(_EPOCHS * data.steps / config.batch_size, _FEWEST_UPDATES, _MOST_UPDATES))
    metrics = [name for name in data._extra("metrics") or () if plain_name(name) != "reward"]
    tried = min(steps or suited, _MOST_TRIED)
    return Shortlist(
        steps=suited,
        settings={
            "decay_updates": steps or suited,
            "decay_to": 0.01,
            "metrics": tuple(metrics),
            "supported_only": support.least(data) > 0,
        },
        choices={"nonlinearity": [0.0, 1.0], "weight_decay": [1.5, 0.5, 0.15]},
        by="loss",
        in_trials={"decay_updates": tried, "metrics": (), "supported_only": False},
        trial_steps=tried,
    )


def prepare(state: State, data: Episodes) -> State:
    """Types the features, and takes the mean and the spread of each outcome."""
    decisions.check_data(data)
    outcomes = np.array([*logged.outcomes(state.config, data._steps.rows).values()], np.float64)
    mean, spread = outcomes.mean(axis=1), outcomes.std(axis=1)
    is_binary = np.isin(outcomes, (0, 1)).all(axis=1) & (spread > 0)
    offsets = np.log(mean / (1 - mean * is_binary), out=mean.copy(), where=is_binary)
    state = logged.prepared(state, data, np.where(is_binary | (spread == 0), 1, spread))
    return state.replace(offsets=jnp.asarray(offsets, jnp.float32), is_binary=jnp.array(is_binary))


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the rows that it learns from, by epochs."""
    check_episodes("data", data)
    if len(data) < data.steps:
        raise ValueError(
            f"bandit is for one-step logs, but data has episodes of up to {data.lengths.max():,} "
            "steps. Use logged_dqn; or if an action changes nothing later, load the table with "
            'columns={"episode": None, "step": None}, and likewise without any flag of an end'
        )
    decisions.check_data(data, metrics=config.metrics)
    ended = data.with_endings("terminated")._with_rows(terminated=np.ones(data.steps, bool))
    return DecisionSampler(ended, config.batch_size)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns each action's expected reward, for raw observations with any leading axes."""
    return _expected(state, "reward", observation)[..., 0, :]


@replaceable
def loss(params: PyTree, state: State, batch: Transition) -> tuple[jax.Array, Metrics]:
    """Returns the loss of the reward network's `params`, and its metrics."""
    rows = check_rows("batch", state.spec, batch, ["action", "reward"])
    return (total := _loss(params, state, "reward", rows)), {"loss": total}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each network's optimiser.

    Metrics: the reward's `loss`; and of the networks that there are, `metrics_loss` and
    `support_loss`.
    """
    config, rate = state.config, optimizers.learning_rate(state)
    rows = check_rows("batch", state.spec, batch, ["action", "reward"])
    state, shrink = states.observe(state, rows, is_replayed=True), rate * config.weight_decay

    state, (_, metrics) = descend(state, "reward", rate, loss, rows, shrink=shrink)
    if config.metrics:
        state, metrics["metrics_loss"] = descend(
            state, "metrics", rate, _loss, "metrics", rows, shrink=shrink
        )
    if config.supported_only:
        rate = optimizers.learning_rate(state, support.LEARNING_RATE)
        state, metrics["support_loss"] = descend(state, "support", rate, _support_loss, rows)
    return state.replace(updates=optax.safe_increment(state.updates)), metrics


def policy(
    state: State,
    *,
    explore: bool = False,
    temperature: Any = None,
    prices: Mapping[str, float] | None = None,
) -> Policy:
    """Returns the policy that is served, among the actions that are possible and supported.

    Args:
        state: The state.
        explore: Whether a temperature of 0 becomes 1.
        temperature: One in place of the config's, in the reward's unit.
        prices: For some of the config's metrics, the reward that a unit of it is to cost.
    """
    return _Served.of(state, explore, temperature, prices)


def forecast(state: State, transitions: Transition) -> dict[str, dict[str, jax.Array]]:
    """Returns the state's arguments of `jaxrl.ope.Log`, for "reward" and for each metric."""
    seen, names = transitions.observation, state.params.keys() & {"reward", "metrics"}
    models = jnp.concatenate([_expected(state, x, seen) for x in sorted(names, reverse=True)], 1)
    target = _Served.of(state, False, None, None).probabilities(seen, transitions.mask)
    return {
        name: {"reward": outcome, "target": target, "model_reward": models[:, i]}
        for i, (name, outcome) in enumerate(logged.outcomes(state.config, transitions).items())
    }


class _Served(logged.Served):
    def _values(self, observation: PyTree) -> jax.Array:
        return q_values(self.state, observation)

    def _metrics(self, observation: PyTree) -> jax.Array:
        return _expected(self.state, "metrics", observation)

    def _options(self, observation: PyTree, mask: Any) -> Any:
        if not (state := self.state).config.supported_only:
            return mask
        logits = _scores(state, "support", state.params["support"])(observation)[..., 0, :]
        return support.among(logits, mask, state.least_support)


def _loss(params: PyTree, state: State, name: str, rows: Transition) -> jax.Array:
    offset, unit, is_binary = (x[None] for x in _scales(state, name))
    outputs = _scores(state, name, params)(rows.observation, rows.action)
    outcomes = jnp.stack([*logged.outcomes(state.config, rows).values()], axis=1)[:, _part(name)]
    entropies = optax.sigmoid_binary_cross_entropy(offset + outputs, outcomes * is_binary)
    return mean_loss(
        rows, jnp.where(is_binary, entropies, (outputs - (outcomes - offset) / unit) ** 2)
    )


def _support_loss(params: PyTree, state: State, rows: Transition) -> jax.Array:
    logits = _scores(state, "support", params)(rows.observation)[:, 0]
    return support.loss(logits, rows, logged.actions(state.spec))


def _expected(state: State, name: str, observation: PyTree) -> jax.Array:
    """A network's outcomes in their own units, of shape (…, outcomes, actions)."""
    outputs = _scores(state, name, state.params[name])(observation)
    offset, unit, is_binary = (
        jnp.broadcast_to(x[:, None], outputs.shape) for x in _scales(state, name)
    )
    return jnp.where(is_binary, jax.nn.sigmoid(offset + outputs), offset + unit * outputs)


def _scales(state: State, name: str) -> list[jax.Array]:
    return [x[_part(name)] for x in (state.offsets, logged.units(state), state.is_binary)]


def _part(name: str) -> slice:
    """Where a network's outcomes are among them all."""
    return slice(1) if name == "reward" else slice(1, None)


def _scores(state: State, name: str, params: PyTree) -> Scores:
    if name == "reward" and params is not None:
        params = with_depth(params, state.config.nonlinearity)
    return Scores(state, params, len(state.config.metrics) if name == "metrics" else 1)
