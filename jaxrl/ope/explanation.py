"""What a policy does beside what the logs did, and which features it goes by."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import nearest
from jaxrl.data import Episodes, frames
from jaxrl.ope import targets
from jaxrl.ope.items import Drawn
from jaxrl.ope.rules import Rule
from jaxrl.spaces import Candidates, Discrete, Features, labels_of, own_features, plain_name

ALL = "all rows"
# Beyond these, the rarest are shown together.
_MOST_ACTIONS, _MOST_SEGMENTS = 8, 12
_SHUFFLED_ROWS = 2000


class Segments(NamedTuple):
    """What the rows are told apart by, each segment's name, and each row's segment."""

    by: str
    names: list[str]
    codes: NDArray[np.int64]

    @classmethod
    def of(cls, given: Any, data: Episodes) -> "Segments":
        """From the argument `segment`. Numbers with many values are cut at their quartiles."""
        pandas = frames.pandas()
        if isinstance(given, str):
            written = frames.observations(data.spec, data.observation, data._rows)
            seen = {plain_name(name): column for name, column in written.items()}
            if plain_name(given) not in seen:
                raise ValueError(
                    f"segment is {given!r}, which is no feature{nearest(given, list(seen))}; for "
                    "another of the table's columns, give that Series"
                )
            column = pandas.Series(seen[plain_name(given)], name=given)
        elif np.ndim(given) != 1:
            raise TypeError(f"segment must be a feature's name or a column, got {given!r}")
        else:
            column = pandas.Series(data._rows.aligned("segment", given))
        by = "segment" if column.name is None else str(column.name)
        if column.dtype.kind in "iuf" and column.nunique() > _MOST_SEGMENTS:
            codes, edges = pandas.qcut(column, 4, labels=False, retbins=True, duplicates="drop")
            names = [
                f"{a:,.6g} to {b:,.6g}"
                for a, b in zip(_short(edges), _short(edges[1:]), strict=False)
            ]
            codes = codes.fillna(-1).to_numpy(int)
        else:
            codes, distinct = pandas.factorize(column, sort=True)
            names = [f"{x:g}" if isinstance(x, float | np.floating) else str(x) for x in distinct]
            codes, names = _commonest(codes, names, np.bincount(codes + 1)[1:], _MOST_SEGMENTS)
        return cls(by, [*names, "missing"], np.where(codes < 0, len(names), codes))


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The parts of a Report that tell what the policy does.

    Attributes:
        by: What the segments are of, if there are any.
        are_shares: Whether the mix is of actions' shares, and not of the means of their numbers.
        mix: A `segment`, its `rows`, an `action`, and its figure in the `logs` and the `policy`.
        importance: For each feature, how much of the policy's choices changes if it is shuffled.
    """

    by: str | None
    are_shares: bool
    mix: list[dict[str, Any]]
    importance: dict[str, float]

    @classmethod
    def of(cls, policy: Any, data: Episodes, choices: Any, segments: Any) -> "Explanation":
        space, mix = data.spec.action, []
        names, logs, own = _tallies(data, choices)
        parts = {ALL: np.ones(data.steps, bool)}
        for code, name in enumerate(segments.names if segments else ()):
            parts[f"{name} " if name in parts else name] = segments.codes == code
        for segment, rows in parts.items():
            with np.errstate(invalid="ignore"):
                means = (np.nansum(x[rows], 0) / np.sum(x[rows] == x[rows], 0) for x in (logs, own))
                each = zip(names, *(x.tolist() for x in means), strict=True) if rows.any() else ()
            where = {"segment": segment, "rows": int(rows.sum())}
            mix += [where | {"action": name, "logs": a, "policy": b} for name, a, b in each]
        are_shares = isinstance(space, Discrete) and not isinstance(space, Candidates)
        return cls(segments and segments.by, are_shares, mix, _importance(policy, data))


