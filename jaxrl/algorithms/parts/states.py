"""What every algorithm's state holds, and what is done around its `init` and its `update`."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers.checks import check_scalars
from jaxrl.algorithms.parts import configs
from jaxrl.algorithms.parts.batches import canonical
from jaxrl.algorithms.parts.preprocessor import Preprocessor
from jaxrl.data import Episodes
from jaxrl.settings import as_arrays
from jaxrl.spaces import Spec, check_spec
from jaxrl.types import Metrics, PyTree, Transition

_Function = TypeVar("_Function", bound=Callable[..., Any])


class State(struct.PyTreeNode, kw_only=True):
    """All that the next update needs.

    Attributes:
        optimizer_state: One optimiser's state, or a dict with one for each entry of `params`.
        preprocessor: From raw observations and rewards to what the networks learn from.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's random draws.
    """

    config: Any
    params: PyTree
    optimizer_state: PyTree
    preprocessor: Preprocessor
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)

    @classmethod
    def _blank(cls, key: jax.Array, spec: Spec, config: Any, **fields: Any) -> Self:
        """One with no networks yet."""
        return cls(
            config=config,
            params=None,
            optimizer_state=None,
            preprocessor=Preprocessor.of(spec, config),
            updates=jnp.int32(0),
            key=key,
            spec=spec,
            **fields,
        )


class WithTargets(State, kw_only=True):
    """A state whose `target_params` follow some of its `params`."""

    target_params: PyTree = None


AnyState = TypeVar("AnyState", bound=State)


def initializer(build: _Function) -> _Function:
    """Checks the arguments of an `init(key, spec, config: Config)`, and compiles it.

    Each array of the state gets a fixed dtype and memory of its own, as donating it needs. So
    `build` may use one array twice, as for a network and its target.
    """
    kind = build.__annotations__["config"]
    name = kind.__module__.rpartition(".")[2]

    @jax.jit
    def initial_state(key: jax.Array, spec: Spec, config: Any) -> Any:
        return jax.tree.map(jnp.copy, as_arrays(build(key, spec, config)))

    @functools.wraps(build)
    def init(key: jax.Array, spec: Spec, config: Any) -> Any:
        if not isinstance(config, kind):
            article = "an" if name[0] in "aeiou" else "a"
            raise TypeError(f"config must be {article} {name}.Config, got {config!r}")
        check_spec(spec)
        _check_team(name, config, spec)
        check_scalars("config", config)
        return initial_state(key, spec, as_arrays(config))

    return cast(_Function, init)


def prepare(state: AnyState, data: Episodes) -> AnyState:
    """Types a table's features, and takes the data's statistics if the config asks for them."""
    return state.replace(preprocessor=state.preprocessor.fit(state.config, state.spec, data))


def observe(state: AnyState, batch: Transition, *, is_replayed: bool = False) -> AnyState:
    """Adds a batch to the observations' running statistics, if there are any."""
    moved = state.preprocessor.observe(state.config, batch, is_replayed=is_replayed)
    return state.replace(preprocessor=moved)


def in_any_units(update: _Function) -> _Function:
    """Has an `update(state, batch)` learn alike, whatever the units of observations and rewards.

    The batch first moves the state's statistics. `update` then sees a task that pays in the
    learner's unit, so a user's loss may add `batch.reward` to `q_values`. The metrics `q_value`
    and `value` go back to the env's unit.
    """

    @functools.wraps(update)
    def normalized(state: Any, batch: Any, **options: Any) -> tuple[Any, Metrics]:
        config, batch = state.config, canonical(state, batch)
        if not isinstance(config, configs.OnPolicy):  # Such a one knows when its own may move.
            state = observe(state, batch, is_replayed=True)
        if (own := state.preprocessor).return_size is None:
            return update(state, batch, **options)

        own = own if batch.is_logged else own._with_rewards(config, batch)
        unit = own.reward_unit
        paid = jax.tree.map(lambda x: x / unit, (batch.reward, batch.return_to_go))
        state, metrics = update(
            state.replace(preprocessor=own.replace(reward_unit=jnp.float32(1))),
            batch.replace(reward=paid[0], return_to_go=paid[1]),
            **options,
        )
        state = state.replace(preprocessor=state.preprocessor.replace(reward_unit=unit))
        return state, metrics | {
            x: unit * metrics[x] for x in metrics.keys() & {"q_value", "value"}
        }

    return cast(_Function, normalized)


def _check_team(name: str, config: Any, spec: Spec) -> None:
    if spec.agent_rewards and config.agent_weights is None:
        raise ValueError(
            f"{name} needs one reward for the whole team, but each of this env's agents has its "
            "own; ppo, pqn and dqn take those"
        )
    for setting, value in (("agent_weights", config.agent_weights), ("mixer", config.mixer)):
        if spec.num_agents is None and value not in (None, "shared"):
            raise ValueError(
                f"{setting} is {value!r}, which is for a team, but the env has one agent"
            )
