"""Discrete actions that are labels, such as "mail" or the doses 10, 20 and 50."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.spaces import Discrete, Spec, label_of, labels_of, listed, natural
from jaxrl.types import Transition

_FEW_ACTIONS = 10


def space_of(labels: Sequence[str]) -> Discrete:
    """A space of these actions, in this order. Consecutive numbers need no names."""
    start = int(labels[0]) if re.fullmatch(r"-?\d{1,9}", labels[0]) else 0
    plain = Discrete(len(labels), start)
    return plain if labels_of(plain) == tuple(labels) else Discrete(len(labels), 0, tuple(labels))


def check_some_known(name: str, had: NDArray[np.bool_], known: NDArray[np.bool_]) -> None:
    """Refuses a feature that had labels in several rows, if a policy knows none of them."""
    if had.sum() > 1 and not known.any():
        raise ValueError(
            f"the policy never saw any of the labels of {name}, which may be spelled or coded "
            "in another way here; if they are all truly new, leave that column blank"
        )


def united(labels: Iterable[str]) -> Discrete:
    """The space that `encode` would give to data with these actions."""
    ordered = sorted(set(labels), key=natural)
    if all(re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in ordered):
        numbers = sorted(map(int, ordered))
        if _are_positions(numbers, None):
            return Discrete(numbers[-1] - numbers[0] + 1, numbers[0])
    return Discrete(len(ordered), 0, tuple(ordered))


def spelled_out(spec: Spec) -> Spec:
    """A spec whose discrete actions have names, be they only their numbers."""
    assert isinstance(spec.action, Discrete)
    named = dataclasses.replace(spec.action, names=labels_of(spec.action))
    return dataclasses.replace(spec, action=named)


def encode(rows: Transition, spec: Spec | None) -> tuple[Transition, Discrete | None]:
    """If the actions are labels, the rows with each one's position instead, and their space."""
    if isinstance(rows.action, Mapping | tuple) and spec and not isinstance(spec.action, Discrete):
        return rows, None
    if (action := as_column(rows.action)) is None:
        return rows, None
    is_text, is_masked = action.dtype.kind in "UST", rows.mask is not None
    if (is_masked and not is_text) or (space := space_for(np.unique(action), spec)) is None:
        return rows, None
    if is_masked and not (spec and space.names == getattr(spec.action, "names", None)):
        raise ValueError(
            "action has labels, so mask needs their order: give as env a Spec whose action is "
            'like Discrete(2, names=("left", "right"))'
        )
    return rows.replace(action=positions(action, space)), space


def as_column(given: Any) -> Any:
    """Actions as a vector, if they are one integer or one text for each row; or else None."""
    try:
        action = np.asarray(given)
    except ValueError:  # It is ragged, and reading it says where.
        return None
    if not action.ndim or not action.size or action.size != len(action):
        return None
    if action.dtype.kind in "OU":  # Beside text, NumPy would spell a NaN out.
        action = _plain(np.asarray(given, object).ravel())
    return action.ravel() if action.dtype.kind in "USTiu" else None


def space_for(values: Any, spec: Spec | None) -> Discrete | None:
    """The space for these distinct actions, if they are labels."""
    if values.dtype.kind in "iu" and _are_positions(values, spec):
        return None
    names = spec.action.names if spec and isinstance(spec.action, Discrete) else None
    names = names or tuple(sorted(set(_texts(values)) - {""}, key=natural)) or ("blank",)
    return Discrete(len(names), 0, names)


def positions(action: Any, space: Discrete) -> Any:
    """Where each of a vector of labels is in a space."""
    values, codes = np.unique(action, return_inverse=True)
    if "" in (found := _texts(values)):
        raise ValueError(f"action is blank at row {(codes == found.index('')).argmax()}")
    places = {label: i for i, label in enumerate(labels_of(space))}
    index = np.array([places.get(label, -1) for label in found], np.int32)[codes]
    if (row := columns.first(index < 0)) is not None:
        label = found[codes[row]]
        raise ValueError(f"action is {label} at row {row}, which is none of {listed(list(places))}")
    return index


def need_order(space: Any) -> bool:
    """Whether actions are words, whose order in an env only their author can know."""
    names = [name.casefold() for name in getattr(space, "names", None) or ()]
    are_numbers = all(re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", name) for name in names)
    return len(names) > 1 and not are_numbers and names != ["false", "true"]


def with_found(spec: Spec, space: Discrete) -> Spec:
    """A spec with the labels that were found in some data, in the alphabet's order."""
    is_known = getattr(spec.action, "names", None) == space.names
    is_unordered = spec._is_unordered if is_known else need_order(space)
    return dataclasses.replace(spec, action=space, _is_unordered=is_unordered)


def _texts(values: Any) -> list[str]:
    return [label_of(x.decode() if isinstance(x, bytes) else x) for x in values.tolist()]


def _plain(action: Any) -> Any:
    """An array of Python's objects, as text or as numbers."""
    values = action.tolist()
    if not any(isinstance(value, str) for value in values):
        return np.array(values) if all(map(np.isscalar, values)) else action
    # pandas has None, NaN and NA for a blank.
    return np.array([x if isinstance(x, str | int | np.integer) else "" for x in values], str)


def _are_positions(values: Any, spec: Spec | None) -> bool:
    """Whether the distinct numbers that were logged count an env's actions."""
    low, high = int(values[0]), int(values[-1])
    if high - low + 1 == len(values):
        return True
    if spec is not None:
        space = spec.action
        return not isinstance(space, Discrete) or space.start <= low <= high < space.start + space.n
    # From 0 with a few left out, they are an env's, of which the policy never took some.
    return low == 0 and high < max(2 * len(values) - 1, _FEW_ACTIONS)


def are_from_a_list(actions: NDArray[Any], propensities: NDArray[Any]) -> bool:
    """Whether these numbers' propensities are probabilities, and not densities.

    The numbers then repeat. Rounded draws do too, but the mean of 1 / p tells them apart: it is the
    number of choices for probabilities, and the width of the range for densities.
    """
    count, known = len(np.unique(actions)), propensities[propensities > 0]
    if 3 * count > len(actions) or not len(known) or known.max() > 1 + 1e-6:
        return False
    return count <= 20 or bool(np.mean(1 / known) > count / 2)
