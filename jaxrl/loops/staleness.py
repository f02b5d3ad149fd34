"""Noticing that a user's algorithm, loss or network has changed since a loop last ran it."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl import algorithms
from jaxrl._helpers.traces import digest, has_users_code
from jaxrl.envs import registry
from jaxrl.loops import learner, policies
from jaxrl.settings import as_arrays
from jaxrl.types import PyTree, Spec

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
    registry.notice_edits(loop.env)
    if _may_have_changed(loop.algorithm, config):
        _notice(loop.algorithm, config, loop.env.spec, Partial(online_step, start, loop))


def notice_offline(algorithm: Any, config: Any, start: Partial, spec: Spec, batch: Any) -> None:
    """The same for learning from data, given a function that returns a batch's shapes."""
    if _may_have_changed(algorithm, config):
        functions = Partial(algorithm.update), Partial(algorithm.policy)
        _notice(algorithm, config, spec, Partial(offline_step, start, *functions, spec, batch()))


def _may_have_changed(algorithm: Any, config: Any) -> bool:
    """Whether any of the code is a user's. If a module has been assigned to, it has changed."""
    module = inspect.getmodule(algorithm.update)
    before, _ASSIGNED[module] = _ASSIGNED.get(module, {}), (now := algorithms.assigned(module))
    if before.keys() != now.keys() or any(before[name] is not now[name] for name in now):
        jax.clear_caches()
    functions = [getattr(algorithm, x, None) for x in ("update", "policy", "observe", "buffer")]
    return bool(now) or has_users_code([*vars(config).values(), *functions])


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


def online_step(start: Partial, loop: learner.Learner) -> Any:
    """Calls all that the loop calls of an algorithm, once. It is only ever traced."""
    state = as_arrays(start())
    rows = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), loop._rows(state))
    buffer = learner.buffer_of(loop, state)
    stored = buffer.add(buffer.init(rows), rows)
    indices = buffer.draw(stored, jax.random.key(0))
    after, metrics = loop.algorithm.update(state, buffer.gather(stored, indices))
    if "priority" in metrics:
        stored = buffer.prioritize(stored, indices, jnp.float32(metrics["priority"]))
    observed = loop.algorithm.observe and loop.algorithm.observe(state, rows)
    acted = _actions(loop.algorithm.policy, state, loop.env.spec)
    return after, metrics, stored, observed, acted


def offline_step(
    start: Partial, update: Partial, policy: Partial, spec: Spec, batch: PyTree
) -> Any:
    """Likewise on data."""
    state = as_arrays(start())
    return update(state, batch), _actions(policy, state, spec)


def _actions(policy: Callable[..., Any], state: Any, spec: Spec) -> Any:
    return [policies.first_act(policy(state, explore=x), spec) for x in (False, True)]


def _itself(value: Any) -> Any:
    return value
