"""What DQN and its successors share: settings, a target network on a clock, and ε."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import schedules
from jaxrl.algorithms.parts import configs, networks, optimizers, policies, states
from jaxrl.algorithms.parts.batches import Batch, canonical
from jaxrl.networks import MLP, Dueling
from jaxrl.settings import setting
from jaxrl.spaces import combinations
from jaxrl.spaces.distributions import best, pick
from jaxrl.types import Policy, PyTree, Spec, Transition

_LOSSES = {"huber": optax.huber_loss, "mse": optax.squared_error}


class Config(configs.OffPolicy, kw_only=True):
    """The settings of DQN and its successors."""

    learning_rate: float = configs.learning_rate(1e-3)
    epsilon_start: float = configs.epsilon_start(1.0)
    epsilon_end: float = configs.epsilon_end(0.05)
    epsilon_steps: int = configs.epsilon_steps(10_000)
    epsilon_hold: int = configs.epsilon_hold(1)
    target_period: int = setting(100, "The updates between updates of the target network.", low=1)
    target_rate: float = configs.target_rate(1.0, doc="Their Polyak coefficient: 1 is a hard copy.")
    double: bool = configs.double(True)
    dueling: bool = configs.dueling(False)
    hidden: tuple[int, ...] = configs.hidden((64, 64))
    network: nn.Module | None = configs.network("From observations to a value for each action.")
    batch_size: int = configs.batch_size(64)
    buffer_size: int = configs.buffer_size(100_000)

    def validate(self) -> None:
        super().validate()
        # Where it is the default, it simply gives way to the user's network.
        if self.dueling and not type(self).dueling and self.network is not None:
            raise ValueError("dueling is for the default network; end yours with networks.Dueling")


class State(states.WithTargets, kw_only=True):
    """All that the next update needs.

    Attributes:
        env_steps: Env steps observed: the clock of ε. It stops at 2³¹ − 1.
        until_target: What is left of the target's period.
    """

    env_steps: jax.Array
    until_target: jax.Array


_State = TypeVar("_State", bound=State)


def blank(kind: type[_State], key: jax.Array, spec: Spec, config: Any) -> _State:
    """A state with no network yet."""
    wait = jnp.int32(1 if config.target_unit == "episodes" else config.target_period)
    return kind._blank(key, spec, config, env_steps=jnp.int32(0), until_target=wait)


def read(state: Any, batch: Any, *needs: str) -> Batch:
    """The canonical batch, which has the next masks if the spec has masks."""
    return canonical(state, batch, *needs, *["next_mask"] * state.spec.masked)


def taken(state: Any, batch: Transition) -> jax.Array:
    """Each row's action, as an index into a network's outputs."""
    return combinations.index(state.spec.action, batch.action)


def greedy(state: Any, values: jax.Array, mask: Any) -> jax.Array:
    """The index of the best legal action."""
    return best(values, combinations.mask(state.spec.action, mask))


def td_losses(loss: Any, value: jax.Array, target: jax.Array) -> jax.Array:
    """Each row's loss, by a setting named `loss`."""
    if value.shape != target.shape:
        raise ValueError(f"the values have shape {value.shape}, but their targets {target.shape}")
    found: jax.Array = (loss if callable(loss) else _LOSSES[loss])(value, target)
    if jnp.shape(found) != value.shape:
        raise ValueError(f"loss must give one value per row, {value.shape}, not {jnp.shape(found)}")
    return found


def update_target(state: _State, unit: str, events: Any) -> _State:
    """Counts events off `target_period`, if it is in that unit, and moves the target at its end."""
    if (config := state.config).target_unit != unit:
        return state
    left, due = schedules.countdown(state.until_target, events, config.target_period)
    moved = optimizers.polyak_updates(state.target_params, state.params, config.target_rate, due)
    return state.replace(target_params=moved, until_target=left)


def observe(state: _State, transitions: Transition) -> _State:
    """Counts a step of the envs: for ε, and for the target's period."""
    ended = jnp.asarray(transitions.terminated, bool)
    if transitions.truncated is not None:
        ended = jnp.logical_or(ended, transitions.truncated)
    state = state.replace(env_steps=schedules.count(state.env_steps, ended.size))
    state = update_target(state, "steps", ended.size)
    return update_target(state, "episodes", ended.sum(dtype=jnp.int32))


def epsilon(state: Any) -> jax.Array:
    """The probability of a random action, after the env steps so far."""
    config = state.config
    schedule = schedules.linear if config.epsilon_schedule == "linear" else schedules.exponential
    ends = config.epsilon_start, config.epsilon_end
    return jnp.asarray(schedule(*ends, config.epsilon_steps, state.env_steps))


def policy(state: Any, values: Callable[[PyTree], jax.Array], explore: bool) -> Policy:
    """The policy that is greedy for these values, or with `explore` ε-greedy."""

    def among(choices: Spec) -> Policy:
        if explore:
            return policies.exploring(values, epsilon(state), choices, state.config)
        return policies.EpsilonGreedy(values, jnp.float32(0), choices)

    return policies.as_one_choice(state.spec, among)


class Distributional(struct.PyTreeNode):
    """Action values from a network that gives several numbers for each action.

    Attributes:
        model: From observations to all actions' numbers, one action after another.
        size: How many an action has.
        atoms: The returns of which they are the logits, or None if they are quantiles.
    """

    model: networks.Model
    size: int = struct.field(pytree_node=False)
    atoms: jax.Array | None = None

    @classmethod
    def of(cls, state: Any, params: PyTree, size: int, atoms: Any = None) -> "Distributional":
        """The config's network."""
        config, count = state.config, combinations.count(state.spec.action)

        def default(hidden: tuple[int, ...], outputs: int) -> nn.Module:
            return Dueling(hidden, count, atoms=size) if config.dueling else MLP(hidden, outputs)

        name = f"network, with {size} numbers for each action,"
        model = networks.model(state, name, config.network, params, count * size, default)
        return cls(model, size, atoms)

    def outputs(self, observation: PyTree, dropout_key: Any = None) -> jax.Array:
        """The network's, with an axis of actions before the last."""
        flat = self.model(observation, key=dropout_key)
        return flat.reshape(*flat.shape[:-1], -1, self.size)

    def mean(self, outputs: jax.Array) -> jax.Array:
        """The mean return that such numbers stand for."""
        return outputs.mean(-1) if self.atoms is None else jax.nn.softmax(outputs) @ self.atoms

    def __call__(self, observation: PyTree) -> jax.Array:
        return self.mean(self.outputs(observation))


def of_action(outputs: jax.Array, index: jax.Array) -> jax.Array:
    """One action's numbers for each row, out of `Distributional.outputs`."""
    return pick(outputs.swapaxes(-1, -2), index[..., None])
