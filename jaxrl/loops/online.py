"""Acting and learning in one compiled loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.algorithms.schedules import count
from jaxrl.envs.registry import resolve
from jaxrl.loops import rollouts
from jaxrl.loops.policies import RandomPolicy, WarmingUp
from jaxrl.loops.tally import Tally
from jaxrl.settings import INT32_MAX, Settings, as_arrays, check_number, check_size, static
from jaxrl.types import Buffer, Metrics, Policy, PyTree, Transition

# How many steps' keys are derived at once, outside the loop over those steps.
_BLOCK = 64
_EPISODE_METRICS = ("episode_return", "episode_length")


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
    episodes: rollouts.Episode
    updates: jax.Array
    update_tally: Tally
    episode_tally: Tally


@dataclasses.dataclass(frozen=True)
class _Functions:
    """An algorithm's functions. Unlike its module, they differ after a reload, and so retrace."""

    update: Callable[..., tuple[Any, Metrics]]
    policy: Callable[..., Policy]
    buffer: Callable[..., Buffer]
    observe: Callable[..., Any] | None

    @classmethod
    def of(cls, algorithm: Any) -> Self:
        for name in ("update", "policy", "buffer"):
            if not callable(getattr(algorithm, name, None)):
                raise TypeError(
                    f"algorithm has no function {name!r}; to train online it must be a module or "
                    f"object like jaxrl.algorithms.dqn, got {algorithm!r}"
                )
        observe = getattr(algorithm, "observe", None)
        return cls(algorithm.update, algorithm.policy, algorithm.buffer, observe)


class Online(Settings):
    """Trains an algorithm in vmapped envs. `init` and `run` are pure: jit or vmap them freely.

    Each turn steps every env with the exploring policy, stores the transitions, makes the updates
    that are due (none while the buffer is not ready), and then calls the algorithm's `observe`.
    Every draw depends only on the key given to `init` and on the turn's number, so a run gives
    the same bits however it is split into calls.

    Attributes:
        algorithm: A module or object that follows `jaxrl.types.OnlineAlgorithm`.
        env: A functional env, or the id of a built-in one.
        num_envs: How many copies of the env step together.
        warmup: Env steps, summed over envs, of uniformly random actions before the first update.
        update_every: The turns from one round of updates to the next.
        num_updates: The updates in a round.
    """

    algorithm: Any = static()
    env: Any
    _: dataclasses.KW_ONLY
    num_envs: int = static(default=1)
    warmup: int = static(default=0)
    update_every: int = static(default=1)
    num_updates: int = static(default=1)

    def __post_init__(self) -> None:
        vars(self).update(algorithm=_Functions.of(self.algorithm), env=resolve(self.env))
        super().__post_init__()

    def validate(self) -> None:
        for name in ("num_envs", "update_every", "num_updates"):
            check_size(name, getattr(self, name))
        check_size("warmup", self.warmup, low=0)
        if self.warmup:
            RandomPolicy(self.env.spec)  # Refuses actions that cannot be drawn uniformly.

    def init(self, key: jax.Array, state: Any) -> Carry:
        """Resets the envs and allocates the buffer, around a state from the algorithm's `init`."""
        if not hasattr(state, "config"):
            raise TypeError(f"state must hold its `config`, got {type(state).__name__}")
        if getattr(state, "spec", self.env.spec) != self.env.spec:
            raise ValueError(f"state was made for {state.spec}, but env has {self.env.spec}")
        return _init(self, key, state)

    def run(self, carry: Carry, steps: int | jax.Array) -> tuple[Carry, Metrics]:
        """Takes `steps` further env steps, summed over envs and rounded up to a whole turn.

        A new `steps` does not recompile. A carry lasts for 2³¹ − 1 turns, and a call that would
        pass that is refused, except under the caller's `jit` or `vmap`, where it cannot be seen.

        Returns:
            The new carry, and scalars about this call: the mean of each of the algorithm's metrics,
            the mean `episode_return` and `episode_length` of the episodes that ended (NaN if there
            was none), and the numbers of `episodes` and `updates`.
        """
        if not isinstance(carry, Carry):
            raise TypeError(f"carry must come from this loop's init, got {type(carry).__name__}")
        if carry.episodes.length.shape != (self.num_envs,):
            raise ValueError(
                f"carry holds envs of shape {carry.episodes.length.shape}, but num_envs is "
                f"{self.num_envs}; for a carry with a seed axis, use jax.vmap"
            )
        if jnp.ndim(steps) != 0:
            raise ValueError(f"steps must be one number, got shape {jnp.shape(steps)}")
        if not isinstance(steps, jax.core.Tracer):
            steps = jax.device_get(steps)
            check_number("steps", steps, 0, integer=True)
            if not isinstance(carry.clock, jax.core.Tracer):
                check_turns(int(jax.device_get(carry.clock)) + turns(self, int(steps)))
            steps = jax.device_put(np.int32(steps))
        return _run(self, carry, steps)


