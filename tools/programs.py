"""The programs that `train` would compile, lowered for any devices from shapes alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._helpers.trees import stack
from jaxrl.experiment.engine import compiled
from jaxrl.experiment.engine.devices import Devices, Layout
from jaxrl.loops import Offline, Online, offline
from jaxrl.settings import as_arrays


def online(
    algorithm: Any, env: Any, config: Any, devices: Sequence[Any], seeds: int = 1, **schedule: Any
) -> Any:
    """Training in a JAX env. Devices that no seed needs share each seed's envs and batches."""
    loop = Online(algorithm, env, **schedule)
    start = algorithm.init, loop, compiled.GivenData(None, None), _starts(config, seeds)
    carries, layout = compiled.start.optimized.eval_shape(None, *start), _layout(devices, seeds)
    carries = _shapes(layout, devices, carries, compiled.specs(carries, layout.parts))
    arguments = loop, carries, np.int32(0), None, np.False_, layout.mesh
    return compiled.advance.optimized.lower(*arguments)


def on_data(algorithm: Any, data: Any, config: Any, devices: Sequence[Any]) -> Any:
    """Training on data that the devices hold."""
    loop, layout = Offline(algorithm, data, config), _layout(devices, 1)
    spec = next(iter(data.values())).spec if isinstance(data, dict) else data.spec
    start = algorithm.init, offline.outline(loop), spec, _starts(config, 1)
    carries = _shapes(layout, devices, compiled.start_offline.optimized.eval_shape(*start))
    feed = jax.eval_shape(lambda: loop._feed)
    return compiled.learn.optimized.lower(feed, carries, np.int32(0), np.False_, layout.mesh)


def evaluation(algorithm: Any, env: Any, config: Any, devices: Sequence[Any]) -> Any:
    """Ten episodes of a fresh policy."""
    first = jax.vmap(lambda start: compiled.first_state(algorithm.init, env.spec, start))
    layout, zero = _layout(devices, 1), np.zeros(1, np.int32)
    states = _shapes(layout, devices, jax.eval_shape(first, _starts(config, 1)))
    arguments = layout.mesh, algorithm.policy, env, states, zero, zero, {}, 10, 1000, ()
    return compiled.score.optimized.lower(*arguments)


class Costs(NamedTuple):
    """One device's, by XLA's own analysis, in which a loop's body counts once."""

    held_bytes: int
    temporary_bytes: int
    operations: float


def costs(lowered: Any) -> Costs:
    program = lowered.compile()
    memory, operations = program.memory_analysis(), program.cost_analysis()["flops"]
    return Costs(memory.argument_size_in_bytes, memory.temp_size_in_bytes, operations)


def _starts(config: Any, seeds: int) -> compiled.Start:
    return compiled.Start(np.arange(seeds), stack([as_arrays(config)] * seeds), {})


def _layout(devices: Sequence[Any], seeds: int) -> Layout:
    """One device is a run's default one, and so has no mesh."""
    return Devices(devices, len(devices)).together(seeds) if devices[1:] else Layout(seeds, None)


def _shapes(layout: Layout, devices: Sequence[Any], tree: Any, specs: Any = None) -> Any:
    if layout.mesh:
        return layout.shapes(tree, specs)
    there = jax.sharding.SingleDeviceSharding(devices[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), tree)
