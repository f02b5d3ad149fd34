"""The `jaxrl` command: training, evaluation, plots and data files from a shell."""

import argparse
import sys
from collections.abc import Sequence

import jaxrl
from jaxrl.algorithms import BUILT_IN
from jaxrl.cli import estimating, reading, runs, training
from jaxrl.envs.faults import raised_by_env

__all__ = ["main"]

_PLAIN_COMMANDS = {
    "evaluate": (runs.evaluate, "play the policies of a saved run"),
    "plot": (runs.plot, "draw the learning curves of saved runs, and compare them"),
    "inspect": (reading.inspect, "print what a data file holds"),
    "ope": (estimating.ope, "estimate what a policy would earn, from logged data"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command. Bad input ends it with one message and status 2."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="jaxrl", description=jaxrl.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jaxrl {jaxrl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train an algorithm in an env or on data",
        epilog="For the options, run: jaxrl train dqn --help",
    )
    train.add_argument("algorithm", choices=sorted(BUILT_IN))
    for name, (_, purpose) in _PLAIN_COMMANDS.items():
        commands.add_parser(name, help=purpose)
    try:
        if argv and argv[0] in _PLAIN_COMMANDS:
            _PLAIN_COMMANDS[argv[0]][0](argv[1:])
        else:
            training.train(parser.parse_args(argv[:2]).algorithm, argv[2:])
    except (ValueError, TypeError, OSError, ImportError) as error:
        if raised_by_env(error):
            raise
        parser.exit(2, f"jaxrl: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "jaxrl: interrupted\n")
