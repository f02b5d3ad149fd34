"""The masks and the propensities that a Minari dataset keeps in its episodes' `infos`."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data import columns
from jaxrl.spaces import Space

_LOG_PROBS = ("log_prob", "log_probs", "action_log_prob", "action_log_probs")
_PROBABILITIES = ("propensity", "action_probability", "action_prob")


class Reports:
    """Gathers them episode by episode.

    Attributes:
        unread: The other entries, and any that some episode lacks.
        warnings: Why an entry that every episode has was left out.
    """

    def __init__(self, space: Space) -> None:
        self._space, self._episodes = space, 0
        self._found: dict[str, list[Any]] = collections.defaultdict(list)
        self.unread: set[str] = set()
        self.warnings: list[str] = []

    def add(self, infos: Mapping[str, Any], steps: int) -> None:
        """Takes an episode's. They have a row for each step, and as a rule the reset's before."""
        self._episodes += 1
        width = self._space._mask_size or None
        for key, value in infos.items():
            self.unread.add(f"infos[{key!r}]")
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
                continue
            if key in (*_LOG_PROBS, *_PROBABILITIES) and value.size in (steps, steps + 1):
                self._found[key].append(value.ravel()[-steps:])
            elif key in ("action_mask", "mask", "next_mask") and value.shape == (steps + 1, width):
                self._found[key].append(value.astype(bool))

    def fields(self, action: Any) -> dict[str, Any]:
        """Fields of a Transition, given the actions of all the episodes."""
        found = {key: parts for key, parts in self._found.items() if len(parts) == self._episodes}
        return self._masks(found, action) | self._log_probs(found)

    def _masks(self, found: dict[str, list[Any]], action: Any) -> dict[str, Any]:
        if found.keys() >= {"mask", "next_mask"}:  # As `Episodes.save` writes them.
            keys = ["mask", "next_mask"]
            mask, following = (np.concatenate([x[1:] for x in found[key]]) for key in keys)
        elif "action_mask" in found:  # As an env gives them, each with its observation.
            keys = ["action_mask"]
            mask = np.concatenate([x[:-1] for x in found["action_mask"]])
            following = np.concatenate([x[1:] for x in found["action_mask"]])
        else:
            return {}
        if (row := columns.first(self._space._taken(action) & ~mask)) is not None:
            self.warnings.append(
                f"infos[{keys[0]!r}] forbids the action that was taken at row {row}, so the masks "
                "are left out"
            )
            return {}
        self.unread -= {f"infos[{key!r}]" for key in keys}
        return {"mask": mask, "next_mask": self._space._allowed(following)}

    def _log_probs(self, found: dict[str, list[Any]]) -> dict[str, Any]:
        for key in filter(found.__contains__, (*_LOG_PROBS, *_PROBABILITIES)):
            values = np.concatenate(found[key]).astype(np.float64)
            wrong = np.isinf(values) | ((values <= 0) & (key in _PROBABILITIES))
            if (row := columns.first(wrong)) is not None:
                self.warnings.append(
                    f"infos[{key!r}] is {values[row]} at row {row}, which the propensity of an "
                    "action that was taken cannot be, so it is left out"
                )
                continue
            self.unread.discard(f"infos[{key!r}]")
            return {"log_prob": np.log(values) if key in _PROBABILITIES else values}
        return {}
