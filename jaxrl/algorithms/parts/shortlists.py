"""What an algorithm asks `train` to choose for it, from the data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shortlist:
    """Settings that suit some data, and values to choose among. What the caller gave stays.

    `train` tries each combination of the values on some of the episodes, and scores it on the
    others. The run then learns from all episodes, with the best.

    Attributes:
        steps: The updates to make, where the caller gives no budget.
        settings: Those that follow from the data and the budget.
        choices: Lists of values for some of the config's numbers, the most cautious first.
        by: A metric of `update`, of which the least wins. Without one, the policy that most surely
            gains over the logging policy wins, or the most cautious if none surely does.
        in_trials: Settings that make a trial quicker.
        trial_steps: The updates of a trial.
    """

    steps: int
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    choices: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    by: str | None = None
    in_trials: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trial_steps: int = 1000
