"""Policies that are no JAX programs: an action's name, a table's column, or a Python function."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.algorithms.parts.logged import Served
from jaxrl.data import Episodes, columns, frames
from jaxrl.data.table_rows import INDEX
from jaxrl.loops.policies import RandomPolicy, as_policy, first_act
from jaxrl.ope.log import without_position
from jaxrl.spaces import Candidates, Discrete, label_of, labels_of, listed, plain_name
from jaxrl.types import Policy

_PREFIX = re.compile(r"^(probability|propensity|prob|p)[_.]")


@dataclasses.dataclass(frozen=True)
class Rule:
    """What such a policy does at each step.

    Attributes:
        of: From Episodes to each step's discrete action as an index, its probabilities, or its
            continuous action.
        reads_features: Whether `of` takes other Episodes than those that the rule was made for.
    """

    of: Callable[[Episodes], NDArray[Any]]
    reads_features: bool = False

    @classmethod
    def fixed(cls, choices: NDArray[Any]) -> "Rule":
        return cls(lambda _: choices)


def resolved(policy: Any, data: Episodes) -> Policy | Rule:
    """The argument `policy`, as one of two kinds."""
    space = data.spec.action
    if isinstance(policy, Policy | Rule):
        return policy
    if isinstance(policy, str | numbers.Real):
        return _constant(policy, data)
    if callable(policy) and _is_traced(policy, data):
        return as_policy(policy)
    if callable(policy):
        return Rule(lambda own: _called(policy, own), reads_features=True)
    is_column = hasattr(policy, "iloc") or hasattr(policy, "to_pandas")
    is_array = isinstance(policy, np.ndarray | jax.Array | list | tuple)
    if isinstance(policy, Episodes) or not (is_column or is_array):
        raise TypeError(
            "policy must be a jaxrl.Policy, such as run.policy(); a function; an action's name; or "
            f"a column of actions or probabilities. Got {type(policy).__name__}"
        )
    shape = (space.n,) if isinstance(space, Discrete) else space.shape
    if is_array and np.shape(policy) == shape and _are_numbers(policy):
        return Rule.fixed(np.broadcast_to(np.asarray(policy, np.float64), (data.steps, *shape)))
    if is_array and not np.ndim(policy):
        return _constant(np.asarray(policy).item(), data)
    return Rule.fixed(_read(data._rows.aligned("policy", policy), data))


def name_of(policy: Any) -> str:
    """What a report calls the argument `policy`."""
    if isinstance(policy, str | numbers.Real):
        return "uniform" if policy == "uniform" else f"always {policy}"
    if isinstance(policy, Policy):
        prices = policy.prices.items() if isinstance(policy, Served) else ()
        name = vars(policy).get("_name", type(policy).__name__.lstrip("_"))
        return ", ".join([name, *(f"with {metric} priced at {x:g}" for metric, x in prices)])
    if callable(policy):
        return f"the function {getattr(policy, '__qualname__', type(policy).__name__)}"
    is_named = np.ndim(policy) == 1 and getattr(policy, "name", None)
    return f"the column {policy.name}" if is_named else "the given choices"


def _constant(action: Any, data: Episodes) -> Policy | Rule:
    space = data.spec.action
    labels = labels_of(space) if isinstance(space, Discrete) else ()
    if _has_ids(space) and action != "uniform":
        return Rule.fixed(_positions(np.full(data.steps, action), data))
    if label_of(action) in labels:
        if action == "uniform":
            raise ValueError("policy is 'uniform', which is also an action; give probabilities")
        return Rule.fixed(np.full(data.steps, labels.index(label_of(action))))
    if action == "uniform":
        return RandomPolicy(data.spec)
    if not labels and not isinstance(action, str):
        return Rule.fixed(np.full((data.steps, *space.shape), action, np.float64))
    options = f", or one of the actions, {listed(labels)}" * bool(labels)
    raise ValueError(f"policy must be 'uniform' if it is a word{options}; got {action!r}")


def _is_traced(function: Any, data: Episodes) -> bool:
    """Whether JAX can make one action of one observation with it, and that is no label."""
    space, answers = data.spec.action, []

    def noting(observation: Any) -> Any:
        answers.append(function(observation))
        return answers[0]

    try:
        action = jax.eval_shape(lambda: first_act(as_policy(noting), data.spec))[1]
    except Exception:  # A function of a frame fails on an array in any way that it likes.
        return False
    if action.size != np.prod(space.shape):
        return False
    if not isinstance(space, Discrete) or isinstance(answers[0], jax.Array):
        return True
    # It gives a constant, as it would for a frame too.
    label, positions = label_of(np.ravel(answers[0])[0]), labels_of(Discrete(space.n, space.start))
    labels = list(data._rows.ids if _has_ids(space) else labels_of(space))
    if label not in labels or label not in positions:
        return label not in labels
    if _has_ids(space) or labels.index(label) != positions.index(label):
        raise ValueError(
            f"policy always gives {label}, which may be an action's name or its position; give the "
            "name itself as the policy"
        )
    return True


def _called(function: Any, data: Episodes) -> NDArray[Any]:
    """What a function makes of a DataFrame of the features."""
    pandas, table = frames.pandas(), data._rows
    seen = frames.observations(data.spec, data.observation, table)
    if isinstance(space := data.spec.action, Candidates):
        seen["possible_actions"] = frames.candidates(space, data.observation, data.mask, table)
    frame = pandas.DataFrame(seen, pandas.Index(table.labels, name=INDEX))
    model = getattr(function, "__self__", None)  # A scikit-learn model says what it reads.
    try:
        read = list(getattr(model, "feature_names_in_", frame.columns))
        answer = function(frame[read])
    except Exception as error:
        error.add_note(
            "policy is no JAX function from one observation to an action, so it was called with a "
            f"DataFrame of the features {listed(list(frame.columns))}."
        )
        raise
    if not np.ndim(answer):
        answer = np.full(data.steps, answer)
    if len(answer) != data.steps:
        raise ValueError(f"policy gives {len(answer):,} rows for a frame of {data.steps:,}")
    if hasattr(answer, "iloc") and answer.index.name == INDEX:
        answer = answer if answer.index.equals(frame.index) else table.aligned("policy", answer)
    elif np.ndim(answer) == 2 and hasattr(model, "classes_"):
        answer = pandas.DataFrame(np.asarray(answer), columns=model.classes_)  # type: ignore[union-attr]
    return _read(answer, data)


def _read(column: Any, data: Episodes) -> NDArray[Any]:
    """A Rule's choices, from labels, probabilities or continuous actions for each step."""
    space = data.spec.action
    if hasattr(column, "columns"):
        column = _of_frame(column, space)
    array = np.asarray(column)
    if not isinstance(space, Discrete):
        if array[0].size != np.prod(space.shape) or not _are_numbers(array):
            raise ValueError(f"policy has {array.dtype} of shape {array.shape}, for {space}")
        return array.astype(np.float64).reshape(data.steps, *space.shape)
    if array.size == len(array) and space.n > 1:
        return (
            _positions(array.ravel(), data) if _has_ids(space) else _indices(array.ravel(), space)
        )
    if (array := without_position(array)).shape[1:] != (space.n,) or not _are_numbers(array):
        raise ValueError(
            f"policy has shape {array.shape}, but probabilities need {data.steps, space.n}, or "
            f"{(space.n,)}"
        )
    return np.asarray(array, np.float64)


