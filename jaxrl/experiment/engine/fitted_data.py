"""The data that a run learns from, in the spaces that it learns in."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.data import Episodes, OnDisk, summaries
from jaxrl.data.mixtures import aligned, as_read
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.resolution import Stored
from jaxrl.experiment.storage import descriptions
from jaxrl.types import Features, Spec


def of(call: Arguments, stored: Stored, of_env: Spec | None) -> Any:
    """It takes the env's spaces, or failing that a given state's."""
    data: Any = call.data
    if isinstance(data, Mapping):
        data = as_read(data, getattr(call.algorithm, "DATASETS", {}))
    data = _with_slots(data, descriptions.spec_in(stored))
    if of_env is not None:
        data = _with_spec("data", data, of_env)
    elif isinstance(learned_in := getattr(call.state, "spec", None), Spec):
        data = _with_spec("data", data, learned_in, "state")
    elif not stored:
        _check_settled(data)
    return aligned("data", data) if isinstance(data, Mapping) else data


def _check_settled(data: Any) -> None:
    for part in data.values() if isinstance(data, Mapping) else [data]:
        if isinstance(part, Episodes) and summaries.may_be_discrete(part._record):
            raise ValueError(f"data: {summaries.WHOLE_FLOATS}")


def with_masks(data: Any) -> Any:
    """The data with the masks that its samplers read."""
    if isinstance(data, Episodes):
        return data._with_masks()
    return data if isinstance(data, OnDisk) else {k: with_masks(own) for k, own in data.items()}


def _with_slots(data: Any, begun: Spec | None) -> Any:
    """A table with the inputs for its features that the run began with."""
    if isinstance(data, Mapping):
        return {key: _with_slots(own, begun) for key, own in data.items()}
    own, kept = data.spec.observation, begun and begun.observation
    if not (
        isinstance(data, Episodes) and isinstance(own, Features) and isinstance(kept, Features)
    ):
        return data
    if (own.names, own.categories) != (kept.names, kept.categories):
        return data
    return data._replace(spec=dataclasses.replace(data.spec, observation=kept))


def _with_spec(name: str, data: Any, spec: Spec, owner: str = "env") -> Any:
    if isinstance(data, Mapping):
        return {key: _with_spec(f"{name}[{key!r}]", own, spec, owner) for key, own in data.items()}
    try:
        return data._with_spec(spec) if isinstance(data, OnDisk) else data.with_spec(spec)
    except ValueError as error:
        raise ValueError(f"{name} does not fit {owner}: {error}") from None
