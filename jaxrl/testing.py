"""The checks that every algorithm must pass, for your own too. They need no test framework."""

import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_choice, is_key
from jaxrl._helpers.programs import LoweredProgram
from jaxrl._helpers.trees import padded, take
from jaxrl.data import Episodes
from jaxrl.data.buffers.readiness import when_ready
from jaxrl.envs import env_calls
from jaxrl.envs.registry import resolve
from jaxrl.experiment.exporter import export
from jaxrl.experiment.training import train
from jaxrl.loops import Offline, Online, learner, offline, rollout, rounds, update_steps
from jaxrl.loops.offline import Data, prepared
from jaxrl.settings import as_arrays
from jaxrl.spaces import check_within
from jaxrl.types import Box, PyTree

__all__ = ["CHECKS", "check_algorithm"]

# An online algorithm must have made an update after this many turns.
_MOST_TURNS = 10_000


def check_algorithm(
    algorithm: Any,
    *,
    env: Any,
    config: Any = None,
    data: Data | None = None,
    checks: Sequence[str] | None = None,
    strict: bool = False,
) -> None:
    """Checks that an algorithm keeps the contract. It does not check that it learns.

    Args:
        algorithm: A module or object, as `jaxrl.train` takes.
        env: A functional env, or the id of a built-in one.
        config: By default `algorithm.Config()`. A small one is quicker, and rounds less.
        data: Episodes in that env's spaces, or a dict of them, to check it offline instead.
        checks: Some of `CHECKS`; by default all.
        strict: Whether `scanned` fails. It is about speed alone, so by default it only warns.

    Raises:
        AssertionError: At the first check that fails, with its name and what it demands.
    """
    if isinstance(checks, str):
        raise TypeError(f"checks must be a list of names, got {checks!r}")
    for name in checks or ():
        check_choice("each of checks", name, CHECKS)
    learner.check_functions(algorithm, "online" if data is None else "offline")
    case = _Case(algorithm, algorithm.Config() if config is None else config, resolve(env), data)
    for name in CHECKS if checks is None else checks:
        try:
            with jax.default_matmul_precision("highest"):  # GPUs default to TF32.
                _CHECKS[name](case)
        except Exception as error:
            demand = " ".join(str(_CHECKS[name].__doc__).split())
            message = f"the check {name!r} failed. {demand}\n{error}"
            if name != "scanned" or strict:
                raise AssertionError(message) from error
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@dataclasses.dataclass
class _Case:
    """An algorithm, with what it learns from."""

    algorithm: Any
    config: Any
    env: Any
    data: Data | None

    def __post_init__(self) -> None:
        if isinstance(self.data, Episodes):
            self.data = self.data.with_spec(self.env.spec)
        self.config = as_arrays(self.config)

    @property
    def other_config(self) -> Any:
        """One with every float a little smaller, as in a sweep."""
        return jax.tree.map(
            lambda x: np.float32(0.9 * x) if x.dtype.kind == "f" else x, self.config
        )

    def loop(self, **schedule: Any) -> Any:
        if self.data is None:
            return Online(self.algorithm, self.env, num_envs=2, **schedule)
        return Offline(self.algorithm, self.data, self.config, stream=False)

    def state(self, seed: Any = 0, config: Any = None) -> Any:
        state = self.algorithm.init(jax.random.key(seed), self.env.spec, config or self.config)
        return jax.device_put(
            as_arrays(state) if self.data is None else prepared(self.loop(), state)
        )

    def carry(self, loop: Any, seed: Any = 0, config: Any = None) -> Any:
        options = {} if self.data is None else {"prepare": False}
        return loop.init(jax.random.key(seed), self.state(seed, config), **options)

    @functools.cached_property
    def first_update(self) -> tuple[int, PyTree]:
        """The steps up to the first update, and a batch like the one that it gets."""
        key = jax.random.key(2)
        if self.data is not None:
            sampler = self.loop()._feed.sampler
            return 1, jax.jit(lambda own: own.gather(own.draw(key, 0)))(sampler)
        loop = self.loop()
        carry = self.carry(loop)
        buffer = learner.buffer_of(loop, carry.state)
        while not carry.updates:
            assert carry.clock < _MOST_TURNS, f"no update came in {_MOST_TURNS} vector steps"
            carry, _ = loop.run(carry, 2)
        sample = jax.jit(lambda stored: buffer.gather(stored, buffer.draw(stored, key)))
        return 2 * int(carry.clock), sample(carry.buffer)


def _init(case: _Case) -> None:
    """`init` must give the same state for the same key, with the config that it was given."""
    _assert_identical(case.state(3), case.state(3))
    _assert_identical(case.state(config=case.other_config).config, case.other_config)


