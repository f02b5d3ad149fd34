"""The arguments of `train`, and the checks of them that need no env and no data."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl._helpers.checks import INT32_MAX, check_choice, check_number, check_scalars, check_size
from jaxrl._helpers.limits import LIMITS
from jaxrl.data import Episodes
from jaxrl.envs.infos import checked_keys
from jaxrl.experiment.engine import inheritance, schedules
from jaxrl.experiment.engine.scorer import Evaluator, check_target_returns
from jaxrl.experiment.history import sweeps
from jaxrl.experiment.run import Run
from jaxrl.loggers import Logger
from jaxrl.loops import opponents
from jaxrl.loops.learner import check_functions, check_info_keys
from jaxrl.loops.offline import Data
from jaxrl.loops.opponents import Opponent

BUDGETS = ("steps", "episodes", "epochs")
SCHEDULE = ("num_envs", "warmup", "update_every", "num_updates")
_MOST_KEPT = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """One call of `jaxrl.train`, which documents them.

    Attributes:
        is_stage: Whether it is a stage of a search, and so does not announce itself.
    """

    algorithm: Any
    env: Any
    data: Data | None
    opponent: Opponent | None
    config: Any
    tuned: bool
    adapt: bool
    steps: int | None
    episodes: int | None
    epochs: int | None
    seed: int
    seeds: int
    sweep: Any
    schedules: Any
    state: Any
    prefill: Episodes | None
    prior: Episodes | None
    prior_share: float | None
    out: str | os.PathLike[str] | None
    allow_edits: bool
    num_envs: int | None
    warmup: int | None
    update_every: int | None
    num_updates: int | None
    stream: bool | None
    held_out: Episodes | float | None
    eval_every: int | None
    eval_episodes: int
    eval_env: Any
    eval_opponent: Opponent | None
    eval_max_steps: int
    info_keys: Sequence[str]
    target_returns: Sequence[float]
    evaluators: Mapping[str, Evaluator] | None
    callbacks: Sequence[Callable[[Run], Any]]
    loggers: Sequence[Logger]
    checkpoint_every: int | None
    keep_best: str | None
    keep_at: Sequence[int]
    patience: int | None
    devices: Sequence[Any] | None
    split_batch: bool | None
    workers: int | None
    quick_start: bool
    progress: bool
    is_stage: bool = False

    @property
    def share_of_prior(self) -> float:
        return 0.5 if self.prior_share is None else float(self.prior_share)

    @property
    def opponents(self) -> dict[str, Opponent]:
        """Those that were given, by their arguments' names."""
        given = {"opponent": self.opponent, "eval_opponent": self.eval_opponent}
        return {name: own for name, own in given.items() if own is not None}

    @property
    def members(self) -> sweeps.Members:
        return sweeps.Members(list(range(self.seed, self.seed + self.seeds)), self.sweep or {})

    def replace(self, **changes: Any) -> "Arguments":
        return dataclasses.replace(self, **changes)


def checked(call: Arguments) -> Arguments:
    """Returns the arguments, with their numbers as Python's."""
    if call.env is None and call.data is None:
        raise TypeError("env is needed, or data")
    check_functions(call.algorithm, "online" if call.data is None else "offline")
    for name in ("Config", "init"):
        if not callable(getattr(call.algorithm, name, None)):
            raise TypeError(f"algorithm has no {name!r}, got {call.algorithm!r}")
    counts = _checked_counts(call)
    _check_hooks(call.evaluators or {}, call.callbacks, call.loggers)
    _check_out(call.out, call.checkpoint_every)
    check_choice("split_batch", call.split_batch, (None, True, False))
    check_choice("allow_edits", call.allow_edits, (True, False))
    check_choice("tuned", call.tuned, (True, False))
    check_choice("adapt", call.adapt, (True, False))
    check_choice("quick_start", call.quick_start, (True, False))
    if not isinstance(call.keep_best, str | None):
        raise TypeError(f"keep_best must be a key of the history, got {call.keep_best!r}")
    if call.patience is not None and call.keep_best is None:
        raise ValueError("patience needs keep_best, the key of the history that must improve")
    if call.state is not None:
        inheritance.check(call.state, call.algorithm)
    target_returns = check_target_returns(call.algorithm.policy, call.target_returns)

    for name in ("stream", "epochs", "held_out") if call.data is None else ():
        if getattr(call, name) is not None:
            raise ValueError(f"{name} needs data")
    for name in (
        (*SCHEDULE, "episodes", "eval_env", "prefill", "prior") if call.data is not None else ()
    ):
        if getattr(call, name) is not None:
            raise ValueError(
                f"{name} is for training in an env; with data, `steps` counts updates, and `env` "
                "is the one to evaluate in"
            )
    for name, opponent in call.opponents.items():
        opponents.check(name, opponent)
        if call.env is None:
            raise ValueError(f"{name} needs env, the game to play")
    if call.prior_share is not None:
        check_scalars("prior_share", call.prior_share)
        check_number("prior_share", call.prior_share, 0, 1)
        if call.prior is None:
            raise ValueError("prior_share needs prior, the episodes to draw that share from")
    check_info_keys(checked_keys(call.info_keys))
    call = call.replace(
        sweep=sweeps.checked(call.sweep, counts["seeds"]),
        schedules=schedules.checked(call.schedules),
    )
    lists = {"info_keys": checked_keys(call.info_keys), "keep_at": _checked_steps(call.keep_at)}
    return call.replace(**counts, **lists, target_returns=target_returns)


def _checked_steps(keep_at: Any) -> tuple[int, ...]:
    if isinstance(keep_at, str) or not isinstance(keep_at, Sequence | np.ndarray):
        raise TypeError(f"keep_at must be a list or a range of steps, got {keep_at!r}")
    check_size("the length of keep_at", len(keep_at), low=0, high=_MOST_KEPT)
    for step in keep_at:
        check_size("each of keep_at", step, low=0, high=sys.maxsize)
    return tuple(map(int, keep_at))


def _checked_counts(call: Arguments) -> dict[str, int]:
    counts: dict[str, int] = {}
    optional = (*SCHEDULE, *BUDGETS, "eval_every", "checkpoint_every", "patience", "workers")
    given = [name for name in optional if getattr(call, name) is not None]
    for name in (*given, "seeds", "seed", "eval_episodes", "eval_max_steps"):
        low = 0 if name in ("warmup", "seed", "eval_episodes", "workers") else 1
        high = sys.maxsize if name in ("steps", "checkpoint_every") else LIMITS.get(name, INT32_MAX)
        check_size(
            name, getattr(call, name), low, high - (counts["seeds"] - 1 if name == "seed" else 0)
        )
        counts[name] = int(getattr(call, name))
    if len(budgets := [name for name in BUDGETS if name in given]) > 1:
        raise ValueError(f"give {budgets[0]} or {budgets[1]}, not both")
    return counts


def _check_out(out: Any, checkpoint_every: int | None) -> None:
    if out is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs out, the folder to save in")
    if not isinstance(out, str | os.PathLike | None):
        raise TypeError(f"out must be a path, got {out!r}")


def _check_hooks(evaluators: Any, callbacks: Any, loggers: Any) -> None:
    if not isinstance(evaluators, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in evaluators.items()
    ):
        raise TypeError(f"evaluators must map names to functions, got {evaluators!r}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, got {callbacks!r}")
    if not isinstance(loggers, Sequence) or isinstance(loggers, str):
        raise TypeError(f"loggers must be a list, got {loggers!r}")
