"""Every example in the README and the manual runs, and every link between them leads somewhere."""

import dataclasses
import pathlib
import re
import shlex
import sys
import types

import jax
import matplotlib.pyplot as plt
import pytest

import jaxrl
from bench.__main__ import SUITES
from bench.harness.page import REPORT, with_summary
from bench.harness.report import markdown
from jaxrl import cli
from jaxrl.algorithms import BUILT_IN
from jaxrl.experiment import tuner
from jaxrl.experiment.engine import launcher, programs, resolution, variations
from jaxrl.experiment.engine.launcher import launch
from tools import api_reference, settings_tables, site

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
LINKING = [*PAGES.values(), *sorted(ROOT.glob("notebooks/*.ipynb"))]
# These pages assert what a run learns, or how far it gets.
ASSERTING_PROGRESS = {"bc", "changing", "imitation", "ope", "recoil", "resuming", "writing"}


# The one shape that the other pages' runs are cut down to, as far as their configs have these.
SMALL = {"hidden": (8,), "critic_hidden": (8,), "encoder_width": 8, "width": 8, "layers": 1}
SMALL |= {"heads": 1, "batch_size": 8, "buffer_size": 2000}
SMALL |= {"rollout_steps": 8, "sequence_steps": None, "epochs": 1, "minibatches": 2}
SMALL |= {"simulations": 2, "considered_actions": 2}
# What an example may need that not every environment of the tests has, by the text that shows it.
EXTRAS = {name: name for name in ("gymnax", "jaxmarl", "jumanji")}
EXTRAS["playground/"] = "mujoco_playground"


def briefly(call, *others):
    """Trains for a few updates, or one episode."""
    call = call if call.episodes or call.epochs else call.replace(steps=call.steps or 40)
    limits = {"steps": 40, "episodes": 1, "eval_episodes": 1, "eval_max_steps": 20, "warmup": 8}
    capped = {name: min(own, most) for name, most in limits.items() if (own := getattr(call, name))}
    capped |= {"keep_at": (20,)} if call.keep_at and call.steps else {}
    every = call.eval_every or (None if call.epochs else 20)
    return launch(call.replace(**capped, eval_every=every), *others)


def tuning_briefly(algorithm, **options):
    count = 2 if options.get("method") == "population" else 8
    brief = {
        "steps": 128,
        "candidates": count,
        "seeds": 2,
        "eval_episodes": 1,
        "eval_max_steps": 20,
    }
    return tuner.tune(algorithm, **options | brief)


def small(config):
    return config.replace(**{name: size for name, size in SMALL.items() if hasattr(config, name)})


def small_loop(preset, *others, fit=resolution._fitted):
    loop = {name: min(own, 8 if name == "warmup" else 2) for name, own in preset.loop.items()}
    return fit(dataclasses.replace(preset, loop=loop), *others)


@pytest.fixture
def cut_down(monkeypatch):
    def members(call, config):
        config, found = choose_members(call, config)
        return small(config), found

    def cut():
        monkeypatch.setattr(programs, "launch", briefly)
        monkeypatch.setattr(launcher, "launch", briefly)
        monkeypatch.setattr(jaxrl, "tune", tuning_briefly)
        monkeypatch.setattr(variations, "members", members)
        monkeypatch.setattr(resolution, "_fitted", small_loop)
        monkeypatch.setattr(resolution, "suited_envs", lambda *known: min(suited_envs(*known), 2))

    choose_members, suited_envs = variations.members, resolution.suited_envs
    return cut


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    """The Python blocks, and the `jaxrl` commands as lists of arguments, in order."""
    commands = "|".join([r"train [\w.]+", *(name for name in cli._COMMANDS if name != "train")])
    pattern = rf"^```python\n(.*?)^```|(?:^|`)jaxrl ((?:{commands}) [^`\n]*)"
    found = re.findall(pattern, text(page), re.DOTALL | re.MULTILINE)
    return [code or shlex.split(command) for code, command in found]


def extra_of(example):
    return next((module for sign, module in EXTRAS.items() if sign in str(example)), None)


# Each page, and then again for each extra that some of its examples need.
CASES = [
    pytest.param(page, extra, id=f"{page}, {extra}" if extra else page)
    for page in PAGES
    for extra in dict.fromkeys(map(extra_of, examples(page)))
]


def run_example(example, page, names):
    if "--help" in example:
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(example)
    elif isinstance(example, list):
        cli.main(example)
    else:
        exec(compile(example, page, "exec"), names)


@pytest.mark.slow
@pytest.mark.filterwarnings("default:::tests.test_docs")  # They come through `briefly`.
@pytest.mark.parametrize(("page", "extra"), CASES)
def test_examples_run(page, extra, tmp_path, monkeypatch, pytestconfig, cut_down):
    """A case passes only if all its examples have run. Without their extra, it is skipped."""
    own = [example for example in examples(page) if extra_of(example) == extra]
    for needed in filter(None, [extra, "torch" * ("import torch" in str(own))]):
        pytest.importorskip(needed)
    if PAGES[page].stem not in ASSERTING_PROGRESS and not pytestconfig.getoption("--full-budgets"):
        cut_down()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    vars(module).update({"jaxrl": jaxrl} if extra else {})  # The page's first example imports it.
    with jax.numpy_rank_promotion("allow" if extra else "raise"):  # Those libraries rely on it.
        for example in own:
            run_example(example, page, vars(module))
    plt.close("all")


@pytest.mark.parametrize(
    ("example", "error"), [("import no_such_package", ImportError), ("np.zeros(1)", NameError)]
)
def test_an_example_whose_imports_are_missing_fails(example, error):
    with pytest.raises(error):
        run_example(example, "a page", {})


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
