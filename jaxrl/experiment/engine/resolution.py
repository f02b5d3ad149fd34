"""The one place where a run's settings are chosen, for `train`, the command and resuming.

Each layer replaces those before it:

1. the algorithm's defaults;
2. what the env's spaces imply;
3. what the budget and the env's time limit imply; or in place of that any tuned table, with its
   schedules fitted to the real budget and number of envs; or on data, the algorithm's shortlist;
4. the settings of the run that is resumed;
5. what the caller gave, and the first values of any schedules.

A trained state's config stands in for the second and third, though the loop still follows the task.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._helpers import platforms
from jaxrl.algorithms import Tuned, tuning
from jaxrl.algorithms.parts import configs
from jaxrl.algorithms.tuning import rules, tables
from jaxrl.data import Episodes
from jaxrl.envs.host import atari
from jaxrl.experiment.engine import inheritance, schedules, trials
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.storage import descriptions
from jaxrl.networks.cnn import has_image, is_in_scale
from jaxrl.settings import EVERY_FIELD, complete, named_fields, value_text
from jaxrl.types import Spec

# The stored settings of the run that is resumed; empty for a new one.
Stored = Mapping[str, Any]
Layer = dict[str, Any]

_PLAIN_LOOP = {"num_envs": 1, "warmup": 0, "update_every": 1, "num_updates": 1}
# The shortest side of a grid that gets a convolution.
_LEAST_GRID = 5
# These change what a network is given, so they are chosen only for the default networks.
_FOR_DEFAULT_NETWORKS = (
    *("convolutions", "encoder_width", "share_encoder", "agent_weights", "scale_observations"),
    *("normalize_observations", "memory", "memory_size", "sequence_steps"),
)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A run's settings.

    Attributes:
        config: The whole config.
        loop: The loop's settings; none for a run on data.
        steps: The budget that is known for this env or data, if there is one.
        given: The names of the settings that the caller gave.
        notes: A sentence or two on the others, for a new run.
    """

    config: Any
    loop: Layer
    steps: int | None
    given: list[str]
    notes: list[str]


class Known(NamedTuple):
    """What is known of the env that a run trains in.

    Attributes:
        id: The id that it has, if any.
        time_limit: The most steps in an episode, if it says.
        num_envs: How many step on the host. A functional env has None, as any number will do.
    """

    id: str | None = None
    time_limit: int | None = None
    num_envs: int | None = None


def resolve(
    call: Arguments, stored: Stored, spec: Spec, env: Known | None = None, data: Any = None
) -> Resolved:
    """Chooses the settings for an env, or for the data that is learned from."""
    env = env or Known()
    id, num_envs = env.id, env.num_envs
    table, budget = _table(call, id), _budget(call, id)
    kind, given = _kind_and_given(call, id)
    loop = {name: x for name in SCHEDULE if (x := getattr(call, name)) is not None}
    names = sorted({*given, *loop})
    loop |= {"num_envs": num_envs} if num_envs else {}

    implied: Layer = {}
    of_table: Layer = {}
    table_loop: Layer = {}
    unsuited: list[str] = []
    if _is_continued(call):
        implied = inheritance.settings_of(call.state, {*call.members.values, *given})
        if _adapts(call) and issubclass(kind, configs.Config):  # The loop must suit that config.
            task = _task(call, spec, env, implied | given)
            table_loop = _without(rules.settings(kind, task)[1], ["warmup"])
    elif issubclass(kind, configs.Config):
        implied = _implied(kind, spec, id, has_opponent=call.opponent is not None)
        if table:
            of_table, table_loop = _fitted(table, call, given, loop)
        elif _adapts(call):
            task = _task(call, spec, env, implied | given)
            of_table, table_loop = _fitted(tuning.by_the_rules(kind, task), call, given, loop)
        if configs.has_network(given):
            wanted = _changes(kind, _without(implied | of_table, given))
            unsuited = [name for name in wanted if name in _FOR_DEFAULT_NETWORKS]
    on_trials: list[str] = []
    chosen = _without(implied | of_table, unsuited)
    if shortlist := trials.shortlist_for(
        call, _built(kind, chosen | _kept(kind, stored), given)[0], data
    ):
        budget, shortlist = (
            shortlist.steps,
            trials.without(shortlist, {*given, *call.members.values}),
        )
        if call.adapt and call.state is None:
            chosen |= (of_table := dict(shortlist.settings))
            if not stored:
                config = _built(kind, chosen, given)[0]
                best, on_trials = trials.best(call.algorithm, config, shortlist, data)
                chosen |= best
    config, left_out = _built(kind, chosen | _kept(kind, stored), given)
    left_out += unsuited

    kept_loop = _without(stored.get("loop", {}), stored.get("given", ()))
    whole_loop = _PLAIN_LOOP | table_loop | kept_loop | loop if call.data is None else {}
    notes = []
    if chosen := {} if _is_continued(call) else _without(implied, [*of_table, *given, *left_out]):
        notes.append(f"Chosen for these spaces: {_listed(chosen)}.")
    chosen = _without(table_loop | of_table, [*names, *loop, *left_out])
    if table:
        notes.append(f"Using the tuned settings for {id}{': ' * bool(chosen)}{_listed(chosen)}.")
    elif chosen := {name: x for name, x in chosen.items() if x != _PLAIN_LOOP.get(name)}:
        source, chosen = ("env", chosen) if data is None else ("data", _changes(kind, chosen))
        notes += [f"Chosen for this {source} and budget: {_listed(chosen)}."] * bool(chosen)
    notes += on_trials
    if left_out:
        notes.append(f"Left out, as they do not go with your settings: {', '.join(left_out)}.")
    if _is_continued(call) and (decayed := _decayed(call.state, config)):
        notes.append(decayed)
    if stored:
        notes = _outgrown(stored, config, of_table)
    return Resolved(config, whole_loop, budget, names, notes)


