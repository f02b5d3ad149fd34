"""Decision Transformer's updates and evaluation, against the PyTorch reference."""

import numpy as np
import tyro

from bench.harness import report
from bench.harness.race import Entry, race, threaded

_SIDE = 2048


def update_flops(*, pruned: bool) -> float:
    """The matrix products of the three blocks, forwards and backwards, at the paper's size.

    With `pruned`, as jaxrl computes them: the last block's queries are the state tokens alone.
    """
    rows, tokens, width = 64, 60, 128

    def block(queries: int) -> int:
        return 2 * tokens * width**2 + 10 * queries * width**2 + 2 * queries * tokens * width

    return 3 * 2 * rows * (2 * block(tokens) + block(tokens // 3 if pruned else tokens))


def main(rounds: int = 5, evaluation_rounds: int = 3) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets at updates.
        evaluation_rounds: And at evaluation.
    """

    def entry(workload: str, **arguments: object) -> Entry:
        return Entry(f"bench.speed.workloads.transformer:{workload}", arguments)

    def contestants(task: str, **arguments: object) -> dict[str, Entry]:
        entries = {"jaxrl": entry(f"jaxrl_{task}", **arguments)}
        for name, compiled in (("PyTorch", False), ("torch.compile", True)):
            entries |= threaded(name, entry(f"torch_{task}", compiled=compiled, **arguments))
        return entries

    if rounds:
        peaks = {x: entry("products", library=x, size=_SIDE, steps=5) for x in ("jax", "torch")}
        times = race(contestants("updates", steps=10) | peaks, rounds)
        peak = 2 * _SIDE**3 / np.min([times.pop(name) for name in peaks], axis=0)
        report.compare("Decision Transformer's updates", times)
        print(f"Products of {_SIDE}² matrices: {report.spread(peak / 1e3)} GFLOP/s\n")
        work = {name: update_flops(pruned=name == "jaxrl") for name in times}
        report.table(
            ["updates", "GFLOP each", "% of that peak"],
            [
                [name, f"{work[name] / 1e9:.1f}", report.spread(100 * work[name] / peak / t)]
                for name, t in times.items()
            ],
        )
    for env in ("Pendulum-v1", "Hopper-v5") if evaluation_rounds else ():
        # PyTorch plays one episode after another, so its cost per step is the same for any number.
        entries = contestants("evaluation", env=env, episodes=5)
        entries["jaxrl"].arguments["episodes"] = 100
        title = f"Decision Transformer acting in {env}, batched against unbatched"
        report.compare(title, race(entries, evaluation_rounds))


if __name__ == "__main__":
    tyro.cli(main)
