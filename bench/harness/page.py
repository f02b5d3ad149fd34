"""The report's pages, whose figures stand between marks that name their section."""

import pathlib
import re
import shutil

from bench.harness.report import markdown

REPORT = pathlib.Path(__file__).parents[2] / "docs" / "reference" / "benchmarks"


def write(report: pathlib.Path, name: str, content: str) -> None:
    """Puts one section's figures into the page that has its marks, and renews the summary."""
    if not report.exists():
        shutil.copytree(REPORT, report)
    texts = {path: path.read_text(encoding="utf-8") for path in sorted(report.glob("*.md"))}
    if not any(_mark(name) in text for text in texts.values()):
        raise ValueError(f"no page in {report} has marks for {name}")
    texts = {k: with_section(x, name, content) if _mark(name) in x else x for k, x in texts.items()}
    for path, text in texts.items():
        is_summary = _mark("summary") in text
        path.write_text(
            with_summary(text, "\n".join(texts.values())) if is_summary else text, "utf-8"
        )


def with_section(text: str, name: str, content: str) -> str:
    """Replaces what stands between one section's marks."""
    before, mark, rest = text.partition(_mark(name))
    _, end, after = rest.partition("<!-- end -->")
    if not (mark and end):
        raise ValueError(f"the report has no marks for {name}")
    return f"{before}{mark}{content}\n{end}{after}"


def with_summary(text: str, report: str) -> str:
    """Lists each race in the report with its fastest rival, from jaxrl's worst to its best."""
    races = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", report):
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


def _mark(name: str) -> str:
    return f"<!-- figures: {name} -->\n"


def _median(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))