def _update(case: _Case) -> None:
    """`update` must be pure, change the state but not its shapes and dtypes, and give scalars."""
    state, batch = case.state(), case.first_update[1]
    before = _on_host((state, batch))
    new, metrics = case.algorithm.update(state, batch)
    _assert_identical((state, batch), before)
    _assert_identical(case.algorithm.update(state, batch), (new, metrics))
    chex.assert_trees_all_equal_structs(new, state)
    for (path, a), b in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(new), strict=True):
        was, now = jax.typeof(a), jax.typeof(b)
        assert was == now, f"state{jax.tree_util.keystr(path)} went from {was!r} to {now!r}"
    pairs = zip(*(jax.tree.leaves(_on_host(x)) for x in (state, new)), strict=True)
    assert not all(np.array_equal(*pair) for pair in pairs), "the state did not change"
    learner.scalar_names(metrics)
    _assert_close(jax.jit(case.algorithm.update)(state, batch), (new, metrics))


def _compiles_once(case: _Case) -> None:
    """Other seeds and numbers must need no new program, and the loop nothing from the host."""
    loop = jax.device_put(case.loop())
    traces: list[None] = []

    @jax.jit
    def run(loop: Any, carry: Any) -> Any:
        traces.append(None)
        return loop.run(carry, 4)[0]

    first = run.trace(loop, case.carry(loop))
    run.trace(loop, case.carry(case.loop(), 1, case.other_config))
    assert len(traces) == 1, "a static part of the state compares by identity, and not by value"
    assert "callback" not in first.lower().as_text(), "it calls back to the host"


def _sweep(case: _Case) -> None:
    """Under `vmap` over seeds and the config's numbers, each member must learn as it does alone."""
    loop, steps = case.loop(), case.first_update[0] + 4
    carries = [case.carry(loop, 3), case.carry(loop, 4, case.other_config)]
    both = jax.jit(lambda trees: jax.tree.map(lambda *x: jnp.stack(x), *trees))(carries)
    swept, metrics = jax.vmap(lambda carry: loop.run(carry, steps))(both)
    for i, carry in enumerate(carries):
        alone, its_metrics = loop.run(carry, steps)
        _assert_close(take(_on_host((swept.state, metrics)), i), (alone.state, its_metrics))


def _keys(case: _Case) -> None:
    """No random key may be used twice within an update or a step."""
    loop = case.loop(num_updates=2)
    carry = case.carry(loop)
    with jax.debug_key_reuse(True):
        jax.make_jaxpr(lambda: loop.run(carry, 5))()


def _accelerators(case: _Case) -> None:
    """The loop must lower for GPUs and TPUs."""
    loop = case.loop()
    leaves, structure = jax.tree.flatten(case.carry(loop))

    def run(leaves: list[jax.Array], steps: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(loop.run(jax.tree.unflatten(structure, leaves), steps))

    jax.export.export(jax.jit(run), platforms=["cuda", "tpu"])(leaves, 100)


def _buffer(case: _Case) -> None:
    """A buffer's `when_ready`, if it has one, must foretell its `ready` at any time."""
    if case.data is not None:
        return
    loop = case.loop()
    carry = case.carry(loop)
    buffer, count = learner.buffer_of(loop, carry.state), loop.num_envs
    if (promise := when_ready(buffer, carry.buffer, count)) is None:
        return
    rows = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), loop._rows(carry.state))

    def add(stored: PyTree, _: None) -> tuple[PyTree, Any]:
        after = buffer.add(stored, rows)
        said: Any = when_ready(buffer, stored, count)
        return after, (said[0], buffer.ready(after))

    first, period = int(promise[0]), promise[1]
    adds = np.arange(1, max(first, 1) + 2 * period + 1)
    said, ready = jax.device_get(jax.lax.scan(add, carry.buffer, length=len(adds))[1])
    due = adds[(adds >= first) & ((adds - first) % period == 0)]
    assert np.array_equal(due, adds[ready]), f"it is ready after {adds[ready]} adds, not {due}"
    for done in range(due[-1]):
        left = due[due > done][0] - done
        assert said[done] == left, f"after {done} adds, `first` is {said[done]} and not {left}"


def _scanned(case: _Case) -> None:
    """Once learning has begun, a round must have no `cond` and no loop of unknown length, as a GPU
    waits for the host at each. Use `jnp.where`, and `lax.scan`."""
    loop = case.loop()
    carry = case.carry(loop)
    if case.data is not None:
        program = LoweredProgram(offline.learn, loop._feed, carry)
    else:
        is_certain = update_steps.update_schedule(loop, carry).is_certain
        assert is_certain, "its buffer has no `when_ready`, so the loop must ask it at each round"
        program = LoweredProgram(rounds.steady_round, loop, carry)
    stops = program.stops()
    assert not stops, f"its program for CUDA has {', '.join(stops)}"


