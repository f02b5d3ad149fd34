"""The names under which files keep each field, and Episodes from flat arrays with those names."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.trees import take
from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes, build_labelled
from jaxrl.data.summaries import counted
from jaxrl.types import Transition

NAMES = {
    "observation": ("observations", "observation", "obs", "states", "state"),
    "next_observation": (
        *("next_observations", "next_observation", "next_obs", "obs_next"),
        *("next_states", "next_state"),
    ),
    "action": ("actions", "action", "acts", "acs", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "terminated": ("terminations", "termination", "terminated", "terminateds", "is_terminal"),
    "truncated": ("timeouts", "timeout", "truncations", "truncation", "truncated", "truncateds"),
    # An end of either kind, unless the file marks time limits apart.
    "done": ("dones", "done", "episode_terminals", "terminals", "terminal"),
    "start": ("episode_starts", "episode_start", "is_first"),
    # RLDS's mark of a row that has only its episode's final observation.
    "last": ("is_last",),
}


def recognise(keys: Iterable[Any]) -> tuple[dict[str, str], list[str]]:
    """Returns the key of each field that is there, and the keys that are not to be read.

    Of several names for one field, the first in NAMES counts.
    """
    keys = list(keys)
    by_name = {str(key).lower(): key for key in keys}
    matches = {
        field: [by_name[name] for name in names if name in by_name]
        for field, names in NAMES.items()
    }
    # Beside `dones`, which marks every end, `terminals` marks the real ones.
    matches["terminated"] += [key for key in matches["done"][1:] if key.lower().startswith("term")]
    found = {field: matching[0] for field, matching in matches.items() if matching}
    others = [str(key) for key in keys if key not in found.values()]
    if "observation" not in found:
        has = ", ".join(sorted([*found.values(), *others])[:12]) or "no fields"
        raise ValueError(
            f"its layout is unknown: it has {has}, and none of {', '.join(NAMES['observation'])}"
        )
    return found, others


def checked(keys: Mapping[str, str], values: Any, rows: int | None = None) -> dict[str, Any]:
    """Reads the fields, one at a time. An error names the file's own key."""
    read = {}
    for field in filter(keys.__contains__, NAMES):
        key = keys[field]
        if field in ("observation", "next_observation"):
            read[field] = columns.read(key, values[key], rows)
        elif field == "action" and _is_text(action := values[key]):
            read[field] = np.atleast_1d(action)
            columns.read(key, np.zeros(len(read[field]), bool), rows)  # Checks its length.
        elif field == "action":
            read[field] = columns.read(key, columns.numbers(key, action), rows)
        else:
            reader = columns.scalars if field == "reward" else columns.flags
            read[field] = reader(key, values[key], rows)
        rows = columns.count(read[field])
    return read


def from_flat(keys: Mapping[str, str], values: Any, endings: Endings | None) -> Episodes:
    """Episodes from one array per field, as D4RL and stable-baselines keep them."""
    if has_closing_rows(keys):
        return from_closed(keys, values, rewards_are_late=False)
    read, time_limit = checked(keys, values), None if isinstance(endings, str) else endings
    if not (size := columns.count(read["observation"])):
        raise ValueError(f"{keys['observation']} has no rows")
    marks = [read[field] for field in ("terminated", "truncated", "done", "last") if field in read]
    if "start" in read:
        marks.append(np.append(read["start"][1:], True))
    if not marks and "next_observation" not in read and time_limit is None:
        raise ValueError(
            "nothing in it marks where episodes end, such as terminals, timeouts or "
            "episode_starts; if they all ran to a time limit, give that as `endings`"
        )
    ended = np.logical_or.reduce([np.zeros(size, bool), *marks])
    is_unfinished, ended[-1] = not ended[-1], True
    notes = ["the last episode is unfinished, and is kept"] if is_unfinished and marks else []
    warnings: list[str] = []
    has_no_marks = "truncated" in read and not read["truncated"].any()
    if (time_limit and has_no_marks) or not _marks_time_limits(keys):
        if endings is None and "next_observation" not in read:
            raise ValueError(
                "it does not mark time limits, so an episode that met one may run on into the "
                "next. Give the env's time limit as `endings` (--endings); or if every end is "
                'marked, "terminated"'
            )
        _find_time_limits(read, ended, time_limit, notes, warnings)

    data = from_fields(keys, read, np.diff(np.flatnonzero(ended), prepend=-1))
    if is_unfinished:
        data = data._replace(undecided=np.append(data.undecided[:-1], False))
    if (single := np.count_nonzero(data.lengths == 1)) > max(len(data) / 2, 10):
        warnings.append(
            f"{single:,} of its {len(data):,} episodes have one step. The rows may be shuffled, "
            "the next observations rounded, or an ending flagged several times in a row"
        )
    return data._replace(_notes=tuple(notes), _warnings=tuple(warnings))


