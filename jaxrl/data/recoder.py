"""Moving a table's steps to other spaces, by the names of features, categories and actions."""

import dataclasses
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.labels import space_of
from jaxrl.data.steps import UNTRIED, Steps
from jaxrl.spaces import Box, Candidates, Discrete, Features, Items, Space, Spec, labels_of, listed


def adopted(own: Spec, wanted: Spec) -> Spec:
    """The spec that data takes for `wanted`: an env's plain spaces leave a table its names."""
    observation, action = wanted.observation, wanted.action
    if isinstance(own.observation, Features) and not isinstance(observation, Features):
        if own.observation.categories:
            raise ValueError(
                f"the features {listed(list(own.observation.categories))} have labels, but the "
                f"spec's observations are {observation}"
            )
        if isinstance(observation, Box) and observation.shape == own.observation.shape:
            observation = own.observation
    has_labels = isinstance(own.observation, Features) or _names(own.action)
    if has_labels and isinstance(own.action, Discrete) and isinstance(action, Discrete):
        action = _named(action, own.action)
        if own._is_unordered and action != wanted.action:
            raise ValueError(
                f"its actions are {listed(labels_of(own.action))}, and nothing says which of the "
                "env's each is. List them in the env's order: for a table as actions=[...] "
                "(--actions), and otherwise as the names of a Discrete in a Spec"
            )
    if isinstance(items := own.action, Items) and type(action) is Discrete:
        places = items._positions(labels_of(action))
        if places.min() >= 0:
            action = Items.of(action, items.features, items.values[places], items.key)
    if isinstance(own.action, Candidates) != isinstance(action, Candidates):
        raise ValueError(f"its actions are {own.action}, but the spec's are {action}")
    return dataclasses.replace(wanted, observation=observation, action=action)


def recoded(steps: Steps, old: Spec, new: Spec) -> tuple[Steps, list[str]]:
    """The steps with the new spec's order of features and its codes, and warnings about that."""
    rows, spare, warnings = steps.rows, steps.spare, []
    before, after = old.observation, new.observation
    if isinstance(before, Features) and isinstance(after, Features) and before != after:
        if not (shared := set(before.names) & set(after.names)):
            raise ValueError(f"it has {before}, but the spec has {after}")
        if absent := [name for name in after.names if name not in shared]:
            warnings.append(f"it lacks the features {listed(absent)}, which count as missing")
        rows = rows.replace(observation=_features(rows.observation, before, after))
        spare = _features(spare, before, after)

    is_table = isinstance(before, Features) or _names(old.action)
    if is_table and isinstance(old.action, Discrete) and rows.action is not None:
        index = rows.action - old.action.start
        if isinstance(new.action, Discrete) and old.action != new.action:
            places = _places(old.action, new.action)
            _check_items(old.action, new.action, places)
            if (row := columns.first(places[index] < 0)) is not None:
                label = labels_of(old.action)[index[row]]
                raise ValueError(f"action is {label} at row {row}, which is outside {new.action}")
            masks = {
                n: _mask(getattr(rows, n), places, new.action.n) for n in ("mask", "next_mask")
            }
            rows = rows.replace(action=places[index] + np.int32(new.action.start), **masks)
            if isinstance(rows.extras, dict) and UNTRIED in rows.extras:
                untried = ~_mask(~rows.extras[UNTRIED].astype(bool), places, new.action.n)
                rows = rows.replace(extras=rows.extras | {UNTRIED: untried})
        elif isinstance(new.action, Box):
            if (numbers := _numbers(old.action)) is None:
                raise ValueError(f"its actions are {old.action}, but the spec's are {new.action}")
            rows = rows.replace(action=numbers[index])
    return steps.replace(rows=rows, spare=spare), warnings


def widened(spec: Spec, other: Spec) -> Spec:
    """`spec`, with each space stretched over the other's, where the two are of one kind."""
    if isinstance(a := spec.action, Candidates) and isinstance(b := other.action, Candidates):
        both = Candidates(max(a.n, b.n), features=_widened(a.features, b.features), key=a.key)
        own = _widened(a._own(spec.observation), b._own(other.observation))
        return Spec(both._beside(own), both, masked=True)
    observation, structure = spec.observation, jax.tree.structure(spec.observation)
    if structure == jax.tree.structure(other.observation):  # type: ignore[operator]
        observation = jax.tree.map(_widened, observation, other.observation)
    action, masked = _widened(spec.action, other.action), spec.masked or other.masked
    is_unordered = spec._is_unordered or (other._is_unordered and action != spec.action)
    return Spec(observation, action, masked=masked, _is_unordered=is_unordered)


