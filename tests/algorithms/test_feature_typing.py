"""Each type of feature, against NumPy and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxrl
from jaxrl.algorithms.parts.preprocessor import Normalizer, inputs
from jaxrl.networks.feature_types import KINDS

RNG, ROWS = np.random.default_rng(0), 5000


def encoded(values, later=None):
    """A feature's type, and the inputs that its values give; or that later ones do."""
    data = jaxrl.data.load(pd.DataFrame({"x": values, "action": 0}))
    fitted, seen = Normalizer.fit(data.spec, data), data.observation
    if later is not None:
        seen = np.stack([data.spec.observation.encode({"x": x}) for x in later])
    return KINDS[fitted.types.kind[0]], np.asarray(inputs(data.spec, seen, fitted))


def quantiles(x):
    return np.interp(x, np.quantile(x, np.linspace(0, 1, 21)), np.linspace(0, 1, 21))


def box_cox(x):
    return stats.zscore(stats.boxcox(np.maximum(x - x.min(), 1e-4))[0], ddof=1)


@pytest.mark.parametrize(
    ("kind", "values", "transform"),
    [
        ("binary", RNG.integers(2, size=ROWS), lambda x: x),
        ("binary", np.full(ROWS, 7.5), np.ones_like),
        ("probability", RNG.uniform(0.01, 0.99, ROWS), special.logit),
        ("continuous", RNG.normal(-3, 1e-3, ROWS), lambda x: stats.zscore(x, ddof=1)),
        ("boxcox", RNG.lognormal(8, 1, ROWS), box_cox),
        ("quantile", RNG.standard_t(2, ROWS), quantiles),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers(kind, values, transform):
    values = np.float32(values).astype(float)
    found, inputs = encoded(values)
    assert found == kind
    others = values > values.min() if kind == "boxcox" else slice(None)
    np.testing.assert_allclose(inputs[others, 0], transform(values)[others], atol=2e-3)
    missing, far = encoded(values, [None, 1e30])[1]
    assert not missing.any()
    assert np.abs(far).max() <= np.float32(11.513)


@pytest.mark.parametrize(
    ("values", "later"), [([9, 2, 5], [5, 9, 3, None]), (["z", "a", "m"], ["m", "z", "new", None])]
)
def test_labels_and_small_counts_are_one_hot(values, later):
    kind, inputs = encoded(values, later)
    assert kind == "enum"
    assert inputs.tolist() == [[0, 0, 1, 0], [0, 0, 0, 1], [0] * 4, [0] * 4]
