"""Choosing among an algorithm's shortlist of settings, on episodes that the trials never see."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.trees import take
from jaxrl.algorithms.parts import Shortlist
from jaxrl.data import Episodes
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.held_out import HeldOut
from jaxrl.experiment.history import soundness
from jaxrl.experiment.history.sweeps import Members, settings_text
from jaxrl.loops.offline import Offline, advance, epoch_of
from jaxrl.ope import gains
from jaxrl.ope.findings import number_text

_SCORED_SHARE = 0.5
# With fewer episodes, chance would choose. Of more rows, a sample tells as much.
_FEWEST_EPISODES, _MOST_ROWS = 100, 300_000
# The updates between looks at Ctrl-C.
_CALL = 250


def shortlist_for(call: Arguments, config: Any, data: Any) -> Shortlist | None:
    """The algorithm's, for this data and budget, if it has one."""
    if not hasattr(call.algorithm, "shortlist") or not isinstance(data, Episodes):
        return None
    epoch = epoch_of(call.algorithm.sampler(config, data)) or 1  # The sampler checks the data.
    found: Shortlist = call.algorithm.shortlist(
        config, data, call.steps or (call.epochs and call.epochs * epoch)
    )
    return found


def best(
    algorithm: Any, config: Any, shortlist: Shortlist, data: Episodes
) -> tuple[dict[str, float], list[str]]:
    """The best of the choices and a sentence on that, if the data can tell them apart.

    No seed of the run has a part in it.
    """
    has_enough = shortlist.choices and len(data) >= _FEWEST_EPISODES
    if not (has_enough and (shortlist.by or gains.can_tell(data))):
        return {}, []
    point, note = _best(algorithm, config, shortlist, data)
    return point, [note]


def _best(
    algorithm: Any, config: Any, shortlist: Shortlist, data: Episodes
) -> tuple[dict[str, float], str]:
    if data.steps > _MOST_ROWS:
        data = data.split(max(_MOST_ROWS / data.steps, (_FEWEST_EPISODES - 1) / len(data)))[0]
    is_scored = np.random.default_rng(0).permutation(len(data)) < _SCORED_SHARE * len(data)
    members = Members([0], {name: list(values) for name, values in shortlist.choices.items()})
    config = members.config_of(
        dataclasses.replace(config, **shortlist.in_trials), members.points[0]
    )
    states = _trained(algorithm, config, members, data.select(~is_scored), shortlist.trial_steps)
    is_sound = soundness.are_finite(soundness.vital_arrays(states), len(members))
    each = [take(states, i) for i in range(len(members))]

    among = f"of {len(members)} tried on {is_scored.sum():,} held-out episodes"
    if shortlist.by:
        scorer = HeldOut(algorithm, config, data.select(is_scored), None, None, None)
        losses = [scorer.losses(state)[f"held_out_{shortlist.by}"] for state in each]
        point = members.points[_least(losses, is_sound)]
        return point, f"Chosen, with the least {shortlist.by} {among}: {settings_text(point)}."
    timing = float(getattr(config, "discount", 1)), getattr(config, "time_gaps", False)
    found = gains.over_logged(list(map(algorithm.policy, each)), data, is_scored, *timing)
    surest = _least([-gain.low for gain in found], is_sound)
    if not found[surest].low > 0:
        return members.points[0], (
            f"None {among} surely gains over the logs, so the most cautious is chosen: "
            f"{settings_text(members.points[0])}."
        )
    return members.points[surest], (
        f"Chosen, with the surest gain {among}: {settings_text(members.points[surest])}. It gained "
        f"about {number_text(found[surest].value, 3)} an episode over the logs."
    )


def _least(scores: Sequence[float], is_sound: Any) -> int:
    return int(np.argmin(np.where(is_sound & np.isfinite(scores), scores, math.inf)))


def _trained(algorithm: Any, config: Any, members: Members, data: Episodes, steps: int) -> Any:
    loop, keys = Offline(algorithm, data, config, stream=False), jax.random.split(jax.random.key(0))
    states = jax.vmap(functools.partial(algorithm.init, keys[0], data.spec))(
        members.configs(config)
    )
    carry = jax.vmap(functools.partial(loop.init, keys[1]))(states)
    for done in range(0, steps, _CALL):
        carry = jax.block_until_ready(
            _advance(loop._feed, carry, np.int32(min(_CALL, steps - done)))
        )
    return carry.state


@jax.jit
def _advance(feed: Any, carry: Any, length: jax.Array) -> Any:
    return jax.vmap(lambda own: advance(feed, own, length, jnp.bool_(True)))(carry)


def without(shortlist: Shortlist, names: Mapping[str, Any] | set[str]) -> Shortlist:
    """The shortlist, less some settings that are the caller's."""
    kept = {
        field: {name: x for name, x in getattr(shortlist, field).items() if name not in names}
        for field in ("settings", "choices")
    }
    return dataclasses.replace(shortlist, **kept)  # type: ignore[arg-type]
