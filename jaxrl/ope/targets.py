"""What the evaluated policy would do in each logged row."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.trees import in_pieces, take
from jaxrl.algorithms.parts.items import have_features
from jaxrl.algorithms.parts.logged import Served
from jaxrl.data import Episodes, columns, labels, recoder
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.loops.policies import notice_edits
from jaxrl.ope.items import Drawn
from jaxrl.ope.log import Floats, checked_probabilities
from jaxrl.ope.rules import Rule
from jaxrl.spaces import Candidates, Items, labels_of, listed, own_features
from jaxrl.types import Discrete, Features, Policy, Spec, TimeStep

# The draws that stand in for a distribution that is continuous, or that a policy does not give.
_CONTINUOUS_DRAWS, _DISCRETE_DRAWS = 8, 100
# The most rows that are asked about at once, and the most probabilities.
_MOST_ROWS, _MOST_ENTRIES = 4096, 2**21


def matched(policy: Policy | Rule, data: Episodes) -> tuple[Policy | Rule, Episodes]:
    """The policy among the data's items, and the data in the order that the policy learned in."""
    if not isinstance(spec := getattr(policy, "spec", None), Spec) or spec == data.spec:
        return policy, data
    own, theirs = spec.action, data.spec.action
    try:
        if isinstance(policy, Served) and isinstance(own, Items) and isinstance(theirs, Items):
            spec = (policy := policy._offered(recoder.items_as(theirs, own.features))).spec
        elif isinstance(policy, Served) and isinstance(own, Candidates):
            more = dataclasses.replace(own, n=max(own.n, theirs._mask_size))
            spec = (policy := policy._offered(more)).spec
        wanted = dataclasses.replace(spec, masked=data.spec.masked)
        fitted, had = data.with_spec(wanted, out_of_bounds="keep"), _blanks(data)
        for things, after in _blanks(fitted).items():
            for name in sorted(after.keys() & had.get(things, {}).keys()):
                labels.check_some_known(name, ~had[things][name], ~after[name])
        return policy, fitted
    except ValueError as error:
        raise ValueError(f"data does not fit the policy: {error}") from None


def as_learned(policy: Any, data: Episodes) -> Episodes:
    """Matched data, with its items or lists as in the policy's training, for a fingerprint."""
    own, theirs = getattr(getattr(policy, "spec", None), "action", None), data.spec.action
    if isinstance(own, Candidates) and isinstance(theirs, Candidates):
        features, candidates = theirs._parted(data.observation)
        return data._with_rows(observation=own._joined(features, candidates[:, : own.n]))
    if not (isinstance(own, Items) and isinstance(theirs, Items)):
        return data
    places = own._positions(labels_of(theirs)) + np.int32(own.start)
    return data._with_rows(action=places[data.action - theirs.start])


def leaks(learned_from: Fingerprint | None, data: Episodes) -> list[str]:
    """What is wrong with scoring a policy on rows that it learned from."""
    if learned_from is None or not (share := learned_from.share_in(data)):
        return []
    which = "these rows" if share > 0.995 else f"about {share:.0%} of these rows"
    return [
        f"the policy learned from {which}, so its estimates are too high: it may have memorised "
        "their luck. Score it on other episodes, as from data.split"
    ]


def lost_features(data: Episodes, fitted: Episodes) -> list[str]:
    """Doubts about the features that a policy reads, but finds missing in `fitted`."""
    warnings, had = [], _blanks(data)
    for things, after in _blanks(fitted).items() if had else ():
        if absent := [name for name, blanks in after.items() if blanks.all()]:
            warnings.append(
                f"the policy reads {listed(absent)}, of which the data has no known value"
            )
        for name in [name for name in after if name not in absent]:
            if (share := after[name].mean() - had.get(things, after)[name].mean()) > 0.05:
                warnings.append(
                    f"{name} has a label that the policy never saw in {share:.0%} of the {things}"
                )
    return warnings


def _blanks(data: Episodes) -> dict[str, dict[str, NDArray[np.bool_]]]:
    """For the rows, and any items or candidates, those that lack each feature."""
    space = data.spec.action
    if not isinstance(own := own_features(data.spec.observation, space), Features):
        return {}
    found = {"rows": (own, data.observation)}
    if isinstance(space, Items):
        found["items"] = space.features, space.values
    elif isinstance(space, Candidates):
        found["candidates"] = space.features, space._parted(data.observation)[1][data.mask]
    return {
        things: dict(zip(features.names, np.isnan(values).T, strict=False))
        for things, (features, values) in found.items()
    }


def choices(
    policy: Policy | Rule, data: Episodes, key: jax.Array, *, is_checked: bool = True
) -> Any:
    """Probabilities, (rows, actions); continuous actions, (rows, draws, entries); or `Drawn` items.

    Unless it `is_checked`, a policy may take impossible actions.
    """
    space = data.spec.action
    if isinstance(policy, Policy) and is_checked:
        notice_edits(policy, data.spec)
    if isinstance(space, Discrete):
        pieces = _pieces(policy, data, key)
        pieces = (_checked(*piece, data) for piece in pieces) if is_checked else pieces
        if have_features(space):
            return Drawn.of(pieces, data)
        return np.concatenate([probs for _, probs in pieces])
    found = policy.of(data)[:, None] if isinstance(policy, Rule) else asked(policy, data, key)
    found = found.reshape(*found.shape[:2], -1)
    if (row := columns.first(np.asarray(~np.isfinite(found).all(axis=(1, 2))))) is not None:
        raise ValueError(f"policy gives the action {found[row, 0]} at row {row}")
    return found


