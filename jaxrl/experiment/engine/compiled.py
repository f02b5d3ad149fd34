"""The compiled functions through which `train` drives a loop for several members at once.

They are at module level, and take the loop as an argument, so that a second `train` with other
numbers or seeds compiles nothing. `mesh` is that of a Layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxrl._helpers import draws
from jaxrl._helpers.builds import program
from jaxrl._helpers.trees import take, with_leaves
from jaxrl.envs import parameters
from jaxrl.experiment.engine.devices import MEMBERS, each
from jaxrl.loops import learner, offline, online, prefill, prior, rounds, spreading
from jaxrl.loops.evaluation import Evaluation, evaluate
from jaxrl.types import Policy, Spec, Transition

Carry = learner.Carry | offline.Carry


class Start(NamedTuple):
    """What a member starts from.

    `learned` holds the arrays that it takes from a trained state, and `numbers` those of its env
    that are swept.
    """

    seed: Any
    config: Any
    learned: dict[str, Any]
    numbers: dict[str, Any] | None = None


class GivenData(NamedTuple):
    """The episodes that a run in an env starts with, as turns of its envs."""

    prefill: Transition | None
    prior: prior.Given | None


class Keys(NamedTuple):
    """Everything random in a run comes from these, which depend on the seed alone."""

    state: jax.Array
    loop: jax.Array
    evaluation: jax.Array

    @classmethod
    def of(cls, seed: Any) -> "Keys":
        return cls(*draws.split(jax.random.key(seed), 3))


def first_state(init: Callable[..., Any], spec: Spec, start: Start) -> Any:
    """A member's state before any training, given the algorithm's `init`."""
    state = init(Keys.of(start.seed).state, spec, start.config)
    learner.check_state(state)
    return with_leaves(state, start.learned)


def specs(carries: learner.Carry, parts: int) -> Any:
    """How each of some members' carries is spread over so many devices, or None if it is not."""
    if parts == 1:
        return None
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), carries)
    return spreading.specs(one, parts)


@program(static_argnames=("mesh", "init"))
def start(
    mesh: Mesh | None, init: Callable[..., Any], loop: Any, data: GivenData, starts: Start
) -> Carry:
    """Each member's first carry."""

    def one(start: Start) -> Carry:
        state = first_state(init, loop.env.spec, start)
        carry = loop._varied(None, start.numbers)._begin(Keys.of(start.seed).loop, state)
        carry = carry if data.prefill is None else prefill.fill(loop, carry, data.prefill)
        return carry if data.prior is None else prior.added(loop, carry, data.prior)

    return each(mesh, one, starts, specs_of=specs)


@program(static_argnames="mesh", donate_argnames="carry")
def advance(
    loop: online.Online,
    carry: learner.Carry,
    length: jax.Array,
    until: jax.Array | None,
    clear: jax.Array,
    mesh: Mesh | None,
    numbers: dict[str, jax.Array] | None = None,
) -> Carry:
    """Does `rounds.advance` in place, after emptying the tallies if asked to.

    `numbers` holds each member's values of those of the env that are swept.
    """
    members = len(carry.clock) // (mesh.shape[MEMBERS] if mesh else 1)

    def one(carry: learner.Carry, numbers: Any) -> Carry:
        own = loop._varied(loop._timetable, numbers)
        return rounds.advance(own, learner.clear(carry, clear), length, until, members)

    return each(mesh, one, carry, numbers, specs_of=specs)


@program(static_argnames=("init", "outline"))
def start_offline(init: Callable[..., Any], outline: Any, spec: Spec, starts: Start) -> Carry:
    """Each member's first carry, before the algorithm's `prepare`."""

    def one(start: Start) -> Carry:
        return offline.start(outline, Keys.of(start.seed).loop, first_state(init, spec, start))

    return each(None, one, starts)


@program(static_argnames="mesh", donate_argnames="carry")
def learn(
    feed: offline.Feed, carry: offline.Carry, length: jax.Array, clear: jax.Array, mesh: Mesh | None
) -> Carry:
    """Does `offline.advance` in place."""
    return each(mesh, lambda carry: offline.advance(feed, carry, length, clear), carry)


@jax.jit
def evaluation_key(seed: Any, turn: Any, index: Any) -> jax.Array:
    """The key of one evaluation: `index` is 0 for the built-in one."""
    return draws.fold_in(draws.fold_in(Keys.of(seed).evaluation, turn), index)


@program(static_argnames=("mesh", "policy", "episodes", "max_steps", "info_keys"))
def score(
    mesh: Mesh | None,
    policy: Callable[..., Policy],
    env: Any,
    states: Any,
    seeds: jax.Array,
    turns: jax.Array,
    options: dict[str, jax.Array],
    episodes: int,
    max_steps: int,
    info_keys: tuple[str, ...],
    numbers: dict[str, jax.Array] | None = None,
) -> Evaluation:
    """Evaluates each member's policy in a functional env, without exploration.

    `options` holds a vector for each further argument of `policy`. The result's axes are members,
    the entries of those vectors (one, if there are none), and episodes.
    """

    def one(state: Any, seed: jax.Array, turn: jax.Array, numbers: Any) -> Evaluation:
        own = parameters.with_numbers(env, numbers)

        def play(options: dict[str, jax.Array]) -> Evaluation:
            key, greedy = evaluation_key(seed, turn, 0), policy(state, explore=False, **options)
            return evaluate(
                own, greedy, episodes=episodes, key=key, max_steps=max_steps, info_keys=info_keys
            )

        return jax.vmap(play)(options) if options else take(play({}), None)

    return each(mesh, one, states, seeds, turns, numbers)