def _policy(case: _Case) -> None:
    """The policy must act in the spec, and report its own log-probability."""
    state, spec, key = case.state(), case.env.spec, jax.random.key(0)
    policy, shown = case.algorithm.policy(state, explore=True), env_calls.reset(case.env, key)[1]
    keys = jax.random.split(key, 64)
    _, action, log_prob = jax.jit(type(policy).act)(policy, policy.initial_memory(), key, shown)
    chex.assert_shape(action, (*spec.agent_shape, *spec.action.shape))
    try:
        distribution = policy.distribution(policy.initial_memory(), shown)
        _assert_close(log_prob, distribution.log_prob(action))
    except NotImplementedError:
        pass

    greedy = case.algorithm.policy(state, explore=False)
    for own in (policy, greedy):
        act = jax.jit(jax.vmap(type(own).act, (None, None, 0, None)))
        actions = np.asarray(act(own, own.initial_memory(), keys, shown)[1])
        check_within("its action", spec.action, actions)
        if isinstance(space := spec.action, Box):
            inside = (actions >= space.low) & (actions <= space.high)
            assert inside.all(), f"its action {actions[~inside][0]} is outside {space}"
        if spec.masked:
            legal = np.asarray(shown.mask) | ~spec.action._taken(actions)
            assert legal.all(), "it takes an action that the mask rules out"


def _export(case: _Case) -> None:
    """The greedy policy must export, and then act as it did."""
    greedy, spec = case.algorithm.policy(case.state(), explore=False), case.env.spec
    rows = jax.device_get(rollout(case.env, greedy, length=2, num_envs=3))
    exported = export(greedy, env=spec)
    others = {}
    if jax.tree.leaves(greedy.initial_memory()):
        memory = np.zeros((3, exported.out_avals[-1].shape[1]), np.uint32)
        others = {"memory": memory, "reward": np.zeros((3, *spec.reward_shape), np.float32)}
    # Only a certain action can be compared, and only within its episode.
    for step in (take(rows, 0), take(rows, 1)) if np.all(rows.log_prob == 0) else ():
        others |= {"mask": step.mask} if spec.masked else {}
        action, _, *memories = exported.call(step.observation, 0, **others)
        _assert_close(spec.action._packed(action), step.action)
        going = ~(step.terminated | step.truncated)
        for memory in memories:
            reward = step.reward * padded(going, step.reward)
            others |= {"memory": memory * going[:, None], "reward": reward}


def _resume(case: _Case) -> None:
    """A run that is saved and resumed must equal an uninterrupted one bit for bit."""
    every = case.first_update[0] + 2
    options: dict[str, Any] = {"config": case.config, "eval_every": every, "eval_episodes": 0}
    options |= {"env": case.env, "num_envs": 2} if case.data is None else {"data": case.data}
    run = functools.partial(
        train, case.algorithm, tuned=False, adapt=False, progress=False, **options
    )
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        whole = run(steps=3 * every)
        run(steps=every, out=out)
        resumed = run(steps=3 * every, out=out)
    assert not whole.failed, "its parameters are not finite"
    _assert_identical(resumed.state, whole.state)
    for rows in zip(resumed.history, whole.history, strict=True):
        ours, expected = ({k: row[k] for k in row if not k.startswith("time/")} for row in rows)
        np.testing.assert_equal(ours, expected)


def _on_host(tree: PyTree) -> PyTree:
    def copy(leaf: Any) -> Any:
        holds_keys = isinstance(leaf, jax.Array) and is_key(leaf)
        return np.array(jax.random.key_data(leaf) if holds_keys else leaf)

    return jax.tree.map(copy, tree)


def _assert_identical(a: PyTree, b: PyTree) -> None:
    chex.assert_trees_all_equal(_on_host(a), _on_host(b), strict=True)


def _assert_close(a: PyTree, b: PyTree) -> None:
    """Equal but for the order of float32 sums."""
    chex.assert_trees_all_close(_on_host(a), _on_host(b), rtol=1e-5, atol=1e-6)


_CHECKS: dict[str, Callable[[_Case], None]] = {
    check.__name__[1:]: check
    for check in (
        *(_init, _update, _compiles_once, _sweep, _keys, _accelerators, _policy, _resume),
        *(_buffer, _scanned, _export),
    )
}
CHECKS = tuple(_CHECKS)
