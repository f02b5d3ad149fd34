"""Data that stays in its files, against the same data loaded whole."""

import tracemalloc
import types
import warnings

import h5py
import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.algorithms import bc, iql
from jaxrl.data import Episodes, OnDisk, load
from jaxrl.loops import offline
from tests.data import layouts
from tests.datasets import assert_same, random_episodes
from tests.helpers import TINY_BC, TINY_IQL, assert_identical

LIMIT, SPEC = 6, jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (3,)), jaxrl.Box(-9, 9, (2,)))
# About 2 kB of episodes, in three or four shards.
SMALL = {"memory": 4000}


def episodes(seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(n + 1, 3)),
            "actions": rng.normal(size=(n, 2)),
            "rewards": rng.normal(size=n),
            "terminated": n < LIMIT,
        }
        for n in rng.integers(1, LIMIT + 1, 17)
    ]


def saved(path, episodes):
    layouts.d4rl(path, episodes)
    data = load(path)
    path.unlink()
    data.save(path)


def unmarked(path, episodes):
    layouts.hdf5(path, layouts.without(layouts.flat(episodes), "timeouts"))


def by_episode(path, episodes):
    arrays = {"num_episodes": len(episodes)}
    for i, own in enumerate(episodes):
        own = own | {"observations": own["observations"][:-1]}
        arrays |= {f"{name}_{i}": value for name, value in own.items()}
    layouts.hdf5(path, arrays)


def compressed_dicts(path, episodes):
    with h5py.File(path, "w") as file:
        for name, x in layouts.flat(episodes).items():
            parts = {f"{name}/a": x[:, :1], f"{name}/b": x[:, 1:]} if "obs" in name else {name: x}
            for key, part in parts.items():
                file.create_dataset(key, data=part, compression="gzip")


def in_order(data):
    return data.select(np.argsort(data.returns))


@pytest.mark.parametrize(
    "write",
    [saved, layouts.d4rl, layouts.d4rl_without_next, unmarked, by_episode, compressed_dicts],
)
def test_the_shards_together_are_what_load_gives(write, tmp_path):
    write(path := tmp_path / "data", episodes())
    whole, data = load(path, endings=LIMIT), OnDisk(path, endings=LIMIT, **SMALL)
    shards = [data._shard(i) for i in range(len(data._shards))]
    assert len(shards) >= 3
    assert_same(in_order(Episodes.concatenate(shards)), in_order(whole))
    assert_identical((data.lengths, data.returns), (whole.lengths, whole.returns))
    assert np.ptp(data.sample().returns) == np.ptp(whole.returns)


def test_no_shard_is_left_with_scraps_and_the_sample_has_a_tables_extremes(tmp_path):
    random_episodes(SPEC, [1, 1, 200, 1, 1]).save(tmp_path / "uneven")
    assert min(OnDisk(tmp_path / "uneven", memory=2e4)._shard_steps) >= 200
    amounts = np.zeros(900)
    amounts[[100, 700]] = -30, 500
    table = pd.DataFrame({"amount": amounts, "action": ["a", "b"] * 450, "reward": 1})
    load(table).save(tmp_path / "table")
    sample = OnDisk(tmp_path / "table", memory=1e4).sample()
    assert sample.steps < 200
    assert set(sample.observation[:, 0]) == {-30, 0, 500}


def test_several_files_are_one_dataset_and_must_be_alike(tmp_path):
    for i in range(3):
        saved(tmp_path / f"{i}.npz", episodes(i))
    whole = Episodes.concatenate(load(tmp_path / f"{i}.npz") for i in range(3))
    data = OnDisk(tmp_path / "*.npz", **SMALL)
    assert (data.spec, data.steps, len(data)) == (whole.spec, whole.steps, 51)
    random_episodes(jaxrl.envs.make("CartPole-v1").spec, [3]).save(tmp_path / "3.npz")
    with pytest.raises(ValueError, match=r"3\.npz: it has rows of .* the first file has"):
        OnDisk(tmp_path / "*.npz")


def test_an_epoch_has_every_step_however_it_is_split_into_calls(tmp_path):
    saved(path := tmp_path / "data", episodes())
    loop = jaxrl.loops.Offline(iql, OnDisk(path, **SMALL), TINY_IQL.replace(batch_size=1))
    rewards, key = load(path).reward, jax.random.key(0)

    def seen(first, length):
        found = []
        for feed, count in offline.feeds(loop, key, first, length):
            steps, block = first + len(found) + np.arange(count), feed.sampler
            found += block.gather(block.draw(key, steps)).reward[:, 0].tolist()
        return np.float32(found)

    one, two = seen(0, 2 * len(rewards)).reshape(2, -1)
    assert sorted(one) == sorted(two) == sorted(rewards)
    assert one.tolist() != two.tolist()
    assert [*seen(0, 5), *seen(5, len(rewards) - 5)] == one.tolist()


