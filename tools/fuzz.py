"""Damages sample files at random, and lists those that `jaxrl.data.load` mishandles.

A file must load, or be refused with a ValueError of jaxrl's own, within a few seconds. Run it with
`make fuzz`; each distinct fault is saved under build/fuzz, and the exit status counts them.
"""

import argparse
import collections
import gzip
import io
import pathlib
import pickle
import random
import re
import sys
import time
import traceback
import warnings
import zipfile

import numpy as np
import pandas as pd

from jaxrl.data import DataWarning, load

FOLDER = pathlib.Path("build/fuzz")
SECONDS = 5
TOKENS = [
    *(b"", b" ", b",", b";", b"\t", b"|", b'"', b"'", b"\n", b"\r", b"\\", b"\0", b"\xff", b"."),
    *(b"[", b"]", b"{", b"}", b"(", b")", b"[]", b"{}", b"[[]]", b"[null]", b'{"":1}', b"[" * 999),
    *(b"null", b"NaN", b"inf", b"-", b"true", b"0", b"1", b"-1", b"0.5", b"1e999", b"9" * 25),
    *(
        b"9" * 5000,
        b"007",
        b"2026-01-01",
        b"1 days",
        b"9" * 12 + b" days",
        b"\xc2\xb2",
        b'"\\ud800"',
    ),
    *(b"action", b"reward", b"step", b"episode", b"state", b"state.x", b"done", b"propensity"),
    *(b"possible_actions", b"possible_next_actions", b"next_state", b"metrics", b"time_diff"),
]
OPTIONS = [{}, {}, {"endings": "terminated"}, {"actions": ["a", "b", 7, 9]}, {"env": "CartPole-v1"}]
TABLES = [
    {
        "episode": [0, 0, 0, 1],
        "step": [0, 1, 2, 0],
        "state": [[0.1, 0.2, 3, 4]] * 4,
        "action": [0, 1, None, 1],
        "probs": [[0.2, 0.8]] * 4,
        "reward": [-1.5, 2, None, 0],
        "done": [False, True, True, True],
    },
    {
        "mdp_id": ["u", "u", "v"],
        "state_features": [{"2": 1.5}, {"10": 3}, {}],
        "action": [{"7": 1.0}, {"9": 1.0}, {"7": 1.0}],
        "possible_actions": [[{"7": 1.0}, {"9": 1.0}]] * 3,
        "metrics": [{"cost": 2.0}] * 3,
    },
    {
        "city": ["Zürich", "NO", None],
        "zip": ["01234", "1234", "-"],
        "wait": ["0 days 00:00:01"] * 3,
        "action": ["a", "b", "a"],
        "possible_actions": ["a|b", "b", "a"],
        "propensity": [0.5, 1, None],
        "Reward (USD)": [1, 2.5, 3],
    },
]


def samples() -> list[bytes]:
    """A file of each layout that jaxrl parses itself, or wraps a parser's errors for."""
    files = []
    for frame in map(pd.DataFrame, TABLES):
        files += [frame.to_csv(sep=separator).encode() for separator in ",;"]
        files += [
            frame.to_json(orient=x).encode() for x in ("table", "split", "columns", "records")
        ]
        files += [frame.to_json(orient="records", lines=True).encode()] * 2
    frame.to_excel(book := io.BytesIO())
    arrays = {"obs": np.ones((3, 4)), "actions": np.arange(3) % 2, "rewards": np.ones(3)}
    arrays["dones"] = np.arange(3) == 2
    np.savez(archive := io.BytesIO(), **arrays)
    files += [book.getvalue(), archive.getvalue(), frame.to_parquet(), gzip.compress(files[0])]
    files += [pickle.dumps([arrays] * 2, protocol) for protocol in (0, 2, 5)]
    return files + [
        path.read_bytes() for path in sorted(pathlib.Path("tests/samples").glob("*.npz"))
    ]


def damaged(content: bytes, rng: random.Random) -> bytes:
    """With a word replaced, a piece moved or cut, or a byte changed; in an archive, within it."""
    if content.startswith(b"PK\x03\x04") and rng.random() < 0.8:
        with (
            zipfile.ZipFile(io.BytesIO(content)) as old,
            zipfile.ZipFile(out := io.BytesIO(), "w") as new,
        ):
            chosen = rng.choice(old.namelist())
            for name in old.namelist():
                new.writestr(
                    name, damaged(old.read(name), rng) if name == chosen else old.read(name)
                )
        return out.getvalue()
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, end = sorted(rng.randrange(len(content) + 1) for _ in range(2))
        pattern = rng.choice([rb"[\w.-]+", rb'"[^"]*"', rb"\[[^\[\]]*\]|\{[^{}]*\}"])
        words = list(re.finditer(pattern, content))
        choice = rng.random()
        if choice < 0.15 and words:
            content = content.replace(rng.choice(words)[0], rng.choice(TOKENS))
        elif choice < 0.7 and words:
            start, end = rng.choice(words).span()
            content = (
                content[:start] + rng.choice([*TOKENS, *(x[0] for x in words)]) + content[end:]
            )
        elif choice < 0.8:
            content = content[:start] + content[start:end] * rng.choice([0, 2]) + content[end:]
        else:
            content = content[:start] + rng.randbytes(1) + content[start + 1 :]
    return content


def outcome(path: pathlib.Path, options: dict) -> str:
    """Either "loaded" or "refused", or else the fault and where it arose."""
    start = time.monotonic()
    try:
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DataWarning)
            warnings.filterwarnings("ignore", ".*created on Python 2")  # NumPy reads these.
            str(load(path, **options))
        found = "loaded"
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        # `load` puts the file's name before any ValueError, be it NumPy's or Arrow's.
        cause = error.__context__ if type(error) is ValueError and error.__context__ else error
        frames = traceback.extract_tb(cause.__traceback__)
        last = [frame for frame in frames if "/jaxrl/" in frame.filename][-1]
        is_ours = last is frames[-1] and str(last.line).startswith("raise")
        if type(error) is ValueError and (is_ours or isinstance(cause, RecursionError)):
            found = "refused"
        else:
            found = f"{type(cause).__name__} at {pathlib.Path(last.filename).name}:{last.lineno}"
    return "too slow" if time.monotonic() - start > SECONDS else found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    # If a library crashes the process, this is the file that did it.
    path = FOLDER / f"{given.seed}-last"
    rng, files, counts = random.Random(given.seed), samples(), collections.Counter()
    deadline = time.monotonic() + 60 * given.minutes
    while time.monotonic() < deadline:
        path.write_bytes(damaged(rng.choice(files), rng))
        counts[found := outcome(path, options := rng.choice(OPTIONS))] += 1
        if counts[found] == 1 and found not in ("loaded", "refused"):
            kept = path.rename(FOLDER / f"{given.seed}-{counts.total()}")
            print(f"{found}: load({str(kept)!r}, **{options})", flush=True)
    print(", ".join(f"{count:,} {found}" for found, count in counts.most_common()))
    return len(counts.keys() - {"loaded", "refused"})


if __name__ == "__main__":
    sys.exit(main())
