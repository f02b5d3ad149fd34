"""Which of a table's columns play which role. It needs no pyarrow."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl.data.files.fields import NAMES
from jaxrl.spaces import listed, plain_name

ColumnMapping = Mapping[str, str | Sequence[str] | None]
Roles = dict[str, list[str]]

_STATES = ("state_features", "features", *NAMES["observation"])
# The names by which each role is recognised. Of several, the first counts.
ROLES: dict[str, tuple[str, ...]] = {
    "episode": ("mdp_id", "episode_id", "episode", "episode_index"),
    "step": ("sequence_number", "step", "timestep", "frame_index"),
    "action": NAMES["action"],
    "reward": NAMES["reward"],
    "propensity": ("action_probability", "propensity", "propensity_score", "action_prob"),
    "possible_actions": ("possible_actions", "possible_actions_mask"),
    "possible_next_actions": ("possible_next_actions", "possible_next_actions_mask"),
    "time_diff": ("time_diff",),
    "terminated": NAMES["terminated"],
    "truncated": NAMES["truncated"],
    "done": NAMES["done"],
    "metrics": ("metrics",),
    "features": _STATES,
    "next_features": tuple(f"next_{name}" for name in _STATES),
    "categorical": (),
}
# These roles may have several columns.
_PLURAL = {"action", "metrics", "features", "next_features", "categorical"}
_PLURAL |= {"possible_actions", "possible_next_actions", "propensity"}
# The names of these may be followed by a unit, as in "Reward (USD)".
_MEASURED = ("action", "reward", "propensity", "time_diff")
_UNIT = re.compile(r"_?[(\[][^()\[\]]*[)\]]$")
# What ReAgent's timeline adds, indexes that were saved by accident, and a propensity's logarithm.
NEVER_FEATURES = re.compile(
    r"ds|next_action(\..*)?|sequence_number_ordinal|time_since_first|not_terminal"
    r"|unnamed:_\d+|_index_level_\d+_|index|log_prob|is_first|is_last"
)


def check(columns: Any, actions: Any) -> None:
    """Checks the arguments of these names."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must map roles to columns' names, got {columns!r}")
    for role, given in (columns or {}).items():
        if role not in ROLES:
            raise ValueError(f"columns has the key {role!r}, but the roles are {', '.join(ROLES)}")
        is_names = isinstance(given, Iterable) and all(isinstance(x, str | int) for x in given)
        if given is not None and not (isinstance(given, str) or (is_names and role in _PLURAL)):
            wanted = "a name, a list of names or None" if role in _PLURAL else "a name or None"
            raise TypeError(f"columns[{role!r}] must be {wanted}, got {given!r}")
    if actions is not None and (isinstance(actions, str) or not isinstance(actions, Iterable)):
        raise TypeError(f"actions must be a list of all the actions, got {actions!r}")


def is_known(mapping: ColumnMapping, name: str) -> bool:
    """Whether a cell of a line could be a column's name."""
    patterns = [*(n for names in ROLES.values() for n in names)]
    patterns += [pattern for given in mapping.values() for pattern in _patterns(given)]
    if len(name) >= 200:
        return False
    spellings = {plain_name(name), _UNIT.sub("", plain_name(name))}
    return any(_matches(spelling, pattern) for spelling in spellings for pattern in patterns)


def resembled(name: str) -> str | None:
    """The role of an episode, a reward or a flag, if a column has one of its names."""
    for role in ("episode", "reward", "propensity", "terminated", "truncated", "done"):
        if _UNIT.sub("", name) in ROLES[role]:
            return role
    return None


def is_set_aside(mapping: ColumnMapping, name: str) -> bool:
    """Whether a column is no feature unless named as one, as when the mapping took its role."""
    usual = (pattern for role in mapping for pattern in ROLES[role])
    is_displaced = any(_matches(name, pattern) for pattern in usual)
    return is_displaced or bool(NEVER_FEATURES.fullmatch(name))


def assign(names: Sequence[str], mapping: ColumnMapping) -> Roles:
    """The columns of each role that the table has. The user's mapping comes first."""
    roles = {
        role: list(dict.fromkeys(n for p in _patterns(given) for n in _sought(names, role, p)))
        for role, given in mapping.items()
    }
    taken = {name for role in roles.keys() - {"categorical"} for name in roles[role]}
    free = [name for name in names if name not in taken]
    for role in [role for role in ROLES if role not in roles]:
        # One column named `state` may be one feature among others; a map of that name is all.
        candidates = [name for name in free if "." in name or not role.endswith("features")]
        found = (_matching(candidates, pattern) for pattern in ROLES[role])
        roles[role] = next(filter(None, found), [])
        if not roles[role] and role in _MEASURED:
            roles[role] = [name for name in free if _UNIT.sub("", name) in ROLES[role]]
    # Beside "dones", which has ends of both kinds, "terminals" has the real ones.
    if not roles["terminated"] and not mapping.keys() & {"terminated", "done"}:
        ends = [name for name in free if name in ROLES["done"]]
        roles["terminated"] = [
            n for n in ends if n.startswith("terminal") and n not in roles["done"]
        ]
    for role in roles.keys() - _PLURAL:
        if len(roles[role]) > 1:
            raise ValueError(
                f"{role} must be one column, but there are {listed(roles[role])}; choose, as in "
                f'columns={{"{role}": "{roles[role][0]}"}}'
            )
    if not roles["action"]:
        raise ValueError(
            f"no column is named action, among {listed(names) or 'none'}; say which holds the "
            'actions, as in columns={"action": "item_id"}, or with --columns action=item_id'
        )
    return roles


def columns_of(role: str, names: Iterable[str], mapping: ColumnMapping) -> list[str]:
    """The columns of one role, whatever others the table has or lacks."""
    names = list(names)
    if role in mapping:
        return [
            name for pattern in _patterns(mapping[role]) for name in _sought(names, role, pattern)
        ]
    return next(filter(None, (_matching(names, pattern) for pattern in ROLES[role])), [])


def _patterns(given: Any) -> list[str]:
    if given is None:
        return []
    return [plain_name(name) for name in ([given] if isinstance(given, str) else given)]


def _sought(names: Sequence[str], role: str, pattern: str) -> list[str]:
    if found := _matching(names, pattern):
        return found
    near = "".join(f"; is it {name!r}?" for name in difflib.get_close_matches(pattern, names, 1))
    raise ValueError(f"columns[{role!r}] names {pattern!r}, but it has {listed(names)}{near}")


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    return [pattern] if pattern in names else [n for n in names if _matches(n, pattern)]


def _matches(name: str, pattern: str) -> bool:
    if "*" in pattern:
        return fnmatch.fnmatchcase(name, pattern)
    # A map or a list is a column for each of its entries, with their names after a dot.
    return f"{name}.".replace("_", "").startswith(f"{pattern}.".replace("_", ""))
