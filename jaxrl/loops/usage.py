"""Which of a config's numbers a loop reads as it trains. The others count only at the start."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial

from jaxrl.loops import learner, offline, staleness
from jaxrl.types import Spec


def read_online(loop: learner.Learner, start: Partial) -> set[str]:
    """The fields that matter in an env, given what makes the first state."""
    return _read(lambda state: staleness.online_step(staleness.given(state), loop), start)


def read_offline(loop: offline.Offline, spec: Spec, start: Partial) -> set[str]:
    """Likewise on data, other than through the sampler."""
    algorithm = loop._prepare.algorithm
    given = Partial(algorithm.update), Partial(algorithm.policy), spec
    shapes = offline.outline(loop)[1].batch()

    def step(state: Any) -> Any:
        batch = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes)
        return staleness.offline_step(staleness.given(state), *given, batch)

    return _read(step, start)


def _read(step: Callable[[Any], Any], start: Partial) -> set[str]:
    """Those on which any of the results depends, other than the config that they pass on."""
    state = jax.eval_shape(lambda own: own(), start)
    traced, results = jax.make_jaxpr(step, return_shape=True)(state)
    counts = [_field(path) is None for path, _ in jax.tree.leaves_with_path(results)]
    fields = (_field(path) for path, _ in jax.tree.leaves_with_path(state))
    return set(filter(None, itertools.compress(fields, dce_jaxpr(traced.jaxpr, counts)[1])))


def _field(path: Any) -> str | None:
    """The field of the config that a leaf is in, if any."""
    names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return next((after for name, after in itertools.pairwise(names) if name == "config"), None)
