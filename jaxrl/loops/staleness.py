"""Noticing that a user's code has changed, which JAX's caches cannot: they go by identity.

The code is traced afresh, and known by a digest of its jaxpr and constants. So a changed number,
array, dict entry or helper is seen, in whatever module it is. All compiled programs then go.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.extend import core
from jax.tree_util import Partial

from jaxrl import algorithms
from jaxrl._helpers.checks import is_key
from jaxrl.loops import learner
from jaxrl.settings import as_arrays
from jaxrl.types import PyTree, Spec, TimeStep

# JAX's caches go by this too, so with a new value even a jitted helper is traced again.
_TRACE = jax.make_user_context()
# For each algorithm and form of config, the digest of each way in which it has been run.
_DIGESTS: dict[Any, dict[Any, tuple[Partial, str | None]]] = {}
# For each built-in algorithm's module, what had been assigned to it when it last ran.
_ASSIGNED: dict[Any, dict[str, Any]] = {}


def given(state: Any) -> Partial:
    """The `start` of a loop that is handed its state."""
    return Partial(_itself, state)


def initialized(init: Callable[..., Any], spec: Spec, config: Any) -> Partial:
    """The `start` of one that calls `init`."""
    return Partial(init, np.zeros(2, np.uint32), spec, as_arrays(config))


def notice_online(loop: learner.Learner, config: Any, start: Partial) -> None:
    """Drops the compiled programs if what this loop would trace has changed since it last ran."""
    if _may_have_changed(loop.algorithm, config):
        _notice(loop.algorithm, config, loop.env.spec, Partial(_online, start, loop))


def notice_offline(algorithm: Any, config: Any, start: Partial, spec: Spec, batch: Any) -> None:
    """The same for learning from data, given a function that returns a batch's shapes."""
    if _may_have_changed(algorithm, config):
        functions = Partial(algorithm.update), Partial(algorithm.policy)
        _notice(algorithm, config, spec, Partial(_offline, start, *functions, spec, batch()))


def digest(program: Partial) -> str:
    """What a function with its arguments traces to now. The arguments' values do not count."""
    with _TRACE(object()):
        traced = jax.make_jaxpr(lambda own: own())(program)
    found = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
    for constant in _constants(traced):
        if not isinstance(constant, jax.core.Tracer):
            array = jnp.asarray(constant)
            found.update(
                np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()
            )
    return found.hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (
            x.val for x in equation.invars if isinstance(x, core.Literal) and np.ndim(x.val)
        )
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _constants(inner)


def _may_have_changed(algorithm: Any, config: Any) -> bool:
    """Whether any of the code is a user's. If a module has been assigned to, it has changed."""
    module = inspect.getmodule(algorithm.update)
    before, _ASSIGNED[module] = _ASSIGNED.get(module, {}), (now := algorithms.assigned(module))
    if before.keys() != now.keys() or any(before[name] is not now[name] for name in now):
        jax.clear_caches()
    values = [*vars(config).values(), algorithm.update, algorithm.policy]
    values += [getattr(algorithm, name, None) for name in ("observe", "buffer")]
    is_code = (callable(x) or isinstance(x, Mapping) for x in values if not _is_ours(x))
    return bool(now) or any(is_code)


def _notice(algorithm: Any, config: Any, spec: Spec, program: Partial) -> None:
    def attempt(program: Partial) -> str | None:
        try:
            return digest(program)
        except Exception:  # The loop itself will meet the error, and can say more about it.
            return None

    seen = _DIGESTS.setdefault((algorithm.update, jax.tree.structure(config), spec), {})
    now = {way: (own, attempt(own)) for way, (own, _) in seen.items()}
    if any(now[way][1] != seen[way][1] for way in seen):
        jax.clear_caches()
    if (way := (program.func, program.args[0].func)) not in now:
        shapes = jax.eval_shape(_itself, program)
        now[way] = shapes, attempt(shapes)
    seen.update(now)


def _online(start: Partial, loop: learner.Learner) -> Any:
    state = as_arrays(start())
    rows = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), loop._rows(state))
    buffer = learner.buffer_of(loop, state)
    stored = buffer.add(buffer.init(rows), rows)
    batch = buffer.gather(stored, buffer.draw(stored, jax.random.key(0)))
    observed = loop.algorithm.observe and loop.algorithm.observe(state, rows)
    acted = _actions(loop.algorithm.policy, state, loop.env.spec)
    return loop.algorithm.update(state, batch), observed, acted


def _offline(start: Partial, update: Partial, policy: Partial, spec: Spec, batch: PyTree) -> Any:
    state = as_arrays(start())
    return update(state, batch), _actions(policy, state, spec)


def _actions(policy: Callable[..., Any], state: Any, spec: Spec) -> Any:
    agents = spec.agent_shape
    seen = jax.tree.map(lambda x: jnp.zeros((*agents, *x.shape), x.dtype), spec.observation)
    mask = jnp.ones((*agents, spec.action._mask_size), bool) if spec.masked else None
    shown = TimeStep(seen, jnp.zeros(spec.reward_shape), mask=mask)
    both = (policy(state, explore=explore) for explore in (False, True))
    return [own.act(own.initial_memory(), jax.random.key(0), shown) for own in both]


def _is_ours(value: Any) -> bool:
    """Whether a function is jaxrl's or optax's. A network never counts, as it may hold a user's."""
    module = str(getattr(getattr(value, "func", value), "__module__", ""))
    is_plain = not isinstance(value, nn.Module) and not any(
        map(callable, getattr(value, "keywords", {}).values())
    )
    return is_plain and module.startswith(("jaxrl.", "optax."))


def _itself(value: Any) -> Any:
    return value
