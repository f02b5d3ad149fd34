import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.data import ReplayBuffer
from tests.helpers import assert_identical

KEY = jax.random.key(0)


def numbered(start, stop):
    numbers = np.arange(start, stop, dtype=np.int32)
    return {"number": numbers, "twice": np.float32(np.stack([numbers, numbers], axis=1))}


def contents(buffer, state):
    """The numbers in the buffer, oldest first."""
    slots = (state.head - state.size + jnp.arange(state.size)) % buffer.capacity
    rows = buffer.gather(state, slots)
    np.testing.assert_array_equal(rows["twice"].T, [rows["number"]] * 2)
    return rows["number"].tolist()


@pytest.mark.tiers(quick=2, ci=2)
@pytest.mark.parametrize(
    "counts",
    [[3, 3, 3, 3, 3, 3, 2], [2, 20, 1], [7, 7, 14], [1, 0, 6, 1], [5, 8, 4, 9, 1, 6]],
    ids=str,
)
def test_it_holds_what_a_plain_list_would(counts):
    buffer, added = ReplayBuffer(7, 2), 0
    state = buffer.init(numbered(0, 1))
    for count in counts:
        state = jax.jit(buffer.add)(state, numbered(added, added + count))
        added += count
        assert contents(buffer, state) == list(range(added))[-7:]
        assert buffer.ready(state) == (added >= 2)


def test_every_dtype_and_bit_pattern_survives():
    rows = {
        "float": np.float32([[np.nan, -0.0], [1e-45, np.inf]]),
        "int": np.int32([-(2**31), 2**31 - 1]),
        "flags": np.array([[True, False], [False, True]]),
        "nested": ({"image": np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)}, None),
        "half": jnp.bfloat16([1.5, -2]),
        "wide": np.float32(np.arange(1200).reshape(2, 600)),
        "empty": np.zeros((2, 0), np.float32),
    }
    buffer = ReplayBuffer(5, 2)
    state = jax.jit(buffer.add)(buffer.init(rows), rows)
    result = jax.jit(buffer.gather)(state, jnp.arange(2))
    assert_identical(result, rows)
    assert np.asarray(result["float"]).tobytes() == rows["float"].tobytes()


@pytest.mark.parametrize("wrap", [lambda image: image, lambda image: {"image": image}])
def test_images_take_one_byte_a_pixel(wrap):
    state = ReplayBuffer(10, 2).init(wrap(np.zeros((1, 8, 8, 3), np.uint8)))
    assert sum(array.nbytes for array in state.storage.values()) == 10 * 8 * 8 * 3


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("added", [1, 5, 30])
def test_filled_slots_are_sampled_evenly_and_empty_ones_never(added):
    buffer = ReplayBuffer(12, 10)
    state = buffer.init(numbered(0, 1))
    state = state.replace(storage=jax.tree.map(lambda x: x + np.nan, state.storage))
    state = buffer.add(state, numbered(0, added))
    rows = jax.vmap(buffer.sample, (None, 0))(state, jax.random.split(KEY, 5000))
    numbers, counts = np.unique(rows["twice"][..., 0], return_counts=True)
    assert numbers.tolist() == list(range(added))[-12:]
    np.testing.assert_allclose(counts, 50_000 / len(numbers), atol=4 * np.sqrt(counts.mean()))


def test_the_cpus_gather_equals_the_plain_one(monkeypatch):
    buffer = ReplayBuffer(50, 20)
    state = buffer.add(buffer.init(numbered(0, 1)), numbered(0, 50))
    on_cpu = buffer.sample(state, KEY)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    assert_identical(buffer.sample(state, KEY), on_cpu)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"twice": np.zeros((2, 3), np.float32)}, r"rows\['twice'\] has rows of float32\[3\]"),
        ({"number": np.zeros(2, np.float32)}, r"rows\['number'\] .* was made for int32"),
        ({"twice": np.zeros((3, 2), np.float32)}, r"rows\['twice'\] has shape \(3, 2\)"),
        ({"number": 1}, r"rows\['number'\] has shape \(\)"),
        ({"more": np.zeros(2)}, "rows has the fields .*more"),
    ],
)
def test_rows_of_another_form_are_refused_by_field(changes, message):
    buffer = ReplayBuffer(5, 2)
    with pytest.raises(ValueError, match=message):
        buffer.add(buffer.init(numbered(0, 1)), numbered(0, 2) | changes)


@pytest.mark.parametrize(
    ("sizes", "name"), [((0, 1), "capacity"), ((2**31, 1), "capacity"), ((4, 5), "batch_size")]
)
def test_bad_sizes_are_refused(sizes, name):
    with pytest.raises(ValueError, match=name):
        ReplayBuffer(*sizes)
