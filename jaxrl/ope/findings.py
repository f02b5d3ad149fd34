"""What a Report and a Ranking share: named estimates, shown as text, a plot, or a file to send."""

import abc
import csv
import io
import json
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxrl._helpers import figures, pages
from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.data.files.places import as_path, drafting
from jaxrl.ope import plots
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.estimate import Estimate, Resampled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".html", ".json", ".csv")
MODEL_ONLY = (
    "the estimate rests on a model alone. Its interval covers the noise in the logs, but no bias "
    "of the model where the policy leaves them"
)
_FIGURES = ("value", "low", "high", "std_error", "logged", "ratio", "effective_size")

# Rows of text, the first of which is the header.
Table = list[tuple[str, ...]]


class Findings(Mapping[Any, Estimate]):
    """Estimates by name.

    Attributes:
        notes: Remarks on the method, which are no reasons for doubt.
        confidence: How often an interval should hold the true value.
        metric: The metric that stood in for the reward, if any.
        about: In words, what was evaluated, on which data, and at which discount.
    """

    _TITLE: str
    _KEY: str

    def __init__(
        self,
        found: Mapping[Any, Resampled],
        notes: tuple[str, ...],
        confidence: float,
        metric: str | None,
        about: Mapping[str, str],
    ) -> None:
        self._found, self._estimates = found, {k: own.estimate() for k, own in found.items()}
        self.notes, self.confidence, self.metric = notes, confidence, metric
        self.about = dict(about)

    def __getitem__(self, name: Any) -> Estimate:
        return self._estimates[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Each reason to doubt the estimates, once."""
        return tuple(dict.fromkeys(warning for own in self.values() for warning in own.warnings))

    @property
    def verdict(self) -> str:
        """What the estimates come to, in a sentence."""
        count = len(self.warnings)
        warning = f"; but see the warning{'s' * (count > 1)} before relying on that" * (count > 0)
        return f"{self._conclusion()}{warning}."

    def __repr__(self) -> str:
        tables = self._tables()
        blank = [("",) * len(tables[0][0])]
        lines = aligned([row for table in tables for row in blank + table][1:])
        remarks = [textwrap.fill(x, 96, subsequent_indent="  ") for x in self._remarks()]
        return "\n".join([self._heading, "", *lines, "", textwrap.fill(self.verdict, 96), *remarks])

    def _repr_html_(self) -> str:
        tables = map(pages.table, self._all_tables())
        return pages.for_notebook(
            [pages.element("p", self._heading), pages.element("p", self.verdict), *tables],
            self._remarks(),
        )

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each estimate."""
        rows = [{k: v for k, v in row.items() if k != "warnings"} for row in self._records()]
        return need("pandas", "DataFrames", "tables").DataFrame(rows).set_index(self._KEY)

    def plot(self, *, path: str | os.PathLike[str] | None = None) -> "tuple[Axes, ...]":
        """Draws each estimate with its interval, beside what the logging policy earned.

        Any warnings are written below.

        Args:
            path: Where to save the figure, in the format that its suffix names.

        Returns:
            The axes of each panel.
        """
        panels = self._drawn(self._remarks())
        if path is not None:
            figures.save(panels[0].figure, path, close=True)
        return panels

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for others to read, with every warning.

        Args:
            path: A file that ends in .html, for a page that needs no other file; or .json or .csv.
        """
        file = as_path(path)
        check_choice("the suffix of path", suffix := file.suffix.lower(), SUFFIXES)
        text = {".html": self._html, ".json": self._json, ".csv": self._csv}[suffix]()
        with drafting(file) as draft:
            # Without the mark, spreadsheets take a CSV file for another encoding.
            draft.write_text(text, "utf-8-sig" if suffix == ".csv" else "utf-8", newline="")

    @abc.abstractmethod
    def _conclusion(self) -> str: ...

    @abc.abstractmethod
    def _tables(self) -> list[Table]: ...

    @abc.abstractmethod
    def _estimator(self, name: Any) -> str:
        """The estimator of the estimate with this name."""

    def _differences(self, name: Any) -> dict[str, Estimate]:
        """An estimate's differences, by what they are from."""
        return {"logged": self._found[name].minus(None).estimate()}

    def _unit(self, name: Any) -> str:
        unit = ESTIMATORS[self._estimator(name)].unit
        return unit if (own := self._metric(name)) is None else f"{own} {unit.partition(' ')[2]}"

    def _metric(self, name: Any) -> str | None:
        return self.metric

    @property
    def _heading(self) -> str:
        return " ".join(f"{name.capitalize()}: {text}." for name, text in self.about.items())

    def _by_unit(self) -> dict[str, list[Any]]:
        units = dict.fromkeys(map(self._unit, self))
        return {unit: [name for name in self if self._unit(name) == unit] for unit in units}

    def _is_model_only(self, name: Any) -> bool:
        return not ESTIMATORS[self._estimator(name)].is_weighted

    def _label(self, name: Any) -> str:
        return f"{name}{' *' * self._is_model_only(name)}"

    def _footnotes(self) -> list[str]:
        lows = [self[name].low for name in self if self._is_model_only(name)]
        remark = MODEL_ONLY.partition(".")[0] if all(map(math.isnan, lows)) else MODEL_ONLY
        starred = [f"* {sentence(remark)}"] * bool(lows)
        return [*starred, *map(sentence, self.notes)]

    def _remarks(self) -> list[str]:
        return [*(f"Warning: {warning}." for warning in self.warnings), *self._footnotes()]

    def _against_logged(self, name: Any) -> str:
        """What a policy would earn, and whether that is surely more than the logging policy did."""
        own, gain = self[name], self._differences(name)["logged"]
        about = f"{self._unit(name)} is about {number_text(own.value)}"
        logged = f"the logging policy's {number_text(own.logged)}"
        if math.isnan(own.low):
            return f"{about} (by {self._estimator(name)}), with no interval to set against {logged}"
        relation = "these logs cannot tell from"
        if is_clear(gain, own):
            relation = "is more than" if gain.low > 0 else "is less than"
        method = f"{self._interval_name} {interval_text(own)}, by {self._estimator(name)}"
        return f"{about} ({method}), which {relation} {logged}"

    @property
    def _interval_name(self) -> str:
        return f"{100 * self.confidence:g}% interval"

    def _records(self) -> list[dict[str, Any]]:
        records = []
        for name, own in self.items():
            record = {self._KEY: name, "unit": self._unit(name)}
            record |= {figure: getattr(own, figure) for figure in _FIGURES}
            for other, gap in self._differences(name).items():
                ends = {"": gap.value, "_low": gap.low, "_high": gap.high}
                record |= {f"minus_{other}{end}": value for end, value in ends.items()}
            records.append(record | {"warnings": list(own.warnings)})
        return records

    def _json(self) -> str:
        document = {
            "verdict": self.verdict,
            "confidence": self.confidence,
            "metric": self.metric,
            **self.about,
            "estimates": self._records(),
            "warnings": self.warnings,
            "notes": self._footnotes(),
        }
        return (
            json.dumps(_finite(document | self._more()), indent=2, ensure_ascii=False, default=str)
            + "\n"
        )

    def _csv(self) -> str:
        records, text = self._records(), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(records[0])
        for record in records:
            record["warnings"] = " ".join(map(sentence, record["warnings"]))
            writer.writerow(map(pages.cell, record.values()))
        return text.getvalue()

    def _html(self) -> str:
        parts = [
            pages.element("p", self._heading, "note"),
            pages.element("p", self.verdict, "verdict"),
        ]
        parts += [
            pages.element("p", f"Warning: {warning}.", "warning") for warning in self.warnings
        ]
        parts += [pages.picture(self._drawn([])[0].figure, self._TITLE), *self._explained()]
        parts += [pages.element("h2", "The estimates"), *map(pages.table, self._all_tables())]
        parts += [pages.element("p", note, "note") for note in [*self._footnotes(), _GLOSSARY]]
        return pages.page(self._TITLE, parts)

    def _explained(self) -> list[str]:
        """Further parts of a page."""
        return []

    def _more(self) -> dict[str, Any]:
        """Further entries of a JSON file."""
        return {}

    def _all_tables(self) -> list[Table]:
        """Those of a page, which has more room than a terminal."""
        return self._tables()

    def _drawn(self, remarks: Sequence[str]) -> "tuple[Axes, ...]":
        parts = {
            unit: [(self._label(name), self[name], self._is_model_only(name)) for name in names]
            for unit, names in self._by_unit().items()
        }
        title = f"Estimates and {self._interval_name}s; dashed is the logging policy"
        return tuple(plots.estimates(parts, title, remarks))


_GLOSSARY = (
    "The logging policy is the one that made the logs. A difference has an interval of its own, "
    "from the same resamples of the episodes. The effective size is how many equally weighted "
    "rows or episodes would be as informative. A dash stands for a figure that is not known, and "
    "an arrow for one that lies far off the plot."
)


def _finite(value: Any) -> Any:
    """A document with None for each number that JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sentence(text: str) -> str:
    """A remark with a full stop, and a capital unless it starts with a name from code or data."""
    is_plain = text.partition(" ")[0] in (
        "the",
        "there",
        "few",
        "every",
        "only",
        "none",
        "these",
        "in",
    )
    return f"{text[0].upper() if is_plain else text[0]}{text[1:]}."


def is_clear(difference: Estimate, of: Estimate) -> bool:
    """Whether a difference's interval leaves out 0, by more than an estimate's rounding."""
    return max(difference.low, -difference.high) > 1e-6 * abs(of.value)


def interval_text(own: Estimate) -> str:
    """An interval for a table."""
    return "–" if math.isnan(own.low) else f"{number_text(own.low)} to {number_text(own.high)}"


def size_text(own: Estimate) -> str:
    """An effective size for a table."""
    return "–" if math.isnan(own.effective_size) else f"{own.effective_size:,.1f}"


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
