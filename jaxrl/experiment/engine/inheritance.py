"""Starting a run from a trained state."""

import dataclasses
import hashlib
import re
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import is_key
from jaxrl._helpers.trees import by_name, take
from jaxrl.algorithms.parts.states import State
from jaxrl.experiment.history.sweeps import Members, plain
from jaxrl.types import Spec

# The arrays of a state that its config decides.
_SETTING = re.compile(r"^config\.|preprocessor\.normalizer\.limit$")


def check(state: Any, algorithm: Any) -> None:
    """Checks an argument named `state`."""
    if not hasattr(state, "config") or jax.tree_util.all_leaves([state]):
        raise TypeError(f"state must be an algorithm's, such as run.state, got {state!r}")
    is_clone = hasattr(algorithm, "from_clone")
    if not is_clone and not is_kind_of(state.config, algorithm.Config):
        raise TypeError(
            f"state is another algorithm's, from {type(state).__module__}; only an algorithm with "
            "from_clone, such as ppo or sac, can start from another's, and only from bc's"
        )


def is_kind_of(config: Any, kind: Any) -> bool:
    """Whether a config is an instance of a class, or was before a notebook's cell was run again."""
    bases = [(base.__module__, base.__name__) for base in type(config).__mro__]
    return not isinstance(kind, type) or (kind.__module__, kind.__name__) in bases


def is_clone_for(algorithm: Any, state: Any) -> bool:
    """Whether a state is another algorithm's, from which this one may start its actor."""
    is_foreign = state is not None and not is_kind_of(state.config, algorithm.Config)
    return is_foreign and hasattr(algorithm, "from_clone")


def for_each(state: Any, members: Members) -> Any:
    """A state with a leading axis of members, from one for all or for each seed."""
    state = state if np.ndim(state.updates) else take(state, None)
    _check_count(count := len(state.updates), len(members.seeds), len(members))
    return take(state, np.arange(len(members)) % count)


def check_spaces(state: Any, spec: Any) -> None:
    """Refuses a state that was made for other spaces than a run's."""
    if _spaces(getattr(state, "spec", None)) != _spaces(spec):
        raise ValueError(
            f"state was made for {state.spec}, but this run has {spec}; train both with the same "
            "env, which gives data its spaces"
        )


def settings_of(state: Any, replaced: Collection[str]) -> dict[str, Any]:
    """The settings that a state's members share, less some that are to be replaced."""
    names = [field.name for field in dataclasses.fields(state.config) if field.name not in replaced]
    for name in names:
        leaves = jax.tree.leaves(getattr(state.config, name))
        if any(len(np.unique(x)) > 1 for x in leaves if isinstance(x, np.ndarray | jax.Array)):
            raise ValueError(
                f"state has several values of config.{name}; give that setting, or take some "
                "members with run.select"
            )
    first = jax.tree.map(lambda leaf: plain(np.ravel(leaf)[0]), state.config)
    return {name: getattr(first, name) for name in names}


def learned(state: Any, template: Any, members: Members) -> dict[str, Any]:
    """The arrays that each member takes from a state: all but its config and its keys.

    `template` has the shapes of the members' fresh states.
    """
    check_spaces(state, getattr(template, "spec", None))
    if isinstance(template, State) and _reading(state) != _reading(template):
        raise ValueError(
            "state learned from observations that were read in another way; leave "
            "config.divide_bytes and config.scale_observations as they were"
        )
    given, wanted = _inherited(state), _inherited(template)
    for name in sorted(given.keys() ^ wanted.keys()):
        raise ValueError(f"state and config disagree on whether there is a state.{name}")

    def spread(name: str) -> Any:
        leaf, like = np.asarray(given[name]), wanted[name]
        leaf = leaf if leaf.ndim == like.ndim else leaf[None]
        if (leaf.shape[1:], leaf.dtype) != (like.shape[1:], like.dtype):
            raise ValueError(
                f"state.{name} is {leaf.dtype}{list(leaf.shape[1:])}, but config makes it "
                f"{like.dtype}{list(like.shape[1:])}"
            )
        _check_count(len(leaf), len(members.seeds), len(members))
        return leaf[np.arange(len(members)) % len(leaf)]

    return {name: spread(name) for name in wanted}


def _reading(state: State) -> tuple[Any, bool]:
    return state.preprocessor.spec.observation, state.preprocessor.scale


def _check_count(count: int, seeds: int, members: int) -> None:
    if count not in (1, seeds, members):
        raise ValueError(
            f"state has {count} members, but seeds is {seeds}; give as many, or take one with "
            "run.select"
        )


def _spaces(spec: Any) -> Any:
    """A spec, less its masks, its global state and its other side, which a run may not have."""
    if not isinstance(spec, Spec):
        return spec
    return dataclasses.replace(spec._bare()._for_one_side(), masked=False, global_state=None)


def fingerprint(state: Any) -> str:
    """Enough to notice that a run is resumed from another state."""
    digest = hashlib.sha256()
    for leaf in _inherited(state).values():
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:16]


def _inherited(state: Any) -> dict[str, Any]:
    return {
        name: leaf
        for name, leaf in by_name(state).items()
        if not _SETTING.search(name) and not (hasattr(leaf, "dtype") and is_key(leaf))
    }
