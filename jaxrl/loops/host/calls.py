"""The compiled calls of a run in host envs. Each serves all of the run's members at once."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import builds, control, draws
from jaxrl._helpers.alerts import ignoring
from jaxrl._helpers.trees import map_members, padded, take
from jaxrl.loops import learner, update_steps
from jaxrl.loops.host import batched_actor
from jaxrl.loops.learner import Carry, Learner
from jaxrl.loops.packed_trees import Message, PackedTree
from jaxrl.loops.tally import exact_sum
from jaxrl.loops.timetable import Timetable
from jaxrl.types import PyTree, TimeStep, Transition, for_player

Arrays = list[Any]
# For each env, a row of words with its log-probability and then its action; and what is recorded.
Answers = tuple[jax.Array, PyTree]


class Ongoing(struct.PyTreeNode):
    """The episodes in progress. `memory` is the policy's first: the calls pass on the latest."""

    memory: PyTree
    total_reward: jax.Array
    rounded_off: jax.Array
    length: jax.Array

    @classmethod
    def fresh(cls, loop: Learner, state: Any) -> "Ongoing":
        count = loop.num_envs
        memory = batched_actor.first_memory(loop.algorithm.policy(state, explore=True), count)
        total = jnp.zeros((count, *loop.env.spec.reward_shape), jnp.float32)
        return cls(memory, total, jnp.zeros_like(total), jnp.zeros(count, jnp.int32))


class ActRequest(NamedTuple):
    """What one member's policy is to act on.

    Attributes:
        shown: What the envs show.
        first: Where that starts an episode.
        words: The turn's keys: one for each env's action, the updates', and the envs' seed's.
        held: How many turns the host holds back.
        waits: How many times in a row the member has acted with no turn to show for it.
        is_wanted: If not, the policy's memory stays as it is.
    """

    shown: TimeStep
    first: Any
    words: Any
    held: Any
    waits: Any
    is_wanted: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """The loop and the forms of its arguments, as one static argument.

    It compares by identity, as comparing its parts would take longer than a step. So that equal
    runs still share their compiled code, `form_of` gives them the same one.
    """

    loop: Learner
    carry: PackedTree
    rows: Message
    request: Message
    both: Message


form_of = functools.lru_cache(Form)


def blank_turn(loop: Learner, state: Any) -> tuple[Transition, TimeStep, jax.Array]:
    """Arrays like a turn's rows, and like a ActRequest's `shown` and `first`."""
    spec, count = loop.env.spec, loop.num_envs
    flags = jnp.zeros(count, bool)

    def zeros(spaces: PyTree, *leading: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((count, *leading, *x.shape), x.dtype), spaces)

    each = count, *spec.agent_shape
    of_agents = jnp.zeros(each, bool) if spec.agent_rewards else None
    shown = TimeStep(
        zeros(spec.observation, *spec.agent_shape),
        jnp.zeros((count, *spec.reward_shape), jnp.float32),
        flags,
        flags,
        jnp.ones((*each, spec.action._mask_size), bool) if spec.masked else None,
        active=of_agents,
        agent_truncated=of_agents,
        global_state=zeros(spec.global_state),
        player=jnp.zeros(count, jnp.int32) if spec.two_player else None,
    )
    policy, memory = loop.algorithm.policy(state, explore=True), Ongoing.fresh(loop, state).memory
    keys = draws.split(jax.random.key(0), count)
    _, choice = batched_actor.act(spec, policy, memory, keys, shown, flags)
    extras = dict.fromkeys(loop.env.info_keys, jnp.zeros(count, jnp.float32)) or None
    return choice.linking(shown, shown, extras), shown, flags


class Outline(struct.PyTreeNode):
    """What `blank_turn` gives, and the turns in a round."""

    turn: tuple[Transition, TimeStep, jax.Array]
    period: int = struct.field(pytree_node=False)


@functools.partial(jax.jit, static_argnums=0)
def outline(loop: Learner, carries: Carry) -> Outline:
    """Only its shapes are wanted, which `jit` keeps for the next run."""
    carry = take(carries, 0)
    return Outline(blank_turn(loop, carry.state), update_steps.update_schedule(loop, carry).period)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _pack(form: Form, carry: Carry) -> Arrays:
    return form.carry.pack(carry)


def pack(form: Form, carry: Carry) -> Arrays:
    """Consumes a carry, and keeps its large arrays where they are."""
    with ignoring("Some donated buffers were not usable"):  # The small ones are joined.
        return list(_pack(form, carry))


@builds.program(static_argnums=0)
def act(
    form: Form, arrays: Arrays, memory: PyTree, requests: Arrays, timetable: Timetable | None
) -> tuple[PyTree, Answers]:
    """Chooses actions, and changes nothing of the carry. Returns the memory and the answers."""

    def one(carry: Carry, memory: PyTree, data: Arrays) -> tuple[PyTree, Answers]:
        request = form.request.unpack(data)

        def varied(keys: jax.Array) -> jax.Array:
            return jax.vmap(draws.fold_in, (0, None))(keys, request.waits)

        keys = control.when(request.waits > 0, varied, _keys(carry, request)[:-2])
        carry = carry.replace(clock=carry.clock + request.held)
        after, answer = _answer(form.loop._varied(timetable), carry, memory, keys, request)
        keep = functools.partial(jnp.where, request.is_wanted)
        return jax.tree.map(keep, after, memory), answer

    answers: tuple[PyTree, Answers] = map_members(one, form.carry.unpack(arrays), memory, requests)
    return answers


