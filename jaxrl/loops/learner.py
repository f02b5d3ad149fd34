"""What the training loops share: checks, and for online ones storing and counting.

The code calls a vector step, in which every env steps once, a turn.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import control, sharding
from jaxrl._helpers.checks import INT32_MAX, check_number, check_size
from jaxrl._helpers.limits import check_count
from jaxrl._helpers.schedules import count
from jaxrl.data import HindsightBuffer
from jaxrl.data.buffers.recent import RecentState
from jaxrl.envs import parameters
from jaxrl.loops import self_play
from jaxrl.loops.policies import RandomPolicy, WarmingUp
from jaxrl.loops.tally import Tally
from jaxrl.loops.timetable import Timetable, state_at
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Buffer, Metrics, Policy, PyTree, Transition

_EPISODE_METRICS = ("episode_return", "episode_length")
_OF_AGENT = "episode_return_of_"
_REPLACEABLE = ("loss", "target", "targets", "advantages")
_OTHER_NAMES = ("episodes", "updates", "return", "length", "train_loss")


class Carry(struct.PyTreeNode):
    """All that an online loop needs to go on. Fields other than these three are internal.

    Attributes:
        state: The algorithm's state.
        buffer: The buffer's state.
        clock: The steps that each env has taken.
    """

    state: Any
    buffer: PyTree
    clock: jax.Array
    key: jax.Array
    episodes: Any
    finished: jax.Array
    updates: jax.Array
    update_tally: Tally
    episode_tally: Tally
    fault: jax.Array
    prior: Any = None
    # For each agent, the steps since its last action in this episode, or 0 if none can be credited.
    since_action: Any = None


# What makes the updates of a turn.
Learn = Callable[[Carry], Carry]


@dataclasses.dataclass(frozen=True, repr=False)
class Functions:
    """An algorithm's functions. Unlike its module, they differ after a reload, and so retrace."""

    update: Callable[..., tuple[Any, Metrics]]
    policy: Callable[..., Policy]
    buffer: Callable[..., Buffer]
    observe: Callable[..., Any] | None

    @classmethod
    def of(cls, algorithm: Any) -> Self:
        check_functions(algorithm, "online")
        observe = getattr(algorithm, "observe", None)
        return cls(algorithm.update, algorithm.policy, algorithm.buffer, observe)

    def __repr__(self) -> str:
        module = getattr(self.update, "__module__", "__main__").rpartition(".")[2]
        return "<your own>" if module == "__main__" else module


class Learner(Settings):
    """An algorithm and its schedule, which `Online` documents. It reads only `spec` of `env`."""

    algorithm: Any = static()
    env: Any
    _: dataclasses.KW_ONLY
    num_envs: int = static(default=1)
    warmup: int = static(default=0)
    update_every: int = static(default=1)
    num_updates: int = static(default=1)
    info_keys: tuple[str, ...] = static(default=())
    _timetable: Timetable | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(algorithm=Functions.of(self.algorithm))
        super().__post_init__()

    def validate(self) -> None:
        for name in ("num_envs", "update_every", "num_updates"):
            check_count(name, getattr(self, name))
        check_size("warmup", self.warmup, low=0)
        if self.warmup:
            RandomPolicy(self.env.spec)  # Refuses actions that cannot be drawn uniformly.

    def _varied(
        self, timetable: Timetable | None, numbers: Mapping[str, Any] | None = None
    ) -> Self:
        """The loop under a timetable, in an env with some other numbers. Both may be traced."""
        varied = copy.copy(self)
        vars(varied).update(_timetable=timetable, env=parameters.with_numbers(self.env, numbers))
        return varied

    def _blank_turn(self, state: Any) -> Transition:
        """Some step of every env, with all of it that is compiled. It is only ever traced."""
        raise NotImplementedError

    def _rows(self, state: Any) -> Transition:
        """The shapes of one step of every env."""
        rows: Transition = jax.eval_shape(self._blank_turn, state)
        return rows