def kind_of(call: Arguments) -> Any:
    """The class of a call's config."""
    return _kind_and_given(call, None)[0]


def as_given(call: Arguments) -> Any:
    """A config of just what the caller gave, which is checked as it is built."""
    kind, given = _kind_and_given(call, None)
    return kind(**given)


def config_as_stored(algorithm: Any, config: Any, stored: Stored) -> Any:
    """A config that is passed again for a saved run, with all that had been chosen for that."""
    table = tuning.tuned(algorithm, stored.get("env", {}).get("name", ""))
    kind, given = _given(algorithm, config, table, is_over_state=False)
    return _built(kind, _kept(kind, stored), given)[0]


def given_over(before: Any, algorithm: Any, config: Any) -> tuple[Any, Layer]:
    """The class and the settings that an argument named `config` gives, over a whole config."""
    if config is None or isinstance(config, Mapping):
        return type(before), dict(config or {})
    kind, given = _given(algorithm, config, None, is_over_state=True)
    return type(before) if isinstance(before, kind) else kind, given


def config_over(before: Any, kind: Any, given: Layer) -> Any:
    """That config, with those in place of its own."""
    return complete(kind(**_values(before) | given))


def with_preprocessing(call: Arguments, stored: Stored) -> Arguments:
    """The call with an Atari game's preprocessed id, unless the run has learned on raw frames."""
    if not isinstance(call.env, str) or not (game := atari.preprocessed_id(call.env)):
        return call
    spec = descriptions.spec_in(stored) or getattr(call.state, "spec", None)
    if spec is not None and spec.observation.shape != atari.SHAPE:
        return call
    return call.replace(env=game, eval_env=game if call.eval_env == call.env else call.eval_env)


def num_envs(call: Arguments, stored: Stored) -> int | None:
    """How many copies to make of a gymnasium env, if the caller or the stored run says."""
    kept = _without(stored.get("loop", {}), stored.get("given", ()))
    return call.num_envs or kept.get("num_envs")


def suited_envs(call: Arguments, env: Known) -> int:
    """How many to make otherwise."""
    if table := _table(call, env.id):
        return table.loop.get("num_envs", 1)
    if not _adapts(call):
        return 1
    kind, given = _kind_and_given(call, env.id)
    settled = (vars(call.state.config) if _is_continued(call) else {}) | given
    task = rules.Task(_steps(call, env.id), env.time_limit, is_compiled=False, settled=settled)
    return rules.num_envs(kind, task)


def _kind_and_given(call: Arguments, id: str | None) -> tuple[Any, Layer]:
    is_continued = _is_continued(call)
    kind, given = _given(call.algorithm, call.config, _tuned(call, id), is_over_state=is_continued)
    is_inherited = is_continued and not dataclasses.is_dataclass(call.config)
    kind = type(call.state.config) if is_inherited else kind
    first = schedules.first_settings(call.schedules, kind)
    return kind, schedules.in_place_of(call.schedules, kind) | given | first


def _is_continued(call: Arguments) -> bool:
    """Whether it starts from a state of its own algorithm, and not from none or from a clone."""
    return call.state is not None and not inheritance.is_clone_for(call.algorithm, call.state)


def _adapts(call: Arguments) -> bool:
    """Whether the rules apply, where no table does. Their rates would spoil a cloned actor."""
    return call.adapt and call.data is None and (call.state is None or _is_continued(call))


