"""`python -m tools.api_reference` writes docs/reference/api/ from the docstrings."""

import importlib
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from tools import surface

FOLDER = pathlib.Path(__file__).parents[1] / "docs" / "reference" / "api"
_NOTE = "<!-- `make docs` writes this page from the docstrings. -->"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def pages() -> dict[str, str]:
    """Each file's text, by its name."""
    rows = [f"| [`{name}`]({name}.md) | {_summary(name)} |" for name in surface.MODULES]
    index = [
        "# API reference",
        "These are all the public names. Anything else in the package may change. Where one of "
        "these does, [the changelog](../../../CHANGELOG.md) has the upgrade step.",
        "Configs, states and batches are frozen, and `replace(field=value)` gives a changed copy.",
        "\n".join(["| module | holds |", "| --- | --- |", *rows]),
    ]
    parts = {"README.md": index} | {f"{name}.md": list(_page(name)) for name in surface.MODULES}
    return {name: "\n\n".join([_NOTE, *filter(None, own)]) + "\n" for name, own in parts.items()}


def _summary(module: str) -> str:
    return _doc(importlib.import_module(module)).partition("\n")[0]


def _page(module: str) -> Iterator[str]:
    yield from (f"# `{module}`", _doc(importlib.import_module(module)))
    for name, value in surface.exports(module):
        if name == "__version__":
            continue
        yield f"## `{name}`"
        if module == "jaxrl.types" and name in importlib.import_module("jaxrl").__all__:
            yield f"The same as [`jaxrl.{name}`](jaxrl.md#{name.lower()})."
        elif inspect.isroutine(value) or getattr(value, "__module__", "").startswith("jaxrl"):
            yield from (_signature(name, value), _doc(value))
            yield from _members(name, value) if isinstance(value, type) else ()
        else:
            text = re.sub(r"\b(?:\w+\.)+", "", repr(value))
            yield f"`{text}`"


def _members(owner: str, cls: type) -> Iterator[str]:
    for name, member in surface.members(cls):
        if name.startswith("__") and name != "__call__":
            continue
        text = _doc(getattr(member, "func", member))
        yield f"### `{owner}.{name}`"
        yield from (_signature(name, member), "" if name == "__call__" and "Call" in text else text)


def _signature(name: str, value: Any) -> str:
    if (texts := surface.parameters(value)) is None:
        return ""
    call = f"{'async ' * inspect.iscoroutinefunction(value)}{name}({', '.join(texts)})"
    if len(call) > 100:
        call = f"{call.partition('(')[0]}(\n" + "".join(f"    {text},\n" for text in texts) + ")"
    return f"```text\n{call}\n```"


def _doc(value: Any) -> str:
    """A docstring as Markdown: its sections become lists."""

    def section(found: re.Match[str]) -> str:
        body = re.sub(r"\n {4,}", " ", textwrap.dedent(found[2])).strip()
        if found[1] != "Returns":
            body = re.sub(r"(?m)^([*\w]+): ", r"- `\1`: ", body)
        return f"**{found[1]}**\n\n{body}\n"

    return _SECTION.sub(section, inspect.getdoc(value) or "").strip()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
