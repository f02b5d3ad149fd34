"""The report's text, whose figures stand between marks that name their section."""

import pathlib
import re

from bench.harness.report import markdown

REPORT = pathlib.Path(__file__).parents[2] / "docs" / "benchmarks.md"


def with_section(text: str, name: str, content: str) -> str:
    """Replaces what stands between one section's marks."""
    before, mark, rest = text.partition(f"<!-- figures: {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not (mark and end):
        raise ValueError(f"the report has no marks for {name}")
    return f"{before}{mark}{content}\n{end}{after}"


def with_summary(text: str) -> str:
    """Lists each race in the report with its fastest rival, from jaxrl's worst to its best."""
    races = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", text):
        header, _, *rows = (
            [cell.strip() for cell in x.split("|")[1:-1]] for x in table.splitlines()
        )
        rivals = [row for row in rows if not row[0].startswith("jaxrl")]
        if len(header) > 2 and header[2].startswith("time ÷ jaxrl") and rivals:
            name, _, ratio, *_ = min(rivals, key=lambda row: _median(row[2]))
            races.append((_median(ratio), header[0], name, ratio))
    rows = [
        (title, name, f"**{ratio}**" if x < 1 else ratio) for x, title, name, ratio in sorted(races)
    ]
    header = ["workload", "the fastest other", "its time ÷ jaxrl's"]
    return with_section(text, "summary", markdown(header, rows))


def _median(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))