def _tuned(call: Arguments, id: str | None) -> Tuned | None:
    is_tunable = call.tuned and call.data is None and not _is_continued(call)
    found = tuning.tuned(call.algorithm, id) if id and is_tunable else None
    return None if found and found.env else found  # That one is for preprocessed frames.


def _table(call: Arguments, id: str | None) -> Tuned | None:
    return _tuned(call, id) and tuning.table_for(call.algorithm, id or "")


def _budget(call: Arguments, id: str | None) -> int | None:
    return found.steps if (found := _tuned(call, id)) else None


def _steps(call: Arguments, id: str | None) -> int | None:
    return call.steps or (None if call.episodes else _budget(call, id))


def _task(call: Arguments, spec: Spec, env: Known, settings: Layer) -> rules.Task:
    """`settings` are those of the config that are known so far."""
    steps, spaces = _steps(call, env.id), jax.tree.leaves(spec.observation)
    size = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in spaces)
    size = size // frames if (frames := settings.get("frame_stack")) else 2 * size
    return rules.Task(
        steps,
        env.time_limit,
        num_envs=env.num_envs or call.num_envs,
        settled=settings | call.members.points[0],
        is_compiled=env.num_envs is None,
        is_paced=bool(call.update_every or call.num_updates) or settings.get("replay") == "none",
        row_bytes=max(size * (spec.num_agents or 1), 1),
        is_accelerated=_is_accelerated(call.devices),
        has_image=has_image(spaces),
        is_self_play=spec.two_player,
    )


def _is_accelerated(devices: Any) -> bool:
    """Given `train`'s argument, which is checked later."""
    if isinstance(devices, Sequence) and devices:
        return getattr(devices[0], "platform", "cpu") != "cpu"
    return platforms.has_accelerator()


def _given(
    algorithm: Any, config: Any, table: Tuned | None, *, is_over_state: bool
) -> tuple[Any, Layer]:
    """The config's class, and the settings that were named or differ from what they would be."""
    kind = algorithm.Config
    if config is None or isinstance(config, Mapping):
        if isinstance(kind, type):
            return kind, dict(config or {})
        config = kind(**config or {})  # A function that makes one.
    if isinstance(kind, type) and not isinstance(config, kind):
        raise TypeError(f"config must be an instance of the algorithm's Config, got {config!r}")
    values, named = _values(config), named_fields(config)
    if named is None or not isinstance(config, configs.Config):
        return type(config), values
    if EVERY_FIELD in named and is_over_state:
        return type(config), values

    def changed_from(origin: Any) -> set[str]:
        before = _values(origin)
        return {name for name, x in values.items() if not _is_same(x, before.get(name, ...))}

    # One that had every field passed was made from whichever of these it is nearer to.
    origins = [table.config, kind()] if table and EVERY_FIELD in named else [kind()]
    changed = min(map(changed_from, origins), key=len)
    return type(config), {name: x for name, x in values.items() if name in named | changed}


def _implied(kind: Any, spec: Spec, id: str | None, *, has_opponent: bool) -> Layer:
    spaces, layer = jax.tree.leaves(spec.observation), Layer()
    is_grid = (len(space.shape) == 3 and sorted(space.shape)[1] >= _LEAST_GRID for space in spaces)
    if any(is_grid) and not has_image(spaces):
        # On a board it matters where a pattern is, and a perceptron learns that in less time.
        layer |= {} if spec.two_player or has_opponent else tables.SMALL_ENCODER
        if all(len(space.shape) == 3 and is_in_scale(space) for space in spaces):
            layer["normalize_observations"] = False  # A kernel should see all places alike.
    if spec.agent_rewards and spec.num_agents != 1 and kind.agent_weights is not None:
        layer["agent_weights"] = "with_id"
    is_stack = (id or "").startswith(atari.PREPROCESSED) and spaces[0].shape == atari.SHAPE
    if is_stack and issubclass(kind, configs.OffPolicy):
        layer["frame_stack"] = atari.SHAPE[0]
    return layer


