"""The notebooks run in a real kernel, and what jaxrl shows there is fit to read."""

import os
import re

import pytest

nbformat = pytest.importorskip("nbformat")
from tools.notebooks import NOTEBOOKS, executed, on_small_budgets  # noqa: E402

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "")


def plots(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


def bars(cell):
    return re.findall(r"\d+%\|.*", "\n".join(map(text_of, cell.get("outputs", ()))))


def run_cells(*sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    return executed(nbformat.v4.new_notebook(cells=cells), timeout=300).cells


@each_notebook
def test_a_notebook_is_committed_as_it_ran_with_its_plots(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert plots(notebook)
    for output in outputs(notebook):
        assert not re.search(r"Traceback| at 0x|/tmp/|site-packages", text_of(output))


# The manual's pages, which CI runs, make the same calls as the later ones.
@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@each_notebook
def test_a_notebook_runs(path):
    committed = nbformat.read(path, 4)
    fresh = executed(on_small_budgets(nbformat.read(path, 4)), timeout=600)
    assert plots(fresh) == plots(committed)
    for cell in fresh.cells:
        assert len(bars(cell)) <= len(re.findall(r"\.train\(|\.resume\(", cell.source))


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it sends the signal that Jupyter's stop button does")
def test_in_a_kernel_a_bar_stays_one_and_an_interrupted_run_goes_on():
    _, stopped, shown, config, played, resumed = run_cells(
        "import os, signal, jaxrl\n"
        "from jaxrl.algorithms import dqn\n"
        "def chatty(run):\n"
        "    print('at', run.steps)\n"
        "    if run.steps == 300: os.kill(os.getpid(), signal.SIGINT)",
        "run = jaxrl.train(dqn, env='CartPole-v1', config=dqn.Config(hidden=(8,)), steps=500,\n"
        "                  eval_every=100, callbacks=[chatty])",
        "run",
        "run.config",
        "jaxrl.evaluate('CartPole-v1', lambda _: 0, episodes=3, max_steps=5)",
        "assert run.resume().steps == 500",
    )
    assert [bar[:3] for bar in bars(stopped)] == ["60%"]
    assert "Interrupted at step 300" in "".join(map(text_of, stopped.outputs))
    assert re.fullmatch(
        r"Run\(dqn on CartPole-v1, .*interrupted\)\nSeed 0: greedy return [\d.]+ after 300 steps",
        text_of(*shown.outputs),
    )
    assert text_of(*config.outputs).startswith("dqn.Config(\n    learning_rate=0.002,\n")
    assert "    optimizer=adam,\n" in text_of(*config.outputs)
    assert text_of(*played.outputs) == (
        "Evaluation of 3 episodes: return 5.0 ± 0.0, length 5.0, 0 terminated"
    )
    assert [bar[:4] for bar in bars(resumed)] == ["100%"]
