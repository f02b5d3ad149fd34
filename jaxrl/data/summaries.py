"""Episodes in words."""

from typing import Any

import jax
import numpy as np

from jaxrl._helpers import pages
from jaxrl.data import assembly, columns
from jaxrl.data.record import Record
from jaxrl.data.steps import UNKNOWN

WHOLE_FLOATS = (
    "its actions are whole numbers stored as floats. To say whether they are discrete, give the "
    "env, or a Spec to with_spec"
)
CLIP_OR_KEEP = (
    "Choose out_of_bounds='clip' or 'keep' where the data is made or loaded, or in its with_spec; "
    "on the command line, --out-of-bounds"
)


def describe(data: Record, returns: Any) -> str:
    """A few lines on what the data holds, and on what it cannot tell."""
    facts = (f"  {name:<12} {fact}" for name, fact in _facts(data, returns).items())
    return "\n".join([_heading(data), *facts, *(f"  Note: {note}." for note in notes(data))])


def as_html(data: Record, returns: Any) -> str:
    """The same, as a table for a notebook."""
    table = pages.table([("Episodes", _heading(data)), *_facts(data, returns).items()])
    return pages.for_notebook([table], (f"Note: {note}." for note in notes(data)))


def notes(data: Record) -> list[str]:
    """What reading found, and what the data cannot tell."""
    return [*data.notes, *warnings(data), *_gaps(data)]


def _heading(data: Record) -> str:
    memory = size(sum(array.nbytes for array in jax.tree.leaves(data.steps)))
    return (
        f"{counted(len(data.lengths), 'episode')}, {counted(data.lengths.sum(), 'step')}, {memory}"
    )


def _facts(data: Record, returns: Any) -> dict[str, str]:
    rows, spec = data.steps.rows, data.spec
    terminated, undecided = int(rows.terminated.sum()), int(data.undecided.sum())
    endings = {
        "terminated": terminated,
        "truncated": len(data.lengths) - terminated - undecided,
        "undecided": undecided,
    }
    source = ", the range in the data" if data.inferred else ""
    facts = {
        "observation": spec.observation,
        "action": "none" if rows.action is None else f"{spec.action}{source}",
        "agents": spec.num_agents,
        "length": _spread(data.lengths),
        "return": "no rewards" if returns is None else _spread(returns),
        "endings": ", ".join(f"{count:,} {name}" for name, count in endings.items() if count),
        "also": ", ".join(data.steps.others),
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def may_be_discrete(data: Record) -> bool:
    """Whether actions that are read as continuous could as well be choices."""
    action = data.steps.rows.action
    is_float = action is not None and action.ndim == 1 and action.dtype.kind == "f"
    return is_float and data.inferred and not (action % 1).any()


def warnings(data: Record) -> list[str]:
    """What the user should decide, or look into."""
    found, action = list(data.warnings), data.steps.rows.action
    if not (data.kept or data.inferred) and (
        fact := assembly.beyond_bounds(action, data.spec.action)
    ):
        found.append(f"{fact}. {CLIP_OR_KEEP}")
    if may_be_discrete(data):
        found.append(WHOLE_FLOATS)
    if data.undecided.any():
        longest = data.lengths[data.undecided].max()
        found.append(
            f"for {counted(data.undecided.sum(), 'episode')}, the data cannot tell a time limit "
            f"from a termination (the longest has {longest:,} steps). If your algorithm "
            "bootstraps, choose `endings`: the time limit, 'terminated' or 'truncated'"
        )
    jumps = (data.steps.link >= 0) & ~(data.steps.rows.terminated | data.steps.rows.truncated)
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


def _gaps(data: Record) -> list[str]:
    found = []
    if lacking := np.count_nonzero((data.steps.link == UNKNOWN) & ~data.steps.rows.terminated):
        found.append(
            f"the observation after the last step is missing for {counted(lacking, 'episode')} "
            "that did not terminate. Windows have those steps, and a TransitionSampler leaves "
            "them out"
        )
    if data.kept and (fact := assembly.beyond_bounds(data.steps.rows.action, data.spec.action)):
        found.append(fact)
    mask, action, space = data.steps.rows.mask, data.steps.rows.action, data.spec.action
    if mask is not None and action is not None and space._mask_size:
        wrong = (space._taken(action) & ~space._allowed(mask)).any(axis=-1)
        if (row := columns.first(wrong)) is not None:
            found.append(f"the mask forbids {counted(wrong.sum(), 'action')}, first at row {row}")
    return found


def _spread(values: Any) -> str:
    def text(x: float) -> str:
        return f"{x:,.2f}".rstrip("0").rstrip(".") if abs(x) >= 1 else f"{x:.3g}"

    mean, std, low, high = map(text, (values.mean(), values.std(), values.min(), values.max()))
    return f"mean {mean}, std {std}, from {low} to {high}"
