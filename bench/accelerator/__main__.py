"""Runs the parity tests, exact resuming and the main races on JAX's device, and writes a report."""

import concurrent.futures
import contextlib
import dataclasses
import os
import pathlib
import subprocess
import sys
import time

import psutil
import tyro

from bench.accelerator.parts import RACES, RESUMED
from bench.harness import machine
from bench.harness.report import markdown

_ROOT = pathlib.Path(__file__).parents[2]
PARITY = [x.stem.removeprefix("test_") for x in sorted(_ROOT.glob("tests/parity/test_*.py"))]
_PRECISIONS = ("highest", "default")
_KERNELS = {"deterministic": "--xla_gpu_deterministic_ops=true", "default": ""}
# The share of the time that the checks may take, so that the races get the rest.
_FOR_CHECKS = 0.5


@dataclasses.dataclass
class Outcome:
    """What a process printed, and its exit status: None if the time ran out."""

    status: int | None
    output: str = ""
    errors: str = ""

    @property
    def verdict(self) -> str:
        """A check may print its own."""
        if self.status is None:
            return "**out of time**"
        own = self.output.strip()
        return f"**{own or 'fails'}**" if self.status else own or "passes"

    def details(self, title: str) -> str:
        lines = "\n".join(self.errors.strip().splitlines()[-40:])
        return f"### {title}\n\n````text\n{lines}\n````\n" if self.status else ""


def run(arguments: list[str], deadline: float, **variables: str) -> Outcome:
    """Runs a module of Python. At the deadline it is stopped, with all that it has started."""
    if time.monotonic() >= deadline:
        return Outcome(None)
    # The processes share one device, so none may take most of its memory at its start.
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with psutil.Popen([sys.executable, "-m", *arguments], cwd=_ROOT, env=variables, **pipes) as job:
        try:
            printed = job.communicate(timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            for process in [*job.children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return Outcome(None)
    return Outcome(job.returncode, *printed)


def checks(deadline: float, small: bool) -> tuple[str, str, bool]:
    """Their tables, the failures' output, and whether all pass in the first column's setting."""

    def parity(name: str, precision: str) -> Outcome:
        arguments = ["bench.accelerator.parts", "parity", name, *["--small"] * small]
        return run(arguments, deadline, JAX_DEFAULT_MATMUL_PRECISION=precision)

    def resume(name: str, kernels: str) -> Outcome:
        flags = f"{os.environ.get('XLA_FLAGS', '')} {_KERNELS[kernels]}".strip()
        arguments = ["bench.accelerator.parts", "resume", name, *["--small"] * small]
        return run(arguments, deadline, XLA_FLAGS=flags)

    tables = [
        ("parity with PyTorch", "precision", parity, PARITY, _PRECISIONS),
        ("resuming bit for bit", "kernels", resume, list(RESUMED), tuple(_KERNELS)),
    ]
    # The first column is what jaxrl promises, so it goes first.
    with concurrent.futures.ThreadPoolExecutor(machine.CORES) as pool:
        tasks = {
            (title, name, columns[i]): pool.submit(check, name, columns[i])
            for i in range(2)
            for title, _, check, names, columns in tables
            for name in names
        }
    found, text, is_sound = {key: task.result() for key, task in tasks.items()}, [], True
    for title, noun, _, names, columns in tables:
        rows = [[name, *(found[title, name, x].verdict for x in columns)] for name in names]
        text.append(markdown([title, *(f"{x} {noun}" for x in columns)], rows))
        is_sound &= all(found[title, name, columns[0]].status == 0 for name in names)
    details = "".join(outcome.details(", ".join(key)) for key, outcome in found.items())
    return "\n".join(text), details, is_sound


def main(
    report: pathlib.Path = pathlib.Path("accelerator.md"), small: bool = False, minutes: float = 9.5
) -> None:
    """Run nothing else meanwhile. The report is written again after each part.

    Args:
        report: Where the report goes.
        small: Sizes that suit a CPU.
        minutes: What has not ended by then is stopped, and reported as out of time.
    """
    began = time.monotonic()
    report.write_text("", encoding="utf-8")  # A bad path fails now.
    sections = ["# jaxrl on this machine\n", f"{machine.describe(['torch'])}\n", "## Checks\n"]
    tables, details, is_sound = checks(began + 60 * minutes * _FOR_CHECKS, small)
    sections += [tables, "## Races\n"]

    def write() -> None:
        ending = ["## What failed\n", details] if details else []
        ending.append(f"It took {time.monotonic() - began:.0f} s{', at small sizes' * small}.\n")
        report.write_text("\n".join(sections + ending), encoding="utf-8")

    for name in RACES:
        write()
        print(f"Racing {name}", file=sys.stderr)
        arguments = ["bench.accelerator.parts", "races", name, *["--small"] * small]
        outcome = run(arguments, began + 60 * minutes)
        sections.append(outcome.output if outcome.status == 0 else f"{name}: {outcome.verdict}\n")
        details, is_sound = details + outcome.details(name), is_sound and outcome.status == 0
    write()
    print(report.read_text(encoding="utf-8"))
    sys.exit(not is_sound)


if __name__ == "__main__":
    tyro.cli(main)
