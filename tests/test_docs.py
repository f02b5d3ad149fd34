"""Every example in the README and the manual runs, and every link between them leads somewhere."""

import dataclasses
import importlib.util
import pathlib
import re
import shlex
import sys
import types

import jax
import matplotlib.pyplot as plt
import pytest

from bench.__main__ import SUITES
from bench.harness.page import REPORT, with_summary
from bench.harness.report import markdown
from jaxrl import cli
from jaxrl.algorithms import BUILT_IN
from jaxrl.experiment import training
from jaxrl.experiment.engine.launching import launch
from tools import api_reference, settings_tables, site

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
LINKING = [*PAGES.values(), *sorted(ROOT.glob("notebooks/*.ipynb"))]
# These pages assert what a run learns, or how far it gets.
ASSERTING_PROGRESS = {"bc", "changing", "imitation", "ope", "recoil", "resuming", "writing"}


def briefly(call, *others):
    """Trains until just past the tuned warm-ups, or for a few updates or one episode."""
    limits = {"steps": 1100 if call.data is None else 20, "episodes": 1, "eval_episodes": 1}
    capped = {name: min(own, most) for name, most in limits.items() if (own := getattr(call, name))}
    every = call.eval_every or (None if call.epochs else limits["steps"] // 2)
    return launch(call.replace(**capped, eval_every=every), *others)


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    """The Python blocks, and the `jaxrl` commands as lists of arguments, in order."""
    commands = "|".join([r"train [\w.]+", *(name for name in cli._COMMANDS if name != "train")])
    pattern = rf"^```python\n(.*?)^```|(?:^|`)jaxrl ((?:{commands}) [^`\n]*)"
    found = re.findall(pattern, text(page), re.DOTALL | re.MULTILINE)
    return [code or shlex.split(command) for code, command in found]


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "default:::tests.test_docs"
)  # A page's warnings come through `briefly`.
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch, pytestconfig):
    if PAGES[page].stem not in ASSERTING_PROGRESS and not pytestconfig.getoption("--full-budgets"):
        monkeypatch.setattr(training, "launch", briefly)
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for example in examples(page):
        if "--help" in example:
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main(example)
        elif isinstance(example, list) and "playground/" in str(example):
            if importlib.util.find_spec("mujoco_playground"):  # `make test-all` installs it.
                with jax.numpy_rank_promotion("allow"):  # MJX relies on it.
                    cli.main(example)
        elif isinstance(example, list):
            cli.main(example)
        elif all(
            map(importlib.util.find_spec, re.findall(r"import (torch|gymnax|jaxmarl)", example))
        ):
            exec(compile(example, page, "exec"), vars(module))
    plt.close("all")


def test_a_whole_algorithm_takes_under_100_lines():
    assert len(examples("docs/guides/writing.md")[0].splitlines()) < 100


@pytest.mark.parametrize("page", LINKING, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in map(site.anchor, headings)


def test_the_index_leads_to_every_page():
    index = text("docs/README.md") + text("docs/reference/benchmarks/README.md")
    pages = [path for path in PAGES.values() if path.parent.name != "api"]
    assert [
        path for path in pages if path.name != "README.md" and f"{path.name})" not in index
    ] == []


def test_the_api_reference_is_that_of_the_docstrings():
    committed = {path.name: path.read_text("utf-8") for path in api_reference.FOLDER.iterdir()}
    assert committed == api_reference.pages(), "run `make docs`"


def test_each_benchmark_has_its_place_in_the_report_and_the_summary_is_up_to_date():
    report = "\n".join(path.read_text("utf-8") for path in sorted(REPORT.glob("*.md")))
    marks = re.findall(r"<!-- figures: (.*) -->", report)
    assert sorted(marks) == sorted(["summary", *SUITES["speed"], *SUITES["learning"]])
    assert not re.search(r"<!-- figures: .* -->\n[^|]*<!-- end -->", report)
    assert with_summary(report, report) == report


def test_the_summary_has_each_race_s_fastest_rival_and_the_losses_first():
    def race(title, *ratios):
        rows = [
            (name, "1", f"{x} (0–9)")
            for name, x in zip(["jaxrl", "jaxrl, tuned", "a", "b"], ratios, strict=True)
        ]
        return markdown([title, "µs per step", "time ÷ jaxrl"], rows) + "\n"

    report = "<!-- figures: summary -->\nold\n<!-- end -->\n\n"
    report += race("won", 1, 0.1, "1,200", 3.5) + race("lost", 1, 2, 0.8, 4)
    assert with_summary(report, report).splitlines()[3:5] == [
        "| lost | a | **0.8 (0–9)** |",
        "| won | b | 3.5 (0–9) |",
    ]


def test_the_tables_of_settings_are_those_of_the_configs():
    for path, page in settings_tables.pages().items():
        assert path.read_text("utf-8") == page, "run `make docs`"


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_is_documented(name):
    fields = [field.name for field in dataclasses.fields(BUILT_IN[name].Config)]
    assert [
        field for field in fields if f"| `{field}` |" not in text(f"docs/algorithms/{name}.md")
    ] == []
