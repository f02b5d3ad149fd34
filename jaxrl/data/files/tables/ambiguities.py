"""What a table's author may have meant otherwise. Each sentence names what settles it."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence

import pyarrow as pa

from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.table import Table, is_list
from jaxrl.spaces import Discrete, Features, Spec, listed

_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_LIST_ACTIONS = "list all the actions, as actions=[...]"
_MARKS = "\"'."


def about_labels(spec: Spec, named: list[str], *, has_actions: bool) -> Iterator[str]:
    """Labels that may be blanks, numbers, or one another. `named` are known to be labels."""
    assert isinstance(spec.observation, Features)
    actions = (spec.action.names if isinstance(spec.action, Discrete) else None) or ()
    actions = () if has_actions else actions
    for name in actions:
        if name.casefold() in ("na", "n/a", "#n/a", "<na>", "nan", "null"):
            yield f"{name} may be a blank or the name of an action; if it is one, {_LIST_ACTIONS}"
    categories = {
        name: labels
        for name, labels in spec.observation.categories.items()
        if not any(column == name or column.endswith(f".{name}") for column in named)
    }
    for name, labels in {**categories, "action": actions}.items():
        way = _LIST_ACTIONS if name == "action" else f'give columns={{"categorical": "{name}"}}'
        if doubt := about_twins(name, labels, way):
            yield doubt
    for name, labels in categories.items():
        words = [label for label in labels if not _NUMBER.fullmatch(label)]
        if 0 < len(words) <= 2 and len(labels) > 2 * len(words):
            yield (
                f"{name} would be labels, since most of its cells are {listed(words)}; if it "
                f"holds numbers, leave those cells blank, and if not, give "
                f'columns={{"categorical": "{name}"}}'
            )


def about_twins(name: str, labels: Sequence[str], way: str) -> str | None:
    """Labels that may be one another. `way` is what to do if they are not."""
    folded = [unicodedata.normalize("NFKC", x).casefold().strip(_MARKS) or x for x in labels]
    counts = collections.Counter(folded)
    if not (twins := [x for x, key in zip(labels, folded, strict=True) if counts[key] > 1]):
        return None
    marks = " or punctuation" * any(x != x.strip(_MARKS) for x in twins)
    return (
        f"{name} has labels that differ only in case{marks}, {listed(twins, 4)}; spell them alike, "
        f"or if they are different ones, {way}"
    )


def about_unread(
    table: Table, spare: list[str], found: Roles, mapping: ColumnMapping
) -> Iterator[str]:
    """Columns that are left out, though they look like features or rewards."""
    for name in spare:
        array = table.columns[name]
        is_unread = name not in found["features"] and is_list(array)
        if is_unread and pa.types.is_floating(array.type.value_type):
            yield f"{name} is no feature, since its lists differ in length"
    alike = [name for name in table.columns if "reward" in name]
    if alike and not found["reward"] and "reward" not in mapping:
        yield (
            f"it has no rewards; if {alike[0]} holds them, give "
            f'columns={{"reward": "{alike[0]}"}}, and if not, columns={{"reward": None}}'
        )
