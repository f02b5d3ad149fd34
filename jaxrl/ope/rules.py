"""Policies that are no JAX programs: an action's name, a table's column, or a Python function."""

import dataclasses
import numbers
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.algorithms.parts.logged import Served
from jaxrl.data import Episodes, columns, frames
from jaxrl.data.table_rows import INDEX, TableRows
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
    if hasattr(policy, "to_pandas") and not isinstance(policy, Episodes):  # Polars' or Arrow's.
        policy = policy.to_pandas()
        policy = policy.set_axis(data._table.whole_index(len(policy))) if data._table else policy
    if not hasattr(policy, "iloc") and not isinstance(
        policy, np.ndarray | jax.Array | list | tuple
    ):
        raise TypeError(
            "policy must be a jaxrl.Policy, such as run.policy(); a function; an action's name; or "
            f"a column of actions or probabilities. Got {type(policy).__name__}"
        )
    shape = (space.n,) if isinstance(space, Discrete) else space.shape
    if not hasattr(policy, "iloc") and np.shape(policy) == shape and _are_numbers(policy):
        return Rule.fixed(np.broadcast_to(np.asarray(policy, np.float64), (data.steps, *shape)))
    if not np.ndim(policy):
        return _constant(np.asarray(policy).item(), data)
    return Rule.fixed(_read(data._aligned("policy", policy), data))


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
    """Whether JAX can make one action of one observation with it."""
    try:
        action = jax.eval_shape(lambda: first_act(as_policy(function), data.spec))[1]
    except Exception:  # A function of a frame fails on an array in any way that it likes.
        return False
    return bool(action.size == np.prod(data.spec.action.shape))


def _called(function: Any, data: Episodes) -> NDArray[Any]:
    """What a function makes of a DataFrame of the features."""
    pandas, table = frames.pandas(), data._table or TableRows.in_order(data.steps)
    seen = frames.observations(data.spec, data.observation, table.features)
    if isinstance(space := data.spec.action, Candidates):
        seen["possible_actions"] = frames.candidates(space, data.observation, data.mask)
    frame = pandas.DataFrame(seen, pandas.Index(table.places, name=INDEX))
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
        return _indices(array.ravel(), space)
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
    places = {plain_name(label): i for i, label in enumerate(labels_of(space))}
    keys = names if places.keys() >= set(names) else [_PREFIX.sub("", name) for name in names]
    if found := {i: places[key] for i, key in enumerate(keys) if key in places}:
        probabilities = np.zeros((len(frame), space.n))
        probabilities[:, list(found.values())] = frame.iloc[:, list(found)]
        return probabilities
    if "action" not in names and len(names) > 1:
        raise ValueError(
            f"policy has the columns {listed(names)}; they must be named for the actions, "
            f"{listed(labels_of(space))}, or one must be named action"
        )
    return frame.iloc[:, names.index("action") if "action" in names else 0]


def _indices(actions: NDArray[Any], space: Discrete) -> NDArray[np.int64]:
    codes, distinct = frames.pandas().factorize(actions)
    places = {label: i for i, label in enumerate(labels_of(space))}
    index = np.array([*(places.get(label_of(x), -1) for x in distinct), -1])[codes]
    if (row := columns.first(index < 0)) is not None:
        raise ValueError(
            f"policy gives {actions[row]} at step {row}, which is none of the actions, "
            f"{listed(list(places))}"
        )
    return np.asarray(index)


def _are_numbers(values: Any) -> bool:
    return np.asarray(values).dtype.kind in "biuf"
