"""Whether the logs can support an answer: effective sizes, and doubts in plain words."""

import numpy as np

from jaxrl.ope.log import Floats, Log

# A weight is kept below this, so that sums and squares stay finite.
MAX_WEIGHT = 1e100
# With fewer rows or episodes than this, a bootstrap's interval is too narrow.
_FEW, _FEW_REWARDS = 30, 10


def effective_size(weights: Floats) -> float:
    """(Σw)² / Σw², or 0 if no weight is above 0."""
    if not weights.any():
        return 0.0
    weights = weights / weights.max()
    return float(weights.sum() ** 2 / (weights**2).sum())


def weights(log: Log) -> Floats:
    """The product of ρ up to each row."""
    return np.exp(np.minimum(log._log_weight, np.log(MAX_WEIGHT)))


def of_size(episodes: int) -> list[str]:
    """The doubt about any estimate from so many episodes."""
    if episodes >= _FEW:
        return []
    count = "is only one episode" if episodes == 1 else f"are only {episodes} episodes"
    return [f"there {count}, which is too few for a reliable interval"]


def of_actions(log: Log) -> list[str]:
    """The doubts about any estimate from this log."""
    doubts = of_size(len(log.lengths))
    unseen = np.bincount(log.action, minlength=log.target.shape[1]) == 0
    if (share := log.target[:, unseen].sum() / len(log.target)) > 0.01:
        doubts.append(
            f"{share:.0%} of the policy's choices are actions that the logs never take, so no "
            "estimate knows what they earn"
        )
    return doubts


def of_rows(log: Log) -> tuple[float, list[str]]:
    """The effective size of a one-step estimate, and the doubts about it."""
    size, doubts = effective_size(log._ratio), _of_ratios(log)
    earning = effective_size(np.abs(log._ratio * log.reward))
    if size < _FEW and size < len(log.reward) / 2:
        doubts.append(
            f"the logs seldom do what the policy would: their {len(log.reward):,} rows count as "
            f"about {size:.0f}, so the weighted estimates per row are unreliable"
        )
    elif earning < _FEW_REWARDS <= size / 3:
        doubts.append(
            f"the weighted rewards come from about {earning:.0f} rows, so the intervals per row "
            "are likely to be too narrow"
        )
    return size, doubts


def of_episodes(log: Log) -> tuple[float, list[str]]:
    """The effective size of a sequential estimate, and the doubts about it."""
    final, doubts = log._log_weight[log._timeline.ends], _of_ratios(log)
    size = effective_size(np.exp(final - final.max())) if final.max() > -np.inf else 0.0
    mean = weights(log)[log._timeline.ends].mean()
    if log._log_weight.max() > np.log(MAX_WEIGHT):
        doubts.append(
            f"importance weights explode over these episodes, and were cut at {MAX_WEIGHT:g}, so "
            "the weighted estimates per episode mean nothing"
        )
    elif (size < _FEW and size < len(final) / 2) or not 0.5 < mean < 2:
        doubts.append(
            f"few episodes go as the policy would have them: the {len(final):,} count as about "
            f"{size:.0f}, and their weights average {mean:.2g} where 1 is due. The estimates per "
            "episode rest on those few, or on the model, and their intervals are too narrow"
        )
    return size, doubts


def _of_ratios(log: Log) -> list[str]:
    ratio, doubts = np.minimum(log._ratio, MAX_WEIGHT), of_actions(log)
    if (log.propensity == 1).all() and ratio.mean() < 0.99:
        doubts.append(
            "every propensity is 1: the logging policy never tried anything else, so the logs "
            "cannot tell what other actions earn"
        )
    elif abs(ratio.mean() - 1) > max(0.1, 3 * ratio.std() / np.sqrt(len(ratio))):
        doubts.append(
            f"the rows' importance weights average {ratio.mean():.2g} where 1 is due: either the "
            "policy takes actions that the logging policy would not, or the propensities are wrong"
        )
    return doubts
