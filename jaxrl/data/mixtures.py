"""Datasets from different sources, made to fit each other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.data import columns, recoder
from jaxrl.data.episodes import Episodes, check_episodes
from jaxrl.spaces import Space


def mix(*others: Episodes, expert: Episodes) -> Episodes:
    """Joins datasets, the expert's last, and marks each step with `extras["is_expert"]`.

    Rewards, discounts and extras are kept if all have them. Where only some have weights or masks,
    the rest get 1, and allow every action. Marks that `others` have already are kept, so a mixture
    can be mixed again.
    """
    given = {f"others[{i}]": part for i, part in enumerate(others)} | {"expert": expert}
    parts = _aligned(given)
    acting = {part.action is not None: name for name, part in parts.items()}
    if len(acting) > 1:
        raise ValueError(f"{acting[False]} has no actions, but {acting[True]} has")

    rows = [part._steps.rows for part in parts.values()]
    dropped = {f: None for f in ("reward", "discount") if any(getattr(r, f) is None for r in rows)}
    ones = {
        field: np.ones_like(column[:1])
        for field in ("weight", "mask", "next_mask")
        for r in rows
        if (column := getattr(r, field)) is not None
    }
    extras = [r.extras if isinstance(r.extras, Mapping) else {} for r in rows]
    forms = [columns.form(own) for own in extras]
    shared = [key for key, form in forms[0].items() if all(f.get(key) == form for f in forms)]

    marked = []
    for (name, part), own in zip(parts.items(), extras, strict=True):
        marks = np.full(part.steps, name == "expert")
        if "is_expert" in own:
            marks |= columns.flags(f"{name}'s is_expert", own["is_expert"], part.steps)
        kept = {key: own[key] for key in shared} | {"is_expert": marks}
        lacking = ones.keys() - part._steps.others.keys()
        filled = {field: np.repeat(ones[field], part.steps, axis=0) for field in lacking}
        marked.append(part._with_rows(**dropped, **filled, extras=kept))
    return Episodes.concatenate(marked)


def as_read(data: Mapping[str, Any], datasets: Mapping[str, str]) -> dict[str, Any]:
    """Drops the actions of each part of which an algorithm's `DATASETS` wants observations."""
    return {
        key: part.without_actions()
        if datasets.get(key) == "observations" and isinstance(part, Episodes)
        else part
        for key, part in data.items()
    }


def aligned(name: str, data: Mapping[str, Episodes]) -> dict[str, Episodes]:
    """Gives the parts of a dict one spec, or says which does not fit.

    That is an env's, if a part has one; otherwise, the least spaces that hold all the parts.
    """
    parts = _aligned({f"{name}[{key!r}]": part for key, part in data.items()})
    return dict(zip(data, parts.values(), strict=True))


def _aligned(parts: Mapping[str, Episodes]) -> dict[str, Episodes]:
    for name, part in parts.items():
        check_episodes(name, part)
    leader = min(parts, key=lambda name: (parts[name]._inferred, parts[name].action is None))
    spec, inferred = parts[leader].spec, parts[leader]._inferred
    for part in parts.values() if inferred else ():
        spec = recoder.widened(spec, part.spec)

    fitted = {}
    for name, part in parts.items():
        try:
            if part.spec == spec:
                fitted[name] = part
            elif inferred and part.action is not None and _is_mixed(part.spec.action, spec.action):
                raise ValueError(
                    f"its actions are {part.spec.action}, not {spec.action}; if the two are of one "
                    "kind, give both the env, in load or with_spec"
                )
            elif inferred:
                fitted[name] = part._moved(spec)
            elif part._inferred or part.spec.action in (spec.action, columns.NO_ACTIONS):
                fitted[name] = part.with_spec(spec)
            else:
                raise ValueError(f"its actions are {part.spec.action}, not {spec.action}")
        except ValueError as error:
            raise ValueError(f"{name} does not fit {leader}: {error}") from None
    return fitted


def _is_mixed(*spaces: Space) -> bool:
    return len({space._is_one_hot for space in spaces}) > 1
