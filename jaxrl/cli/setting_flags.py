"""The flags whose words each give a setting some values: --sweep, --schedules and --space."""

from typing import Any

import tyro

from jaxrl.cli import lookup

# A flag that takes several words, and may be given several times.
Words = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]


def sweep(words: Words, *, is_paired: bool) -> Any:
    found = lookup.values("--sweep", sum(words, ()), "discount=0.9,0.99")
    if not is_paired:
        return found
    if len(set(map(len, found.values()))) != 1:
        raise ValueError("--paired needs a --sweep with as many values for each setting")
    return [dict(zip(found, own, strict=True)) for own in zip(*found.values(), strict=True)]


def schedules(words: Words) -> dict[str, Any]:
    found = {}
    for word in sum(words, ()):
        name, _, text = word.partition("=")
        if ":" in text and not text[0].isdecimal():
            found[lookup.setting_name(name)] = lookup.attribute("--schedules", text)
            continue
        pairs = [lookup.literals(pair.replace(":", ",")) for pair in text.split(",")]
        if not all(len(pair) == 2 and isinstance(pair[0], int | float) for pair in pairs):
            raise ValueError(
                "--schedules takes steps with their values, or a function, as in "
                f"discount=0:0.9,50000:0.99 or discount=mine.py:rising; got {word!r}"
            )
        points = {int(step) if step % 1 == 0 else step: value for step, value in pairs}
        if len(points) < len(pairs):
            raise ValueError(f"--schedules has a step twice in {word!r}")
        found[lookup.setting_name(name)] = points
    return found


def space(words: Words) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for word in sum(words, ()):
        own = lookup.values("--space", [word.replace(":", ",")], "discount=0.9:0.99")
        found |= {name: tuple(values) if ":" in word else values for name, values in own.items()}
    return found or None
