"""Choosing each feature's type from training data, by ReAgent's rules. See the page on tables."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl.data import Episodes
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import feature_types as kinds
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.types import Features, Spec

_SAMPLE, _POWER_SAMPLE = 100_000, 10_000
# D'Agostino's K² measures how far values are from normal, and needs this many of them.
_FEWEST, _FAR_FROM_NORMAL = 20, 1000
_LIMIT = 11.513  # The logit of 1 − 1e-5.


def neutral(spec: Spec) -> FeatureTypes | None:
    """The types before any fitting, or None if the observations are not a table's."""
    if not isinstance(spec.observation, Features):
        return None
    return jax.tree.map(jnp.array, FeatureTypes.neutral(spec.observation))


def fit(spec: Spec, data: Episodes) -> FeatureTypes | None:
    """The types that the data suggests, or None if the observations are not a table's."""
    check_episodes("data", data)
    if not isinstance(space := spec.observation, Features):
        return None
    if data.spec.observation != space:
        raise ValueError(
            f"data has {data.spec.observation}, but the state was made for {space}; match them "
            "with data.with_spec(state.spec)"
        )
    return of_values(space, data.observation)


def of_values(space: Features, values: NDArray[np.float32]) -> FeatureTypes:
    """The types that some rows of features suggest."""
    types, rng = FeatureTypes.neutral(space), np.random.default_rng(0)
    types.values[:] = np.nan
    slots = np.split(types.values, np.cumsum(space.slots)[:-1])
    for i, name in enumerate(space.names):
        column = values[:, i]
        present = column[~np.isnan(column)].astype(np.float64)
        distinct = np.unique(present) if space.slots[i] else None
        if distinct is not None and (name in space.categories or _is_enum(distinct, slots[i])):
            types.kind[i], slots[i][: len(distinct)] = kinds.ENUM, distinct
            continue
        if 0 < len(present) < len(column):
            slots[i][:1] = kinds.MISSING
        for field, value in _typed(present, rng).items():
            getattr(types, field)[i] = value
    fitted: FeatureTypes = jax.tree.map(jnp.array, types.replace(limit=np.float32(_LIMIT)))
    return fitted


def _is_enum(distinct: NDArray[np.float64], slots: NDArray[Any]) -> bool:
    if not 1 < len(distinct) <= len(slots):
        return False
    return bool(distinct[0] >= 0 and distinct[-1] > 1 and not (distinct % 1).any())


def _typed(x: NDArray[np.float64], rng: np.random.Generator) -> dict[str, Any]:
    """One feature's entries of FeatureTypes, where they are not the neutral ones."""
    from scipy import stats  # It takes most of a second to import.

    if not len(x):
        return {"std": np.inf}  # Nothing can be learned of it, so it stays 0.
    low, high = x.min(), x.max()
    if low == high or np.isin(x, (0, 1)).all():
        return {"kind": kinds.BINARY}
    if low >= 0 and high <= 1:
        return {"kind": kinds.PROBABILITY}
    standardised = {"mean": x.mean(), "std": max(x.std(ddof=1), 1e-12)}
    x = rng.choice(x, min(len(x), _SAMPLE), replace=False)
    if len(x) < _FEWEST or np.ptp(x) <= 1e-4:
        return standardised

    distance, shifted = stats.normaltest(x - x.mean())[0], np.maximum(x - low, 1e-4)
    unit = shifted.mean()  # Standardising undoes it, but it keeps powers within float32.
    if np.ptp(few := shifted[:_POWER_SAMPLE] / unit):
        power = float(np.clip(stats.boxcox_normmax(few, method="mle"), -5, 5)) or 1e-6
        y = stats.boxcox(shifted / unit, power)
        after = stats.normaltest(y - y.mean())[0]
        if not 0.9 <= power <= 1.1 and 10 * after < distance and after <= _FAR_FROM_NORMAL:
            shape = {"origin": low, "unit": unit, "power": power}
            return {"kind": kinds.BOXCOX, **shape, "mean": y.mean(), "std": y.std(ddof=1)}
    if distance <= _FAR_FROM_NORMAL:
        return standardised
    knots = np.unique(np.quantile(x, np.linspace(0, 1, kinds.PIECES + 1)))
    unused = (0, kinds.PIECES + 1 - len(knots))
    pieces = {"edges": np.pad(knots[:-1], unused), "slopes": np.pad(1 / np.diff(knots), unused)}
    return {"kind": kinds.QUANTILE, **pieces, "std": len(knots) - 1}
