"""An online loop's turns in functional envs, arranged into scans.

A turn's draws depend on its number alone, and each kind of turn is traced once and is the whole
body of every loop that takes it. So it gives the same bits inside a scanned block and outside.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import control
from jaxrl._helpers.trees import take
from jaxrl.loops import learner, rollouts, updating
from jaxrl.loops.learner import Carry, Learner
from jaxrl.loops.tally import Tally
from jaxrl.types import Metrics

# A block is as many rounds as fit into this many turns.
_BLOCK = 64
# A longer round is worth a look of its own at the clock, which saves compiling its update twice.
_LONGEST_SHORT_ROUND = 16
# The most turns of such a round that are scanned at once, as their keys are held in memory.
_LONGEST_STRETCH = 128

# Each env's keys for acting, stepping and resetting; and the key of the turn's updates.
_Keys = tuple[jax.Array, jax.Array]
_Turn = Callable[[Carry, _Keys], Carry]
# How many of some turns' keys have been used, and the carry.
_Place = tuple[jax.Array, Carry]
_Next = Callable[[_Place], _Place]


def advance(
    loop: Learner, carry: Carry, length: jax.Array, until: jax.Array | None = None
) -> Carry:
    """Takes `length` turns, and adds what happens to the tallies.

    It scans blocks wherever they fit, and takes the turns around them one by one. So it takes
    all turns, if it is to stop once `until` episodes have ended. Under `vmap`, leave that out:
    members would stop at different turns, and JAX then selects between two copies of the buffer.
    """
    _, period, is_certain = updating.rhythm(loop, carry)
    turns = _turns(loop, updating.learn)
    is_short = period <= _LONGEST_SHORT_ROUND
    if is_short:
        block = span = _BLOCK // period * period
    else:
        block = (period - 1) // -(-(period - 1) // _LONGEST_STRETCH)
        span = block + 1
    has_blocks = until is None and (is_certain or not is_short)

    def wait(carry: Carry) -> jax.Array:
        return control.least(updating.rhythm(loop, carry).wait)

    def block_fits(carry: Carry, left: jax.Array) -> Any:
        if not has_blocks:
            return jnp.bool_(False)
        if not is_short:
            return (left >= block) & (wait(carry) > block)
        is_astray = updating.rhythm(loop, carry).wait != period
        return (left >= block) & ~control.most(is_astray)

    def within_budget(carry: Carry) -> Any:
        return True if until is None else carry.finished < until

    def one_by_one(turn: _Next, end: jax.Array, now: _Place) -> _Place:
        return jax.lax.while_loop(lambda now: (now[0] < end) & within_budget(now[1]), turn, now)

    def stretch(progress: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        """Takes a block if one fits, and then turns until one does or the keys run out."""
        left, carry = progress
        collect, learn = _with_keys(loop, turns, carry, span)
        end, now = jnp.minimum(left, span), (jnp.int32(0), carry)

        def scan_block(_: Any, now: _Place) -> _Place:
            one = functools.partial(_round, loop, collect, learn) if is_short else collect
            length = block // period if is_short else block
            return jax.lax.scan(lambda now, _: (one(now), None), now, length=length)[0]

        def goes_on(now: _Place) -> jax.Array:
            taken, carry = now
            return (taken < end) & within_budget(carry) & ~block_fits(carry, left - taken)

        def part_of_round(now: _Place) -> _Place:
            last = now[0] + jnp.minimum(wait(now[1]), span + 1)
            now = one_by_one(collect, jnp.minimum(last - 1, end), now)
            return one_by_one(learn, jnp.minimum(last, end), now)

        if has_blocks:
            now = jax.lax.fori_loop(0, block_fits(carry, left).astype(jnp.int32), scan_block, now)
        taken, carry = jax.lax.while_loop(goes_on, part_of_round, now)
        return left - taken, carry

    start = jnp.asarray(length, jnp.int32), carry
    return jax.lax.while_loop(lambda now: (now[0] > 0) & within_budget(now[1]), stretch, start)[1]


def steady_round(loop: Learner, carry: Carry) -> Carry:
    """One round as `advance` takes it once learning has begun, for checks of its program."""
    period = updating.rhythm(loop, carry).period
    collect, learn = _with_keys(loop, _turns(loop, updating.learn), carry, period)
    return _round(loop, collect, learn, (jnp.int32(0), carry))[1]


def scan(loop: Learner, carry: Carry, length: int) -> tuple[Carry, Metrics]:
    """Takes `length` turns in loops of fixed lengths alone, and reports on each round.

    The carry may be in mid-round, and only its values tell. So in the first round, and after the
    last that is sure to be whole, each turn is taken only if it is wanted.
    """
    wait, period, _ = updating.rhythm(loop, carry)
    collect, learn = _turns(loop, updating.learn_if_due)

    def whole_round(carry: Carry) -> Carry:
        keys = _keys(loop, carry, period)
        carry = _scan(collect, carry, take(keys, slice(-1))) if period > 1 else carry
        return learn(carry, take(keys, -1))

    def collect_some(times: jax.Array, carry: Carry) -> Carry:
        def turn(carry: Carry, own: tuple[jax.Array, _Keys]) -> Carry:
            return control.when(own[0] < times, lambda now: collect(now, own[1]), carry)

        return _scan(turn, carry, (jnp.arange(period - 1), _keys(loop, carry, period - 1)))

    def partial_round(times: jax.Array, carry: Carry) -> Carry:
        carry = collect_some(times - 1, carry)
        return learn(carry, take(_keys(loop, carry, 1), 0))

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


def _round(loop: Learner, collect: _Next, learn: _Next, now: _Place) -> _Place:
    """A whole round. Each kind of turn has a loop of its own, as it has outside the blocks."""
    wait, period, _ = updating.rhythm(loop, now[1])
    if period == 1:
        return learn(now)
    now = control.known_loop(lambda _, now: collect(now), period - 1, control.least(wait) - 1, now)
    once = control.least(updating.rhythm(loop, now[1]).wait)
    return control.known_loop(lambda _, now: learn(now), 1, once, now)


def _with_keys(loop: Learner, turns: tuple[_Turn, _Turn], carry: Carry, count: int) -> list[_Next]:
    """Has each kind of turn look its keys up among those of the next `count` turns."""
    keys = _keys(loop, carry, count)

    def take_next(turn: _Turn, now: _Place) -> _Place:
        return now[0] + 1, turn(now[1], take(keys, now[0]))

    return [functools.partial(take_next, turn) for turn in turns]


def _scan(turn: Callable[[Carry, Any], Carry], carry: Carry, each: Any) -> Carry:
    return jax.lax.scan(lambda carry, own: (turn(carry, own), None), carry, each)[0]


def _keys(loop: Learner, carry: Carry, count: int) -> _Keys:
    """Those of the next turns. They are derived together, as each hash is a loop on a CPU."""

    def of_turn(turn: jax.Array) -> _Keys:
        env_key, learn_key = jax.random.split(jax.random.fold_in(carry.key, turn))
        return jax.random.split(env_key, (3, loop.num_envs)), learn_key

    return jax.vmap(of_turn)(carry.clock + jnp.arange(count))


def _turns(loop: Learner, learn: Callable[..., Carry]) -> tuple[_Turn, _Turn]:
    """A turn that only collects, and one that also updates."""

    @jax.jit
    def step(carry: Carry, keys: jax.Array) -> tuple[Any, Any, Any]:
        policy_keys, step_keys, reset_keys = keys
        policy = learner.behaviour(loop, carry)
        each = jax.vmap(functools.partial(rollouts.step, loop.env, policy))
        episodes, rows = each(carry.episodes, policy_keys, step_keys)
        fresh = jax.vmap(functools.partial(rollouts.start, loop.env, policy))(reset_keys)
        return episodes, rows, jax.vmap(rollouts.autoreset)(episodes, fresh)

    def turn(updates: bool, carry: Carry, keys: _Keys) -> Carry:
        # `clone` tells the key-reuse checker what it cannot see: each turn has other keys.
        episodes, rows, following = step(carry, jax.random.clone(keys[0]))
        own = functools.partial(learn, loop, keys[1]) if updates else None
        carry = learner.absorb(loop, carry.replace(episodes=episodes), rows, own, rows.extras)
        return carry.replace(episodes=following)

    return jax.jit(functools.partial(turn, False)), jax.jit(functools.partial(turn, True))