def _fitted(table: Tuned, call: Arguments, given: Layer, loop: Layer) -> tuple[Layer, Layer]:
    """A table's settings of the config and of the loop, for this budget and number of envs."""
    before, default = _values(table.config), _values(type(table.config)())
    layer = {
        name: x
        for name, x in before.items()
        if name in table._names or not _is_same(x, default[name])
    }
    own_loop, steps = dict(table.loop), call.steps or table.steps
    was = _PLAIN_LOOP | own_loop
    envs = loop.get("num_envs", was["num_envs"])
    share, settings = envs / was["num_envs"], before | given

    if "warmup" in own_loop:  # A cloned actor takes the first steps.
        most = 0 if call.state is not None else call.episodes or steps // 10
        own_loop["warmup"] = min(own_loop["warmup"], most)
    if isinstance(table.config, configs.OnPolicy):
        # Minibatches keep their size, as far as that leaves the default number of them.
        if (count := before["minibatches"]) > default["minibatches"]:
            layer["minibatches"] = max(round(count * min(share, 1)), default["minibatches"])
    else:
        if (
            share != 1
            and settings.get("replay") != "none"
            and not loop.keys() & {"update_every", "num_updates"}
        ):
            rate = share * was["num_updates"] / was["update_every"]  # As many updates per env step.
            own_loop |= {
                "update_every": max(round(1 / rate), 1),
                "num_updates": max(round(rate), 1),
            }
        filled = call.prefill.steps + envs if isinstance(call.prefill, Episodes) else 0
        if (rows := max(settings["n_step"] * envs, filled)) > before["buffer_size"]:
            layer["buffer_size"] = rows
        if "buffer_size" in given and "n_step" in layer:
            layer["n_step"] = min(layer["n_step"], max(given["buffer_size"] // envs, 1))

    if "epsilon_steps" in layer:
        layer["epsilon_steps"] = _scaled(layer["epsilon_steps"], steps / table.steps)
    if "decay_updates" in layer:
        updates = _updates(settings, _PLAIN_LOOP | own_loop | loop, steps)
        layer["decay_updates"] = _scaled(
            layer["decay_updates"], updates / _updates(before, was, table.steps)
        )
    return layer, own_loop


def _updates(settings: Layer, loop: Layer, steps: int) -> float:
    """How many a run makes in so many env steps."""
    period = settings.get("rollout_steps", loop["update_every"]) * loop["num_envs"]
    return float((steps - loop["warmup"]) / period * loop["num_updates"])


def _scaled(length: int, ratio: float) -> int:
    return int(np.clip(round(length * ratio), 1, np.iinfo(np.int32).max))


def _outgrown(stored: Stored, config: Any, fitted: Layer) -> list[str]:
    """A note, if a resumed run's budget is far past the one that its schedules were fitted to."""
    length = None if "decay_updates" in stored["given"] else stored["config"].get("decay_updates")
    is_kept = length and length == config.decay_updates  # A fork may have another.
    if not (length and is_kept) or fitted.get("decay_updates", 0) < 2 * length:
        return []
    return [
        f"This run keeps the schedules of its first budget, so its learning rate is at its lowest "
        f"from update {length:,} on. For schedules that fit the new budget, train with another out."
    ]


def _decayed(state: Any, config: Any) -> str | None:
    """A note, if a trained state has come to the end of the decay that it goes on with."""
    if getattr(config, "learning_rate", None) == 0:
        return "The learning rate is 0, as a schedule may have left it. To learn more, give one."
    length = getattr(config, "decay_updates", None)
    if not length or not isinstance(config, configs.Config) or np.max(state.updates) < 0.9 * length:
        return None
    return (
        f"The learning rate is at its lowest from update {length:,} on, and this state has made "
        f"{int(np.max(state.updates)):,}. For the whole rate, give decay_updates=None."
    )


def _changes(kind: Any, layer: Layer) -> Layer:
    """Those of some settings that are not at their defaults."""
    return {name: x for name, x in layer.items() if not _is_same(x, getattr(kind, name))}


def _kept(kind: Any, stored: Stored) -> Layer:
    """What was chosen for a stored run. What its caller gave must be given again."""
    fields = {field.name for field in dataclasses.fields(kind)} - set(stored.get("given", ()))
    plain = descriptions.plain_settings(stored.get("config", {}))
    return {name: value for name, value in plain.items() if name in fields}


def _built(kind: Any, chosen: Layer, given: Layer) -> tuple[Any, list[str]]:
    """The config, and the chosen settings that had to give way to the given ones."""
    with contextlib.suppress(ValueError):
        return complete(kind(**chosen | given)), []
    config, waiting = kind(**given), list(_without(chosen, given))
    for name in waiting * 2:  # One may need another, as `sequence_steps` needs `memory`.
        with contextlib.suppress(ValueError):
            config = dataclasses.replace(config, **{name: chosen[name]})
            waiting = [other for other in waiting if other != name]
    return complete(config), waiting


def _values(config: Any) -> Layer:
    return {f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init}


def _is_same(value: Any, other: Any) -> bool:
    return not isinstance(value, np.ndarray | jax.Array) and bool(value == other)


def _without(layer: Mapping[str, Any], names: Any) -> Layer:
    return {name: value for name, value in layer.items() if name not in names}


def _listed(layer: Layer) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in layer.items())
