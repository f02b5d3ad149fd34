import jax
import numpy as np
import pytest

from jaxrl.data import Episodes, TransitionSampler, WindowSampler
from tests.datasets import LENGTHS, counter
from tests.helpers import assert_identical

KEY = jax.random.key(0)


def draws(sampler, steps, key=KEY):
    return np.array(jax.vmap(lambda step: sampler.draw(key, step))(np.int32(steps))).ravel()


def sampler_of(size, batch_size, **options):
    rows = np.zeros((size, 1), np.float32)
    data = Episodes.from_arrays(observation=rows, action=rows, lengths=[size])
    return WindowSampler(data, batch_size, 1, **options)


@pytest.mark.parametrize("anchor", ["start", "end"])
def test_windows_match_a_plain_loop_and_none_spans_two_episodes(anchor):
    data = counter()
    sampler = WindowSampler(data, 10, 3, anchor=anchor, next_observations=True)
    windows = sampler.gather(np.arange(10))
    assert_identical(jax.jit(WindowSampler.gather)(sampler, np.arange(10)), windows)
    for row, (episode, step) in enumerate(data.observation.astype(int)):
        near = range(step, step + 3) if anchor == "start" else range(step - 2, step + 1)
        steps = [t for t in near if 0 <= t < LENGTHS[episode]]
        rewards = data[episode].reward
        expected = {
            "observation": ([0, 0], [[episode, t] for t in steps]),
            "next_observation": ([0, 0], [[episode, t + 1] for t in steps]),
            "action": ([-10], [[10 * episode + t] for t in steps]),
            "reward": (0, [rewards[t] for t in steps]),
            "return_to_go": (0, [rewards[t:].sum() for t in steps]),
            "timestep": (0, steps),
            "valid": (False, [True] * len(steps)),
        }
        for name, (padding, values) in expected.items():
            assert getattr(windows, name)[row].tolist() == [padding] * (3 - len(steps)) + values


def test_transitions_are_the_same_on_the_host_and_the_device():
    sampler = TransitionSampler(counter(), 10)
    assert_identical(sampler.gather(np.arange(10)), counter().transitions)
    assert_identical(jax.jit(TransitionSampler.sample)(sampler, KEY, 3), sampler.sample(KEY, 3))


def test_a_cut_step_with_no_known_successor_is_never_drawn():
    data = counter(next_observation=None)
    sampler = TransitionSampler(data, 8, replacement=False)
    assert sampler.size == 8
    assert sorted(sampler.sample(KEY).reward) == [1, 2, 3, 4, 5, 7, 8, 9]
    assert "missing for 2 episodes" in str(data)


def test_transitions_need_to_know_how_episodes_ended():
    with pytest.raises(ValueError, match="with_endings"):
        TransitionSampler(counter(terminated=None, truncated=None, lengths=LENGTHS), 4)


def test_draws_are_uniform_and_depend_on_the_key_and_the_step():
    sampler = sampler_of(10, 100)
    counts = np.bincount(draws(sampler, range(100)))
    assert len(counts) == 10
    assert np.abs(counts - 1000).max() < 120  # Four standard deviations.
    assert (draws(sampler, [1]) != draws(sampler, [2])).any()
    assert (draws(sampler, [1]) != draws(sampler, [1], jax.random.key(1))).any()


@pytest.mark.parametrize(("size", "batch_size"), [(1, 2), (7, 3), (5, 12), (257, 64)])
def test_each_epoch_has_every_row_once(size, batch_size):
    epochs = draws(sampler_of(size, batch_size, replacement=False), range(size)).reshape(-1, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 7 or len(np.unique(epochs, axis=0)) == len(epochs)


def test_epochs_stay_whole_when_the_rows_drawn_pass_32_bits():
    first = (2**31 // 7 - 1) * 7  # A multiple of the size, at which an epoch starts.
    epochs = draws(sampler_of(7, 12, replacement=False), range(first, first + 7)).reshape(-1, 7)
    assert (np.sort(epochs) == np.arange(7)).all()


def test_an_epoch_puts_any_row_in_any_place():
    epochs = draws(sampler_of(10, 10, replacement=False), range(4000)).reshape(-1, 10)
    counts = (epochs[:, :, None] == np.arange(10)).sum(axis=0)
    assert np.abs(counts - 400).max() < 76  # Four standard deviations.
