"""Triples, paired batches, and mixtures of datasets."""

import collections

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.data import Episodes, PairedSampler, Triple, TripleSampler, mix, paired_batch
from jaxrl.data.mixtures import aligned
from tests.datasets import counter, counter_arrays
from tests.helpers import assert_identical

KEY = jax.random.key(0)


def all_triples(data, **options):
    """Each as (episode, the steps of its three observations, terminated)."""
    sampler = TripleSampler(data, 1, **options)
    rows = sampler.gather(np.arange(sampler.size))
    assert_identical(jax.jit(TripleSampler.gather)(sampler, np.arange(sampler.size)), rows)
    seen = np.stack([rows.observation, rows.next_observation, rows.next_next_observation], 1)
    assert (seen[..., 0] == seen[:, :1, 0]).all()
    if rows.action is not None:
        assert (rows.action == seen[:, 0] @ [[10], [1]]).all()
    return [(s[0, 0], *s[:, 1], ended) for s, ended in zip(seen, rows.terminated, strict=True)]


def seen_only(lengths, width=2, **others):
    seen = np.float32([[e, t] + [0] * (width - 2) for e, n in enumerate(lengths) for t in range(n)])
    return Episodes.from_arrays(observation=seen, lengths=lengths, **others)


def test_triples_stay_in_their_episodes_and_a_terminal_step_repeats_its_last_observation():
    whole = [(e, t, t + 1, t + 2, False) for e, n in enumerate([2, 0, 1, 3]) for t in range(n)]
    assert all_triples(counter(), terminals=False) == whole
    assert all_triples(counter()) == sorted([*whole, (0, 2, 3, 3, True), (1, 0, 1, 1, True)])


def test_without_last_observations_triples_use_only_those_that_are_known():
    expected = [(0, 0, 1, 2, False), (3, 0, 1, 2, False), (3, 1, 2, 3, False)]
    unknown = counter(next_observation=None)
    assert all_triples(unknown, terminals=False) == expected
    assert all_triples(unknown) == sorted([*expected, (0, 1, 2, 2, True)])  # The fall still costs.
    assert all_triples(seen_only([3, 1, 2, 4])) == expected  # How they ended does not matter.


def test_no_triple_spans_a_gap_within_an_episode():
    following = counter_arrays()["next_observation"]
    following[7, 1] = 1.5
    found = all_triples(counter(next_observation=following), terminals=False)
    assert [t for t in found if t[0] == 3] == [(3, 0, 1, 1.5, False), (3, 2, 3, 4, False)]


def test_endings_must_be_decided_only_if_they_could_give_a_triple():
    data = seen_only([3], final_observation=np.float32([[0, 3]]))
    assert len(all_triples(data, terminals=False)) == 2
    with pytest.raises(ValueError, match="cannot tell a time limit from a termination"):
        TripleSampler(data, 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (seen_only([2, 1]), "too short for a triple.* longest episode has 2"),
        (counter()[1], "too short for a triple.* longest episode has 2"),
        (counter(next_observation=np.full((10, 2), 0.5)), "no step's next observation equals"),
    ],
)
def test_data_with_no_triple_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        TripleSampler(data, 1)


def test_the_two_parts_are_drawn_uniformly_and_independently():
    one = TripleSampler(seen_only([6]), 64)
    sampler = jax.device_put(PairedSampler(one, one))
    batch = jax.vmap(lambda step: sampler.sample(KEY, step))(np.arange(250))
    steps = [np.ravel(batch[part].observation[..., 1]).tolist() for part in ("offline", "expert")]
    counts = collections.Counter(zip(*steps, strict=True))
    assert len(counts) == 16
    np.testing.assert_allclose(list(counts.values()), 1000, atol=4 * 1000**0.5)


def test_mix_marks_the_experts_rows_and_keeps_the_columns_that_all_have():
    rows = np.arange(10)
    poor = counter(reward=None, extras={"own": rows, "shared": rows})
    good = counter(extras={"shared": -rows})[[0, 2]]
    mixed = mix(poor, expert=good)
    extras = mixed.transitions.extras
    assert mixed.lengths.tolist() == [3, 1, 2, 4, 3, 2]
    assert extras.keys() == {"is_expert", "shared"}
    assert extras["is_expert"].tolist() == [False] * 10 + [True] * 5
    assert extras["shared"].tolist() == [*rows, 0, -1, -2, -4, -5]
    assert mixed.reward is None
    assert_identical(mixed[4:].transitions.next_observation, good.transitions.next_observation)

    again = mix(mixed, counter()[1], expert=good).transitions.extras["is_expert"]
    assert again.tolist() == [False] * 10 + [True] * 5 + [False] + [True] * 5
    assert mix(counter(), expert=good).returns.tolist() == [6, 4, 11, 34, 6, 11]


