"""From a policy to an ONNX model, through jax2onnx, with a check of the result."""

import contextlib
import functools
import importlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl._helpers.extras import need
from jaxrl.experiment.onnx import interface, program
from jaxrl.experiment.onnx.program import Arrays
from jaxrl.networks import convolutions
from jaxrl.types import Box, Discrete, Policy, Spec

_OPSET = 21  # onnxruntime has had it since 1.18.
_CHECKED_ROWS = 5
_CONVERTING = threading.Lock()
_REFUSED = "this policy cannot be exported to ONNX"

Step = Callable[[jax.Array, Arrays], Arrays]


def serialized(policy: Policy, spec: Spec) -> bytes:
    """The contents of a policy's ONNX file, for any batch size. Its numbers have 32 bits."""
    with jax.enable_x64(False):
        return _serialized(policy, spec)


def _serialized(policy: Policy, spec: Spec) -> bytes:
    jax2onnx, (batch,) = need("jax2onnx", "ONNX files", "onnx"), jax.export.symbolic_shape("batch")
    shapes = {
        name: jax.ShapeDtypeStruct((batch, *row.shape), row.dtype)
        for name, row in program.inputs(policy, spec).items()
    }
    step = jax.vmap(functools.partial(program.step, policy, spec), (None, 0))
    traced, inputs, outputs = _traced(step, shapes)
    try:
        with _quiet("onnx_ir"), _leaving_jax_alone():
            function, given = core.jaxpr_as_fun(traced), [shapes[name] for name in inputs]
            model = jax2onnx.to_onnx(function, given, model_name="policy", opset=_OPSET)
    except Exception as error:  # They are of many kinds.
        raise ValueError(f"{_REFUSED}{_operation_at_fault(error)}: {error}") from error
    model = interface.with_names(model, inputs, outputs)
    _check(model, step, _examples(spec, shapes))
    return bytes(interface.with_labels(model, spec).SerializeToString())


def _traced(step: Step, shapes: Arrays) -> tuple[core.ClosedJaxpr, list[str], list[str]]:
    """The program without its key, and the names of its inputs and its outputs."""
    with jax.disable_jit(), convolutions.plain_convolutions():
        closed, outputs = jax.make_jaxpr(step, return_shape=True)(jax.random.key(0), shapes)
    if "bf16[" in str(closed):
        raise ValueError(
            f"{_REFUSED}, as it computes in bfloat16. The weights are float32, so make the policy "
            'of state.replace(config=state.config.replace(compute_dtype="float32"))'
        )
    # The key stays only if something reads it, and likewise the reward.
    kept = [False, *(name != "reward" for name in sorted(shapes))]
    needed, (draws, *is_read) = dce_jaxpr(closed.jaxpr, [True] * len(outputs), instantiate=kept)
    if draws:
        raise ValueError(
            f"{_REFUSED}, as its action or its memory depends on random draws. Export the greedy "
            "policy: without explore=True, or under a cost_limit with ignore_limit=True"
        )
    inputs = [name for name, read in zip(sorted(shapes), is_read, strict=True) if read]
    return _folded(needed, closed.consts), inputs, sorted(outputs)


def _folded(jaxpr: core.Jaxpr, constants: Sequence[Any]) -> core.ClosedJaxpr:
    """Works out all that depends on neither the inputs nor the batch size.

    jax2onnx mistakes the first axis of such a value for the batch's, unless it is a plain constant.
    """
    known, early, late = set(jaxpr.constvars), list[core.JaxprEqn](), list[core.JaxprEqn]()
    for step in jaxpr.eqns:
        is_known = all(isinstance(x, core.Literal) or x in known for x in step.invars)
        sizes = [size for x in step.outvars for size in getattr(x.aval, "shape", ())]
        is_sized = step.primitive.name != "dim_as_value" and not any(map(is_symbolic_dim, sizes))
        if is_known and is_sized and not step.effects:
            known.update(step.outvars)
            early.append(step)
        else:
            late.append(step)
    read = [*(x for step in late for x in step.invars), *jaxpr.outvars]
    handed = list(dict.fromkeys(x for x in read if isinstance(x, core.Var) and x in known))
    unnamed = jaxpr.debug_info.with_unknown_names()
    first = core.Jaxpr(jaxpr.constvars, [], handed, early, debug_info=unnamed)
    values = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(first, constants)))()
    rest = core.Jaxpr(handed, jaxpr.invars, jaxpr.outvars, late, jaxpr.effects, unnamed)
    return core.ClosedJaxpr(rest, jax.device_get(values))


