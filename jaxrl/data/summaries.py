"""Episodes in words."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.data import assembly, columns
from jaxrl.types import Discrete

if TYPE_CHECKING:
    from jaxrl.data.episodes import Episodes

CLIP_OR_KEEP = (
    "Choose out_of_bounds='clip' or 'keep' where the data is made or loaded, or in its with_spec; "
    "on the command line, --out-of-bounds"
)


def describe(data: "Episodes") -> str:
    """A few lines on what the data holds, and on what it cannot tell."""
    rows, spec = data._steps.rows, data.spec
    terminated, undecided = int(data.terminated.sum()), int(data.undecided.sum())
    endings = {
        "terminated": terminated,
        "truncated": len(data) - terminated - undecided,
        "undecided": undecided,
    }
    source = ", the range in the data" if data._inferred else ""
    facts = {
        "observation": spec.observation,
        "action": "none" if rows.action is None else f"{spec.action}{source}",
        "agents": spec.num_agents,
        "length": _spread(data.lengths),
        "return": "no rewards" if rows.reward is None else _spread(data.returns),
        "endings": ", ".join(f"{count:,} {name}" for name, count in endings.items() if count),
        "also": ", ".join(data._steps.others),
    }
    memory = size(sum(array.nbytes for array in jax.tree.leaves(data._steps)))
    return "\n".join(
        [
            f"{counted(len(data), 'episode')}, {counted(data.steps, 'step')}, {memory}",
            *(f"  {name:<12} {fact}" for name, fact in facts.items() if fact),
            *(f"  Note: {note}." for note in (*data._notes, *doubts(data), *_gaps(data))),
        ]
    )


def doubts(data: "Episodes") -> list[str]:
    """What the user should decide, or look into."""
    found, action = list(data._doubts), data.action
    if not (data._kept or data._inferred) and (
        fact := assembly.beyond_bounds(action, data.spec.action)
    ):
        found.append(f"{fact}. {CLIP_OR_KEEP}")
    is_float = action is not None and action.ndim == 1 and action.dtype.kind == "f"
    if is_float and data._inferred and not (action % 1).any():
        found.append(
            "its actions are whole numbers stored as floats. If they are discrete, give the env"
        )
    if data.undecided.any():
        longest = data.lengths[data.undecided].max()
        found.append(
            f"for {counted(data.undecided.sum(), 'episode')}, the data cannot tell a time limit "
            f"from a termination (the longest has {longest:,} steps). If your algorithm "
            "bootstraps, choose `endings`: the time limit, 'terminated' or 'truncated'"
        )
    jumps = (data._steps.link >= 0) & ~(data.terminated | data.truncated)
    if jumps.any():
        found.append(
            f"at {counted(jumps.sum(), 'step')} within an episode, first at row {jumps.argmax()}, "
            "the next observation is not the following row's: an ending may be unmarked there"
        )
    return found


def size(count: float) -> str:
    """Bytes, in a unit that suits them."""
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.3g} PB"


def counted(count: Any, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _gaps(data: "Episodes") -> list[str]:
    found = []
    if lacking := np.count_nonzero(~data.has_next & ~data.terminated):
        found.append(
            f"the observation after the last step is missing for {counted(lacking, 'episode')} "
            "that did not terminate. Windows have those steps, and a TransitionSampler leaves "
            "them out"
        )
    if data._kept and (fact := assembly.beyond_bounds(data.action, data.spec.action)):
        found.append(fact)
    mask, space = data.mask, data.spec.action
    if mask is not None and data.action is not None and isinstance(space, Discrete):
        legal = np.take_along_axis(mask, data.action[..., None] - space.start, axis=-1)
        if (row := columns.first(wrong := ~legal & mask.any(axis=-1, keepdims=True))) is not None:
            found.append(f"the mask forbids {counted(wrong.sum(), 'action')}, first at row {row}")
    return found


def _spread(values: Any) -> str:
    def text(x: float) -> str:
        return f"{x:,.2f}".rstrip("0").rstrip(".") if abs(x) >= 1 else f"{x:.3g}"

    mean, std, low, high = map(text, (values.mean(), values.std(), values.min(), values.max()))
    return f"mean {mean}, std {std}, from {low} to {high}"
