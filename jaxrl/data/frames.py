"""Episodes and their parts as DataFrames, with labels in place of codes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.extras import need
from jaxrl.data.record import Record
from jaxrl.data.table_rows import INDEX, TableRows
from jaxrl.spaces import Candidates, Discrete, Features, Spec, label_of, labels_of, own_features
from jaxrl.types import PyTree

Columns = dict[str, Any]


def pandas() -> Any:
    """Imports pandas, or says how to get it."""
    return need("pandas", "DataFrames", "tables")


def of_episodes(data: Record) -> Any:
    """See `Episodes.to_pandas`."""
    rows, lengths, spec = data.steps.rows, data.lengths, data.spec
    table = data.table or TableRows.in_order(lengths.sum())
    extras = rows.extras if isinstance(rows.extras, dict) else {"extras": rows.extras}
    before = {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "step": np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths),
    }
    after = {} if rows.action is None else actions(spec, rows.action)
    if after and table.candidates is not None:
        codes = table.candidates[np.arange(len(rows.action)), rows.action]
        after["action"] = _ids(table)[codes].tolist()
    after |= spread("reward", rows.reward)
    after |= spread("propensity", None if rows.log_prob is None else np.exp(rows.log_prob))
    if rows.mask is not None and isinstance(spec.action, Discrete) and not spec.agent_shape:
        after["possible_actions"] = _possible(spec, rows.observation, rows.mask, table)
    for name, extra in extras.items():
        after |= spread(name, extra)
    after |= {"terminated": rows.terminated, "truncated": rows.truncated}
    seen = observations(spec, rows.observation, table)
    taken = before.keys() | after.keys()
    seen = {f"observation.{name}" if name in taken else name: x for name, x in seen.items()}
    return pandas().DataFrame(before | seen | after, pandas().Index(table.labels, name=INDEX))


def observations(spec: Spec, observation: PyTree, table: TableRows) -> Columns:
    """A column for each of a row's own features as its table had it, or for each other entry."""
    space = own_features(spec.observation, spec.action)
    if not isinstance(space, Features) or spec.agent_shape:
        return spread("observation", observation)
    found = {}
    for name, column in features(space, observation).items():
        spelling, dtype, *words = table.features.get(name, (name, ""))
        if name in space.categories:
            column = _typed_labels(column, dtype)
        elif words:
            column = np.select(
                [column == 0, column == 1], [*np.array(words, object)[:, None]], np.nan
            )
        elif (exact := table.exact.get(name)) is not None:
            column = np.where(exact.astype(np.float32) == column, exact, column)
        is_whole = dtype in ("bool", "int64") and not pandas().isna(column).any()
        found[spelling] = column.astype(dtype) if is_whole else column
    return found


def _typed_labels(column: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype == "bool":
        column = pandas().Series(column).str.lower().replace({"true": "1", "false": "0"})
    return np.asarray(pandas().to_numeric(column, errors="coerce")) if dtype else column


def features(space: Features, values: NDArray[np.float32]) -> Columns:
    """A column for each feature. One that is missing is NaN."""
    found: Columns = {name: values[:, i] for i, name in enumerate(space.names)}
    for name, labels in space.categories.items():
        codes = np.nan_to_num(found[name], nan=-1).astype(int)
        found[name] = np.array([*labels, np.nan], object)[codes]
    return found


def actions(spec: Spec, action: NDArray[Any]) -> Columns:
    """The column `action`, by its labels; or one for each entry of an action that has several."""
    if isinstance(space := spec.action, Discrete) and not spec.agent_shape:
        return {"action": action_labels(space)[action - space.start]}
    return spread("action", action)


def action_labels(space: Discrete) -> NDArray[Any]:
    """Each action's label: as numbers if they all are, which a table's own column then equals."""
    return _as_numbers(labels_of(space))


def _ids(table: TableRows) -> NDArray[Any]:
    """The candidates' names, and last of all None, for one that has no name."""
    return np.append(_as_numbers(table.ids).astype(object), [None])


def _as_numbers(labels: Sequence[str]) -> NDArray[Any]:
    for kind in (np.int64, np.float64):
        try:
            numbers = np.array(labels).astype(kind)
        except (ValueError, OverflowError):
            continue
        if tuple(map(label_of, numbers.tolist())) == tuple(labels):
            return numbers
    return np.array(labels, object)


def spread(name: str, tree: PyTree) -> Columns:
    """A column for each number in a row, by names such as `observation.position.0`."""
    found: Columns = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        own = ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)])
        flat = np.reshape(leaf, (len(leaf), -1))
        found |= {own + f".{i}" * (flat.shape[1] > 1): x for i, x in enumerate(flat.T)}
    return found


def candidates(space: Candidates, observation: Any, mask: Any, table: TableRows) -> list[Any]:
    """Each row's list of candidates, as maps of their names and features."""
    listed = pandas().DataFrame(features(space.features, space._parted(observation)[1][mask]))
    if (codes := table.candidates) is not None:
        listed.insert(0, space.key, _ids(table)[codes[mask[:, : codes.shape[1]]]])
    maps, ends = listed.to_dict("records"), np.cumsum(mask.sum(axis=1)).tolist()
    return [maps[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _possible(spec: Spec, observation: Any, mask: Any, table: TableRows) -> list[Any]:
    if isinstance(spec.action, Candidates):
        return candidates(spec.action, observation, mask, table)
    assert isinstance(spec.action, Discrete)
    labels = action_labels(spec.action)
    return [labels[row].tolist() for row in mask]
