"""Tables in Markdown and LaTeX, in which users' text stays text. The first row is the header."""

import re
from collections.abc import Sequence

_IN_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {mark: f"{{{mark}}}" for mark in "[]*"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "–": "--",
}


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table as GitHub has them."""
    header, *body = ([re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", x) for x in row] for row in rows)
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *body]
    return "".join(f"| {_one_line(' | '.join(line))} |\n" for line in lines)


def latex(rows: Sequence[Sequence[str]]) -> str:
    """A `tabular`, which needs the package booktabs."""
    plain = str.maketrans(_IN_LATEX)
    header, *body = (
        _one_line(" & ".join(x.translate(plain) for x in row)) + r" \\" for row in rows
    )
    opening = f"\\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())
