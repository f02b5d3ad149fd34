import jax
import numpy as np
import pytest

from jaxrl import draws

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