def has_closing_rows(keys: Mapping[str, str]) -> bool:
    """Whether each episode's last row is no step, but holds its final observation, as in RLDS."""
    return "last" in keys and "next_observation" not in keys


def from_closed(keys: Mapping[str, str], values: Any, *, rewards_are_late: bool) -> Episodes:
    """Episodes from such arrays. If `rewards_are_late`, each is in the row after its action's."""
    per_step = {field: keys[field] for field in ("action", "reward") if field in keys}
    read = checked({field: key for field, key in keys.items() if field not in per_step}, values)
    if not (size := columns.count(read["observation"])):
        raise ValueError(f"{keys['observation']} has no rows")
    never = np.zeros(size, bool)
    is_marked, really_ended = read.get("last", read.get("done", never)), read.get("terminated")
    closes = np.append((is_marked | np.roll(read.get("start", never), -1))[:-1], True)
    really_ended = read.get("done", never) if really_ended is None else really_ended
    if (row := columns.first(really_ended & ~closes & ~np.roll(closes, -1))) is not None:
        raise ValueError(f"row {row} is flagged as an ending, but its episode goes on")
    lengths = np.diff(np.flatnonzero(closes), prepend=-1) - 1
    steps, finals = np.flatnonzero(~closes), np.flatnonzero(closes)[lengths > 0]

    columns_of_steps = {}
    for field, key in per_step.items():
        if len(column := values[key]) != size:
            raise ValueError(f"{key} has {len(column):,} rows, but there are {size:,} steps")
        is_late = rewards_are_late and field == "reward"
        if field == "reward" and not is_late:
            check_unpaid(key, column, np.flatnonzero(closes))
        columns_of_steps[key] = _rows(column, steps + is_late)
    found = checked(per_step, columns_of_steps, len(steps))
    found["observation"], final = (take(read["observation"], at) for at in (steps, finals))
    found["terminated"] = np.zeros(len(steps), bool)
    # The flag may be in the closing row, or in that of the last step.
    ends = np.cumsum(lengths[lengths > 0]) - 1
    found["terminated"][ends] = really_ended[finals] | really_ended[finals - 1]
    data = from_fields(keys, found, lengths[lengths > 0], final)
    return data._replace(_notes=("each episode's last row gives only its final observation",))


def check_unpaid(key: str, rewards: Any, closing: NDArray[Any]) -> None:
    """Refuses a reward in a closing row, which would be lost."""
    given = np.nan_to_num(np.array(_rows(rewards, closing), float))
    if (i := columns.first(given != 0)) is not None:
        raise ValueError(
            f"{key} is {given[i]} at row {closing[i]}, but with is_last an episode's last row is "
            "no step. If that reward means nothing, set it to 0; if the row is a step, rename "
            "is_last to dones; and if each row has the action and reward that led to it, as "
            "Dreamer's have, move those up by a row"
        )


def _rows(column: Any, rows: NDArray[Any]) -> Any:
    """A closing row's entry in a list may be anything, such as None."""
    return [column[i] for i in rows] if isinstance(column, list) else np.asarray(column)[rows]


