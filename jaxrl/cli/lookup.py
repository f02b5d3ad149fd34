"""From names on the command line to runs, envs, wrappers, algorithms and numbers."""

import ast
import functools
import importlib
import inspect
import pathlib
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl._helpers.checks import nearest
from jaxrl.algorithms import BUILT_IN
from jaxrl.envs import registry
from jaxrl.envs.host import env_sources
from jaxrl.envs.host.faults import call_env
from jaxrl.experiment.history.sweeps import is_number, name_of
from jaxrl.experiment.storage.folder import Folder
from jaxrl.spaces import listed

_WRAPPERS = "wrappers.txt"
_WORDS = {"true": True, "false": False, "none": None}


def algorithm(name: str) -> Any:
    """A built-in algorithm, a module or file that is one, or `module:object`."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    try:
        found = attribute("algorithm", name) if _has_attribute(name) else _module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ValueError(
            f"the algorithm {name!r} is an invalid choice: give your own file or module, or one "
            f"of {', '.join(sorted(BUILT_IN))}{nearest(name, list(BUILT_IN))}"
        ) from None
    for needed in ("Config", "init", "update", "policy"):
        if not hasattr(found, needed):
            raise TypeError(f"{name} is not an algorithm, since it has no {needed}")
    return found


def run(
    folder: str | pathlib.Path, best: bool, algorithm: Any = None, checkpoint: int | None = None
) -> jaxrl.Run:
    """A saved run; or the states that it kept as its best, or at some step."""
    found = jaxrl.load(folder, algorithm=algorithm)
    if checkpoint is not None:
        if best or checkpoint not in (kept := found.checkpoints):
            steps = listed([str(step) for step in found.checkpoints]) or "none"
            raise ValueError(
                f"--checkpoint takes a step that --keep-at kept, and no --best; {folder} has "
                f"{steps}"
            )
        return kept[checkpoint]
    first = found.select(**found.members[0]).out or folder  # In a sweep, it may be one of several.
    if best and not Folder(first).read_options().get("keep_best"):
        raise ValueError(f"--best needs a run that was trained with --keep-best; {folder} was not")
    return found.best if best else found


def member(run: jaxrl.Run, select: Sequence[str]) -> jaxrl.Run:
    """The first member of a run that has what --select names."""
    choices = values("--select", select, "seed=2")
    if any(len(own) > 1 for own in choices.values()):
        raise ValueError("--select takes one value for each name, as in seed=2")
    chosen = run.select(**{name: own[0] for name, own in choices.items()})
    if chosen.latest and chosen.latest[0].get("diverged"):
        raise ValueError(f"{name_of(chosen.members[0])} diverged; choose another with --select")
    return chosen.select(**chosen.members[0])


def opponent(name: str | None) -> Any:
    """What a flag such as --opponent names: random play, or the first policy of a run."""
    if name is None or (name == "random" and not pathlib.Path(name).exists()):
        return name
    return member(run(name, best=False), ()).policy()


def values(
    flag: str, pairs: Sequence[str], example: str, *, as_is: bool = False
) -> dict[str, list[Any]]:
    """Lists of values by name. A name is a setting's, in any spelling, unless it is `as_is`."""
    found = {}
    for pair in pairs:
        name, _, text = pair.rpartition("=")
        if not (name and (own := literals(text))):
            raise ValueError(f"{flag} takes pairs such as {example}, got {pair!r}")
        found[name if as_is else setting_name(name)] = own
    return found


def literals(text: str) -> list[Any]:
    """Values with commas between them, as Python writes them or as bare words; or else none."""
    try:
        listed: Any = ast.parse(f"[{text}]", mode="eval").body
        return [
            _WORDS.get(x.id.lower(), x.id) if isinstance(x, ast.Name) else ast.literal_eval(x)
            for x in listed.elts
        ]
    except (SyntaxError, ValueError, AttributeError):
        return []


def setting_name(word: str) -> str:
    return word.removeprefix("config.").replace("-", "_")


def amounts(flag: str, pairs: Sequence[str]) -> dict[str, float]:
    """A number for each of some metrics."""
    found = values(flag, pairs, "cost=12", as_is=True)
    if any(len(own) > 1 or not is_number(own[0]) for own in found.values()):
        raise ValueError(f"{flag} takes one number for each metric, as in cost=12")
    return {name: own[0] for name, own in found.items()}


def prices(run: jaxrl.Run, pairs: Sequence[str]) -> dict[str, Any]:
    """The flag --price, as options of the run's policy."""
    if pairs and "prices" not in inspect.signature(run.algorithm.policy).parameters:
        raise ValueError("--price is for a run of logged_dqn or bandit")
    return {"prices": amounts("--price", pairs)} if pairs else {}