def test_mix_fills_in_weights_and_masks():
    plain = counter(action=np.arange(10) % 2)
    masked = counter(action=np.zeros(10, int), mask=np.eye(2)[[0] * 10], weight=np.full(10, 3.0))
    mixed = mix(plain, expert=masked)
    assert mixed.spec.masked
    assert mixed.transitions.weight.tolist() == [1] * 10 + [3] * 10
    assert mixed.transitions.mask.tolist() == [[True, True]] * 10 + [[True, False]] * 10


def test_parts_share_an_envs_spec_or_else_the_least_that_holds_them_all():
    def acting(*actions):
        return Episodes.from_arrays(observation=np.int32(actions), action=actions, lengths=[2])

    parts = {"a": acting(0.0, 1.0), "b": acting(-2.0, 0.0)}
    wide = jaxrl.Spec(jaxrl.Discrete(4, start=-2), jaxrl.Box(-2, 1, ()))
    assert {part.spec for part in aligned("data", parts).values()} == {wide}
    given = jaxrl.Spec(jaxrl.Discrete(9, start=-4), jaxrl.Box(-5, 5, ()))
    parts["b"] = parts["b"].with_spec(given)
    assert {part.spec for part in aligned("data", parts).values()} == {given}


@pytest.mark.parametrize(
    ("other", "expert", "message"),
    [
        (counter(), seen_only([3]), r"expert has no actions, but others\[0\] has"),
        (counter(), seen_only([3], 3), r"expert does not fit others\[0\]: observation .* \(3,\)"),
        (counter(), counter(action=np.zeros((10, 2))), "expert does not fit .* action has rows"),
        (counter(), counter(action=np.arange(10)), "expert does not fit .* are Discrete.* not Box"),
        (counter(), "demo.npz", "expert must be jaxrl.data.Episodes"),
    ],
)
def test_mix_names_what_does_not_fit(other, expert, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mix(other, expert=expert)


def host_batch(**changes):
    seen = np.arange(6.0).reshape(3, 2)
    batch = {"observations": seen, "next_observations": seen + 1, "masks": [[1.0], [0.0], [1.0]]}
    return batch | changes


def test_the_trainers_batches_convert_in_one_call():
    offline = host_batch(actions=np.ones((3, 1)), is_expert=[0.0, 0, 1], rewards="unread")
    offline["next_next_observations"] = offline["observations"] + 2
    expert = collections.namedtuple("Batch", host_batch())(**host_batch())
    batch = paired_batch(offline, expert)

    seen = np.float32(offline["observations"])
    rows = {"observation": seen, "next_observation": seen + 1, "terminated": np.bool_([0, 1, 0])}
    more = {"action": np.ones((3, 1), np.float32), "extras": {"is_expert": np.bool_([0, 0, 1])}}
    assert_identical(batch["offline"], Triple(**rows, **more, next_next_observation=seen + 2))
    assert_identical(batch["expert"], jaxrl.Transition(**rows))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch))


@pytest.mark.parametrize(
    ("expert", "message"),
    [
        (np.zeros(3), "expert must be a dict or a named tuple"),
        ({"obs": 1}, r"expert has no 'observations', only \['obs'\]"),
        (host_batch(masks=[1, 0.99, 1]), r"expert\['masks'\] must be true or false.* row 1"),
        (host_batch(masks=None, dones=[0, 0, 1]), "neither 'terminated' nor 'masks'.*'dones'"),
        (host_batch(terminated=[0, 1, 1]), r"expert\['masks'\] is not 1 − .* row 2"),
        (host_batch(actions=np.ones(2)), r"expert\['actions'\] has 2 rows"),
        (host_batch(actions=[0, np.nan, 0]), r"expert\['actions'\] is nan at row 1"),
    ],
)
def test_a_bad_host_batch_is_refused_by_name(expert, message):
    with pytest.raises((TypeError, ValueError), match=message):
        paired_batch(host_batch(), expert)
