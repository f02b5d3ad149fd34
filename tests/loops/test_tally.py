import jax
import numpy as np

from jaxrl.loops.tally import Tally


def summarise(**columns):
    tally, _ = jax.lax.scan(lambda t, row: (t.add(row), None), Tally.empty(columns), columns)
    return jax.device_get(tally.summary())


def test_it_matches_numpy_and_skips_nan():
    values = np.random.default_rng(0).normal(3, 2, (200, 5)).astype(np.float32)
    values[values < 3] = np.nan
    values[-1] = np.nan
    summary = summarise(some=values, none=np.full_like(values, np.nan))
    measured = values[~np.isnan(values)]
    expected = {"count": len(measured), "mean": measured.mean(), "std": measured.std()}
    for name, value in (expected | {"last": measured[-1]}).items():
        np.testing.assert_allclose(summary["some"][name], value, rtol=1e-5)
    np.testing.assert_equal(
        summary["none"], {"count": 0, "mean": np.nan, "std": np.nan, "last": np.nan}
    )


def test_a_small_spread_does_not_cancel_in_float32():
    close = np.float32(1 + 1e-4 * np.random.default_rng(0).choice([-1, 1], 5000))
    summary = summarise(close=close, constant=np.full(5000, 0.1, np.float32))
    np.testing.assert_allclose(summary["close"]["std"], close.std(dtype=np.float64), rtol=1e-3)
    assert summary["constant"]["std"] == 0


def test_the_mean_does_not_stall_over_a_million_values():
    drifting = np.linspace(100, 101, 1_000_000, dtype=np.float32)
    np.testing.assert_allclose(summarise(x=drifting)["x"]["mean"], 100.5, rtol=1e-6)
