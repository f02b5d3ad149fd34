"""MkDocs' hooks, which make the site from pages that are written to be read in the repository."""

import pathlib
import re
from typing import Any

ROOT = pathlib.Path(__file__).parents[1]


def anchor(heading: str, separator: str = "-") -> str:
    """A heading's anchor, as GitHub spells it."""
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", separator))


def on_config(config: Any) -> None:
    config.mdx_configs["toc"]["slugify"] = anchor


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """The site holds only the manual, so a link to code or a notebook becomes that file's path."""

    def linked(found: re.Match[str]) -> str:
        target = (pathlib.Path(page.file.abs_src_path).parent / found[2]).resolve()
        if target.is_relative_to(ROOT / "docs"):
            return found[0]
        path = f"`{target.relative_to(ROOT).as_posix()}`"
        return path if found[1] == path else f"{found[1]} ({path})"

    return re.sub(r"\[([^\]]+)\]\((\.\./[\w./-]+)(?:#[\w-]*)?\)", linked, markdown)
