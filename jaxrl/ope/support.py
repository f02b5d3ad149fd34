"""Whether the logs can support an answer: effective sizes, margins, and warnings in plain words."""

import math
from typing import NamedTuple

import numpy as np

from jaxrl.ope.log import DensityLog, Floats, Log

# A weight is kept below this, so that sums and squares stay finite.
MAX_WEIGHT = 1e100
# With fewer rows or episodes than this, a bootstrap's interval is unreliable.
_FEW, _FEW_REWARDS = 30, 10
# The margins of an estimate whose interval is known to be too narrow, and so is not shown.
NO_INTERVAL = math.nan, math.nan


class Support(NamedTuple):
    """The fields of a `Resampled` that follow from the log alone."""

    size: float
    warnings: list[str]
    margins: tuple[float, float]


def effective_size(weights: Floats) -> float:
    """(Σw)² / Σw², or 0 if no weight is above 0."""
    if not weights.any():
        return 0.0
    weights = weights / weights.max()
    return float(weights.sum() ** 2 / (weights**2).sum())


def weights(log: Log) -> Floats:
    """The product of ρ up to each row."""
    return np.exp(np.minimum(log._log_weight, np.log(MAX_WEIGHT)))


def of_rows(log: Log, confidence: float) -> Support:
    """For an estimate of the reward per row."""
    if log.propensity is None:
        return Support(math.nan, _of_log(log), (0, 0))
    size, warnings = effective_size(log._ratio), _of_ratios(log)
    earning = _unusual(log._ratio, log.reward)
    if size < _FEW and size < len(log.reward) / 2:
        warnings.append(
            f"the logs seldom do what the policy would: {_worth(len(log.reward), 'rows', size)}, "
            "so the estimates per row are unreliable"
        )
    elif earning < _FEW_REWARDS <= size / 3 and np.ptp(log.reward):
        count = f"only about {earning:.0f}" if earning else "none"
        warnings.append(
            f"{count} of the rows that match the policy earned anything but the usual reward of "
            f"{np.median(log.reward):g}, so the estimates per row are rough"
        )
    return Support(size, warnings, _margins(log._ratio, log.reward, confidence))


def of_episodes(log: Log, confidence: float) -> Support:
    """For an estimate of the return per episode."""
    if log.propensity is None:
        return Support(math.nan, _of_log(log), (0, 0))
    final, warnings = _final_weights(log), _of_ratios(log)
    size, mean = effective_size(final), weights(log)[log._timeline.ends].mean()
    if log._log_weight.max() > np.log(MAX_WEIGHT):
        warnings.append(
            f"importance weights explode over these episodes, and were cut at {MAX_WEIGHT:g}, so "
            "the weighted estimates per episode mean nothing"
        )
    elif not has_overlap(log):
        is_few = size < _FEW and size < len(final) / 2
        fact = f"the episodes' importance weights average {mean:.2g}, and should average 1"
        warnings.append(
            "few episodes go as the policy would have them go: "
            f"{_worth(len(final), 'episodes', size) if is_few else fact}. So the estimates per "
            "episode rest mostly on a model, whose bias the logs cannot show; per_decision_is has "
            "none, and falls towards 0"
        )
    return Support(size, warnings, _margins(final, log._returns, confidence))


def has_overlap(log: Log) -> bool:
    """Whether enough whole episodes go as the policy would have them go."""
    size, mean = effective_size(_final_weights(log)), weights(log)[log._timeline.ends].mean()
    return size >= min(_FEW, len(log.lengths) / 2) and bool(0.5 < mean < 2)


def of_value(log: Log, name: str, value: float, is_per_episode: bool) -> list[str]:
    """The warning about an estimate that rewards like the logged ones could not add up to."""
    steps = log._timeline.totals(log._timeline.discounts).max() if is_per_episode else 1
    low, high = log.reward.min(), log.reward.max()
    low, high = min(low, low * steps), max(high, high * steps)
    if not max(low - value, value - high) > 0.01 * max(abs(low), abs(high)) + 1e-6:
        return []
    return [
        f"{name} gives {value:.4g}, but the logged rewards allow only {low:.4g} to {high:.4g}, so "
        "disregard it"
    ]


def _worth(count: int, units: str, size: float) -> str:
    if not size:
        return f"none of the {count:,} {units} matches the policy"
    return f"after weighting, the {count:,} {units} hold as much information as about {size:.0f}"


def _final_weights(log: Log) -> Floats:
    """Each episode's, relative to the largest."""
    final = log._log_weight[log._timeline.ends]
    return np.exp(final - final.max()) if final.max() > -np.inf else np.zeros(len(final))


def _unusual(weights: Floats, outcomes: Floats) -> float:
    """How many of the weighted outcomes differ from the usual one, in effect."""
    return effective_size(weights * np.abs(outcomes - np.median(outcomes)))


def _margins(weights: Floats, outcomes: Floats, confidence: float) -> tuple[float, float]:
    """Room for outcomes that the matching rows may have missed by chance, if those are so few.

    Resampling cannot draw a click that no matching row has. So the margins allow the largest share
    of the extreme outcomes that would still go unseen in as many rows (Clopper and Pearson, 1934).
    """
    if not outcomes.any():
        return NO_INTERVAL
    if _unusual(weights, outcomes) >= _FEW_REWARDS:
        return 0, 0
    size, usual = effective_size(weights), np.median(outcomes)
    share = 1 - ((1 - confidence) / 2) ** (1 / size) if size else 1
    return float(share * (usual - outcomes.min())), float(share * (outcomes.max() - usual))


def _of_log(log: Log) -> list[str]:
    """The warnings about any estimate from this log."""
    warnings, episodes = [], len(log.lengths)
    if episodes < _FEW:
        count = "is only one episode" if episodes == 1 else f"are only {episodes} episodes"
        warnings.append(f"there {count}, which is too few for a reliable interval")
    if not log.reward.any():
        warnings.append("every logged reward is 0, so the logs cannot tell how large one would be")
    if isinstance(log, DensityLog):
        share, which = log.share_beyond, "lie beyond the range of the logged ones"
        tolerated = 0.05  # Even the logging policy's own draws sometimes do.
    else:
        share, which = log._unseen, "are actions that the logs never take"
        tolerated = 0.01
    if share > tolerated:
        warnings.append(
            f"{share:.0%} of the policy's choices {which}, so no estimate knows what they earn"
        )
    return warnings


def _of_ratios(log: Log) -> list[str]:
    ratio, warnings = np.minimum(log._ratio, MAX_WEIGHT), _of_log(log)
    if not isinstance(log, DensityLog) and (log.propensity == 1).all() and ratio.mean() < 0.99:
        warnings.append(
            "every propensity is 1: the logging policy never tried anything else, so the logs "
            "cannot tell what other actions earn"
        )
    elif abs(ratio.mean() - 1) > max(0.1, 3 * ratio.std() / np.sqrt(len(ratio))):
        warnings.append(
            f"the rows' importance weights average {ratio.mean():.2g}, and should average 1: "
            "either the policy takes actions that the logging policy would not, or the "
            "propensities are wrong"
        )
    return warnings