@builds.program(static_argnums=0, donate_argnums=1)
def store(
    form: Form, arrays: Arrays, turns: Arrays, count: Any, timetable: Timetable | None
) -> Arrays:
    """Takes in the first `count` of some turns, none of which has an update."""
    loop = form.loop._varied(timetable)

    def one(carry: Carry, turns: Arrays) -> Any:
        def take_in(i: jax.Array, carry: Carry) -> Carry:
            return _absorb(loop, carry, form.rows.unpack([x[i] for x in turns]), None)

        return jax.lax.fori_loop(0, count, take_in, carry)

    return form.carry.pack(map_members(one, form.carry.unpack(arrays), turns))


@builds.program(static_argnums=(0, 4), donate_argnums=1)
def turn(
    form: Form,
    arrays: Arrays,
    memory: PyTree,
    both: Arrays,
    updates: bool,
    timetable: Timetable | None,
) -> tuple[Arrays, PyTree, Answers]:
    """Takes in one turn, makes its updates if it has `updates`, and chooses the next actions."""
    loop = form.loop._varied(timetable)

    def one(carry: Carry, memory: PyTree, data: Arrays) -> Any:
        rows, request = form.both.unpack(data)
        keys = _keys(carry, request)
        learn = functools.partial(update_steps.learn, loop, keys[-2]) if updates else None
        carry = _absorb(loop, carry, rows, learn)
        return carry, *_answer(loop, carry, memory, keys[:-2], request)

    carry, memory, answers = map_members(one, form.carry.unpack(arrays), memory, both)
    return form.carry.pack(carry), memory, answers


@builds.program(static_argnums=0, donate_argnums=1)
def clear(form: Form, arrays: Arrays, wanted: Any) -> Arrays:
    """Empties the tallies, if `wanted`."""
    cleared = map_members(lambda carry: learner.clear(carry, wanted), form.carry.unpack(arrays))
    return form.carry.pack(cleared)


@builds.program(static_argnums=0, donate_argnums=1)
def restart(form: Form, arrays: Arrays) -> tuple[Arrays, PyTree, jax.Array]:
    """Gives up the episodes in progress. It also returns the memory, and the schedule's `wait`."""

    def one(carry: Carry) -> Any:
        buffer = learner.buffer_of(form.loop, carry.state)
        fresh = Ongoing.fresh(form.loop, carry.state)
        stored = buffer.interrupt(carry.buffer) if hasattr(buffer, "interrupt") else carry.buffer
        never = jax.tree.map(jnp.zeros_like, carry.since_action)
        carry = carry.replace(episodes=fresh, buffer=stored, since_action=never)
        return carry, fresh.memory, update_steps.update_schedule(form.loop, carry).wait

    carry, memory, wait = map_members(one, form.carry.unpack(arrays))
    return form.carry.pack(carry), memory, wait


def _absorb(loop: Learner, carry: Carry, rows: Transition, learn: learner.Learn | None) -> Carry:
    """Takes in rows whose `extras` are an `batched_actor.Report`."""
    ongoing, ended = carry.episodes, rows.terminated | rows.truncated
    reported, info = rows.extras
    earned = for_player(0, rows.reward, rows.player)
    total, lost = exact_sum(ongoing.total_reward, ongoing.rounded_off, earned)
    total = jnp.where(jnp.isnan(reported), total, reported)
    extras = {key: jnp.where(jnp.isnan(info[key]), 0, info[key]) for key in loop.env.info_keys}
    rows, length = rows.replace(extras=extras or None), ongoing.length + 1
    carry = carry.replace(episodes=ongoing.replace(total_reward=total, length=length))
    carry = learner.absorb(loop, carry, rows, learn, info)
    total, lost, length = (jnp.where(padded(ended, x), 0, x) for x in (total, lost, length))
    return carry.replace(episodes=Ongoing(ongoing.memory, total, lost, length))


def _keys(carry: Any, request: ActRequest) -> jax.Array:
    return jax.random.wrap_key_data(request.words, dtype=carry.key.dtype)


def _answer(
    loop: Learner, carry: Carry, memory: PyTree, keys: jax.Array, request: ActRequest
) -> tuple[PyTree, Answers]:
    """The new memory, and the answers."""
    policy, shown, first = learner.behaviour(loop, carry), request.shown, request.first
    memory, choice = batched_actor.act(loop.env.spec, policy, memory, keys, shown, first)
    parts = [x.reshape(len(x), -1).view(jnp.uint32) for x in (choice.log_prob, choice.action)]
    return memory, (jnp.concatenate(parts, axis=1), choice.recorded)
