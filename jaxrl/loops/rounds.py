"""An online loop's turns in functional envs, arranged into scans.

A turn's draws depend on its number alone, and each kind of turn is traced once and is the whole
body of every loop that takes it. So a run gives the same bits wherever its blocks begin.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import control, draws, sharding
from jaxrl.loops import learner, rollouts, spreading, update_steps
from jaxrl.loops.joined import Joined
from jaxrl.loops.learner import Carry, Learner
from jaxrl.loops.tally import Tally
from jaxrl.loops.timetable import env_at
from jaxrl.types import Metrics

# A block is as many rounds as fit into this many turns.
_BLOCK = 64
# A longer round is worth a look of its own at the clock, which saves compiling its update twice.
_LONGEST_SHORT_ROUND = 16
# The most turns of such a round that are scanned at once, so that short calls have blocks too.
_LONGEST_STRETCH = 128

_Turn = Callable[[Carry], Carry]
# The turns that are left, and the carry.
_Progress = tuple[jax.Array, Carry]


def advance(
    loop: Learner, carry: Carry, length: jax.Array, until: jax.Array | None = None, members: int = 1
) -> Carry:
    """Takes `length` turns, and adds what happens to the tallies.

    It stops earlier once `until` episodes have ended. Under `vmap`, leave that out: members would
    stop at different turns, and JAX then selects between two copies of the buffer. `members`
    is the size of any such `vmap`, which only the form of an accelerator's program depends on.
    """
    collect, learn, either = _turns(loop, update_steps.learn, update_steps.learn_in_branch)
    # A branch costs a CPU nothing, and compiling costs it most. So there one scan takes all turns,
    # and the program has one copy of the step and one of the update.
    is_within = functools.partial(_is_within, until=until)
    after: Carry = jax.lax.platform_dependent(
        cpu=lambda: control.scan_while(is_within, either, length, carry, _BLOCK),
        default=lambda: _without_branches(loop, collect, learn, carry, length, until, members),
    )
    return after


def _without_branches(
    loop: Learner,
    collect: _Turn,
    learn: _Turn,
    carry: Carry,
    length: jax.Array,
    until: jax.Array | None,
    members: int = 1,
) -> Carry:
    """`advance` for an accelerator, which would wait for the host at each branch.

    It scans blocks wherever they fit, and takes the turns around them one by one. So it takes all
    turns, if there is an `until`.
    """
    _, period, is_certain = update_steps.update_schedule(loop, carry)
    is_short = period <= _LONGEST_SHORT_ROUND
    block = _BLOCK // period * period if is_short else _longest_block(period - 1)
    has_blocks = until is None and (is_certain or not is_short)

    def block_fits(left: jax.Array, carry: Carry) -> jax.Array:
        wait = update_steps.update_schedule(loop, carry).wait
        is_astray = wait != period if is_short else wait <= block
        return has_blocks & (left >= block) & ~control.most(is_astray)

    # Where a turn has one update, and so is mostly kernels for small arrays, those are joined.
    joins = period == 1 and loop.num_updates == 1 and not sharding.is_splitting()
    joined, apart = Joined(carry, members * joins), Joined(carry, 0)

    def scan_block(now: _Progress) -> _Progress:
        one = functools.partial(_round, loop, collect, learn) if is_short else collect
        times = block // period if is_short else block
        arrays = control.scan_times(joined.around(one), times, joined.pack(now[1]))
        return now[0] - block, joined.unpack(arrays)

    def one_by_one(turn: _Turn, least_left: jax.Array, now: _Progress) -> _Progress:
        form = joined if turn is learn else apart
        left, arrays = jax.lax.while_loop(
            lambda now: (
                (now[0] > jnp.maximum(least_left, 0)) & _is_within(form.unpack(now[1]), until)
            ),
            lambda now: (now[0] - 1, form.around(turn)(now[1])),
            (now[0], form.pack(now[1])),
        )
        return left, form.unpack(arrays)

    def stretch(now: _Progress) -> _Progress:
        """Takes the blocks that fit, and then the turns up to the end of a round."""
        if has_blocks:
            now = jax.lax.while_loop(lambda now: block_fits(*now), scan_block, now)
        left_after = now[0] - control.least(update_steps.update_schedule(loop, now[1]).wait)
        return one_by_one(learn, left_after, one_by_one(collect, left_after + 1, now))

    start = jnp.asarray(length, jnp.int32), carry
    return jax.lax.while_loop(lambda now: (now[0] > 0) & _is_within(now[1], until), stretch, start)[
        1
    ]


def steady_round(loop: Learner, carry: Carry) -> Carry:
    """One round as an accelerator takes it once learning has begun, for checks of its program."""
    collect, learn = _turns(loop, update_steps.learn)
    return _round(loop, collect, learn, carry)


def scan(loop: Learner, carry: Carry, length: int) -> tuple[Carry, Metrics]:
    """Takes `length` turns in loops of fixed lengths alone, and reports on each round.

    The carry may be in mid-round, and only its values tell. So in the first round, and after the
    last that is sure to be whole, each turn is taken only if it is wanted.
    """
    wait, period, _ = update_steps.update_schedule(loop, carry)
    collect, learn = _turns(loop, update_steps.learn_if_due)

    def whole_round(carry: Carry) -> Carry:
        return learn(control.scan_times(collect, period - 1, carry) if period > 1 else carry)

    def collect_some(times: jax.Array, carry: Carry) -> Carry:
        def turn(carry: Carry, i: jax.Array) -> tuple[Carry, None]:
            return control.when(i < times, collect, carry), None

        return jax.lax.scan(turn, carry, jnp.arange(period - 1))[0]

    def partial_round(times: jax.Array, carry: Carry) -> Carry:
        return learn(collect_some(times - 1, carry))

    if period == 1:
        return _reported(whole_round, carry, length)
    rounds, beyond = divmod(length, period)
    first = jnp.minimum((wait - 1) % period + 1, length)
    parts: list[tuple[Callable[[Carry], Carry], int]]
    parts = [(functools.partial(partial_round, first), 1), (whole_round, rounds - 1)]
    left = length - first - max(rounds - 1, 0) * period
    if rounds and beyond:
        last = jnp.minimum(left, period)
        parts, left = [*parts, (functools.partial(partial_round, last), 1)], left - last

    reports = []
    for take_round, times in parts:
        if times > 0:
            carry, report = _reported(take_round, carry, times)
            reports.append(report)
    metrics = jax.tree.map(lambda *rows: jnp.concatenate(rows), *reports)
    return collect_some(left, carry), metrics


def report(updates: Tally, episodes: Tally, made: jax.Array) -> Metrics:
    """The means in two tallies, and the numbers of episodes and of updates."""
    summary = updates.summary() | episodes.summary()
    means = {name: statistics["mean"] for name, statistics in summary.items()}
    return means | {"episodes": summary["episode_return"]["count"], "updates": made}


class _Both(struct.PyTreeNode):
    """A call's tally and a round's, which count the same things."""

    call: Tally
    round: Tally

    def add(self, metrics: Metrics) -> "_Both":
        return _Both(self.call.add(metrics), self.round.add(metrics))


def _reported(
    take_round: Callable[[Carry], Carry], carry: Carry, times: int
) -> tuple[Carry, Metrics]:
    def one(before: Carry, _: None) -> tuple[Carry, Metrics]:
        both = (_Both(x, x.cleared(True)) for x in (before.update_tally, before.episode_tally))
        after: Any = take_round(before.replace(update_tally=next(both), episode_tally=next(both)))
        updates, episodes = after.update_tally, after.episode_tally
        metrics = report(updates.round, episodes.round, after.updates - before.updates)
        return after.replace(update_tally=updates.call, episode_tally=episodes.call), metrics

    return jax.lax.scan(one, carry, length=times)


def _is_within(carry: Carry, until: jax.Array | None) -> Any:
    return True if until is None else carry.finished < until


def _longest_block(turns: int) -> int:
    """The length that divides so many turns most evenly into few blocks."""
    return turns // -(-turns // _LONGEST_STRETCH)


def _round(loop: Learner, collect: _Turn, learn: _Turn, carry: Carry) -> Carry:
    """A whole round. Each kind of turn has a loop of its own, as it has outside the blocks."""
    wait, period, _ = update_steps.update_schedule(loop, carry)
    if period == 1:
        return learn(carry)
    collects = control.least(wait) - 1
    carry = control.known_loop(lambda _, now: collect(now), period - 1, collects, carry)
    once = control.least(update_steps.update_schedule(loop, carry).wait)
    return control.known_loop(lambda _, now: learn(now), 1, once, carry)


def _turns(loop: Learner, *learns: Callable[..., Carry]) -> tuple[_Turn, ...]:
    """A turn that only collects, and for each of `learns` one that makes its updates so."""

    @jax.jit
    def step(carry: Carry, keys: jax.Array) -> tuple[Any, Any, Any]:
        policy_keys, step_keys, reset_keys = keys
        policy = learner.behaviour(loop, carry)
        env = env_at(loop._timetable, loop.env, carry.clock)
        each = jax.vmap(functools.partial(rollouts.step, env, policy))
        episodes, rows = each(carry.episodes, policy_keys, step_keys)
        fresh = jax.vmap(functools.partial(rollouts.start, env, policy))(reset_keys)
        return episodes, rows, jax.vmap(rollouts.autoreset)(episodes, fresh)

    def turn(learn: Callable[..., Carry] | None, carry: Carry) -> Carry:
        keys = draws.keys(carry.key, carry.clock, 3 * loop.num_envs + 1)
        episodes, rows, following = step(carry, keys[1:].reshape(3, -1))
        own = learn and functools.partial(learn, loop, keys[0])
        carry = learner.absorb(loop, carry.replace(episodes=episodes), rows, own, rows.extras)
        return spreading.spread(carry.replace(episodes=following))

    return tuple(jax.jit(functools.partial(turn, own)) for own in (None, *learns))
