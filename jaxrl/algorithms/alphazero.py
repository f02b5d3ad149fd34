"""Gumbel AlphaZero (Danihelka et al., 2022): a network that learns what its own search finds.

One network gives logits π and a value V. At each step a tree search, which steps the env itself,
improves π to weights π′ and chooses the action. A batch is the latest `rollout_steps` steps of
every env. With cₜ = γ, or −γ where the turn passes, or 0 at the end, an update finds

    Gₜ = rₜ + cₜ · ((1 − λ) · V(s′ₜ) + λ · Gₜ₊₁)

and then goes through the rows `epochs` times, in shuffled minibatches:

    loss = −Σₐ π′(a) · log softmax(π(s))(a) + value_weight · (V(s) − G)²

A move that was made at random teaches V nothing, so the sum before it stops there.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl._helpers.extras import need
from jaxrl._helpers.trees import take
from jaxrl.algorithms.parts import configs, networks, on_policy, optimizers, policies, states
from jaxrl.algorithms.parts.batches import Batch, canonical, check_shape
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.returns import carried, returns_of, running_sums
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.settings import setting
from jaxrl.spaces.distributions import Categorical, allowed
from jaxrl.types import (
    Discrete,
    Distribution,
    Metrics,
    Policy,
    PyTree,
    Spec,
    TimeStep,
    Transition,
    for_player,
)

__all__ = [
    "Config", "Minibatch", "Plan", "State", "buffer", "init", "loss", "policy", "targets", "update",
]  # fmt: skip


class Config(configs.OnPolicy, kw_only=True):
    """AlphaZero's settings."""

    learning_rate: float = configs.learning_rate(2e-3)
    simulations: int = setting(
        32, "The positions that each search expands in training.", low=1, static=True
    )
    considered_actions: int = setting(
        16, "The most actions among which it shares them at the root.", low=1, static=True
    )
    random_moves: float = setting(
        0.1,
        "The share of moves in training that are random, so that it meets what weak play leads to.",
        low=0,
        high=1,
    )
    return_lambda: float = configs.return_lambda(0.8)
    bootstrap: bool = setting(
        True,
        "Whether V stands in for the rest of a cut episode. If not, V learns nothing there.",
        static=True,
    )
    value_weight: float = setting(1.0, "The value loss's coefficient.", low=0)
    normalize_rewards: Literal["auto", True, False] = configs.normalize_rewards("auto")
    return_size: float = configs.return_size(1.0)
    rollout_steps: int = configs.rollout_steps(32)
    epochs: int = configs.epochs(4)
    hidden: tuple[int, ...] = configs.hidden(
        (256, 256),
        doc="The widths of the default network's layers, each linear → layer norm → ReLU.",
    )
    network: nn.Module | None = configs.network(
        "From normalised observations to a logit for each action, and then the value."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("targets", "loss")


class State(states.State):
    """All that the next update needs."""

    config: Config


class Plan(NamedTuple):
    """What the policy leaves in `Transition.plan`.

    Attributes:
        weights: π′.
        is_random: Whether the move was made at random, and not by the search.
    """

    weights: jax.Array
    is_random: jax.Array


class Minibatch(Batch, kw_only=True):
    """What `update` hands the loss: raw steps, with more fields.

    Attributes:
        target: G.
        has_target: Whether V learns from it.
    """

    target: jax.Array
    has_target: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    if not isinstance(spec.action, Discrete) or spec.num_agents is not None:
        raise ValueError(f"alphazero needs Discrete actions, for one agent at a time; got {spec}")
    network_key, key = draws.split(key)
    state = State._blank(key, spec, config)
    return optimizers.init(state, _network(state, None).init(network_key))


@replaceable
def targets(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """Returns G for each row of a batch, and whether V is to learn from it."""
    config, batch = state.config, canonical(state, batch)
    steps, is_searched = config.rollout_steps, ~batch.plan.is_random
    goes_on = jnp.roll(is_searched, -len(is_searched) // steps)
    returns = returns_of(
        batch.replace(reward=state.preprocessor.rewards(config, batch.reward)),
        _network(state, state.params)(batch.next_observation)[:, -1],
        config.discount,
        config.return_lambda * goes_on,
        steps,
    )
    if config.bootstrap:
        return returns, is_searched
    is_linked = goes_on * jnp.float32(carried(batch, config.discount) != 0)
    endings = running_sums(batch.terminated.astype(jnp.float32), is_linked, steps, reverse=True)
    return returns, is_searched & (endings > 0)


@replaceable
def loss(
    params: PyTree, state: State, rows: Minibatch, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    outputs = _network(state, params)(rows.observation, key=dropout_key)
    logits, value = _legal(outputs[:, :-1], rows.mask), outputs[:, -1]
    actor_loss = optax.softmax_cross_entropy(logits, rows.plan.weights).mean()
    value_loss = jnp.mean(rows.has_target * optax.squared_error(value, rows.target))
    total = actor_loss + state.config.value_weight * value_loss
    parts = {"actor_loss": actor_loss, "value_loss": value_loss}
    return total, {"loss": total, **parts, "value": value.mean()}


@in_any_units
def update(
    state: State, batch: Transition, *, orders: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Learns from one batch, in `epochs` × `minibatches` gradient steps.

    Args:
        state: The state to go on from.
        batch: `rollout_steps` steps of every env, the oldest first, each with its `plan`.
        orders: A permutation of the rows for each epoch, in place of the state's own.

    Metrics: the means over those steps of `loss`, `actor_loss`, `value_loss` and `value`.
    """
    batch = _checked(state, batch)
    state = state.replace(preprocessor=state.preprocessor._begun(state.config, batch))
    target, has_target = targets(state, batch)
    state = states.observe(state, batch)  # Only now, since V was learned with the old statistics.
    rows = Minibatch(**vars(batch), target=target, has_target=has_target)
    return on_policy.learn(state, loss, rows, orders)


def policy(state: State, *, explore: bool = False, simulations: int | None = None) -> Policy:
    """Returns the policy that plays its search's best action, or with `explore` a sampled one.

    A search needs the env itself, which loops in a functional env give it. In an `Actor`, an export
    or a gymnasium env, the network plays alone.

    Args:
        state: The state.
        explore: Whether it plays as in training.
        simulations: Those of each search. By default it has the config's with `explore`, and
            otherwise four times as many, since games to win are few. With 0 it never searches.
    """
    if simulations is None:
        simulations = state.config.simulations * (1 if explore else 4)
    check_size("simulations", simulations, low=0)
    return _Searching(state.replace(optimizer_state=None), explore, int(simulations))


buffer = on_policy.buffer


class _Node(NamedTuple):
    """A position in a search's tree."""

    env_state: PyTree
    player: jax.Array | None
    is_over: jax.Array


class _Searching(Policy):
    state: State
    explore: bool = struct.field(pytree_node=False)
    simulations: int = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        return self.state.spec

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        if self._searches(timestep):
            raise NotImplementedError("a search gives no action distribution")
        probs = policies.softened(self._judge(timestep)[0], timestep.mask, float(self.explore))
        return Categorical(probs, self._start)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        return self.act_with_plan(memory, key, timestep)[:3]

    def act_with_plan(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array, Plan | None]:
        if not self._searches(timestep):
            return *Policy.act(self, memory, key, timestep), None
        search_key, coin_key, random_key = draws.split(key, 3)
        action, weights = self._search(search_key, timestep)
        is_random = draws.uniform(coin_key, ()) < self.explore * self.state.config.random_moves
        random = self.spec.action._uniform((), timestep.mask).sample(random_key)
        action = jnp.where(is_random, random, action)
        return memory, action, jnp.float32(jnp.nan), Plan(weights, is_random)

    @property
    def _start(self) -> int:
        return cast(Discrete, self.spec.action).start

    def _searches(self, timestep: TimeStep) -> bool:
        return self.simulations > 0 and timestep.simulator is not None

    def _judge(self, shown: TimeStep) -> tuple[jax.Array, jax.Array]:
        """The legal actions' logits, and the value in the env's unit."""
        outputs = _network(self.state, self.state.params)(shown.observation)
        value = self.state.preprocessor.values(outputs[..., -1])
        return _legal(outputs[..., :-1], shown.mask), value

    def _search(self, key: jax.Array, shown: TimeStep) -> tuple[jax.Array, jax.Array]:
        """The action and π′. mctx searches a batch of roots, and is given a batch of one."""
        mctx, config = need("mctx", "alphazero's searches", "mctx"), self.state.config
        start, simulator, player = self._start, shown.simulator, shown.player
        if player is None:  # Against an opponent, it foresees that side's moves as its own.
            simulator, player = simulator.for_both_sides()

        def expand(_: None, key: jax.Array, index: jax.Array, nodes: _Node) -> tuple[Any, _Node]:
            node = take(nodes, 0)
            after, seen = simulator.replace(state=node.env_state).step(key, start + index[0])
            is_over, (logits, value) = node.is_over | seen.terminated, self._judge(seen)
            discount = for_player(node.player, config.discount, seen.player)
            found = mctx.RecurrentFnOutput(
                reward=jnp.where(node.is_over, 0, seen.reward),
                discount=jnp.where(is_over, 0, discount),
                prior_logits=jnp.where(is_over, 0, logits),
                value=jnp.where(is_over, 0, value),
            )
            return take((found, _Node(after.state, seen.player, is_over)), None)

        (logits, value), node = self._judge(shown), _Node(simulator.state, player, jnp.bool_(False))
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=node)
        result = mctx.gumbel_muzero_policy(
            None,
            key,
            take(jax.tree.map(jnp.asarray, root), None),
            expand,
            self.simulations,
            invalid_actions=None if shown.mask is None else ~allowed(shown.mask)[None],
            max_num_considered_actions=config.considered_actions,
            gumbel_scale=float(self.explore),
        )
        return start + result.action[0], result.action_weights[0]


def _network(state: State, params: PyTree) -> Model:
    name = "network, with a logit for each action and a value,"
    outputs = state.spec.action._size + 1
    return networks.model(state, name, state.config.network, params, outputs, LayerNormMLP)


def _legal(logits: jax.Array, mask: Any) -> jax.Array:
    """Finite logits that leave the illegal actions no chance."""
    return logits if mask is None else jnp.where(allowed(mask), logits, -1e9)


def _checked(state: State, batch: Any) -> Batch:
    needs = ["mask"] * state.spec.masked
    rows = on_policy.checked("alphazero", state, _network(state, state.params), batch, *needs)
    if not isinstance(rows.plan, Plan):
        raise ValueError(
            "alphazero learns from its searches, which need a functional env that hides no cards, "
            "such as pgx's board games; elsewhere, use ppo, pqn or dqn. batch.plan is missing"
        )
    check_shape(
        "batch.plan.weights", rows.plan.weights, (len(rows.reward), state.spec.action._size)
    )
    return rows