def env(name: str | None, wrappers: Sequence[str] = (), *, draws: bool = False) -> Any:
    """What `train` takes as `env`, for an id or for `module:function`, inside some wrappers.

    If it `draws`, gymnasium's env inside the wrappers gives pictures.
    """
    if name is None:
        if wrappers:
            raise ValueError("--wrappers needs --env")
        return None
    source = _own_env(name) if _has_attribute(name) else name
    if not wrappers:
        return source
    is_hosted = env_sources.is_hosted(source)
    if source == name and name in registry.BUILT_IN and not name.startswith("jaxrl/"):
        source, is_hosted = functools.partial(envs.make, name, "gymnasium"), True
    if draws and is_hosted and not _has_attribute(name):
        source = functools.partial(envs.make, name, "gymnasium", render_mode="rgb_array")
    layers = [_wrapper(text, is_hosted) for text in wrappers]

    def wrapped(inner: Any) -> Any:
        return functools.reduce(lambda env, layer: layer(env), layers, inner)

    if is_hosted:
        return lambda: wrapped(env_sources.build(source))
    return wrapped(registry.resolve(source))


class WrapperNote:
    """A logger that notes a run's wrappers in its folder, once `train` has accepted the call.

    They are only ever shown, and never imported.
    """

    def __init__(self, wrappers: Sequence[str]) -> None:
        self._text = shlex.join(wrappers)

    def _begin(self, settings: Any, out: pathlib.Path) -> None:
        if self._text:
            (out / _WRAPPERS).write_text(self._text, encoding="utf-8")
        else:
            (out / _WRAPPERS).unlink(missing_ok=True)

    def log(self, values: Any, step: int, member: str) -> None:
        """Has nothing to do."""

    def close(self) -> None:
        """Has nothing to do."""


def check_wrappers(out: pathlib.Path, wrappers: Sequence[str]) -> None:
    """Refuses other wrappers than those that a run in this folder was given."""
    if Folder(out).holds_run() and (was := recorded_wrappers(out)) not in (
        None,
        shlex.join(wrappers),
    ):
        raise ValueError(
            f"choose another out, since {out} holds a run with --wrappers {was}; or to go on with "
            "others, give --allow-edits"
        )


def recorded_wrappers(run: pathlib.Path) -> str | None:
    """What a `WrapperNote` noted, as it would be typed."""
    return (run / _WRAPPERS).read_text(encoding="utf-8") if (run / _WRAPPERS).exists() else None


def _own_env(name: str) -> Any:
    import gymnasium

    place, _, last = name.rpartition(":")
    module = _module(place)
    # Gymnasium's own form is `module:id`, for a module that registers the id.
    for spec in gymnasium.registry.values():
        is_its_own = str(spec.entry_point).partition(":")[0] == module.__name__
        is_named = last in (spec.id, spec.id.rpartition("-v")[0])
        if is_named and (is_its_own or not hasattr(module, last)):
            return last if place.endswith(".py") else name
    found = attribute("--env", name)
    if env_sources.is_instance(found) or not callable(found):
        return found
    made = [call_env(found)]
    if registry.has_spec(made[0]):
        return made[0]
    return lambda: made.pop() if made else found()


def _wrapper(text: str, is_hosted: bool) -> Callable[[Any], Any]:
    """From a name, or `module:name`, and perhaps plain arguments as in `TimeLimit(200)`."""
    name, bracket, rest = text.partition("(")
    home = "gymnasium.wrappers" if is_hosted else "jaxrl.envs"
    wrapper = attribute("--wrappers", name if _has_attribute(name) else f"{home}:{name}")
    try:
        call: Any = ast.parse(f"wrapper({rest if bracket else ')'}", mode="eval").body
        given = [ast.literal_eval(value) for value in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(
            f"--wrappers takes names with plain values, as in 'TimeLimit(200)', got {text!r}"
        ) from None
    try:
        inspect.signature(wrapper).bind(None, *given, **named)
    except TypeError as error:
        raise ValueError(f"--wrappers has {text!r}: {error}") from None
    return lambda env: wrapper(env, *given, **named)


def _has_attribute(name: str) -> bool:
    """A colon may also follow a drive's letter."""
    return ":" in name and not name.endswith(".py")


def attribute(flag: str, name: str) -> Any:
    """What a flag names as `module:name` or `file.py:name`."""
    place, _, last = name.rpartition(":")
    module = _module(place)
    if not hasattr(module, last):
        raise ValueError(f"{flag} names {last!r}, which {place} lacks{nearest(last, dir(module))}")
    return getattr(module, last)


def _module(name: str) -> Any:
    """Imports a file, whose neighbours it may import; or a module, as `python -m` would find it."""
    if not name.endswith(".py"):
        sys.path.append(str(pathlib.Path.cwd()))
        return importlib.import_module(name)
    file = pathlib.Path(name).expanduser().resolve()
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module(file.stem)
    if pathlib.Path(module.__file__ or "").resolve() != file:
        raise ValueError(f"{name} has the name of the module {module.__name__}; rename the file")
    return module
