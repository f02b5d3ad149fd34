import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl._helpers import draws
from jaxrl.data.sampling import orders

KEYS = {
    "consecutive seeds": jax.vmap(jax.random.key)(np.arange(20_000)),
    "split keys": jax.random.split(jax.random.key(0), 20_000),
    "rbg keys": jax.random.split(jax.random.key(0, impl="rbg"), 20_000),
}


@pytest.fixture(params=KEYS)
def keys(request):
    return KEYS[request.param]


def test_every_bit_is_fair(keys):
    words = np.asarray(jax.vmap(lambda key: draws.bits(key, (4,)))(keys))
    ones = (words[..., None] >> np.arange(32, dtype=np.uint32)) & 1
    assert np.abs(ones.mean(axis=0) - 0.5).max() < 4.5 * 0.5 / np.sqrt(len(words))


def test_pairs_are_jointly_uniform_within_a_draw_and_across_keys(keys):
    values = np.asarray(jax.vmap(lambda key: draws.uniform(key, (3,)))(keys))
    assert 0 <= values.min() <= values.max() < 1
    pairs = [
        (values[:, 0], values[:, 1]),
        (values[:, 0], values[:, 2]),
        (values[::2, 0], values[1::2, 0]),
    ]
    for x, y in pairs:
        counts = np.histogram2d(x, y, bins=10, range=[[0, 1], [0, 1]])[0]
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert 50 < chi_squared < 160  # 99 degrees of freedom, and 1e-4 in each tail.


def test_a_raw_key_gives_what_its_typed_form_gives():
    np.testing.assert_array_equal(
        draws.bits(jax.random.PRNGKey(3), (5,)), draws.bits(jax.random.key(3), (5,))
    )


def test_a_step_s_keys_are_all_different_and_give_independent_draws():
    def of_env(key):
        return jax.vmap(lambda step: draws.keys(key, step, 3))(np.arange(100))

    keys = jax.vmap(of_env)(KEYS["split keys"][:200])
    assert len(np.unique(jax.random.key_data(keys).reshape(-1, 2), axis=0)) == keys.size
    values = np.asarray(jax.vmap(lambda key: draws.uniform(key, ()))(keys.ravel()))
    values = values.reshape(keys.shape)
    for axis in range(3):
        x, y = (np.take(values, range(i, values.shape[axis] // 2 * 2, 2), axis) for i in (0, 1))
        counts = np.histogram2d(x.ravel(), y.ravel(), bins=10, range=[[0, 1], [0, 1]])[0]
        assert 50 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 160


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("size", [1, 10, 100])
def test_shuffles_are_permutations_that_put_any_row_anywhere(size):
    found = np.asarray(orders.shuffles(jax.random.key(0), 200 * size, size))
    assert (np.sort(found, axis=1) == np.arange(size)).all()
    counts = np.array([np.bincount(place, minlength=size) for place in found.T])
    assert np.abs(counts - 200).max() < 5 * np.sqrt(200)


def test_normal_draws_are_standard_normal():
    values = np.asarray(draws.normal(jax.random.key(0), (100_000,)))
    assert stats.kstest(values, "norm").pvalue > 0.01
