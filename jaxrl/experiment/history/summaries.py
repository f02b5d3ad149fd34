"""How a run stands, in words."""

import math

from jaxrl.experiment.history import plots
from jaxrl.experiment.history.entries import OUTCOMES, target_keys
from jaxrl.experiment.history.history import History
from jaxrl.experiment.history.sweeps import name_of
from jaxrl.loops.evaluation import outcomes_text
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.findings import number_text


def failures(history: History) -> dict[str, int]:
    """The name of each member that diverged, and the step at which that showed."""
    steps = [(label.pop("step"), label) for label in history.failed]
    return {name_of(label): step for step, label in steps}


def table(history: History) -> list[list[str]]:
    """A header, and each member's latest figures, of those that tell most."""
    latest, failed = history.latest, failures(history)
    titles = {history.unit: history.unit_name} | plots.MAIN_KEYS
    titles |= {
        key: f"target {x}" for x, key in target_keys(list(latest[0]) if latest else []).items()
    }
    titles |= {f"evaluation/{name}": name for name in (*OUTCOMES, *ESTIMATORS)}
    keys = [key for key in titles if any(math.isfinite(row.get(key, math.nan)) for row in latest)]
    rows = [["member", *(titles[key] for key in keys)]]
    for label, row in zip(history.members.labels, latest, strict=False):
        name, figures = name_of(label), (row.get(key, math.nan) for key in keys)
        cells = [f"{x:,}" if isinstance(x, int) else number_text(x) for x in figures]
        rows.append([name + " (diverged)" * (name in failed), *cells])
    return rows


def members(history: History) -> list[str]:
    """Each member's latest score, with those of any targets and estimates on lines below it."""
    failed, texts = failures(history), []
    for label, row in zip(history.members.labels, history.latest, strict=False):
        name, steps = name_of(label), f"after {row['step']:,} steps"
        if name in failed:
            lines = [f"failed, as it had diverged by step {failed[name]:,}"]
        elif math.isfinite(row.get("evaluation/wins", math.nan)):
            lines = [f"{outcomes_text(*(row[f'evaluation/{x}'] for x in OUTCOMES))} {steps}"]
        elif math.isfinite(row.get("evaluation/return_mean", math.nan)):
            lines = [f"greedy return {row['evaluation/return_mean']:.1f} {steps}"]
            targets = target_keys(list(row)).items()
            lines += [f"with a target of {target}: {row[key]:.1f}" for target, key in targets]
        else:
            lines = [f"loss {row.get('training/train_loss_mean', math.nan):.4g} {steps}"]
        for own in ESTIMATORS:
            ends = "", "_low", "_high"
            value, low, high = (row.get(f"evaluation/{own}{end}", math.nan) for end in ends)
            interval = "" if math.isnan(low) else f" ({low:.4g} to {high:.4g})"
            lines += [] if math.isnan(value) else [f"held out: {own} {value:.4g}{interval}"]
        texts.append(f"{name.capitalize()}: " + "\n  ".join(lines))
    return texts
