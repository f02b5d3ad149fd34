"""The online loop for envs that step on the host, with one compiled call per step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl.envs.host.live import HostEnvs
from jaxrl.loops import learner, updating
from jaxrl.loops.host import acting
from jaxrl.loops.host.bundles import Bundle, Message
from jaxrl.loops.learner import Carry, Learner
from jaxrl.settings import Settings, static
from jaxrl.types import Box, PyTree, Spec, TimeStep, Transition, link

# How many turns' keys are derived at once.
_BLOCK = 256

_Arrays = list[jax.Array]


class Hosted(Settings):
    """What compiled code knows of a host env."""

    spec: Spec = static()


class _Ongoing(struct.PyTreeNode):
    """The episodes in progress."""

    memory: PyTree
    total_reward: jax.Array
    length: jax.Array


class HostOnline(Learner):
    """The settings of an online loop whose `env` is `Hosted`."""

    def init(self, key: jax.Array, state: Any) -> Carry:
        """Allocates the buffer, around a state from the algorithm's `init`."""
        learner.check_state(state)
        return learner.start(self, key, state, _fresh(self, state))

    def _rows(self, state: Any) -> Transition:
        rows: Transition = jax.eval_shape(_blank_inputs, self, state)[0]
        return rows


class HostRun:
    """Trains as `Online` does, in host envs. It is not pure: it consumes the carry and keeps it.

    The envs are reset at the first step, with a seed that depends on the carry's key and clock.

    Attributes:
        turn: The carry's clock.
        finished: The episodes that have ended.
    """

    def __init__(self, loop: Learner, envs: HostEnvs, carry: Carry) -> None:
        self.turn, self.finished = int(carry.clock), int(carry.finished)
        self._envs, self._key = envs, jnp.copy(carry.key)  # The carry's own is donated.
        self._collector: acting.Collector | None = None
        self._block, self._waits = -1, 0
        rows, *others = jax.eval_shape(_blank_inputs, loop, carry.state)
        self._inputs = rows, *others, self._keys()
        self._form = _form(loop, Bundle(carry), Message(self._inputs), Message(self._inputs[1:]))
        self._arrays = jax.device_put(self._form.carry.pack(carry))

    def carry(self) -> Carry:
        """The carry so far, on the host."""
        carry: Carry = self._form.carry.unpack(jax.device_get(self._arrays))
        return carry

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        """Applies a function to the carry, in one compiled call."""
        return _look(self._form, self._arrays, function)

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        """Takes `length` turns, or fewer if `until` episodes have ended before that.

        With `clear`, the tallies are emptied first.
        """
        self._arrays = _clear(self._form, self._arrays, np.bool_(clear))
        if self._collector is None:
            self._arrays = _restart(self._form, self._arrays)
            seed = acting.env_seed(jax.random.key(self._keys()[-1, 0]))
            self._collector = acting.Collector(self._envs, seed)
            self._call(self._collector, None)
            blank = self._form.turn.pack(
                jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._inputs)
            )
            _turn.lower(self._form, self._arrays, blank).compile()  # So that no step is slow.
        end = self.turn + length
        while self.turn < end and (until is None or self.finished < until):
            self._call(self._collector, self._collector.step(self._action, self._log_prob))

    def _call(self, collector: acting.Collector, rows: Transition | None) -> None:
        form = self._form
        if rows is None:
            self._waits += 1
            data = form.wait.pack((collector.shown, collector.first, self._keys()))
            self._arrays, action, log_prob = _wait(form, self._arrays, data, self._waits)
        else:
            self.turn, self._waits = self.turn + 1, 0
            data = form.turn.pack((rows, collector.shown, collector.first, self._keys()))
            self._arrays, action, log_prob = _turn(form, self._arrays, data)
            self.finished += int(np.count_nonzero(rows.terminated | rows.truncated))
        self._action, self._log_prob = np.asarray(action), np.asarray(log_prob)
        if isinstance(space := form.loop.env.spec.action, Box) and np.isnan(self._action).any():
            # The learner has diverged. An env that failed on NaN would stop the other seeds too.
            self._action = np.nan_to_num(self._action).clip(space.low, space.high)
            self._action = self._action.astype(space.dtype)

    def _keys(self) -> NDArray[np.uint32]:
        """This turn's keys, as words: one for each env's action, the updates', and the seed's."""
        block, place = divmod(self.turn, _BLOCK)
        if block != self._block:
            self._block = block
            self._block_keys = np.asarray(_keys_of_block(self._key, block, self._envs.num_envs + 2))
        return self._block_keys[place]


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    """The loop and the forms of its arguments, as one static argument.

    It compares by identity, as comparing its parts would take longer than a step. So that equal
    runs still share their compiled code, `_form` gives them the same one.
    """

    loop: Learner
    carry: Bundle
    turn: Message
    wait: Message