def _named(space: Discrete, own: Discrete) -> Discrete:
    """An env's actions with the data's labels, in order, unless those are the env's numbers."""
    labels = labels_of(own)
    shared = set(labels) & set(labels_of(space))
    if space.names or len(shared) == own.n:
        return space
    if _numbers(own) is None and own.n != space.n:
        raise ValueError(f"its actions are {own}, but the spec's are {space}")
    # Among the env's own numbers, another is a mistake, which recoding finds. Doses of 0, 10 and
    # 20 share only their first with the env.
    are_foreign = not shared or (shared == {labels[0]} == {str(space.start)} and own.n > 2)
    if own.n == space.n and (are_foreign or _numbers(own) is None):
        return dataclasses.replace(space, names=labels)
    return space


def items_as(items: Items, features: Features) -> Items:
    """The same items, with their features in another space."""
    if lacking := [name for name in features.names if name not in items.features.names]:
        raise ValueError(f"its action_features lack {listed(lacking)}")
    return Items.of(items, features, _features(items.values, items.features, features), items.key)


def _check_items(old: Discrete, new: Discrete, places: NDArray[np.int32]) -> None:
    if isinstance(old, Items) and isinstance(new, Items):
        own, theirs = _features(old.values, old.features, new.features), new.values[places]
        differs = ~np.isclose(own, theirs, equal_nan=True) & (places >= 0)[:, None]
        if (item := columns.first(differs)) is not None:
            raise ValueError(f"its item {labels_of(old)[item]} has other features than the spec's")


def _all_items(a: Items, b: Items) -> Items:
    features, labels = _widened(a.features, b.features), _union(labels_of(a), labels_of(b))
    values = np.concatenate([_features(x.values, x.features, features) for x in (a, b)])
    firsts = np.append(np.arange(a.n), a.n + np.flatnonzero(a._positions(labels_of(b)) < 0))
    return Items.of(space_of(labels), features, values[firsts], a.key)


def _widened(a: Any, b: Any) -> Any:
    if isinstance(a, Items | Candidates) or isinstance(b, Items | Candidates):
        if type(a) is not type(b):
            raise ValueError(f"one part's actions are {a}, and another's are {b}")
        return _all_items(a, b)
    if isinstance(a, Features) and isinstance(b, Features):
        categories = {n: _union(a.categories.get(n, ()), own) for n, own in b.categories.items()}
        categories = {**a.categories, **categories}
        slots = dict(zip(a.names, a.slots, strict=True))
        for name, count in zip(b.names, b.slots, strict=True):
            slots[name] = max(slots.get(name, 0), count, len(categories.get(name, ())))
        return Features(list(slots), categories, list(slots.values()))
    if isinstance(a, Discrete) and isinstance(b, Discrete):
        if a.names or b.names:
            names = _union(labels_of(a), labels_of(b))
            return Discrete(len(names), 0, names)
        start = min(a.start, b.start)
        return Discrete(max(a.start + a.n, b.start + b.n) - start, start)
    if type(a) is Box and isinstance(b, Box) and a.low.size == b.low.size:
        if isinstance(b, Features):
            return b
        low, high = b.low.reshape(a.shape), b.high.reshape(a.shape)
        return Box(np.minimum(a.low, low), np.maximum(a.high, high), a.shape, a.dtype)
    return a


def _features(values: NDArray[np.float32], old: Features, new: Features) -> NDArray[np.float32]:
    moved = np.full((len(values), len(new.names)), np.nan, np.float32)
    places = {name: i for i, name in enumerate(old.names)}
    for i, name in enumerate(new.names):
        if name not in places or np.isnan(column := values[:, places[name]]).all():
            continue
        if (name in old.categories) != (name in new.categories):
            raise ValueError(
                f"the feature {name} has labels on one side and numbers on the other; load both "
                f'with columns={{"categorical": "{name}"}}'
            )
        if name in new.categories:
            codes = {label: code for code, label in enumerate(new.categories[name])}
            table = np.array([*(codes.get(x, np.nan) for x in old.categories[name]), np.nan])
            column = table[np.nan_to_num(column, nan=-1).astype(int)]
        moved[:, i] = column
    return moved


def _places(old: Discrete, new: Discrete) -> NDArray[np.int32]:
    """Where each old action is among the new, or −1."""
    # An env's numbers for actions that a table names.
    labels = labels_of(
        new if old.names or _numbers(new) is not None else Discrete(new.n, new.start)
    )
    places = {label: i for i, label in enumerate(labels)}
    return np.array([places.get(label, -1) for label in labels_of(old)], np.int32)


def _mask(mask: Any, places: NDArray[np.int32], width: int) -> Any:
    if mask is None:
        return None
    moved = np.zeros((len(mask), width), bool)
    moved[:, places[places >= 0]] = mask[:, places >= 0]
    return moved


def _names(space: Space) -> tuple[str, ...] | None:
    return space.names if isinstance(space, Discrete) else None


def _numbers(space: Any) -> NDArray[np.float32] | None:
    try:
        return np.array(labels_of(space), np.float32)
    except ValueError:
        return None


def _union(a: Any, b: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*a, *b]))
