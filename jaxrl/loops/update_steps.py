"""When an online loop's updates are due, and making them.

A round is some turns that only collect, and one more that also updates.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._helpers import control, draws, sharding
from jaxrl._helpers.schedules import count
from jaxrl.data.buffers.readiness import when_ready
from jaxrl.data.buffers.recent import RecentState
from jaxrl.loops import prior
from jaxrl.loops.learner import Carry, Learner, buffer_of, traced_once, turns


class UpdateSchedule(NamedTuple):
    """Where a carry is in its rounds.

    Attributes:
        wait: The turns up to and including the next one that updates.
        period: The turns in each round after that.
        is_certain: Whether the buffer has promised to be ready then. If not, it must be asked.
    """

    wait: jax.Array
    period: int
    is_certain: bool


def update_schedule(loop: Learner, carry: Carry) -> UpdateSchedule:
    """Works that out from the loop's schedule, and from what the buffer says."""
    promise = when_ready(buffer_of(loop, carry.state), carry.buffer, loop.num_envs)
    if promise and promise[1] > 1 and loop.update_every > 1:
        promise = None  # The two periods need never meet.
    first, period = promise or (1, 1)
    if period == 1:
        period, earliest = loop.update_every, first
        first = period - carry.clock % period
    else:
        earliest = 1
    earliest = jnp.maximum(earliest, turns(loop, loop.warmup) - carry.clock)
    wait = jnp.maximum(first, earliest + (first - earliest) % period)
    return UpdateSchedule(wait.astype(jnp.int32), period, promise is not None)


def learn(loop: Learner, key: jax.Array, carry: Carry) -> Carry:
    """Makes the updates of a turn that `update_schedule` chose: under `vmap`, for some member."""
    due = _is_due(loop, carry)
    times = jnp.where(control.most(due), loop.num_updates, 0)
    _, period, is_certain = update_schedule(loop, carry)
    if not is_certain:
        update = _update(loop, key, due, control.branch)
        return _counted(loop, jax.lax.fori_loop(0, times, update, carry), due)

    def apart(due: jax.Array, change: Callable[[Any], Any], tree: Any) -> Any:
        """Ends the batch's reading before any priority is written, or a CPU would copy them all."""
        once = jax.jit(lambda _, tree: control.select(due, change, tree))
        return control.known_loop(once, 1, jnp.minimum(times, 1), tree, is_fenced=False)

    update = jax.jit(_update(loop, key, control.agrees(due), apart))
    # A round of one turn has the same neighbours in every loop, and so needs no barriers.
    carry = control.known_loop(update, loop.num_updates, times, carry, period > 1)
    return _counted(loop, carry, due)


def learn_in_branch(loop: Learner, key: jax.Array, carry: Carry) -> Carry:
    """Makes any turn's updates, if it has some. Any other turn skips the draws of batches too."""
    due = _is_due(loop, carry)
    after: Carry = jax.lax.cond(
        control.most(due), lambda: _guarded(loop, key, due, control.branch, carry), lambda: carry
    )
    return after


def learn_if_due(loop: Learner, key: jax.Array, carry: Carry) -> Carry:
    """Makes any turn's updates, if it has some, in a way that has reverse-mode gradients."""
    guard = control.when if update_schedule(loop, carry).is_certain else control.branch
    return _guarded(loop, key, _is_due(loop, carry), guard, carry)


def _guarded(loop: Learner, key: jax.Array, due: jax.Array, guard: Any, carry: Carry) -> Carry:
    carry = control.fixed_loop(_update(loop, key, due, guard), loop.num_updates, carry)
    return _counted(loop, carry, due)


def _is_due(loop: Learner, carry: Carry) -> jax.Array:
    on_time = (carry.clock >= turns(loop, loop.warmup)) & (carry.clock % loop.update_every == 0)
    return on_time & buffer_of(loop, carry.state).ready(carry.buffer)


def _counted(loop: Learner, carry: Carry, due: jax.Array) -> Carry:
    return carry.replace(updates=count(carry.updates, due * loop.num_updates))


def _update(
    loop: Learner, key: jax.Array, due: jax.Array, guard: Any
) -> Callable[[Any, Carry], Carry]:
    """Makes a turn's i-th update. The buffer stays outside the guard, which would copy it."""
    update = functools.partial(traced_once, loop.algorithm.update)

    def attempt(i: Any, carry: Carry) -> Carry:
        buffer = buffer_of(loop, carry.state)
        own_key = jax.random.clone(key) if loop.num_updates == 1 else draws.fold_in(key, i)
        indices = buffer.draw(carry.buffer, own_key)

        def drawn() -> tuple[Any, Any]:
            rows = buffer.gather(carry.buffer, indices)
            rows = rows if isinstance(carry.buffer, RecentState) else sharding.whole(rows)
            if carry.prior is None:
                return rows, None
            return prior.mixed(
                loop, carry, rows, draws.fold_in(jax.random.clone(key), loop.num_updates + i)
            )

        def change(learned: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            rows, is_prior = drawn()
            state, metrics = update(learned[0], sharding.split(control.gated(due, rows)))
            priority = jax.tree.map(jnp.float32, metrics.get("priority"))
            if priority is not None and is_prior is not None:  # Those slots' rows were not seen.
                priority = jnp.where(is_prior, jnp.nan, priority)
            return state, learned[1].add(metrics), priority

        reported = jax.eval_shape(lambda: change((carry.state, carry.update_tally, None))[2])
        unreported = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, jnp.float32), reported)
        state, tally, priority = guard(due, change, (carry.state, carry.update_tally, unreported))
        stored = carry.buffer
        if priority is not None:
            stored = buffer.prioritize(stored, indices, sharding.whole(priority))
        return carry.replace(state=state, buffer=stored, update_tally=tally)

    return attempt
