"""What a run's own code was, beyond its settings, so that an edit is noticed when it is resumed.

A jaxpr changes with JAX's version, and a file with its comments. So a user's function is known by
its bytecode and by the values that it reads, and an env also by its arguments and its wrappers.
"""

import functools
import inspect
from typing import Any

from jaxrl.envs.host import conventions, env_sources
from jaxrl.experiment.storage.survey import PYTHON, Survey
from jaxrl.experiment.storage.value_texts import VARIES

# By name, the text of what each thing was.
Identity = dict[str, str]

# These change nothing that is learned.
_IDLE_WRAPPERS = {
    *("PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "Monitor"),
    *("RecordVideo", "HumanRendering", "SyncVectorEnv", "AsyncVectorEnv"),
}


def of_code(**roots: Any) -> Identity:
    """That of the users' functions and classes in some values, whose own numbers are left out."""
    survey = Survey()
    for name, root in roots.items():
        survey.visit(name, root, counts=False)
    return survey.finish()


def of_env(source: Any, live: Any = None) -> Identity:
    """That of an `env` argument, and of any live env that was made of it."""
    survey, is_given = Survey(), env_sources.is_instance(source)
    layers = [] if live is None else conventions.layers_of(live)
    makers = [layer.env_fns[0] for layer in layers[-1:] if conventions.has_workers(layer)]
    for maker in makers if is_given else [source, *makers]:
        is_call = isinstance(maker, type | functools.partial) or inspect.isfunction(maker)
        call = functools.partial(maker) if is_call else maker
        survey.visit("the env's function", call, counts=is_call)
    named = [(type(layer).__name__, layer) for layer in layers]
    for i, other in enumerate(source.envs[1:] if conventions.is_plain_sync(source) else (), 1):
        named += [(f"env {i}'s {type(x).__name__}", x) for x in conventions.layers_of(other)]
    for name, layer in named:
        if type(layer).__name__ not in _IDLE_WRAPPERS:
            survey.visit_layer(name, layer, is_given)
    return survey.finish()


def of_wrappers(live: Any) -> Identity:
    """The names of a live env's wrappers. It may ask the env's workers."""
    *outer, base = conventions.layers_of(live)
    in_workers = conventions.has_workers(base)
    names = conventions.wrappers_of(live) if in_workers else [type(x).__name__ for x in outer]
    listed = ", ".join(name for name in names if name not in _IDLE_WRAPPERS)
    return {"the list of wrappers" + " in workers" * in_workers: f"[{listed}]"}


def settled(first: Identity, later: Identity) -> Identity:
    """The first, less whatever has changed by itself since."""
    return {name: own if later.get(name, own) == own else VARIES for name, own in first.items()}


def updated(stored: Identity, now: Identity) -> Identity:
    """What to store for a run that goes on."""
    return stored | now | {name: own for name, own in stored.items() if own == VARIES}


def differences(stored: Identity, now: Identity) -> list[str]:
    """A line for each thing that both have, and that differs."""
    lines = []
    for name, was in stored.items():
        if (found := now.get(name, was)) == was or VARIES in (was, found):
            continue
        if was.startswith("Python") and not was.startswith(f"{PYTHON}#"):
            lines.append(f"{name} ran in {was.partition('#')[0]}, and so cannot be compared")
        elif "#" in was + found:
            lines.append(f"{name} has changed")
        else:
            lines.append(f"{name} was {was}, and is now {found}")
    return lines


def shared_by_seeds(identity: Identity) -> Identity:
    """Its numbers and wrappers, but for seeds. Text, such as a run's name, may well differ."""
    return {k: own for k, own in identity.items() if "#" not in own and "seed" not in k.lower()}
