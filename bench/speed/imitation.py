"""DILO's and ReCOIL's speed against their PyTorch references."""

import tyro

from bench.harness import report
from bench.harness.race import Entry, race, threaded

# The width of both hidden layers, the batch size, and the updates in a round.
SIZES = ((256, 1024, 20), (64, 256, 300))
_TITLES = {"dilo": "DILO", "recoil": "ReCOIL"}


def main(rounds: int = 5, algorithms: tuple[str, ...] = ("dilo", "recoil")) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        algorithms: Which to time.
    """
    for name in algorithms:
        for width, batch_size, steps in SIZES:
            size = {"name": name, "width": width, "batch_size": batch_size, "steps": steps}
            entries = {"jaxrl": Entry("bench.speed.workloads.imitation:jaxrl_loop", size)}
            entries |= threaded("PyTorch", Entry("bench.speed.workloads.imitation:pytorch", size))
            title = f"{_TITLES[name]}, {width}-{width}, batch {batch_size}"
            report.compare(title, race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
