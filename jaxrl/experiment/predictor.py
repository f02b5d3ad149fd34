"""`jaxrl.predict`: from a table of features to a table of decisions."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size, suggesting
from jaxrl._helpers.extras import need
from jaxrl._helpers.trees import in_pieces
from jaxrl.algorithms.parts.logged import Served
from jaxrl.data import DataWarning, frames
from jaxrl.data.files import locations
from jaxrl.data.files.tables import roles
from jaxrl.loops.policies import notice_edits
from jaxrl.ope.targets import rows_at_once
from jaxrl.spaces import Candidates, Discrete, Features, Items, labels_of, listed, plain_name
from jaxrl.types import Policy, TimeStep

# More actions than this have no columns of their own.
_MOST_LISTED = 100


@suggesting
def predict(
    policy: Policy,
    frame: Any,
    *,
    columns: roles.ColumnMapping | None = None,
    action_features: Any = None,
    top: int | None = None,
    keep: Sequence[str] | None = None,
    seed: int = 0,
) -> Any:
    """Returns a DataFrame of a policy's decisions, with the order and the index of `frame`.

    It has each row's `action` by its label, with its `propensity` and its `value`. Up to 100
    discrete actions also have `probability_<action>` and `value_<action>`. A value is what the
    policy takes an action to be worth, if it has a view; it is NaN for an impossible action.

    Args:
        policy: One that learned from a table, and has no memory.
        frame: A DataFrame, or any table that `jaxrl.data.load` reads. Its features are found by
            name, and other columns are passed over.
        columns: As for `load`, of which only `possible_actions` counts. By default the run's.
        action_features: A table of items to choose among, in place of those that it learned with.
        top: How many of the best actions to list, as `top_1`, `top_1_value` and so on, in place of
            the columns for each action.
        keep: Some of the table's columns, such as an id, to put first. By default none of a
            DataFrame's, and of a file's any that names its episodes.
        seed: The source of the draws, if the policy is not greedy.
    """
    need("pyarrow", "tables", "tables")
    from jaxrl.data.files.tables import sources, undecided

    _check(policy, top, keep, seed)
    roles.check(columns, None)
    policy = offering(policy, action_features)
    spec, name = policy.spec, locations.locate(frame)[1]
    mapping = {**vars(policy).get("_reading", {}).get("columns", {}), **(columns or {})}
    try:
        table = sources.read(frame, mapping | {"features": spec.observation.names})
        if not table.rows:
            raise ValueError("it has no rows")
        if keep is None:
            ids = [mapping["episode"]] if mapping.get("episode") else roles.ROLES["episode"]
            keep = [x for x in ids if table.index is None and plain_name(x) in table.columns]
        kept = _kept(table, keep)
        rows = undecided.read(table, spec, mapping)
        if rows.action != spec.action:
            spec = (policy := _offered(policy, rows.action)).spec
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    for warning in table.warnings:
        warnings.warn(f"{name}: {warning}", DataWarning, stacklevel=3)

    notice_edits(policy, spec)
    top = top and min(top, spec.action.n)
    decide = functools.partial(_decide, policy, jax.random.key(seed), top)
    seen = np.arange(table.rows), rows.observation, rows.mask
    decided = _as_columns(spec, rows, in_pieces(decide, seen, rows_at_once(spec)))
    if clashes := kept.keys() & decided.keys():
        raise ValueError(f"keep has {listed(sorted(clashes))}, which the decisions have too")
    return frames.pandas().DataFrame(kept | decided, table.index, copy=False)


def offering(policy: Any, action_features: Any) -> Any:
    """The policy among the items of an argument of that name, if it is given."""
    if action_features is None:
        return policy
    if not isinstance(own := getattr(getattr(policy, "spec", None), "action", None), Items):
        raise ValueError("action_features needs a policy that learned with action_features")
    from jaxrl.data.files.tables import items

    space, doubts = items.read_like(action_features, own)
    for doubt in doubts:
        warnings.warn(f"action_features: {doubt}", DataWarning, stacklevel=4)
    return _offered(policy, space)


def _offered(policy: Policy, space: Any) -> Served:
    if not isinstance(policy, Served):
        raise ValueError(f"only logged_dqn's and bandit's policies can choose among other {space}")
    return policy._offered(space)


def _check(policy: Any, top: Any, keep: Any, seed: Any) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be one such as run.policy(), got {type(policy).__name__}")
    spec = getattr(policy, "spec", None)
    if spec is None or not isinstance(spec.observation, Features):
        raise ValueError("policy did not learn from a table; for arrays, use jaxrl.Actor")
    if jax.tree.leaves(policy.initial_memory()):
        raise ValueError("policy has a memory, so it must act step by step; use jaxrl.Actor")
    if top is not None:
        check_size("top", top)
        if not isinstance(spec.action, Discrete):
            raise ValueError(f"top needs discrete actions, and the policy's are {spec.action}")
    if isinstance(keep, str) or not isinstance(keep, Sequence | None):
        raise TypeError(f"keep must be a list of columns' names, got {keep!r}")
    check_size("seed", seed, low=0)


def _kept(table: Any, keep: Sequence[str]) -> dict[str, Any]:
    if lacking := [name for name in keep if plain_name(name) not in table.columns]:
        raise ValueError(f"keep has {listed(lacking)}, but it has {listed(list(table.columns))}")
    arrays = {name: table.columns[plain_name(name)] for name in keep}
    return {name: x.to_pandas(integer_object_nulls=True).array for name, x in arrays.items()}


@functools.partial(jax.jit, static_argnums=2)
@functools.partial(jax.vmap, in_axes=(None, None, None, 0))
def _decide(policy: Any, key: jax.Array, top: int | None, row: Any) -> dict[str, Any]:
    (index, observation, mask), space = row, policy.spec.action
    shown = TimeStep(observation, mask=mask)
    _, action, log_prob = policy.act(policy.initial_memory(), draws.keys(key, index, 1)[0], shown)
    found: dict[str, Any] = {"action": action, "propensity": jnp.exp(log_prob)}
    if not isinstance(space, Discrete):
        return found
    probs, values = policy.distribution((), shown).probs, policy._values(observation)
    if values is not None:
        found["value"] = values[action - space.start]
        values = values if mask is None else jnp.where(mask, values, jnp.nan)
    if top is None:
        each = {"probability_": probs, "value_": values} if space.n <= _MOST_LISTED else {}
        return found | each
    order = probs if values is None else values
    if isinstance(policy, Served):
        order, mask = policy._net_values(observation), policy._options(observation, mask)
    ranks, best = jax.lax.top_k(order if mask is None else jnp.where(mask, order, -jnp.inf), top)
    found["top"] = jnp.where(ranks > -jnp.inf, best, -1)
    return found | {"top_value": None if values is None else values[best]}


def _as_columns(spec: Any, rows: Any, found: Mapping[str, Any]) -> dict[str, Any]:
    space, decided = spec.action, frames.actions(spec, found["action"])
    if isinstance(space, Candidates):
        at = np.arange(len(rows.mask)), found["action"]
        chosen = frames.features(space.features, space._parted(rows.observation)[1][at])
        decided = {"action": _labels(space, rows, found["action"])}
        decided |= {f"action.{name}": x for name, x in chosen.items()}
    decided |= {name: found[name] for name in ("propensity", "value") if name in found}
    for prefix in ("probability_", "value_"):
        if (each := found.get(prefix)) is not None:
            decided |= {
                prefix + label: x for label, x in zip(labels_of(space), each.T, strict=True)
            }
    for place, index in enumerate(found["top"].T if "top" in found else ()):
        labels = _labels(space, rows, index)
        is_blank = index < 0
        decided[f"top_{place + 1}"] = np.where(is_blank, None, labels) if is_blank.any() else labels
        if found["top_value"] is not None:
            values = np.where(is_blank, np.nan, found["top_value"][:, place])
            decided[f"top_{place + 1}_value"] = values
    return decided


def _labels(space: Discrete, rows: Any, index: Any) -> Any:
    """What some actions are called: a candidate by its id, or else by its position."""
    if rows.ids is None:
        return frames.action_labels(space)[index]
    return rows.ids[np.arange(len(index)), index]