def turns(loop: Learner, steps: Any) -> Any:
    """The turns that it takes to make at least `steps` env steps."""
    return -(-steps // loop.num_envs)


def check_functions(algorithm: Any, how: Literal["online", "offline"]) -> None:
    """Refuses an algorithm that cannot learn in this way."""
    own, other, like = (
        ("buffer", "sampler", "dqn") if how == "online" else ("sampler", "buffer", "bc")
    )
    for name in ("update", "policy", own):
        if callable(getattr(algorithm, name, None)):
            continue
        if name == own and callable(getattr(algorithm, other, None)):
            title = getattr(algorithm, "__name__", "this algorithm").rpartition(".")[2]
            if how == "online":
                raise TypeError(f"{title} learns from data and cannot train in an env; give `data`")
            raise TypeError(f"{title} learns in an env and cannot train on data; leave out `data`")
        raise TypeError(
            f"algorithm has no function {name!r}; to train {how} it must be a module or object "
            f"like jaxrl.algorithms.{like}, got {algorithm!r}"
        )
    _check_in_use(algorithm)


def _check_in_use(algorithm: Any) -> None:
    """Refuses a copy of a built-in algorithm with a function that its `update` would pass over."""
    update = inspect.unwrap(getattr(algorithm.update, "func", algorithm.update))
    if not getattr(update, "__module__", "").startswith("jaxrl."):
        return
    for name in (name for name in dir(algorithm) if name.endswith(_REPLACEABLE)):
        own = inspect.unwrap(getattr(algorithm, name), stop=inspect.isfunction)
        if callable(own) and own is not update.__globals__.get(name):
            raise TypeError(
                f"algorithm.{name} would have no effect, as {update.__module__}.update does not "
                f"call it; pass it in the config, as overrides={{{name!r}: ...}}"
            )


def checked_steps(steps: Any, clock: jax.Array, per_turn: int) -> jax.Array:
    """Checks the `steps` of a loop's `run`, as far as they can be seen."""
    if jnp.ndim(steps) != 0:
        raise ValueError(f"steps must be one number, got shape {jnp.shape(steps)}")
    if isinstance(steps, jax.core.Tracer):
        return steps
    steps = jax.device_get(steps)
    check_number("steps", steps, 0, integer=True)
    if not isinstance(clock, jax.core.Tracer):
        check_turns(int(jax.device_get(clock)) - (-int(steps) // per_turn))
    return jax.device_put(np.int32(steps))


def checked_length(steps: Any, clock: jax.Array, per_turn: int) -> int:
    """Checks the `steps` of a loop's `scan`, and returns its turns."""
    if isinstance(steps, jax.core.Tracer):
        raise TypeError("steps must be a Python int, as it decides the metrics' shape; or use run")
    check_size("steps", steps)
    checked_steps(steps, clock, per_turn)
    return -(-int(steps) // per_turn)


def check_turns(total: int) -> None:
    """Refuses a run that would overflow a carry's clock."""
    if total > INT32_MAX:
        raise ValueError(
            f"steps would take the loop to vector step {total}; the limit is {INT32_MAX}"
        )


def check_state(state: Any) -> None:
    """Refuses a state that a loop cannot use."""
    if not hasattr(state, "config"):
        raise TypeError(f"state must hold its `config`, got {type(state).__name__}")


def buffer_of(loop: Learner, state: Any) -> Buffer:
    """The algorithm's buffer. One for hindsight gets the env's rules."""
    return buffer_for(loop, state.config)


def buffer_for(loop: Learner, config: Any) -> Buffer:
    """`buffer_of`, given a config."""
    buffer = loop.algorithm.buffer(config, loop.env.spec)
    return buffer.for_env(loop.env) if isinstance(buffer, HindsightBuffer) else buffer


@functools.partial(jax.jit, static_argnames="update")
def traced_once(update: Callable[..., Any], state: Any, batch: Any) -> tuple[Any, Metrics]:
    """Calls an algorithm's `update`. A loop's start, which needs the metrics' names, traces it."""
    found: tuple[Any, Metrics] = update(state, batch)
    return found


def start(loop: Learner, key: jax.Array, state: Any, episodes: Any) -> Carry:
    """The first carry."""
    buffer = buffer_of(loop, state)
    if not getattr(buffer, "overlap", True) and loop.update_every != 1:
        raise ValueError(
            "update_every must be 1, since this algorithm updates once for each whole rollout; "
            f"got {loop.update_every}"
        )
    stored = buffer.init(rows := loop._rows(state))

    batch = jax.eval_shape(lambda own, key: buffer.gather(own, buffer.draw(own, key)), stored, key)
    update = functools.partial(traced_once, loop.algorithm.update)
    metrics = jax.eval_shape(update, state, batch)[1]
    if loop.env.spec.two_player:
        self_play.check_update(update, state, batch)
    of_agents = [_OF_AGENT + name for name in loop.env.spec._earners]
    check_info_keys(loop.info_keys, [*metrics, *of_agents])
    return Carry(
        state=as_arrays(state),
        buffer=stored,
        clock=jnp.int32(0),
        key=key,
        episodes=episodes,
        finished=jnp.int32(0),
        updates=jnp.int32(0),
        update_tally=Tally.empty(scalar_names(metrics)),
        episode_tally=Tally.empty((*_EPISODE_METRICS, *of_agents, *loop.info_keys)),
        fault=jnp.float32(0),
        since_action=jnp.zeros(rows.reward.shape, jnp.int32)
        if loop.env.spec.agent_rewards
        else None,
    )


def check_info_keys(keys: Iterable[str], metrics: Iterable[str] = ()) -> None:
    """Refuses keys that would take the place of other figures."""
    if taken := set(keys) & {*metrics, *_EPISODE_METRICS, *_OTHER_NAMES}:
        raise ValueError(
            f"info_keys has {min(taken)!r}, a name that the history has for something else"
        )


def clear(carry: Carry, wanted: Any = True) -> Carry:
    """Empties the tallies, if `wanted`."""
    return carry.replace(
        update_tally=carry.update_tally.cleared(wanted),
        episode_tally=carry.episode_tally.cleared(wanted),
    )


def behaviour(loop: Learner, carry: Carry) -> Policy:
    """The policy that takes the next step."""
    policy = loop.algorithm.policy(_on_time(loop, carry).state, explore=True)
    if not loop.warmup:
        return policy
    return WarmingUp(policy, RandomPolicy(loop.env.spec), carry.clock < turns(loop, loop.warmup))


def absorb(loop: Learner, carry: Carry, rows: Transition, learn: Learn | None, info: Any) -> Carry:
    """Stores one step of every env, calls any `learn`, and then tells the algorithm of the step.

    `carry.episodes` must hold each episode's `total_reward` and `length`, with this step counted.
    `info` has the loop's `info_keys`.
    """
    spec, total = loop.env.spec, carry.episodes.total_reward
    ended, reward = rows.terminated | rows.truncated, spec._team_reward(rows.reward)
    figures = {
        "episode_return": spec._team_reward(total),
        "episode_length": carry.episodes.length,
        **{_OF_AGENT + name: own for name, own in spec._by_agent(total).items()},
        **{key: info[key] for key in loop.info_keys},
    }
    finished = {name: jnp.where(ended, values, jnp.nan) for name, values in figures.items()}
    # `fault` keeps any reward that is not finite, unless an action from diverged weights earned it.
    is_fair = jnp.isfinite(rows.action).reshape(len(ended), -1).all(axis=1)
    carry = _stored(loop, _on_time(loop, carry), rows)
    carry = carry.replace(
        fault=carry.fault + jnp.where(is_fair & ~jnp.isfinite(reward), reward, 0).sum(),
        clock=carry.clock + 1,
        finished=count(carry.finished, ended.sum(dtype=jnp.int32)),
        episode_tally=control.when(ended.any(), lambda own: own.add(finished), carry.episode_tally),
    )
    carry = carry if learn is None else learn(carry)
    if loop.algorithm.observe is not None:
        carry = carry.replace(state=loop.algorithm.observe(carry.state, rows))
    return _on_time(loop, carry)


def _on_time(loop: Learner, carry: Carry) -> Carry:
    """The carry, with any scheduled settings at their values for the turn that comes next."""
    return carry.replace(state=state_at(loop._timetable, carry.state, carry.clock))


def _stored(loop: Learner, carry: Carry, rows: Transition) -> Carry:
    """Adds rows to the buffer. What an agent earns after it has left goes to its last action."""
    buffer, stored, age = buffer_of(loop, carry.state), carry.buffer, carry.since_action
    rows = rows if isinstance(stored, RecentState) else sharding.whole(rows)
    if age is None or not hasattr(buffer, "credit"):
        return carry.replace(buffer=buffer.add(stored, rows))
    age = jnp.where(rows.active, 0, age)
    discount = jnp.float32(getattr(carry.state.config, "discount", 1))
    stored, is_moved = buffer.credit(stored, discount**age * rows.reward, age)
    stored = buffer.add(stored, rows.replace(reward=jnp.where(is_moved, 0, rows.reward)))
    # An agent whose time ran out bootstraps, which stands for all that it would have earned.
    is_over = (rows.terminated | rows.truncated)[:, None] | rows.agent_truncated
    age = jnp.where(is_over | ~(rows.active | (age > 0)), 0, age + 1)
    return carry.replace(buffer=stored, since_action=age)


def scalar_names(metrics: Any) -> list[str]:
    """Checks what an update reports, and returns the names to tally."""
    if not isinstance(metrics, dict):
        raise TypeError(f"update must return a dict of metrics, got {type(metrics).__name__}")
    names = [name for name in metrics if name != "priority"]
    for name in names:
        if getattr(metrics[name], "shape", None) != ():
            raise ValueError(f"update's metric {name!r} must be a scalar, got {metrics[name]}")
        if name in (*_EPISODE_METRICS, "episodes", "updates"):
            raise ValueError(f"update's metric {name!r} has a name that the loop reports itself")
    return names
