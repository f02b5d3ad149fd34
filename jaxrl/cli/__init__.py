"""The `jaxrl` command: training, evaluation, plots and data files from a shell."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

import jaxrl

# Each command's module, which is imported only if it is run, and its purpose.
_COMMANDS = {
    "train": ("train_command", "train an algorithm in an env or on data"),
    "tune": ("tune_command", "search for good settings, and score them on fresh seeds"),
    "evaluate": ("policy_commands", "play the policies of a saved run"),
    "compare": ("compare_commands", "put the scores of saved runs side by side"),
    "plot": ("compare_commands", "draw the learning curves of saved runs"),
    "collect": ("policy_commands", "save a policy's episodes as a dataset"),
    "record": ("policy_commands", "write a GIF or a video of a policy"),
    "export": ("policy_commands", "write a policy as ONNX, to run without jaxrl"),
    "inspect": ("data_flags", "print what a data file holds"),
    "ope": ("ope_command", "estimate what a policy would earn, from logged data"),
    "split": ("table_commands", "deal a table's episodes into several files"),
    "predict": ("table_commands", "write a policy's decision for each row of a table"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command. Bad input ends it with one message and status 2."""
    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows' code pages lack γ, among others.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="jaxrl", description=jaxrl.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jaxrl {jaxrl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, purpose) in _COMMANDS.items():
        commands.add_parser(name, help=purpose)
    name = parser.parse_args(argv[:1]).command
    try:
        getattr(importlib.import_module(f"jaxrl.cli.{_COMMANDS[name][0]}"), name)(argv[1:])
    except (ValueError, TypeError, OSError, ImportError) as error:
        from jaxrl.envs.host.faults import raised_by_env

        if raised_by_env(error):
            raise
        parser.exit(2, f"jaxrl: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "jaxrl: interrupted\n")
