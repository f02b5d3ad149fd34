"""Results as Markdown. What a script prints goes into the report."""

import re
from collections.abc import Iterable, Sequence

import numpy as np


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    text = "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines) + "\n"
    return re.sub(r"(?<=[ (*])-(?=\d)", "−", text)  # A minus sign is as wide as a plus.


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown(header, rows), flush=True)


def spread(values: Sequence[float], digits: int = 0) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def compare(title: str, times: dict[str, list[float]], in_seconds: bool = False) -> None:
    """Ratios are to the first entry, round by round, so that slow spells of the machine cancel."""
    first, ours = next(iter(times.items()))
    unit, scale = ("ns", 1000) if np.median(ours) < 5 else ("µs", 1)
    header = [title, "seconds" if in_seconds else f"{unit} per step", f"time ÷ {first}"]
    own = {
        k: spread(t, 1) if in_seconds else spread(np.multiply(t, scale)) for k, t in times.items()
    }
    rows = [[k, own[k], spread(np.divide(t, ours), 2)] for k, t in times.items()]
    if hasattr(ours, "first_round"):
        header.append("first round, s")
        rows = [[*row, f"{times[row[0]].first_round:.0f}"] for row in rows]
    table(header, rows)
