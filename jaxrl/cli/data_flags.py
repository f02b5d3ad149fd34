"""`jaxrl inspect`, and the flags with which every command reads data."""

import contextlib
import dataclasses
import pathlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import tyro

import jaxrl
from jaxrl.cli import compile_cache, results
from jaxrl.data import stored_spaces, summaries
from jaxrl.data.files import loader, locations, robots
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.storage import descriptions
from jaxrl.experiment.storage.folder import Folder
from jaxrl.spaces import Items


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How a data file is read.

    Attributes:
        columns: The data's columns, by role, as in: action=item_id reward=click features=age,city.
        actions: All of a table's discrete actions, in their order.
        action_features: A table with a row for each action: its name, and its features.
        split: One of the splits that a robot's dataset names, such as train.
        endings: How episodes ended, where the file cannot tell: the env's time limit, or a word.
        out_of_bounds: What to do with actions beyond the bounds of --env.
    """

    columns: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    action_features: pathlib.Path | None = None
    split: str | None = None
    endings: int | Literal["terminated", "truncated"] | None = None
    out_of_bounds: Literal["clip", "keep"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Inspect(Reading):
    """Prints what a data file holds.

    Attributes:
        file: A data file, or a Minari or LeRobot dataset's folder.
        env: The id of an env to check the data against.
        json: Print the sizes, the spaces and the statistics as JSON.
    """

    file: tyro.conf.Positional[pathlib.Path]
    env: str | None = None
    json: bool = False


def inspect(argv: list[str]) -> None:
    """Runs the command."""
    options = dataclasses.asdict(tyro.cli(_Inspect, args=argv, prog="jaxrl inspect"))
    how = pop_reading(options)
    # The summary itself tells of actions beyond the bounds, and of all that a warning would.
    how["out_of_bounds"] = how["out_of_bounds"] or ("keep" if options["env"] else None)
    with warnings.catch_warnings(action="ignore", category=jaxrl.data.DataWarning):
        data = jaxrl.data.load(options["file"], env=options["env"], **how)
    results.show(str(data), options["json"] and _facts(data), as_json=options["json"])


def _facts(data: jaxrl.data.Episodes) -> dict[str, Any]:
    return {
        "episodes": len(data),
        "steps": data.steps,
        "terminated": data.terminated.sum(),
        "undecided": data.undecided.sum(),
        "spaces": stored_spaces.describe(data.spec),
        "statistics": {k: x for k, x in data.statistics().items() if "observation" not in k},
        "notes": summaries.notes(data._record),
    }


def pop_reading(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the flags of Reading out of a command's options, as arguments of `data.load`."""
    how = {field.name: options.pop(field.name, None) for field in dataclasses.fields(Reading)}
    return how | {"columns": roles(how["columns"] or ()), "actions": how["actions"] or None}


def as_in_run(folder: Any, path: pathlib.Path, how: dict[str, Any]) -> dict[str, Any]:
    """Those arguments for a table, with a saved run's wherever no flag was given."""
    if folder is None or not (run := Folder(folder)).holds_run():
        return how
    if robots.is_recorded(found := locations.locate(path)[0]) or not loader.is_table(found):
        return how
    kept, spec = run.read_reading(), descriptions.spec_in(run.read_settings())
    kept = {name: kept.get(name) for name in ("columns", "actions", "endings")}
    if spec and isinstance(spec.action, Items) and how["action_features"] is None:
        kept["action_features"] = spec.action
    elif how["action_features"] is not None:  # Its actions are those of another table.
        kept["actions"] = None
    given = {name: x for name, x in how.items() if x is not None}
    return how | kept | given | {"columns": (kept["columns"] or {}) | how["columns"]}


def load(path: pathlib.Path, **options: Any) -> jaxrl.data.Episodes:
    """`jaxrl.data.load`, with plain warnings."""
    with plain_warnings():
        return jaxrl.data.load(path, **options)


def on_disk(
    path: pathlib.Path, actions: Any, action_features: Any, **options: Any
) -> jaxrl.data.OnDisk:
    """`jaxrl.data.OnDisk`, with plain warnings."""
    if actions or action_features:
        raise ValueError(
            "--actions and --action-features are for tables, which cannot stay --on-disk"
        )
    with plain_warnings():
        return jaxrl.data.OnDisk(path, **options)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints the block's warnings without the lines of source that raised them."""
    with warnings.catch_warnings():
        for kind in (UserWarning, RuntimeWarning):
            warnings.simplefilter("default", kind)
        warnings.showwarning = _show_warning
        yield


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    if not compile_cache.mend(str(message)):
        say(f"jaxrl: warning: {message}")


def roles(pairs: Sequence[str]) -> dict[str, Any]:
    """The flag --columns, as `data.load` takes it."""
    roles: dict[str, Any] = {}
    for pair in pairs:
        role, equals, names = pair.partition("=")
        if not equals:
            raise ValueError(f"--columns takes pairs such as action=item_id, got {pair!r}")
        several = list(filter(None, names.split(",")))
        roles[role.replace("-", "_")] = several if "," in names else names or None
    return roles
