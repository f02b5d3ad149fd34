"""The online loop for envs that step on the host: the same rounds, with one call for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import builds, draws
from jaxrl._helpers.trees import byte_count, take
from jaxrl.envs.goals import Rule
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.host.live import HostEnvs
from jaxrl.envs.infos import SUCCESS
from jaxrl.loops import learner
from jaxrl.loops.host import batched_actor, calls
from jaxrl.loops.host.calls import ActRequest
from jaxrl.loops.learner import Carry, Learner
from jaxrl.loops.packed_trees import SMALL, Alone, Message, PackedTree
from jaxrl.loops.policies import Choice
from jaxrl.loops.timetable import Timetable
from jaxrl.settings import Settings, static
from jaxrl.types import PyTree, Spec, Transition

# How many turns' keys are derived at once.
_BLOCK = 256
# The host holds back at most this many turns, and bytes of a member's. Fewer than the least would
# not pay for the call that hands them over.
_MOST_HELD, _MOST_HELD_BYTES, _LEAST_HELD = 128, 2**24, 4
_MOST_COPIED_BYTES = 2**26


class Hosted(Settings):
    """What compiled code knows of a host env.

    That is its spaces; the keys that become extras, and those of them that the algorithm needs; and
    for hindsight replay its rules for goals.
    """

    spec: Spec = static()
    info_keys: tuple[str, ...] = static(default=())
    needed: tuple[str, ...] = static(default=())
    compute_reward: Rule = static(default=None)
    compute_terminated: Rule = static(default=None)


class HostOnline(Learner):
    """The settings of an online loop whose `env` is `Hosted`."""

    def _begin(self, key: jax.Array, state: Any) -> Carry:
        """Allocates the buffer, around a state from the algorithm's `init`."""
        return learner.start(self, key, state, calls.Ongoing.fresh(self, state))

    def _blank_turn(self, state: Any) -> Transition:
        return calls.blank_turn(self, state)[0]


