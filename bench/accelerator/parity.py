"""Runs a file of parity tests with no pytest, by standing in for the little of it that they use."""

import importlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any


class _Marks:
    def parametrize(
        self, names: str | tuple[str, ...], values: Any, **_: Any
    ) -> Callable[[Any], Any]:
        def mark(test: Any) -> Any:
            own = [
                {names: value} if isinstance(names, str) else dict(zip(names, value, strict=True))
                for value in values
            ]
            test.cases = [a | b for a, b in itertools.product(own, getattr(test, "cases", [{}]))]
            return test

        return mark

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Other marks only select tests, and all are run."""
        return lambda test=None, **_: test or (lambda test: test)


def load(name: str) -> types.ModuleType:
    """Imports one file of tests."""
    stand_in = {"mark": _Marks(), "fixture": lambda f: f, "importorskip": importlib.import_module}
    sys.modules["pytest"] = types.SimpleNamespace(**stand_in)
    return importlib.import_module(f"tests.parity.test_{name}")


def run(name: str, small: bool) -> None:
    """Prints each failure, and then how many cases passed. With `small`, a test has one case."""
    module, outcomes = load(name), []
    for test, owners in _tests(module):
        for case in getattr(test, "cases", [{}])[: 1 if small else None]:
            try:
                _call(test, owners, dict(case))
                outcomes.append(True)
            except Exception as error:
                outcomes.append(False)
                reason = " ".join(repr(error).split())[:500]
                print(f"{test.__name__} {case}: {reason}", file=sys.stderr)
    print(f"{sum(outcomes)} of {len(outcomes)} pass")
    sys.exit(not outcomes or not all(outcomes))


def _tests(owner: Any, *outer: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each test of jaxrl, with the places where its fixtures may be."""
    for name in dir(owner):
        if name.startswith("Test"):
            yield from _tests(getattr(owner, name)(), owner)
        elif name.startswith("test_") and "the_reference" not in name:
            yield getattr(owner, name), (owner, *outer)


def _call(function: Any, owners: tuple[Any, ...], known: dict[str, Any]) -> Any:
    """Calls a test or a fixture, after the fixtures that it names."""
    names = list(inspect.signature(function).parameters)
    for name in itertools.filterfalse(known.__contains__, names):
        fixture = next(getattr(owner, name) for owner in owners if hasattr(owner, name))
        known[name] = _call(fixture, owners, known)
    return function(**{name: known[name] for name in names})