def _operation_at_fault(error: Exception) -> str:
    """Not all of jax2onnx's errors name the operation, but the frame that converts it holds it."""
    held = [
        x for frame, _ in traceback.walk_tb(error.__traceback__) for x in frame.f_locals.values()
    ]
    steps = [x for x in held if isinstance(x, core.JaxprEqn)]
    return f", as its operation {steps[-1].primitive.name} fails to convert" if steps else ""


def _examples(spec: Spec, shapes: Arrays) -> Arrays:
    """Random rows within the spaces, at the start of an episode."""
    rng = np.random.default_rng(0)
    rows: Arrays = {name: rng.random((_CHECKED_ROWS, *x.shape[1:])) for name, x in shapes.items()}
    for name, space in program.named("observation", spec.observation).items():
        if isinstance(space, Box):
            spread = 6 * rows[name] - 3 if space.dtype.kind == "f" else 256 * rows[name]
            rows[name] = spread.clip(space.low, space.high)
        else:
            counts = space.n if isinstance(space, Discrete) else space.counts
            rows[name] = space.start + np.floor(counts * rows[name])
    if "mask" in rows:
        rows["mask"] = rows["mask"] < 0.8
    if "memory" in rows:
        rows["memory"] *= 0
    return {name: x.astype(shapes[name].dtype) for name, x in rows.items()}


def _check(model: Any, step: Step, rows: Arrays) -> None:
    """Refuses a model that onnxruntime cannot run, or that differs from JAX over two steps."""
    runtime, compiled = need("onnxruntime", "ONNX files", "onnx"), jax.jit(step)
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # It raises its errors too.
    for _ in range(2):
        try:
            session = runtime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            found = session.run(None, {own.name: rows[own.name] for own in model.graph.input})
        except Exception as error:  # Its errors share no class.
            raise ValueError(f"{_REFUSED}, as onnxruntime cannot run it: {error}") from error
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(compiled(jax.random.key(0), rows))
        for output, values in zip(model.graph.output, found, strict=True):
            own = expected[output.name]
            if values.shape != own.shape or not np.allclose(values, own, 1e-3, 1e-3, True):
                raise ValueError(f"{_REFUSED}, as the converted model gives a wrong {output.name}")
        rows = rows | ({"memory": expected["next_memory"]} if "memory" in rows else {})


@contextlib.contextmanager
def _leaving_jax_alone() -> Iterator[None]:
    """A block in which jax2onnx neither patches JAX nor sets its flags, which all threads share.

    It does both for its own tracing, but what it is given here has been traced already.
    """
    user_interface = importlib.import_module("jax2onnx.user_interface")
    conversion_api = importlib.import_module("jax2onnx.converter.conversion_api")

    def idle(*_: Any) -> Any:
        return contextlib.nullcontext()

    with _CONVERTING, contextlib.ExitStack() as stack:
        conversion_api.import_all_plugins()
        stack.enter_context(mock.patch.object(user_interface, "_temporary_x64", idle))
        for name in ("_activate_plugin_worlds", "_force_jax_x64"):
            stack.enter_context(mock.patch.object(conversion_api, name, idle))
        yield


@contextlib.contextmanager
def _quiet(name: str) -> Iterator[None]:
    """A block in which a library logs only errors, and not each value that it leaves untyped."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
