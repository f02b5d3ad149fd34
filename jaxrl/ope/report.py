"""Estimates side by side: as a table, a plot or a DataFrame."""

import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxrl._helpers import figures
from jaxrl._helpers.extras import need
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = ("value", "low", "high", "std_error", "logged", "ratio", "effective_size")
_MODEL_ONLY = "the interval leaves out the model's error"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report(Mapping[str, Estimate]):
    """What `evaluate` returns: a mapping from estimators' names to Estimates. It prints as a table.

    Attributes:
        warnings: Each reason to doubt the estimates, once.
        confidence: The share of the resamples that an interval holds.
        metric: The metric that stood in for the reward, if any.
    """

    _estimates: Mapping[str, Estimate]
    warnings: tuple[str, ...]
    confidence: float
    metric: str | None

    def __getitem__(self, name: str) -> Estimate:
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = []
        for unit, part in self._by_unit().items():
            interval = f"{100 * self.confidence:g}% interval"
            rows += [("",) * 5, (unit, "estimate", interval, "ratio", "effective size")]
            rows += [(f"  {_label(name)}", *_cells(own)) for name, own in part.items()]
            logged = next(iter(part.values())).logged
            rows.append(("  the logging policy", number_text(logged), "", "", ""))
        lines = aligned(rows[1:])
        notes = [f"* {_MODEL_ONLY.capitalize()}."] * any(map(_is_model_only, self))
        notes += [
            textwrap.fill(f"Warning: {x}.", 96, subsequent_indent="  ") for x in self.warnings
        ]
        return "\n".join([*lines, "", *notes]).rstrip()

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each estimator."""
        rows = [
            {"estimator": name, "unit": unit} | {key: getattr(own, key) for key in _COLUMNS}
            for unit, part in self._by_unit().items()
            for name, own in part.items()
        ]
        return need("pandas", "DataFrames", "tables").DataFrame(rows).set_index("estimator")

    def plot(self, *, path: str | os.PathLike[str] | None = None) -> "tuple[Axes, ...]":
        """Draws each estimate with its interval, beside what the logging policy earned.

        Args:
            path: Where to save the figure, in the format that its suffix names.

        Returns:
            The axes of each panel.
        """
        parts = self._by_unit()
        figure, panels = figures.pyplot().subplots(
            len(parts),
            figsize=(6.8, 0.3 * len(self) + 0.85 * len(parts) + 0.4),
            height_ratios=[len(part) for part in parts.values()],
            layout="constrained",
            squeeze=False,
        )
        for axes, (unit, part) in zip(panels[:, 0], parts.items(), strict=True):
            for y, (name, own) in enumerate(part.items()):
                face = "white" if _is_model_only(name) else "C0"
                axes.plot([own.low, own.high], [y, y], color="C0", linewidth=2)
                axes.plot(own.value, y, "o", color="C0", markerfacecolor=face)
            logged = axes.axvline(own.logged, color="0.3", linestyle="--", linewidth=1)
            axes.set_yticks(range(len(part)), map(_label, part), parse_math=False)
            axes.set(xlabel=unit, ylim=(len(part) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=6)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="x", alpha=0.25)
        figures.as_written(*panels[:, 0])
        doubted = ", with warnings" * bool(self.warnings)
        figure.suptitle(f"Estimates and {100 * self.confidence:g}% intervals{doubted}")
        figure.legend(
            [logged],
            ["the logging policy"],
            title=f"* {_MODEL_ONLY}" if any(map(_is_model_only, self)) else None,
            loc="outside lower right",
            alignment="right",
            frameon=False,
        )
        if path is not None:
            figures.save(figure, path, close=True)
        return tuple(panels[:, 0])

    def _by_unit(self) -> dict[str, dict[str, Estimate]]:
        parts: dict[str, dict[str, Estimate]] = {}
        for name, own in self.items():
            unit = ESTIMATORS[name].unit
            unit = f"{self.metric} {unit.partition(' ')[2]}" if self.metric else unit
            parts.setdefault(unit, {})[name] = own
        return parts


def _is_model_only(name: str) -> bool:
    return "propensity" not in ESTIMATORS[name].needs


def _label(name: str) -> str:
    return name + " *" * _is_model_only(name)


def _cells(own: Estimate) -> tuple[str, ...]:
    interval = "–" if math.isnan(own.low) else f"{number_text(own.low)} to {number_text(own.high)}"
    size = "–" if math.isnan(own.effective_size) else f"{own.effective_size:,.1f}"
    return number_text(own.value), interval, number_text(own.ratio, 3), size


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def number_text(value: float, digits: int = 4) -> str:
    """A number for a table."""
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:#.{digits}g}"