def chances(policy: Policy, data: Episodes) -> Floats:
    """A policy's probability of each logged discrete action."""
    index = data.action - data.spec.action.start  # type: ignore[union-attr]
    pieces = _pieces(policy, data, jax.random.key(0))
    return np.concatenate([x[np.arange(len(x)), index[rows]] for rows, x in pieces])


def rows_at_once(spec: Spec) -> int:
    """How many rows a policy can be asked about at a time, in little memory."""
    width = max(spec.action._mask_size, 1) * (64 if isinstance(spec.action, Candidates) else 1)
    return int(np.clip(_MOST_ENTRIES // width, 16, _MOST_ROWS))


def _pieces(
    policy: Policy | Rule, data: Episodes, key: jax.Array
) -> Iterator[tuple[slice, Floats]]:
    """Yields some rows, and each action's probability in them."""
    size, count = min(rows_at_once(data.spec), data.steps), data.spec.action._mask_size
    _check_forgetful(policy)
    given = policy.of(data) if isinstance(policy, Rule) else _shown(data)
    for start in range(0, data.steps, size):
        rows = slice(start, min(start + size, data.steps))
        if isinstance(given, TimeStep):
            index = np.minimum(np.arange(size) + start, data.steps - 1)  # For one compilation.
            found = np.asarray(_ask(data.spec, policy, key, (index, take(given, index))))
            found = found[: rows.stop - start]
        else:
            found = given[rows] if given.ndim > 1 else given[rows, None] == np.arange(count)
        if found.shape[1:] != (count,):
            raise ValueError(
                f"policy has {found.shape[1]} actions, but data has {data.spec.action}"
            )
        yield rows, found.astype(np.float64)


def _checked(rows: slice, found: Floats, data: Episodes) -> tuple[slice, Floats]:
    name = "the policy's distribution over the data's actions"
    found = checked_probabilities(name, found, first_row=rows.start)
    impossible = 0 * found if data.mask is None else found * ~data.mask[rows]
    if (row := columns.first(impossible > 0)) is not None:
        label = labels_of(data.spec.action)[np.argmax(impossible[row])]  # type: ignore[arg-type]
        raise ValueError(
            f"policy may take the action {label} at row {rows.start + row}, where it is impossible"
        )
    return rows, found


def log_densities(policy: Any, data: Episodes, draws: NDArray[Any]) -> NDArray[np.float64] | None:
    """The policy's log-density of each logged action, or None if it has none, given its draws."""
    is_random = isinstance(policy, Policy) and (draws != draws[:, :1]).any()
    if not is_random or type(policy).distribution is Policy.distribution:
        return None
    found = in_pieces(functools.partial(_log_density, policy), (_shown(data), data.action))
    return np.nan_to_num(np.asarray(found, np.float64), nan=-np.inf, neginf=-np.inf)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _log_density(policy: Policy, row: tuple[TimeStep, jax.Array]) -> jax.Array:
    return policy.distribution(policy.initial_memory(), row[0]).log_prob(row[1])


def _shown(data: Episodes) -> TimeStep:
    reward, never = np.zeros(data.steps, np.float32), np.zeros(data.steps, bool)
    if data.reward is not None:
        reward = np.roll(data.reward, 1)
        reward[data.starts] = 0
    return TimeStep(data.observation, reward, never, never, data.mask)


def asked(policy: Policy, data: Episodes, key: jax.Array) -> NDArray[Any]:
    """A Policy's draws of continuous actions in each row, unchecked."""
    _check_forgetful(policy)
    ask = functools.partial(_ask, data.spec, policy, key)
    return np.asarray(in_pieces(ask, (np.arange(data.steps), _shown(data))))


def _check_forgetful(policy: Policy | Rule) -> None:
    if isinstance(policy, Policy) and jax.tree.leaves(policy.initial_memory()):
        raise ValueError(
            "policy has a memory, and the estimators need one that acts on the observation alone"
        )


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, None, 0))
def _ask(spec: Spec, policy: Policy, key: jax.Array, row: tuple[jax.Array, TimeStep]) -> jax.Array:
    (index, shown), space, memory = row, spec.action, policy.initial_memory()

    def sampled(count: int) -> jax.Array:
        keys = draws.keys(key, index, count)
        actions = jax.vmap(lambda key: policy.act(memory, key, shown)[1])(keys)
        if actions.shape[1:] != space.shape:
            raise ValueError(f"policy gives actions of shape {actions.shape[1:]}, not of {space}")
        return actions

    if not isinstance(space, Discrete):
        return sampled(_CONTINUOUS_DRAWS)
    if type(policy).distribution is Policy.distribution:
        return jax.nn.one_hot(sampled(_DISCRETE_DRAWS) - space.start, space.n).mean(axis=0)
    distribution: Any = policy.distribution(memory, shown)
    if hasattr(distribution, "probs"):
        return jnp.asarray(distribution.probs)
    return jnp.exp(jax.vmap(distribution.log_prob)(space.start + jnp.arange(space.n)))
