"""Starting a run from a trained state."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import is_key
from jaxrl.experiment.history.sweeps import Members, plain
from jaxrl.experiment.storage.checkpoints import by_name
from jaxrl.types import Spec


def check(state: Any) -> None:
    """Checks an argument named `state`."""
    if not hasattr(state, "config") or jax.tree_util.all_leaves([state]):
        raise TypeError(f"state must be an algorithm's, such as run.state, got {state!r}")


def config_of(state: Any, sweep: Any) -> Any:
    """The config that a state's members share, but for what is swept."""
    for field in dataclasses.fields(state.config):
        leaves = jax.tree.leaves(getattr(state.config, field.name))
        if field.name not in sweep and any(len(np.unique(x)) > 1 for x in leaves if np.ndim(x)):
            raise ValueError(
                f"state has several values of config.{field.name}; give a config, or take some "
                "members with run.select"
            )
    return jax.tree.map(lambda leaf: plain(np.ravel(leaf)[0]), state.config)


def learned(state: Any, template: Any, members: Members) -> dict[str, Any]:
    """The arrays that each member takes from a state: all but its config and its keys.

    `template` has the shapes of the members' fresh states.
    """
    if _spaces(state) != _spaces(template):
        raise ValueError(
            f"state was made for {state.spec}, but this run has {template.spec}; train both with "
            "the same env, which gives data its spaces"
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
        if len(leaf) not in (1, len(members.seeds), len(members)):
            raise ValueError(
                f"state has {len(leaf)} members, but seeds is {len(members.seeds)}; give as many, "
                "or take one with run.select"
            )
        return leaf[np.arange(len(members)) % len(leaf)]

    return {name: spread(name) for name in wanted}


def _spaces(state: Any) -> Any:
    """A state's spec, less its masks and its global state, which a run may or may not read."""
    spec = getattr(state, "spec", None)
    if not isinstance(spec, Spec):
        return spec
    return dataclasses.replace(spec, masked=False, global_state=None)


def adopt(fresh: Any, arrays: dict[str, Any]) -> Any:
    """A fresh state, with these of its arrays replaced."""
    leaves = [arrays.get(name, leaf) for name, leaf in by_name(fresh).items()]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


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
        if not name.startswith("config.") and not (hasattr(leaf, "dtype") and is_key(leaf))
    }
