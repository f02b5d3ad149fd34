"""DILO's and ReCOIL's speed against their PyTorch references."""

import tyro

from bench import report
from bench.race import Entry, race

# The width of both hidden layers, the batch size, and the updates in a round.
SIZES = ((256, 1024, 20), (64, 256, 300))


def main(rounds: int = 9, algorithms: tuple[str, ...] = ("dilo", "recoil")) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        algorithms: Which to time.
    """
    print(report.machine(), end="\n\n")
    for name in algorithms:
        for width, batch_size, steps in SIZES:
            size = {"name": name, "width": width, "batch_size": batch_size, "steps": steps}
            entries = {"jaxrl": Entry("bench.imitation_workloads:jaxrl_loop", size)}
            for label, threads in (("PyTorch, 1 thread", 1), ("PyTorch, 2 threads", 2)):
                arguments = size | {"threads": threads}
                entries[label] = Entry("bench.imitation_workloads:pytorch", arguments)
            report.compare(f"{name}, {width}-{width}, batch {batch_size}", race(entries, rounds))


if __name__ == "__main__":
    tyro.cli(main)