def _of_frame(frame: Any, space: Any) -> Any:
    """The actions' probabilities, by the columns' names; or else the column `action`."""
    names = [plain_name(label_of(name)) for name in frame.columns]
    if not isinstance(space, Discrete):
        own = [i for i, name in enumerate(names) if name.partition(".")[0] == "action"]
        return frame.iloc[:, own] if own else frame
    found = _named_for_actions(frame, space)
    if _has_ids(space) and not {"action", "probability_0"} <= {*names}:
        found = {}  # Only in what `predict` gives are such names sure to be positions.
    if found:
        probabilities = np.zeros((len(frame), space.n))
        probabilities[:, list(found.values())] = frame.iloc[:, list(found)]
        return probabilities
    if "action" not in names and len(names) > 1:
        each = f"they must be named for the actions, {listed(labels_of(space))}, or "
        each *= not _has_ids(space)
        raise ValueError(f"policy has the columns {listed(names)}; {each}one must be named action")
    return frame.iloc[:, names.index("action") if "action" in names else 0]


def _named_for_actions(frame: Any, space: Discrete) -> dict[int, int]:
    """The action of each column that has one. Spelling is let off only if that merges no labels."""
    labels = labels_of(space)
    spell = plain_name if len({*map(plain_name, labels)}) == len(labels) else str
    places = {spell(label): i for i, label in enumerate(labels)}
    names = [spell(label_of(name)) for name in frame.columns]
    keys = names if places.keys() >= set(names) else [_PREFIX.sub("", name) for name in names]
    return {i: places[key] for i, key in enumerate(keys) if key in places}


def _has_ids(space: Any) -> bool:
    return isinstance(space, Candidates) and space.key is not None


def _positions(ids: NDArray[Any], data: Episodes) -> NDArray[np.int64]:
    """Where the candidate of each of these names is in its step's list."""
    if (table := data._rows).candidates is None:
        raise ValueError(
            "policy names candidates, but data lacks their ids; load it from its table"
        )
    matches = table.candidates == _places(ids, table.ids)[:, None]
    matches &= table.candidates >= 0
    if (row := columns.first(~matches.any(axis=1))) is not None:
        offered = listed([table.ids[code] for code in table.candidates[row] if code >= 0])
        raise ValueError(f"policy gives {ids[row]} at step {row}, whose candidates are {offered}")
    return np.asarray(matches.argmax(axis=1))


def _places(values: NDArray[Any], labels: Sequence[str]) -> NDArray[np.int64]:
    """Where each value is among the labels, or −1."""
    codes, distinct = frames.pandas().factorize(values)
    places = {label: i for i, label in enumerate(labels)}
    return np.asarray(np.array([*(places.get(label_of(x), -1) for x in distinct), -1])[codes])


def _indices(actions: NDArray[Any], space: Discrete) -> NDArray[np.int64]:
    index = _places(actions, labels_of(space))
    if (row := columns.first(index < 0)) is not None:
        raise ValueError(
            f"policy gives {actions[row]} at step {row}, which is none of the actions, "
            f"{listed(labels_of(space))}"
        )
    return index


def _are_numbers(values: Any) -> bool:
    return np.asarray(values).dtype.kind in "biuf"
