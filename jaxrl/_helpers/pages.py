"""HTML pages and spreadsheet cells, in which users' text stays text."""

import base64
import html
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrl._helpers import figures

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: 1.5rem 0; font-variant-numeric: tabular-nums }
th, td { padding: 0.25rem 0.75rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
img { max-width: 100%; width: 45rem }
.verdict { font-size: 1.2rem }
.warning { background: #fff4e0; border-left: 4px solid #d9822b; padding: 0.5rem 0.75rem }
.note { color: #555; font-size: 0.9rem }
"""  # noqa: E501


def element(tag: str, text: str, style: str | None = None) -> str:
    """An element that holds some text."""
    opening = tag if style is None else f'{tag} class="{style}"'
    return f"<{opening}>{html.escape(text)}</{tag}>"


def table(rows: Sequence[Sequence[str]]) -> str:
    """A table of text, whose first row is its header."""
    lines = (
        f"<tr>{''.join(element('td' if i else 'th', cell.strip()) for cell in row)}</tr>\n"
        for i, row in enumerate(rows)
    )
    return f"<table>\n{''.join(lines)}</table>"


def picture(figure: Any, description: str) -> str:
    """A Matplotlib figure as an image that needs no file. The figure is closed."""
    figure.savefig(content := io.BytesIO(), format="png", dpi=150)
    figures.pyplot().close(figure)
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{encoded}">'


def page(title: str, parts: Iterable[str]) -> str:
    """A whole document, from what the functions above give."""
    head = '<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">'
    head += f"\n{element('title', title)}\n<style>{_STYLE}</style>"
    body = "\n".join([element("h1", title), *parts])
    return f'<!DOCTYPE html>\n<html lang="en">\n<head>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n'  # noqa: E501


def for_notebook(parts: Iterable[str], remarks: Iterable[str] = ()) -> str:
    """A cell's output: some parts, and lines of text below. MathJax is told to leave it alone."""
    body = "\n".join([*parts, *(element("p", remark) for remark in remarks)])
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def cell(value: Any) -> Any:
    """A value for a CSV file. NaN is blank, and text that would run as a formula gets a quote."""
    if isinstance(value, int | float):
        return "" if math.isnan(value) else value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
