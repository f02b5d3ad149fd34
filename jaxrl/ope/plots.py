"""The figures of a report."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl._helpers import figures
from jaxrl.ope.estimate import Estimate
from jaxrl.ope.explanation import Explanation

_WIDTH, _MOST_FEATURES = 7.2, 10
# An estimate's label, the estimate, and whether it rests on a model alone.
Mark = tuple[str, Estimate, bool]


def estimates(parts: Mapping[str, Sequence[Mark]], title: str, remarks: Sequence[str]) -> Any:
    """A panel for each unit. An arrow stands for what lies far from the rest."""
    lines = [line for remark in remarks for line in textwrap.wrap(remark, 100)]
    count = sum(map(len, parts.values()))
    figure, panels = figures.pyplot().subplots(
        len(parts),
        figsize=(_WIDTH, 0.3 * count + 0.85 * len(parts) + 0.15 * len(lines) + 0.4),
        height_ratios=[len(part) for part in parts.values()],
        layout="constrained",
        squeeze=False,
    )
    for axes, (unit, marks) in zip(panels[:, 0], parts.items(), strict=True):
        low, high = _limits([own for _, own, _ in marks])
        for y, (_, own, is_model_only) in enumerate(marks):
            axes.plot(np.clip([own.low, own.high], low, high), [y, y], color="C0", linewidth=2)
            face = "white" if is_model_only else "C0"
            if low <= own.value <= high:
                axes.plot(own.value, y, "o", color="C0", markerfacecolor=face)
            if own.low < low or own.value < low:
                axes.plot(low, y, "<", color="C0")
            if own.high > high or own.value > high:
                axes.plot(high, y, ">", color="C0")
        axes.axvline(own.logged, color="0.3", linestyle="--", linewidth=1)
        _name_rows(axes, [label for label, _, _ in marks], unit)
        axes.locator_params(axis="x", nbins=6)
    figures.as_written(*panels[:, 0])
    figure.suptitle(title)
    if lines:
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size="small", parse_math=False)
    return tuple(panels[:, 0])


def mix(explanation: Explanation) -> Any:
    """The actions' shares in each segment, in the logs and under the policy."""
    segments = list(dict.fromkeys(row["segment"] for row in explanation.mix))
    actions = list(dict.fromkeys(row["action"] for row in explanation.mix))
    figure, panels = figures.pyplot().subplots(
        1, 2, figsize=(_WIDTH, 0.35 * len(segments) + 1.5), layout="constrained", sharey=True
    )
    for axes, side in zip(panels, ("logs", "policy"), strict=True):
        shares = 100 * np.reshape([row[side] for row in explanation.mix], (len(segments), -1))
        starts = shares.cumsum(axis=1) - shares
        bars = [
            axes.barh(range(len(x)), x, left=at) for x, at in zip(shares.T, starts.T, strict=True)
        ]
        _name_rows(axes, segments, "% of rows")
        axes.set(title=f"the {side}", xlim=(0, 100))
        axes.grid(False)
    panels[0].set_ylabel(explanation.by or "")
    # Matplotlib would leave out a label that starts with an underscore.
    labels = [f" {_shortened(action, 24)}" for action in actions]
    legend = figure.legend(bars, labels, loc="outside lower center", ncols=4, frameon=False)
    for text in legend.texts:
        text.set_parse_math(False)
    figures.as_written(*panels)
    return figure


def importance(explanation: Explanation, label: str) -> Any:
    """The features that matter most."""
    most = dict(list(explanation.importance.items())[:_MOST_FEATURES])
    figure, axes = figures.pyplot().subplots(
        figsize=(_WIDTH, 0.28 * len(most) + 0.8), layout="constrained"
    )
    axes.barh(range(len(most)), [100 * share for share in most.values()])
    _name_rows(axes, list(most), label)
    axes.set_xlim(left=0)
    return figure


def _limits(found: Sequence[Estimate]) -> tuple[float, float]:
    """As far from the middle estimate as three of the usual intervals, or to the logged value."""
    values = [own.value for own in found if math.isfinite(own.value)] or [found[0].logged]
    widths = sorted(own.high - own.low for own in found if math.isfinite(own.high - own.low))
    if not widths:
        return -math.inf, math.inf
    usual = widths[(len(widths) - 1) // 2]
    tame = [own.value for own in found if own.high - own.low <= 3 * usual]
    anchors = [*tame, found[0].logged, sorted(values)[len(values) // 2]]
    room = max(2 * usual, max(anchors) - min(anchors))
    return min(anchors) - room, max(anchors) + room


def _name_rows(axes: Any, names: Sequence[str], unit: str) -> None:
    axes.set_yticks(range(len(names)), [_shortened(x, 44) for x in names], parse_math=False)
    axes.set(xlabel=unit, ylim=(len(names) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", alpha=0.25)


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
