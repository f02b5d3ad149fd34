"""Every example in the README and the manual runs, and every link between them leads somewhere."""

import dataclasses
import importlib.util
import pathlib
import re
import shlex
import sys
import types

import matplotlib.pyplot as plt
import pytest

from jaxrl import cli
from jaxrl.algorithms import BUILT_IN

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    """The Python blocks, and the `jaxrl` commands as lists of arguments, in order."""
    pattern = (
        r"^```python\n(.*?)^```|(?:^|`)jaxrl ((?:train \w+|inspect|ope|evaluate|plot) [^`\n]*)"
    )
    found = re.findall(pattern, text(page), re.DOTALL | re.MULTILINE)
    return [code or shlex.split(command) for code, command in found]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for example in examples(page):
        if "--help" in example:
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main(example)
        elif isinstance(example, list):
            cli.main(example)
        elif all(map(importlib.util.find_spec, re.findall(r"import (torch|gymnax)", example))):
            exec(compile(example, page, "exec"), vars(module))
    plt.close("all")


def test_a_whole_algorithm_takes_under_100_lines():
    assert len(examples("writing.md")[0].splitlines()) < 100


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target.name), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_is_documented(name):
    fields = [field.name for field in dataclasses.fields(BUILT_IN[name].Config)]
    assert [f for f in fields if f"`{f}`" not in text(f"{name}.md") + text("replay.md")] == []
