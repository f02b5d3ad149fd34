"""How long a run stays on cheap code, which compiles several times as fast and runs slower.

The two builds of a program round differently. So the answer depends on what the program traces to
and on the number of members, and never on the budget, the clock or the number of devices: a run
that is resumed then changes builds where an uninterrupted one does.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxrl.loops import learner, offline, update_steps

# The time that a run may lose to cheap code: about what compiling cheaply saves elsewhere in it.
_ALLOWANCE = 1.2
# The seconds that cheap code loses on each number that an operation gives: if YNNPACK takes it
# over, as it does arithmetic on large matrices, and otherwise. With 16 tuned programs on one core
# of AMD's Zen 5, most estimates were within a factor of 2.
_LOSS_IN_LIBRARY, _LOSS_ELSEWHERE, _LARGE = 0.1e-9, 2.5e-9, 4096
# Under `vmap`, fewer operations go to the library.
_LOSS_OF_VMAP = 1.5
# These have no code of their own, or a library's in either build.
_FREE = (
    *("broadcast_in_dim", "convert_element_type", "copy", "dot_general", "reshape", "squeeze"),
    "stop_gradient",
)
_MOVING = ("concatenate", "cum", "dynamic", "gather", "pad", "scatter", "sort", "transpose")
# A loop whose length is not known counts for so many trips, and evaluation's for ten times more.
_TRIPS = 10
# A run would seldom end within fewer turns of learning, or evaluations, and so compile twice.
_LEAST_TURNS, _LEAST_EVALUATIONS = 1000, 20


def turns_online(loop: learner.Learner, carries: Any) -> int:
    """The turns to take on cheap code in an env, given the shapes of all members' carries."""
    count, carry = _members(carries)
    collecting = count * loss(_collect.trace(loop, carry.state).jaxpr)
    traced = _learn.trace(loop, carry)
    learning = count * loss(traced.jaxpr) / traced.out_info[1].size
    idle = learner.turns(loop, loop.warmup)
    turns = int((_ALLOWANCE - idle * collecting) / (collecting + learning))
    return idle + turns if turns >= _LEAST_TURNS else 0


def turns_offline(feed: offline.Feed, carries: Any) -> int:
    """The updates to make from data on cheap code."""
    count, carry = _members(carries)
    turns = int(_ALLOWANCE / (count * loss(_learn_offline.trace(feed, carry).jaxpr)))
    return turns if turns >= _LEAST_TURNS else 0


def evaluations(program: core.ClosedJaxpr, devices: int) -> int:
    """The evaluations to play on cheap code, given the program that each of some devices runs."""
    count = int(_ALLOWANCE / (10 * devices * loss(program)))
    return count if count >= _LEAST_EVALUATIONS else 0


def loss(program: core.ClosedJaxpr) -> float:
    """About how many seconds longer a call takes on cheap code, down its dearest branches."""

    @functools.cache
    def of_jaxpr(jaxpr: core.Jaxpr) -> float:
        return sum(map(of_equation, jaxpr.eqns))

    def of_equation(equation: core.JaxprEqn) -> float:
        name, params = equation.primitive.name, equation.params
        if not (inner := list(map(of_jaxpr, core.jaxprs_in_params(params)))):
            return _loss_of_operation(equation)
        if name == "cond":  # Among platforms, the last has the form whose loops have known lengths.
            return inner[-1] if params.get("branches_platforms") else max(inner)
        return sum(inner) * int(params.get("length", _TRIPS if name == "while" else 1))

    return max(of_jaxpr(program.jaxpr), _LOSS_ELSEWHERE)


def _loss_of_operation(equation: core.JaxprEqn) -> float:
    name = equation.primitive.name
    arrays: Sequence[Any] = equation.outvars
    if name in _FREE:
        return 0
    if name.startswith(("reduce", "arg")):
        arrays = equation.invars
    elif name.startswith(("scatter", "dynamic_update")):  # They write in place.
        arrays = equation.invars[1:]
    shapes = [getattr(array.aval, "shape", ()) for array in arrays]
    size = sum(map(math.prod, shapes))
    is_arithmetic = not name.startswith(_MOVING) and all(len(shape) <= 2 for shape in shapes)
    return size * (_LOSS_IN_LIBRARY if is_arithmetic and size >= _LARGE else _LOSS_ELSEWHERE)


def _members(carries: Any) -> tuple[float, Any]:
    """How many members' losses they have between them, and the shapes of one's carry."""
    carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), carries)
    count = len(carries.clock)
    return count * _LOSS_OF_VMAP if count > 1 else 1, carry


# These are only traced. They are jitted so that a second run need not do that again.
_learn_offline = jax.jit(offline.learn)


@jax.jit
def _collect(loop: learner.Learner, state: Any) -> Any:
    return loop._blank_turn(state)


@jax.jit
def _learn(loop: learner.Learner, carry: learner.Carry) -> tuple[learner.Carry, jax.Array]:
    """A round's updates, and a vector as long as the round."""
    period = update_steps.update_schedule(loop, carry).period
    return update_steps.learn_if_due(loop, carry.key, carry), jnp.zeros(period)