def turns(loop: Online, steps: Any) -> Any:
    """The turns that it takes to make at least `steps` env steps."""
    return -(-steps // loop.num_envs)


def check_turns(total: int) -> None:
    """Refuses a run that would overflow a carry's clock."""
    if total > INT32_MAX:
        raise ValueError(f"steps would take each env to step {total}; the limit is {INT32_MAX}")


def clear(carry: Carry, wanted: Any = True) -> Carry:
    """Empties the tallies, if `wanted`."""
    return carry.replace(
        update_tally=carry.update_tally.cleared(wanted),
        episode_tally=carry.episode_tally.cleared(wanted),
    )


def advance(loop: Online, carry: Carry, length: jax.Array) -> Carry:
    """Takes `length` turns, and adds what happens to the tallies.

    The trip counts depend on `length` alone. One that depended on the carry would differ between
    the members of a `vmap`, and JAX would then select between two copies of the buffer each turn.
    """

    def keys_of_turn(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        env_key, learn_key = jax.random.split(jax.random.fold_in(carry.key, turn))
        return jax.random.split(env_key, (3, loop.num_envs)), learn_key

    def block(i: jax.Array, carry: Carry) -> Carry:
        env_keys, learn_keys = jax.vmap(keys_of_turn)(carry.clock + jnp.arange(_BLOCK))

        def turn(j: jax.Array, carry: Carry) -> Carry:
            # `clone` tells the key-reuse checker what it cannot see: each j gives other keys.
            carry, transitions = _act(loop, carry, jax.random.clone(env_keys[j]))
            carry = _learn(loop, carry, learn_keys[j])
            if loop.algorithm.observe is None:
                return carry
            return carry.replace(state=loop.algorithm.observe(carry.state, transitions))

        return jax.lax.fori_loop(0, jnp.minimum(length - i * _BLOCK, _BLOCK), turn, carry)

    return jax.lax.fori_loop(0, -(-length // _BLOCK), block, carry)


@jax.jit
def _init(loop: Online, key: jax.Array, state: Any) -> Carry:
    start_key, key = jax.random.split(key)
    policy, buffer = loop.algorithm.policy(state, explore=True), _buffer(loop, state)
    start = jax.vmap(functools.partial(rollouts.start, loop.env, policy))
    step = jax.vmap(functools.partial(rollouts.step, loop.env, policy))
    start_keys = jax.random.split(start_key, loop.num_envs)
    episodes = start(start_keys)
    stored = buffer.init(jax.eval_shape(step, episodes, start_keys, start_keys)[1])

    def one_update(state: Any, stored: PyTree, key: jax.Array) -> tuple[Any, Metrics]:
        return loop.algorithm.update(state, buffer.gather(stored, buffer.draw(stored, key)))

    metrics = jax.eval_shape(one_update, state, stored, key)[1]
    return Carry(
        state=as_arrays(state),
        buffer=stored,
        clock=jnp.int32(0),
        key=key,
        episodes=episodes,
        updates=jnp.int32(0),
        update_tally=Tally.empty(_scalar_names(metrics)),
        episode_tally=Tally.empty(_EPISODE_METRICS),
    )


@jax.jit
def _run(loop: Online, carry: Carry, steps: jax.Array) -> tuple[Carry, Metrics]:
    updates = carry.updates
    carry = advance(loop, clear(carry), turns(loop, steps))
    summary = carry.update_tally.summary() | carry.episode_tally.summary()
    metrics = {name: statistics["mean"] for name, statistics in summary.items()}
    counts = {"episodes": summary["episode_return"]["count"], "updates": carry.updates - updates}
    return carry, metrics | counts


def _act(loop: Online, carry: Carry, keys: jax.Array) -> tuple[Carry, Transition]:
    """Steps every env, stores the transitions, and resets the envs whose episodes ended."""
    policy_keys, step_keys, reset_keys = keys
    policy = loop.algorithm.policy(carry.state, explore=True)
    if loop.warmup:
        warming = carry.clock < turns(loop, loop.warmup)
        policy = WarmingUp(policy, RandomPolicy(loop.env.spec), warming)

    step = jax.vmap(functools.partial(rollouts.step, loop.env, policy))
    episodes, transitions = step(carry.episodes, policy_keys, step_keys)
    fresh = jax.vmap(functools.partial(rollouts.start, loop.env, policy))(reset_keys)
    finished = {
        "episode_return": jnp.where(episodes.ended, episodes.total_reward, jnp.nan),
        "episode_length": jnp.where(episodes.ended, episodes.length, jnp.nan),
    }
    carry = carry.replace(
        clock=carry.clock + 1,
        episodes=jax.vmap(rollouts.autoreset)(episodes, fresh),
        buffer=_buffer(loop, carry.state).add(carry.buffer, transitions),
        episode_tally=carry.episode_tally.add(finished),
    )
    return carry, transitions


def _learn(loop: Online, carry: Carry, key: jax.Array) -> Carry:
    """Makes the updates that are due."""
    buffer = _buffer(loop, carry.state)
    on_time = (carry.clock >= turns(loop, loop.warmup)) & (carry.clock % loop.update_every == 0)
    due = jnp.where(on_time & buffer.ready(carry.buffer), loop.num_updates, 0).astype(jnp.int32)

    def update(i: jax.Array, learner: tuple[Any, PyTree, Tally]) -> tuple[Any, PyTree, Tally]:
        state, stored, tally = learner
        own_key = jax.random.clone(key) if loop.num_updates == 1 else jax.random.fold_in(key, i)
        indices = buffer.draw(stored, own_key)
        state, metrics = loop.algorithm.update(state, buffer.gather(stored, indices))
        if "priority" in metrics:
            stored = buffer.prioritize(stored, indices, metrics["priority"])
        return state, stored, tally.add(metrics)

    # A loop rather than a `cond`: it works in place, and under `vmap` it still does nothing when
    # no member is due.
    learner = (carry.state, carry.buffer, carry.update_tally)
    state, stored, tally = jax.lax.fori_loop(0, due, update, learner)
    return carry.replace(
        state=state, buffer=stored, update_tally=tally, updates=count(carry.updates, due)
    )


def _buffer(loop: Online, state: Any) -> Buffer:
    return loop.algorithm.buffer(state.config, loop.env.spec)


def _scalar_names(metrics: Any) -> list[str]:
    if not isinstance(metrics, dict):
        raise TypeError(f"update must return a dict of metrics, got {type(metrics).__name__}")
    names = [name for name in metrics if name != "priority"]
    for name in names:
        if getattr(metrics[name], "shape", None) != ():
            raise ValueError(f"update's metric {name!r} must be a scalar, got {metrics[name]}")
        if name in (*_EPISODE_METRICS, "episodes", "updates"):
            raise ValueError(f"update's metric {name!r} has a name that the loop reports itself")
    return names