class HostRun:
    """Trains members as `Online` does, each in host envs of its own, and all in the same calls.

    It is not pure: it consumes the carry, which has a leading member axis, and keeps it. The envs
    are reset at the first step, with a seed that depends on the member's key and clock.

    Between updates the policy stays as it is, so a step only acts, and the host holds the rows
    back. An algorithm's `observe` may change the policy, so such a one gets each turn at once.

    Turns before `switch` are taken by cheap code, and no call of `advance` may pass that one.

    Attributes:
        turn: The members' clock.
        finished: The episodes that the first member has ended.
    """

    def __init__(
        self,
        loop: Learner,
        envs: Sequence[HostEnvs],
        carry: Carry,
        place: Callable[[Any], Any],
        switch: int,
    ) -> None:
        self.turn, self.finished = (int(np.asarray(x)[0]) for x in (carry.clock, carry.finished))
        self._envs, self._spec = envs, loop.env.spec
        self._keys = _Keys(carry.key, loop.num_envs + 2)
        self._collectors: list[batched_actor.Collector] = []
        self._held = self._waits = 0
        self._timetable: Timetable | None = None
        self._position = self.turn  # Where the latest `advance` began, which chooses the builds.
        self._acting, self._storing, self._collecting, self._learning = (
            builds.Builds(program, switch)
            for program in (calls.act, calls.store, calls.turn, calls.turn)
        )

        outline = calls.outline.eval_shape(loop, carry)
        rows, shown, first = outline.turn
        number = jax.ShapeDtypeStruct((loop.num_envs,), np.float32)
        names = dict.fromkeys([*loop.env.info_keys, SUCCESS], number)
        rows = rows.replace(extras=batched_actor.Report(rows.reward, names))
        for own in envs:
            own.info = InfoReader(loop.env.info_keys, are_scalars=True, needed=loop.env.needed)
        words, zero = self._keys.at(self.turn)[0], np.int32(0)
        request = ActRequest(shown, first, words, zero, zero, np.True_)
        messages = Message(rows), Message(request), Message((rows, request))
        packed = PackedTree(carry, SMALL * len(envs)) if envs[1:] else Alone(carry)
        self._form = calls.form_of(loop, packed, *messages)
        # Packing a new carry outside a call that consumes it would copy the buffer.
        is_large = isinstance(carry.clock, jax.Array) and byte_count(carry) > _MOST_COPIED_BYTES
        self._arrays = place(calls.pack(self._form, carry) if is_large else packed.pack(carry))

        self._period = outline.period
        room = min(self._period - 1, _MOST_HELD, _MOST_HELD_BYTES // byte_count(rows))
        self._room = room if room >= _LEAST_HELD and loop.algorithm.observe is None else 0
        self._rows = self._form.rows.blank(len(envs), self._room)
        self._questions, self._both = (message.blank(len(envs)) for message in messages[1:])

    def carry(self) -> Carry:
        """The carries so far, on the host."""
        self._hand_over()
        carry: Carry = self._form.carry.unpack(jax.device_get(self._arrays))
        return carry

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        """The arrays that a function picks out of the carries, on the host."""
        self._hand_over()
        return self._form.carry.pick(self._arrays, function)

    def advance(
        self, length: int, until: int | None, clear: bool, timetable: Timetable | None
    ) -> None:
        """Takes `length` turns, or fewer if `until` episodes have ended before that.

        With `clear`, the tallies are emptied first. Any `timetable` must cover those turns.
        """
        self._hand_over()
        self._timetable = timetable
        self._arrays = calls.clear.unoptimized(self._form, self._arrays, np.bool_(clear))
        if not self._collectors:
            self._arrays, self._memory, wait = calls.restart.unoptimized(self._form, self._arrays)
            self._next_updates = (self.turn + np.asarray(wait)).tolist()
        self._position = self.turn
        self.compile(self.turn)
        for program in (self._acting, self._storing, self._collecting, self._learning):
            program.at(self.turn)  # So that no step is slow.
        if not self._collectors:
            self._begin()
        end = self.turn + length
        while self.turn < end and (until is None or self.finished < until):
            self._take_in(self._collect())

    def compile(self, turn: int) -> None:
        """Starts to compile what takes that turn. `advance` must have been called."""
        now = self._form, self._arrays, self._memory
        self._learning.start(turn, *now, self._both.arrays, True, self._timetable)
        self._acting.start(turn, *now, self._questions.arrays, self._timetable)
        if self._room:
            self._storing.start(turn, *now[:2], self._rows.arrays, np.int32(0), self._timetable)
        elif max(self._next_updates) > turn + 1 or self._period > 1:
            self._collecting.start(turn, *now, self._both.arrays, False, self._timetable)

    def _begin(self) -> None:
        pairs = zip(self._envs, self._keys.env_seeds(self.turn), strict=True)
        self._collectors = [
            batched_actor.Collector(envs, seed, reports=True) for envs, seed in pairs
        ]
        self._waits = 1
        self._choices = self._act([True] * len(self._envs))

    def _collect(self) -> list[Any]:
        """Each member's next turn. Its envs may take several steps for that, while others wait."""
        for envs, choice in zip(self._envs[1:], self._choices[1:], strict=True):
            envs.announce(choice.action)
        pairs = zip(self._collectors, self._choices, strict=True)
        turns = [collector.step(choice) for collector, choice in pairs]
        while any(waiting := [rows is None for rows in turns]):
            self._waits += 1
            choices = self._act(waiting)
            for i in np.flatnonzero(waiting):
                turns[i] = self._collectors[i].step(choices[i])
        return turns

    def _take_in(self, turns: list[Transition]) -> None:
        """Passes a turn on or holds it back, and gets the next actions."""
        self.turn, self._waits = self.turn + 1, 0
        self.finished += int(np.count_nonzero(turns[0].terminated | turns[0].truncated))
        updates = self.turn in self._next_updates
        if self._room and not updates:
            for i, rows in enumerate(turns):
                self._rows.write((i, self._held), rows)
            self._held += 1
            if self._held == self._room:
                self._hand_over()
            self._choices = self._act([True] * len(turns))
            return
        self._hand_over()
        for i, rows in enumerate(turns):
            self._both.write(i, (rows, self._question(i, True)))
        arguments = self._form, self._arrays, self._memory, self._both.arrays, updates
        self._arrays, self._memory, answers = (self._learning if updates else self._collecting)(
            self._position, *arguments, self._timetable
        )
        self._next_updates = [at + self._period * (at == self.turn) for at in self._next_updates]
        self._choices = self._read(answers)

    def _hand_over(self) -> None:
        """Stores the turns that were held back."""
        if self._held:
            turns = [array.copy() for array in self._rows.arrays]  # No answer is waited for.
            arguments = self._form, self._arrays, turns, np.int32(self._held)
            self._arrays = self._storing(self._position, *arguments, self._timetable)
            self._held = 0

    def _act(self, wanted: list[bool]) -> list[Choice]:
        for i, is_wanted in enumerate(wanted):
            self._questions.write(i, self._question(i, is_wanted))
        arguments = self._form, self._arrays, self._memory, self._questions.arrays
        self._memory, answers = self._acting(self._position, *arguments, self._timetable)
        return self._read(answers)

    def _question(self, member: int, is_wanted: bool) -> ActRequest:
        collector, words = self._collectors[member], self._keys.at(self.turn)[member]
        return ActRequest(
            collector.shown, collector.first, words, self._held, self._waits, is_wanted
        )

    def _read(self, answers: calls.Answers) -> list[Choice]:
        """Each member's choice."""
        words, space, agents = np.asarray(answers[0]), self._spec.action, self._spec.num_agents or 1
        leading = words.shape[:2] + self._spec.agent_shape
        log_prob = words[..., :agents].view(np.float32).reshape(leading)
        action = words[..., agents:].view(space.dtype).reshape(leading + space.shape)
        # If the learner has diverged, an env that failed on NaN would stop the other seeds too.
        action = space._finite(action)
        if answers[1] is None:
            return list(map(Choice, action, log_prob))
        recorded = jax.tree.map(np.asarray, answers[1])
        return [Choice(action[i], log_prob[i], take(recorded, i)) for i in range(len(words))]


class _Keys:
    """The members' keys for each turn, as words on the host."""

    def __init__(self, keys: Any, count: int) -> None:
        words: Any = np.array(jax.random.key_data(keys))  # A copy, as the carry is donated.
        self._keys = jax.random.wrap_key_data(words, dtype=keys.dtype)
        self._count, self._block = count, -1

    def at(self, turn: int) -> NDArray[np.uint32]:
        block, place = divmod(turn, _BLOCK)
        if block != self._block:
            self._block = block
            self._words = np.asarray(_keys_of_block.unoptimized(self._keys, block, self._count))
        return self._words[:, place]

    def env_seeds(self, turn: int) -> list[int]:
        return [batched_actor.env_seed(jax.random.key(own[-1, 0])) for own in self.at(turn)]


def first_env_seed(key: jax.Array, num_envs: int) -> int:
    """The seed with which a fresh HostRun resets the envs of the member that has this key."""
    return _Keys(key[None], num_envs + 2).env_seeds(0)[0]


@builds.program(static_argnums=2)
def _keys_of_block(keys: jax.Array, block: int, count: int) -> jax.Array:
    def one(key: jax.Array) -> jax.Array:
        return draws.keys(key, block, (_BLOCK, count))

    return jax.random.key_data(jax.vmap(one)(keys))