_form = functools.lru_cache(_Form)
_in_place = functools.partial(jax.jit, static_argnums=0, donate_argnums=1)


@_in_place
def _turn(form: _Form, arrays: _Arrays, data: _Arrays) -> tuple[_Arrays, jax.Array, jax.Array]:
    """Learns from a turn, and then chooses the next actions."""
    carry, (rows, shown, first, words) = form.carry.unpack(arrays), form.turn.unpack(data)
    keys, ongoing = jax.random.wrap_key_data(words, dtype=carry.key.dtype), carry.episodes
    total, length = ongoing.total_reward + rows.reward, ongoing.length + 1
    carry = carry.replace(episodes=ongoing.replace(total_reward=total, length=length))
    carry = learner.absorb(
        form.loop, carry, rows, functools.partial(updating.learn_if_due, form.loop, keys[-2])
    )

    ended = rows.terminated | rows.truncated
    total, length = jnp.where(ended, 0, total), jnp.where(ended, 0, length)
    carry = carry.replace(episodes=_Ongoing(ongoing.memory, total, length))
    return _choose(form, carry, keys[:-2], shown, first)


@_in_place
def _wait(
    form: _Form, arrays: _Arrays, data: _Arrays, waits: int
) -> tuple[_Arrays, jax.Array, jax.Array]:
    """Chooses the next actions, for the `waits`-th time in a row with no turn to learn from."""
    carry, (shown, first, words) = form.carry.unpack(arrays), form.wait.unpack(data)
    keys = jax.random.wrap_key_data(words[:-2], dtype=carry.key.dtype)
    return _choose(form, carry, jax.vmap(jax.random.fold_in, (0, None))(keys, waits), shown, first)


def _choose(
    form: _Form, carry: Carry, keys: jax.Array, shown: TimeStep, first: jax.Array
) -> tuple[_Arrays, jax.Array, jax.Array]:
    spec, policy = form.loop.env.spec, learner.behaviour(form.loop, carry)
    ongoing = carry.episodes
    memory, action, log_prob = acting.act(spec, policy, ongoing.memory, keys, shown, first)
    return form.carry.pack(carry.replace(episodes=ongoing.replace(memory=memory))), action, log_prob


@_in_place
def _clear(form: _Form, arrays: _Arrays, wanted: Any) -> _Arrays:
    return form.carry.pack(learner.clear(form.carry.unpack(arrays), wanted))


@_in_place
def _restart(form: _Form, arrays: _Arrays) -> _Arrays:
    """Gives up the episodes in progress."""
    loop, carry = form.loop, form.carry.unpack(arrays)
    interrupt = getattr(learner.buffer_of(loop, carry.state), "interrupt", lambda stored: stored)
    carry = carry.replace(episodes=_fresh(loop, carry.state), buffer=interrupt(carry.buffer))
    return form.carry.pack(carry)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _look(form: _Form, arrays: _Arrays, function: Callable[[Carry], PyTree]) -> PyTree:
    return function(form.carry.unpack(arrays))


def _blank_inputs(loop: Learner, state: Any) -> tuple[Transition, TimeStep, jax.Array]:
    """Arrays like those that the host sends with a turn."""
    spec, count = loop.env.spec, loop.num_envs
    flags = jnp.zeros(count, bool)
    shown = TimeStep(
        jax.tree.map(lambda space: jnp.zeros((count, *space.shape), space.dtype), spec.observation),
        jnp.zeros(count, jnp.float32),
        flags,
        flags,
        jnp.ones((count, spec.action.n), bool) if spec.masked else None,
    )
    policy, memory = loop.algorithm.policy(state, explore=True), _fresh(loop, state).memory
    keys = jax.random.split(jax.random.key(0), count)
    _, action, log_prob = acting.act(spec, policy, memory, keys, shown, flags)
    return link(shown, action, log_prob, shown), shown, flags


def _fresh(loop: Learner, state: Any) -> _Ongoing:
    count = loop.num_envs
    memory = acting.first_memory(loop.algorithm.policy(state, explore=True), count)
    return _Ongoing(memory, jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32))


@functools.partial(jax.jit, static_argnums=2)
def _keys_of_block(key: jax.Array, block: int, count: int) -> jax.Array:
    return jax.random.key_data(jax.random.split(jax.random.fold_in(key, block), (_BLOCK, count)))
