"""`python -m tools.settings_tables` writes each algorithm's table of settings into its page."""

import inspect
import pathlib
import re
from fractions import Fraction

from jaxrl._helpers.declarations import declared
from jaxrl.algorithms import BUILT_IN
from jaxrl.settings import value_text

DOCS = pathlib.Path(__file__).parents[1] / "docs" / "algorithms"
_START, _END = "<!-- `make docs` writes these tables from the Config. -->", "<!-- end -->"
_BETWEEN = (
    "Those are numbers, which share a program. These are static, so each new value compiles anew:"
)


def pages() -> dict[pathlib.Path, str]:
    """Each page's text, with its tables up to date."""
    found = {}
    for name in BUILT_IN:
        before, _, after = re.split(f"({re.escape(_START)}.*?{_END})", _read(name), flags=re.DOTALL)
        leaves, statics = _table(name, static=False), _table(name, static=True)
        tables = f"{leaves}\n\n{_BETWEEN}\n\n{statics}"
        found[DOCS / f"{name}.md"] = f"{before}{_START}\n\n{tables}\n\n{_END}{after}"
    return found


def _read(name: str) -> str:
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


def _table(name: str, *, static: bool) -> str:
    config = BUILT_IN[name].Config
    rows = [
        (f"`{field.name}`", f"`{_typed(field.default)}`", own.bounds(), own.doc)
        for field, own in sorted(declared(config), key=lambda pair: _depth(config, pair[0].name))
        if own.static == static
    ]
    lines = [
        ("static setting" if static else "setting", "default", "range", "meaning"),
        ("---",) * 4,
        *rows,
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _depth(config: type, name: str) -> int:
    """An algorithm's own settings come first, and those that all have last."""
    return next(i for i, base in enumerate(config.__mro__) if name in inspect.get_annotations(base))


def _typed(value: object) -> str:
    if type(value) is float:
        short = f"{value:_g}"
        return short if float(short) == value else str(Fraction(value).limit_denominator())
    return f"{value:_}" if type(value) is int else value_text(value).replace("'", '"')


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
