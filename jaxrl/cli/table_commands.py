"""`jaxrl split` and `jaxrl predict`, which read a table and write others."""

import dataclasses
import pathlib
from typing import Any

import numpy as np
import tyro

import jaxrl
from jaxrl._helpers.checks import check_number, check_size
from jaxrl._helpers.extras import need
from jaxrl.cli import data_flags, policy_commands, results
from jaxrl.data.summaries import counted


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Split:
    """Deals a table's episodes at random into several tables, which keep all its columns.

    Attributes:
        table: A file, a folder or a pattern.
        out: The files to write, each ending in .csv or .parquet.
        shares: The share of the episodes in each. By default 0.2 in each but the first.
        columns: Its columns by role, as in: episode=customer action=offer.
        seed: The source of the deal.
        force: Replace files that exist.
        json: Print each file's sizes as JSON.
    """

    table: tyro.conf.Positional[pathlib.Path]
    out: tuple[pathlib.Path, ...]
    shares: tuple[float, ...] = ()
    columns: tuple[str, ...] = ()
    seed: int = 0
    force: bool = False
    json: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Predict(policy_commands.OnItems):
    """Writes a policy's decision for each row of a table.

    Attributes:
        data: A table of features.
        out: A file that ends in .csv or .parquet; by default decisions.csv, if that is free.
        keep: The table's columns to put first. By default, any that names its episodes.
        columns: The column of possible actions, as in possible_actions=allowed. By default the
            run's.
        top: How many of the best actions to list, in place of a column for each action.
        seed: The source of the draws, if the policy is not greedy.
    """

    data: pathlib.Path
    out: pathlib.Path | None = None
    keep: tuple[str, ...] | None = None
    columns: tuple[str, ...] = ()
    top: int | None = None
    seed: int = 0


def split(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Split, args=argv, prog="jaxrl split")
    need("pyarrow", "tables", "tables")
    from jaxrl.data.files.tables import splits

    shares = flags.shares or (1 - 0.2 * (len(flags.out) - 1), *[0.2] * (len(flags.out) - 1))
    for share in shares:
        check_number("each of --shares", share, above=0)
    if len(flags.out) < 2 or len(shares) != len(flags.out) or not np.isclose(sum(shares), 1):
        raise ValueError("--out takes two files or more, and --shares one for each, adding up to 1")
    if len({file.resolve() for file in flags.out}) < len(flags.out):
        raise ValueError("--out must name different files")
    results.check_apart({"--out": flags.out}, {"the table": flags.table})
    for file in flags.out:
        _writer().check_place("--out", file)
        if file.exists() and not flags.force:
            raise FileExistsError(f"{file} exists; choose another name, or give --force")
    check_size("--seed", flags.seed, low=0)
    mapping = data_flags.roles(flags.columns)
    sizes = splits.write(
        flags.table, mapping, dict(zip(flags.out, shares, strict=True)), flags.seed
    )
    lines = (
        f"{file}: {counted(own['episodes'], 'episode')}, {counted(own['rows'], 'row')}"
        for file, own in sizes.items()
    )
    results.show("\n".join(lines), {str(k): x for k, x in sizes.items()}, as_json=flags.json)


def predict(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Predict, args=argv, prog="jaxrl predict")
    arrow, out = need("pyarrow", "tables", "tables"), results.file(flags.out, "decisions.csv")
    _writer().check_place("--out", out)
    read = {"--data": flags.data, "--action-features": flags.action_features}
    results.check_apart({"--out": out}, read)
    policy, keep = policy_commands.policy_of(flags), flags.keep
    how: Any = {"columns": data_flags.roles(flags.columns), "top": flags.top, "seed": flags.seed}
    with data_flags.plain_warnings():
        decisions = jaxrl.predict(
            policy, flags.data, action_features=flags.action_features, keep=keep, **how
        )
    _writer().write({k: arrow.array(x, from_pandas=True) for k, x in decisions.items()}, out)
    document = {"decisions": out, "rows": len(decisions)}
    results.show(
        f"Decisions for {counted(len(decisions), 'row')}: {out}", document, as_json=flags.json
    )


def _writer() -> Any:
    from jaxrl.data.files.writers import tables

    return tables
