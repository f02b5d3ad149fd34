"""What DQN and its successors share: a state with a target network, ε, and the update."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import feature_typing, networks, optimizing, products, schedules
from jaxrl.algorithms.parts.actions import discrete_actions
from jaxrl.algorithms.parts.batches import check_transitions
from jaxrl.algorithms.parts.policies import EpsilonGreedy, exploring
from jaxrl.algorithms.parts.targets import move_target_if_due, uncut
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP, Dueling
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.spaces.distributions import pick
from jaxrl.types import Discrete, Metrics, Policy, PyTree, Spec, Transition


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        updates: Updates made. Like `env_steps`, it stops at 2³¹ − 1.
        env_steps: Env steps observed: the clock of ε.
        until_target: What is left of the target's period.
        key: The source of the network's dropout and noise.
        features: The types of a table's features, and None for any other observation.
    """

    config: Any
    params: PyTree
    target_params: PyTree
    optimizer_state: optax.OptState
    updates: jax.Array
    env_steps: jax.Array
    until_target: jax.Array
    key: jax.Array
    features: FeatureTypes | None
    spec: Spec = struct.field(pytree_node=False)


_State = TypeVar("_State", bound=State)


class Means(struct.PyTreeNode):
    """Action values from a network that gives several numbers for each action.

    Attributes:
        network: From observations to all actions' numbers, one action after another.
        size: How many an action has.
        atoms: The returns of which they are the logits, or None if they are quantiles.
    """

    network: Function
    size: int = struct.field(pytree_node=False)
    atoms: jax.Array | None = None

    def outputs(self, observation: PyTree, dropout_key: Any = None) -> jax.Array:
        """The network's, with an axis of actions before the last."""
        flat = self.network(observation, dropout_key)
        return flat.reshape(*flat.shape[:-1], -1, self.size)

    def of(self, outputs: jax.Array) -> jax.Array:
        """The mean return that such numbers stand for."""
        return outputs.mean(-1) if self.atoms is None else jax.nn.softmax(outputs) @ self.atoms

    def __call__(self, observation: PyTree) -> jax.Array:
        return self.of(self.outputs(observation))


def means(name: str, config: Any, spec: Spec, params: PyTree, types: Any, size: int) -> Means:
    """The config's network, with `size` numbers for each action."""
    count = actions(name, spec).n

    def default(hidden: tuple[int, ...], outputs: int) -> nn.Module:
        return Dueling(hidden, count, atoms=size) if config.dueling else MLP(hidden, outputs)

    spaces, outputs = spec.observation, count * size
    network = networks.network(config, "network", params, spaces, outputs, default, types)
    return Means(network.replace(demand=f"network must give {size} numbers for each action"), size)


def check_network(config: Any) -> None:
    """Checks that the settings of the network go together."""
    if config.dueling and config.network is not None:
        raise ValueError("dueling is for the default network; end yours with networks.Dueling")


def actions(name: str, spec: Spec) -> Discrete:
    """The actions as one choice, after checking that the algorithm of this name can make it."""
    return discrete_actions(name, products.flat_spec(name, spec))


def first_state(kind: type[_State], key: Any, spec: Spec, config: Any, params: PyTree) -> _State:
    """The state before any update, in which the target network is a copy."""
    return kind(
        config=config,
        params=params,
        target_params=params,
        optimizer_state=optimizing.first_state(config, params),
        updates=jnp.int32(0),
        env_steps=jnp.int32(0),
        until_target=jnp.int32(1 if _unit(config) == "episodes" else config.target_period),
        key=key,
        features=feature_typing.neutral(spec),
        spec=spec,
    )


def read(state: Any, batch: Any, needs: tuple[str, ...] = ()) -> Transition:
    """A checked batch of single rows, whose actions are indices into a network's outputs."""
    spec = state.spec
    needs += ("action", "reward", "next_mask") if spec.masked else ("action", "reward")
    batch = decisions.folded(check_transitions(spec, batch, needs=needs), state.config.discount)
    flat = products.flat_batch(spec, batch)
    return flat.replace(action=flat.action - actions("Q-learning", spec).start)


def of_action(outputs: jax.Array, index: jax.Array) -> jax.Array:
    """One action's numbers for each row, out of `Means.outputs`."""
    return pick(outputs.swapaxes(-1, -2), index[..., None])


def update(state: _State, loss: Callable[..., Any], *args: Any) -> tuple[_State, Metrics]:
    """Steps down `loss(params, state, *args, dropout_key)`, and moves the target if that is due."""
    dropout_key = draws.fold_in(state.key, state.updates)
    gradient = jax.grad(uncut(state.config, loss), has_aux=True)
    grads, metrics = gradient(state.params, state, *args, dropout_key)
    state = optimizing.step(state, grads, optimizing.decayed(state), clip_epsilon=0)
    state = state.replace(updates=optax.safe_increment(state.updates))
    if _unit(state.config) == "updates":
        state = move_target_if_due(state, 1)
    return state, metrics


def observe(state: _State, transitions: Transition) -> _State:
    """Counts env steps, for ε."""
    steps = jnp.size(transitions.terminated)
    return state.replace(env_steps=schedules.count(state.env_steps, steps))


def epsilon(state: Any) -> jax.Array:
    """The chance of a random action, after the env steps so far."""
    config = state.config
    schedule = getattr(schedules, getattr(config, "epsilon_schedule", "linear"))
    ends = config.epsilon_start, config.epsilon_end
    return jnp.asarray(schedule(*ends, config.epsilon_steps, state.env_steps))


def policy(state: Any, values: Callable[[PyTree], jax.Array], explore: bool) -> Policy:
    """The policy that is greedy for these values, or with `explore` ε-greedy."""
    flat = products.flat_spec("Q-learning", state.spec)
    if explore:
        return products.policy_in(state.spec, exploring(values, epsilon(state), flat, state.config))
    return products.policy_in(state.spec, EpsilonGreedy(values, jnp.float32(0), flat))


def _unit(config: Any) -> str:
    return getattr(config, "target_unit", "updates")
