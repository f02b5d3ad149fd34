"""The estimators, each a pure function of a Log.

With ρ = π(a) / p for a row, Pₜ is the product of an episode's ρ up to its row t. R̂ and Q̂ are the
models, q = Q̂(a) and v = Σ π(b)·Q̂(b). Those up to `shrinkage_doubly_robust` estimate the reward per
row, at the logged states; the others, the discounted return per episode.

Each takes `resamples`, `confidence` and `seed` for its bootstrap, which resamples whole episodes.
"""

from jaxrl.ope.catalogue import resampled
from jaxrl.ope.estimate import Estimate
from jaxrl.ope.log import Log


def direct_method(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of Σ π(b)·R̂(b).

    It has no interval, since a Log does not tell the model's error. `evaluate` gives one.
    """
    return resampled("direct_method", log, resamples, confidence, seed).estimate()


def ips(log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """Inverse propensity scoring: the mean of ρ·r."""
    return resampled("ips", log, resamples, confidence, seed).estimate()


def self_normalized_ips(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """Σ ρ·r / Σ ρ (Swaminathan and Joachims, 2015). It is NaN if every ρ is 0."""
    return resampled("self_normalized_ips", log, resamples, confidence, seed).estimate()


def doubly_robust(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of Σ π(b)·R̂(b) + ρ·(r − R̂(a)) (Dudík et al., 2011)."""
    return resampled("doubly_robust", log, resamples, confidence, seed).estimate()


def clipped_ips(
    log: Log,
    *,
    threshold: float | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """`ips`, with min(ρ, λ) in place of ρ.

    λ is `threshold`, by default √rows. The interval is that of `ips`, which has no bias.
    """
    return resampled("clipped_ips", log, resamples, confidence, seed, threshold).estimate()


def clipped_doubly_robust(
    log: Log,
    *,
    threshold: float | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """`doubly_robust`, with min(ρ, λ) in place of ρ.

    λ is `threshold`, by default √rows. The interval is that of `doubly_robust`, which has no bias.
    """
    return resampled(
        "clipped_doubly_robust", log, resamples, confidence, seed, threshold
    ).estimate()


def switch_doubly_robust(
    log: Log,
    *,
    threshold: float | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """`doubly_robust`, with the model alone where ρ is above λ (Wang et al., 2017).

    λ is `threshold`, by default √rows. The interval is that of `doubly_robust`, which has no bias.
    """
    return resampled("switch_doubly_robust", log, resamples, confidence, seed, threshold).estimate()


def shrinkage_doubly_robust(
    log: Log,
    *,
    threshold: float | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """`doubly_robust`, with λ·ρ / (ρ² + λ) in place of ρ (Su et al., 2020).

    λ is `threshold`, by default the number of rows. The interval is that of `doubly_robust`.
    """
    return resampled(
        "shrinkage_doubly_robust", log, resamples, confidence, seed, threshold
    ).estimate()


def per_decision_is(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """Per-decision importance sampling: the mean of Σ γᵗ·Pₜ·rₜ (Precup et al., 2000).

    Where few episodes go as the policy would have them, it has no interval.
    """
    return resampled("per_decision_is", log, resamples, confidence, seed).estimate()


def sequential_doubly_robust(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of v₀ + Σ γᵗ·Pₜ·(rₜ + γ·vₜ₊₁ − qₜ) (Jiang and Li, 2016)."""
    return resampled("sequential_doubly_robust", log, resamples, confidence, seed).estimate()


def weighted_doubly_robust(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """`sequential_doubly_robust`, with each Pₜ normalised (Thomas and Brunskill, 2016)."""
    return resampled("weighted_doubly_robust", log, resamples, confidence, seed).estimate()


def magic(log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """The blend of `weighted_doubly_robust` at up to 25 horizons with the least estimated error.

    The interval is `weighted_doubly_robust`'s, which holds even if the model is wrong.
    """
    return resampled("magic", log, resamples, confidence, seed).estimate()
