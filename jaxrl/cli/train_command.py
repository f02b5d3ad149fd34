"""`jaxrl train`."""

import dataclasses
import pathlib
from typing import Any

import jax

import jaxrl
from jaxrl._helpers import figures
from jaxrl.cli import data_flags, lookup, machine, results, run_flags, setting_flags
from jaxrl.experiment.history import summaries, sweeps
from jaxrl.experiment.run import history_of
from jaxrl.experiment.storage.descriptions import describe_algorithm
from jaxrl.experiment.storage.folder import Folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Train(run_flags.Task):
    """Trains an algorithm. Settings that you leave out are the tuned ones for the env, if any.

    Attributes:
        seed: The first seed.
        seeds: How many seeds train at once.
        sweep: Values to try in every combination, as in: learning_rate=1e-3,3e-4 env.gravity=5,10
            'hidden=(64,64),(256,256)'.
        paired: Take the first values of --sweep together, then the second, and so on.
        state: The folder of a run whose trained state to start from. Its config gives the defaults.
            A run of bc starts the actor of ppo or sac, which keep their own defaults.
        best: Start from the state that the run of --state kept as its best, and not its last.
        fork: The folder of a run to go on from, with its replay and history, and its settings but
            for those that you give.
        out: The folder for the settings, history and checkpoint. With the same one, larger --steps
            continue the run.
        plot: An image file for the learning curve.
        eval_every: Steps between evaluations; by default a twentieth of --steps.
        keep_best: A key of the history, by which each seed's best state is kept. One of your own
            needs max: or min: before it.
        keep_at: Steps, or epochs or episodes, at which the state is kept too.
        patience: Stop once --keep-best has not improved in this many evaluations.
        json: Print the last rows of history as JSON.
    """

    seed: int = 0
    seeds: int = 1
    sweep: setting_flags.Words = ()
    paired: bool = False
    state: pathlib.Path | None = None
    best: bool = False
    fork: pathlib.Path | None = None
    out: pathlib.Path | None = None
    plot: pathlib.Path | None = None
    eval_every: int | None = None
    keep_best: str | None = None
    keep_at: tuple[int, ...] = ()
    patience: int | None = None
    json: bool = False


def train(argv: list[str]) -> None:
    """Runs the command."""
    algorithm, options = run_flags.parse("train", _Train, argv)
    plot, as_json, best, fork = map(options.pop, ("plot", "json", "best", "fork"))
    if fork is not None and options["state"] is not None:
        raise ValueError("give --fork or --state, and not both")
    if best and options["state"] is None:
        raise ValueError("--best needs --state; to keep this run's best state, give --keep-best")
    if plot is not None:
        figures.check_format("--plot", plot)
    options["sweep"] = setting_flags.sweep(options["sweep"], is_paired=options.pop("paired"))
    points = sweeps.Members([0], sweeps.checked(options["sweep"], 1)).points
    machine.set_up(options, options["seeds"] * len(points))
    earlier = fork or options["state"] or options["out"]
    if options["state"] is not None:
        options["state"] = _state_in(options["state"], best, algorithm)
    run_flags.open_inputs(algorithm, options, earlier)
    try:
        with data_flags.plain_warnings():
            run = (
                _forked(fork, algorithm, options, argv)
                if fork
                else jaxrl.train(algorithm, **options)
            )
    except OSError as error:
        if hasattr(error, "run") and not as_json and jax.process_index() == 0:
            _report(error.run, plot, as_json)
        raise
    if jax.process_index() == 0:
        _report(run, plot, as_json)


def _forked(folder: pathlib.Path, algorithm: Any, options: Any, argv: list[str]) -> jaxrl.Run:
    """The run keeps every option that has no flag."""
    flags = (word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--")
    names = {"config", "loggers", *(flag.removeprefix("no_") for flag in flags)}
    changes = {name: value for name, value in options.items() if name in names}
    return lookup.run(str(folder), False, algorithm).fork(**changes)


def _state_in(folder: pathlib.Path, best: bool, algorithm: Any) -> Any:
    """A saved run's state: of this algorithm, or a clone that starts its actor."""
    stored, name = (
        Folder(folder).read_settings()["algorithm"],
        describe_algorithm(algorithm)["name"],
    )
    if stored["name"] != name and not hasattr(algorithm, "from_clone"):
        raise ValueError(f"--state is a run of {stored['name']}, and not of {name}")
    return lookup.run(folder, best, algorithm if stored["name"] == name else None).state


def _report(run: jaxrl.Run, plot: pathlib.Path | None, as_json: bool) -> None:
    lines = summaries.members(history_of(run))
    if len(run.members) > max(len(run.failed), 1) and "evaluation/return_mean" in run.latest[0]:
        lines.append(str(jaxrl.compare(run)))
    lines += [f"Run: {run.out}"] * (run.out is not None)
    document = {"run": run.out, "steps": run.steps, "latest": run.latest, "plot": plot}
    if not as_json:
        print(*lines, sep="\n")
    if plot is not None:
        run.plot(path=plot)
    if not as_json and plot is not None:
        print(f"Learning curve: {plot}")
    elif as_json:
        results.show("", document, as_json=True)
