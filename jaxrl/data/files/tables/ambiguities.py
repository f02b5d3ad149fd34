"""What a table's author may have meant otherwise. Each case becomes a warning."""

import collections
import re
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from jaxrl.data.files.tables import cells, roles
from jaxrl.data.files.tables.features import MAX_LABELS
from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.row_order import Order
from jaxrl.data.files.tables.table import Table, is_list
from jaxrl.spaces import Discrete, Features, Spec, listed

_COUNTER = re.compile(r"t|(.*_)?(time_?)?(steps?|frames?|ticks?|iter|iteration)(_.*)?")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_MARKS = "\"'."
_CHOOSE = 'list the features, as in columns={"features": ["age", "city"]}'


def about_labels(spec: Spec, named: list[str]) -> Iterator[str]:
    """Labels that may be blanks, numbers, or one another. `named` are known to be labels."""
    assert isinstance(spec.observation, Features)
    actions = (spec.action.names if isinstance(spec.action, Discrete) else None) or ()
    for name in actions:
        if name.casefold() in ("na", "n/a", "#n/a", "<na>", "nan", "null"):
            yield f"{name} is read as the name of an action, and not as a blank"
    for name, labels in {**spec.observation.categories, "action": actions}.items():
        folded = [unicodedata.normalize("NFKC", x).casefold().strip(_MARKS) or x for x in labels]
        counts = collections.Counter(folded)
        if twins := [x for x, key in zip(labels, folded, strict=True) if counts[key] > 1]:
            marks = " or punctuation" * any(x != x.strip(_MARKS) for x in twins)
            yield f"{name} has labels that differ only in case{marks}, {listed(twins, 4)}"
    for name, labels in spec.observation.categories.items():
        words = [label for label in labels if not _NUMBER.fullmatch(label)]
        is_named = any(column == name or column.endswith(f".{name}") for column in named)
        if 0 < len(words) <= 2 and len(labels) > 2 * len(words) and not is_named:
            yield (
                f"{name} is read as labels, since most of its cells are {listed(words)}; if it "
                f"holds numbers, leave those cells blank, and if not, give "
                f'columns={{"categorical": "{name}"}}'
            )


def about_reward(table: Table, found: Roles, mapping: ColumnMapping) -> Iterator[str]:
    """A table with no rewards, though a column sounds like them."""
    alike = [name for name in table.columns if "reward" in name]
    if alike and not found["reward"] and "reward" not in mapping:
        yield (
            f"it has no rewards; if {alike[0]} holds them, give "
            f'columns={{"reward": "{alike[0]}"}}, and if not, columns={{"reward": None}}'
        )


def about_spare_columns(
    table: Table, spare: list[str], found: Roles, order: Order
) -> Iterator[str]:
    """Columns that became features, or failed to, only because they had no other role."""
    chosen = set(found["features"])
    for name in spare:
        array = table.columns[name]
        if name not in chosen:
            if is_list(array) and pa.types.is_floating(array.type.value_type):
                yield f"{name} is no feature, since its lists differ in length"
        elif name in found["categorical"]:
            continue
        elif cells.is_code(array) and len(array.unique()) > MAX_LABELS:
            yield (
                f"{name} has leading zeros, but too many values to be labels, so it is read as "
                f"numbers; to settle it, {_CHOOSE}"
            )
        elif _COUNTER.fullmatch(name) and _counts_steps(table, name, order):
            step = "" if found["step"] else f'give columns={{"step": "{name}"}}, or '
            yield f"{name} counts steps, and is read as a feature; to settle it, {step}{_CHOOSE}"
        elif role := roles.resembled(name):
            yield (
                f"{name} is read as a feature, though its name suggests the role {role}; to settle "
                f'it, give columns={{"{role}": "{name}"}}, or {_CHOOSE}'
            )


def _counts_steps(table: Table, name: str, order: Order) -> bool:
    """Whether a column rises by one amount from each row to its successor."""
    if not cells.is_numeric(table.columns[name]):
        return False
    values, successors = cells.numbers(table, name), order.successors
    rises = (values[successors] - values)[successors >= 0]
    rises = rises if len(rises) else np.diff(values)  # A bandit log's rows follow one another.
    return len(rises) > 1 and bool(rises[0] >= 1 and (rises == rises[0]).all())