def _tallies(data: Episodes, choices: Any) -> tuple[list[str], NDArray[Any], NDArray[Any]]:
    """Some names; and for each row and name, the logs' figure and the policy's."""
    space = data.spec.action
    if not isinstance(space, Discrete):
        entries = frames.spread("action", data.action)
        return list(entries), np.stack([*entries.values()], axis=1), choices.mean(axis=1)
    index = (data.action - space.start)[:, None]
    if isinstance(space, Candidates):
        (names, logs), (_, own) = (_described(data, space, x) for x in (index, choices.draws))
        return names, logs, own
    if isinstance(choices, Drawn):
        wanted = np.bincount(choices.draws.ravel(), minlength=space.n) / choices.draws.shape[1]
    else:
        wanted = choices.sum(axis=0)
    counts = wanted + np.bincount(index[:, 0], minlength=space.n)
    groups, names = _commonest(np.arange(space.n), list(labels_of(space)), counts, _MOST_ACTIONS)
    members = np.eye(len(names), dtype=np.float32)[groups]
    own = members[choices.draws].mean(axis=1) if isinstance(choices, Drawn) else choices @ members
    return names, members[index[:, 0]], own


def _described(data: Episodes, space: Candidates, index: Any) -> tuple[list[str], NDArray[Any]]:
    """The mean of each feature of some candidates in each row. A label has a share of its own."""
    raw = np.take_along_axis(space._parted(data.observation)[1], index[..., None], axis=1)
    found = {}
    for i, name in enumerate(space.features.names):
        if (labels := space.features.categories.get(name)) is None:
            found[name] = raw[..., i]
        elif len(labels) <= _MOST_ACTIONS:
            found |= {f"{name} is {x}": raw[..., i] == code for code, x in enumerate(labels)}
    return list(found), np.array([x.mean(axis=1) for x in found.values()]).T.reshape(len(raw), -1)


def _commonest(codes: Any, names: list[str], counts: Any, most: int) -> tuple[Any, list[str]]:
    """The codes and names, with one for all but the commonest. A code of −1 stays."""
    if len(names) <= most:
        return codes, names
    kept = np.sort(np.argsort(-counts, kind="stable")[: most - 1])
    places = np.append(np.full(len(names), most - 1), -1)
    places[kept] = np.arange(most - 1)
    return places[codes], [*(names[i] for i in kept), f"{len(names) - most + 1:,} others"]


def _short(numbers: Any) -> list[float]:
    return [float(f"{x:.4g}") for x in numbers]


def _importance(policy: Any, data: Episodes) -> dict[str, float]:
    """Permutation importance (Breiman, 2001), of the choices and not of an error."""
    space, whole, rng = data.spec.action, data.spec.observation, np.random.default_rng(0)
    if not isinstance(whole, Features) or (isinstance(policy, Rule) and not policy.reads_features):
        return {}
    order = rng.permutation(len(data))
    data = data.select(order[: np.searchsorted(data.lengths[order].cumsum(), _SHUFFLED_ROWS) + 1])
    written = data._rows.features
    own = own_features(whole, space).names
    columns: dict[str, Any] = {written.get(x, [x])[0]: [i] for i, x in enumerate(own)}
    for i, name in enumerate(space.features.names if isinstance(space, Candidates) else ()):
        columns[f"a candidate's {name}"] = len(own) + i * space.n + np.arange(space.n)  # type: ignore[union-attr]

    def chosen(observation: Any) -> Any:
        shown = data._with_rows(observation=observation)
        return targets.choices(policy, shown, jax.random.key(0), is_checked=False)

    before, found = chosen(data.observation.copy()), {}
    for name, places in columns.items():
        shuffled, block = data.observation.copy(), data.observation[:, places]
        is_there = data.mask if len(places) > 1 else np.ones(block.shape, bool)
        block[is_there] = rng.permutation(block[is_there])
        shuffled[:, places] = block
        found[name] = _change(before, chosen(shuffled))
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _change(before: Any, after: Any) -> float:
    """The share of discrete choices that differ; or for continuous ones, of their variance."""
    if isinstance(before, Drawn):
        return float((before.draws != after.draws).mean())
    if before.ndim == 2:
        return float(np.abs(before - after).sum(axis=1).mean() / 2)
    spread = 2 * before.mean(axis=1).var(axis=0).sum()
    return float(np.square((before - after).mean(axis=1)).sum(axis=1).mean() / (spread or 1))