def test_shards_of_unequal_sizes_compile_nothing_of_their_own(tmp_path, compilations):
    saved(path := tmp_path / "data", episodes())
    loop = jaxrl.loops.Offline(iql, OnDisk(path, **SMALL), TINY_IQL.replace(batch_size=1))
    feeds = offline.feeds(loop, jax.random.key(0), 0, load(path).steps)
    counts = [next(feeds)[1]]
    compilations.clear()
    counts += [count for _, count in feeds]
    assert len(set(counts)) > 2
    assert compilations == []


@pytest.mark.slow
def test_training_resumes_exactly_and_only_on_the_same_shards(tmp_path):
    saved(path := tmp_path / "data", episodes())

    def train(data, **options):
        return jaxrl.train(bc, data=data, config=TINY_BC, progress=False, **options)

    whole = train(OnDisk(path, **SMALL), epochs=2)
    train(OnDisk(path, **SMALL), steps=7, out=tmp_path / "run")
    resumed = train(OnDisk(path, **SMALL), steps=whole.steps, out=tmp_path / "run")
    assert_identical(resumed.state, whole.state)
    assert 0 <= whole.steps / 2 - load(path).steps / TINY_BC.batch_size < 3
    with pytest.raises(ValueError, match=r"data\.shards was \d, and is now 1"):
        train(OnDisk(path), steps=99, out=tmp_path / "run")
    with pytest.raises(TypeError, match="with data that is OnDisk, held_out must be"):
        train(OnDisk(path), steps=1, held_out=0.2)


@pytest.mark.slow
def test_memory_stays_near_what_was_asked_for(tmp_path):
    spec = jaxrl.Spec(jaxrl.Box(-1, 1, (1000,)), SPEC.action)
    random_episodes(spec, [10] * 1000).save(path := tmp_path / "data")  # 40 MB.
    algorithm = types.SimpleNamespace(update=iql.update, policy=iql.policy, sampler=iql.sampler)
    tracemalloc.start()
    try:
        loop = jaxrl.loops.Offline(algorithm, OnDisk(path, memory=10**7), TINY_IQL)
        for shard in range(20):
            loop._shards._of(shard)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * 10**7
    finally:
        tracemalloc.stop()


def test_faults_anywhere_in_a_file_are_found_before_training(tmp_path):
    path, arrays = tmp_path / "data", layouts.flat(episodes())
    arrays["actions"][-1] = 50
    layouts.hdf5(path, arrays)
    with pytest.raises(ValueError, match=r"in episodes 16 to 16.*action values lie outside"):
        OnDisk(path, env=SPEC, **SMALL)
    with pytest.raises(ValueError, match=r"does not fit env.*action values lie outside"):
        jaxrl.train(bc, data=OnDisk(path, **SMALL), env=Shaped(), steps=1)
    assert OnDisk(path, env=SPEC, out_of_bounds="clip").sample().action.max() == 9

    arrays["observations"][-1] = np.nan
    layouts.hdf5(path, arrays)
    with pytest.raises(ValueError, match="observations is nan"):
        OnDisk(path, **SMALL)
    layouts.hdf5(path, arrays | {"actions": arrays["actions"][1:]})
    with pytest.raises(ValueError, match="actions has shape"):
        OnDisk(path)

    unmarked(path, episodes())
    with h5py.File(path, "a") as file:
        file["terminals"][np.cumsum([len(x["rewards"]) for x in episodes()]) - 1] = True
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="time limit"):
        jaxrl.train(iql, data=OnDisk(path, **SMALL), steps=1)


class Shaped(jaxrl.Settings):
    spec, reset, step = SPEC, print, print


def test_a_damaged_changed_or_foreign_file_is_refused(tmp_path):
    saved(path := tmp_path / "data", episodes())
    data, whole = OnDisk(path), bytearray(path.read_bytes())
    saved(path, episodes(1))
    with pytest.raises(ValueError, match="has changed since it was opened"):
        data.sample()
    whole[whole.index(b"observation.npy") + 300] ^= 1
    path.write_bytes(whole)
    with pytest.raises(ValueError, match="observation is truncated or damaged"):
        OnDisk(path)
    layouts.decision_transformer(path, episodes())
    with pytest.raises(ValueError, match="only HDF5 files"):
        OnDisk(path)