def _marks_time_limits(keys: Mapping[str, str]) -> bool:
    marks_all_ends = keys.get("done", "").lower() == "episode_terminals"
    has_both = {"terminated", "done"} <= keys.keys()
    return marks_all_ends or has_both or bool({"truncated", "start", "last"} & keys.keys())


def _find_time_limits(
    read: Mapping[str, Any],
    ended: NDArray[np.bool_],
    time_limit: int | None,
    notes: list[str],
    warnings: list[str],
) -> None:
    """Adds to `ended` the ends that a file does not mark, and says what it did."""
    if count := np.count_nonzero((found := jumps(read)) & ~ended):
        notes.append(
            f"{counted(count, 'episode')} with no flag ended where the next observation is not "
            "the following row's"
        )
    ended |= found
    has_next, before = "next_observation" in read, ended.sum()
    if time_limit is not None:
        _cut(ended, time_limit)
    if cuts := ended.sum() - before:
        fact = f"the time limit of {time_limit:,} ended {counted(cuts, 'episode')} with no flag"
        if has_next:
            warnings.append(f"{fact}, although the next observations go on there. Check `endings`")
        else:
            notes.append(fact)


def from_fields(
    keys: Mapping[str, str], read: dict[str, Any], lengths: NDArray[Any], final: Any = None
) -> Episodes:
    """Episodes from checked fields, with as much about their endings as the flags can tell."""
    done = read.pop("done", None)
    read.pop("start", None)
    read.pop("last", None)
    if done is not None and "truncated" in read:
        # D4RL's `terminals` are terminations, and Stable-Baselines3's `dones` include time limits.
        is_either = not keys["done"].lower().startswith("terminal")
        read.setdefault("terminated", done & ~read["truncated"] if is_either else done)
    rows = Transition(**{"next_observation": None, "terminated": None} | read)
    data = build_labelled(rows, lengths, final)
    return data if done is None or "terminated" in read else with_done(data, done[data._ends])


def with_done(data: Episodes, done: NDArray[np.bool_]) -> Episodes:
    """Takes a flag for each episode, which some programs also set at a time limit.

    No episode outlasts the limit, so a flag is a termination unless its episode is the longest.
    """
    undecided = done & (data.lengths == data.lengths.max())
    return data._with_rows(**_flags(data, done & ~undecided))._replace(undecided=undecided)


def noting(data: Episodes, unread: Iterable[str]) -> Episodes:
    """Adds a note of the file's other fields."""
    names = ", ".join(sorted(unread))
    return data._replace(_notes=(*data._notes, f"not read: {names}")) if names else data


def _is_text(column: Any) -> bool:
    entries = column if isinstance(column, list | tuple) else np.atleast_1d(column)
    return len(entries) > 0 and all(isinstance(x, str | bytes) for x in entries)


def _flags(data: Episodes, really_ended: NDArray[np.bool_]) -> dict[str, NDArray[np.bool_]]:
    terminated, truncated = np.zeros((2, data.steps), bool)
    terminated[data._ends], truncated[data._ends] = really_ended, ~really_ended
    return {"terminated": terminated, "truncated": truncated}


def jumps(read: Mapping[str, Any]) -> NDArray[np.bool_]:
    """Where a next observation is not the following row's, but for rounding."""
    now, then = read["observation"], read.get("next_observation")
    if columns.form(then) != columns.form(now):
        return np.zeros(columns.count(now), bool)
    return columns.jumps(now, then, functools.partial(np.isclose, rtol=1e-6, atol=1e-6))


def _cut(ended: NDArray[np.bool_], time_limit: int) -> None:
    """Marks the ends that a time limit made."""
    ends = np.flatnonzero(ended)
    lengths = np.diff(ends, prepend=-1)
    for end, length in zip(ends[lengths > time_limit], lengths[lengths > time_limit], strict=True):
        ended[end - length + time_limit : end : time_limit] = True
