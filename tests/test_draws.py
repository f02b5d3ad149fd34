import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import stats

import jaxrl
from jaxrl._helpers import draws
from jaxrl.data.sampling import orders
from jaxrl.experiment.engine.compiled import Keys
from jaxrl.loops import Online
from jaxrl.networks import modules
from tests.probes import spy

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
        assert_independent(x, y)


def test_a_raw_key_gives_what_its_typed_form_gives():
    np.testing.assert_array_equal(
        draws.bits(jax.random.PRNGKey(3), (5,)), draws.bits(jax.random.key(3), (5,))
    )


def assert_independent(x, y):
    """Of uniform values. There are 99 degrees of freedom, and 1e-4 in each tail."""
    counts = np.histogram2d(np.ravel(x), np.ravel(y), bins=10, range=[[0, 1], [0, 1]])[0]
    assert 50 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 160


class Drawing(jaxrl.Settings):
    """Shows a draw from each key that it is given: by our hash, and by JAX's."""

    spec = jaxrl.Spec(jaxrl.Box(0, 1, (2,)), jaxrl.Box(0, 1, (1,)))

    def reset(self, key):
        both = [draws.uniform(key, ()), jax.random.uniform(jax.random.clone(key))]
        return (), jaxrl.TimeStep(jnp.stack(both))

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(terminated=True)


def test_a_runs_streams_are_independent_across_seeds_steps_envs_and_uses():
    seeds, steps, envs = 32, 64, 16
    loop = Online(spy, Drawing(), num_envs=envs, warmup=10**6)

    def rows_of(seed):
        keys, config = Keys.of(seed), spy.Config(buffer_size=steps * envs)
        carry = loop.init(keys.loop, spy.init(keys.state, loop.env.spec, config))
        stored = loop.run(carry, steps * envs)[0].buffer
        rows = spy.buffer(config, None).gather(stored, jnp.arange(steps * envs))
        return jnp.concatenate([rows.observation, rows.action, rows.next_observation], axis=1)

    values = np.reshape(jax.jit(jax.vmap(rows_of))(np.arange(seeds)), (seeds, steps, envs, 5))
    for axis, lag in itertools.product(range(3), (1, 2, 7)):
        along = np.moveaxis(values, axis, 0)
        firsts = np.flatnonzero(np.arange(len(along) - lag) // lag % 2 == 0)  # No value twice.
        assert_independent(along[firsts], along[firsts + lag])
    for one, other in itertools.combinations(range(5), 2):
        assert_independent(values[..., one], values[..., other])
    # No stream is another's, shifted: all that are equal would be by chance, among 2⁴⁶ pairs.
    pairs = np.concatenate([values[..., :2], values[..., 3:]]).reshape(-1, 2)
    assert len(np.unique(pairs, axis=0)) == len(pairs)


def test_keys_do_not_repeat_as_a_run_grows_long_or_along_a_chain_of_splits():
    steps = np.uint32([2**n + i for n in range(8, 32) for i in range(100)])
    seeds = jax.vmap(jax.random.key)(np.arange(20))
    folded = jax.vmap(lambda key: jax.vmap(lambda step: draws.keys(key, step, 8))(steps))(seeds)
    chained = jax.lax.scan(lambda key, _: tuple(draws.split(key)), seeds[0], length=100_000)[1]
    words = np.concatenate([jax.random.key_data(x).reshape(-1, 2) for x in (folded, chained)])
    assert len(np.unique(words.view(np.uint64))) == len(words)
    values = np.asarray(jax.vmap(lambda key: draws.uniform(key, ()))(chained))
    assert_independent(values[::2], values[1::2])


def test_each_bit_of_a_key_or_a_number_flips_each_bit_of_a_folded_key_half_of_the_time():
    def folded(words):
        return draws.fold_in(words[:2], words[2])

    given = np.random.default_rng(0).integers(2**32, size=(4000, 1, 3), dtype=np.uint32)
    flips = (np.eye(3, dtype=np.uint32) << np.arange(32, dtype=np.uint32)[:, None, None]).reshape(
        -1, 3
    )
    each = jax.jit(jax.vmap(jax.vmap(folded)))
    changed = np.asarray(each(given)) ^ np.asarray(each(given ^ flips[None]))
    shares = np.unpackbits(changed.view(np.uint8), axis=-1).mean(axis=0)
    assert np.abs(shares - 0.5).max() < 5 * 0.5 / np.sqrt(len(given))


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_keys_keep_their_kind_so_that_an_env_may_draw_anything(key):
    for made in (draws.split(key)[0], draws.fold_in(key, 1), draws.keys(key, 1, ())):
        assert jax.typeof(made) == jax.typeof(key)
    assert jax.eval_shape(lambda: jax.random.poisson(draws.split(key)[0], 3.0)).shape == ()


def test_a_network_starts_from_our_hash_unless_it_needs_jaxs():
    def program(initializer):
        network, batch = nn.Dense(2, bias_init=initializer), np.ones((1, 3))
        return jax.jit(lambda key: modules.init(network, key, batch)).lower(jax.random.key(0))

    assert "threefry" not in program(nn.initializers.normal()).as_text()
    counts = program(lambda key, shape, dtype: jax.random.poisson(key, 3.0, shape).astype(dtype))
    assert "threefry" in counts.as_text()
    with jax.enable_x64(True):
        for dtype in (np.float16, np.float32, np.float64):
            values = jax.random.uniform(draws.hashing(jax.random.key(0)), (2, 5000), dtype)
            assert_independent(*values)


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


def test_a_chain_of_keys_is_not_fused_into_one_kernel():
    """Such a kernel's time to compile doubles with each link."""

    def last(key, number):
        for _ in range(5):
            key = draws.fold_in(draws.split(key)[1], number)
        return draws.uniform(key, (4,))

    each = jax.jit(jax.vmap(jax.vmap(last, (None, 0)), (0, None)))
    keys = jax.random.split(jax.random.key(0))
    kernels = each.lower(keys, np.arange(100)).compile().as_text().split("\n\n")
    shifts = [kernel.count(" shift-right-logical(") for kernel in kernels]
    assert 0 < max(shifts) < sum(shifts) / 3
