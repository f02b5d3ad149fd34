"""What the driver reads from the members' carries. It is worked out on the host, uncompiled."""

from typing import Any, NamedTuple

import numpy as np

from jaxrl.algorithms.parts.states import State
from jaxrl.experiment.history.soundness import are_finite, vital_arrays
from jaxrl.loops import learner, offline
from jaxrl.loops.tally import Tally


class Readings(NamedTuple):
    """The arrays of a carry that its figures come from, along a leading member axis.

    Attributes:
        weights: Those that must stay finite.
        fault: Any reward that was not finite, or else 0.
        counts: The updates, and in an env the episodes, so far.
        decay: If the rate decays, the updates that count for that, their limit, and its last share.
    """

    weights: list[Any]
    fault: Any
    counts: dict[str, Any]
    updates: Tally
    episodes: Tally | None
    decay: tuple[Any, Any, Any] | None

    @classmethod
    def of(cls, carry: learner.Carry | offline.Carry) -> "Readings":
        """Picks them out, and computes nothing."""
        state, config = carry.state, carry.state.config
        if isinstance(carry, offline.Carry):
            fault, counts, episodes = None, {"updates": carry.clock}, None
        else:
            fault, episodes = carry.fault, carry.episode_tally
            counts = {"updates": carry.updates, "episodes": carry.finished}
        decay = None
        if isinstance(state, State):
            length = (
                config.actor_decay_updates if config.decay_updates is None else config.decay_updates
            )
            decay = None if length is None else (state.updates, length, config.decay_to)
        return cls(vital_arrays(state), fault, counts, carry.update_tally, episodes, decay)

    def figures(self) -> dict[str, Any]:
        """The counts and tallies, whether all is finite, and whether the rate is 0 for good."""
        count = len(self.counts["updates"])
        fault = np.zeros(count, np.float32) if self.fault is None else self.fault
        finite = np.isfinite(fault) & are_finite(self.weights, count)
        is_frozen = np.zeros(count, bool)
        if self.decay:
            made, length, last_share = self.decay
            is_frozen = (made > length) & (last_share == 0)
        return {
            "finite": finite,
            "fault": fault,
            "is_frozen": is_frozen,
            "counts": self.counts,
            "metrics": self.updates.summary(),
            "episodes": self.episodes.summary() if self.episodes else {},
        }
