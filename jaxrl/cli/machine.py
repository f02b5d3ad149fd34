"""The flags that say where a run trains and logs, and setting JAX up for them."""

import contextlib
import dataclasses
import os
import pathlib
from typing import Any

import jax

from jaxrl import loggers
from jaxrl.cli import compile_cache
from jaxrl.experiment.engine.devices import usable_cores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """Where a run trains and logs.

    Attributes:
        tensorboard: A folder for TensorBoard's event files.
        wandb: A Weights & Biases project to log to.
        compile_cache: A folder in which JAX keeps compiled programs for later commands; by
            default JAX's own setting, or else jaxrl in your cache folder.
        keep_compiled: Whether compiled programs are kept.
        distributed: Join the other processes of a SLURM, Open MPI or Cloud TPU job.
        split_batch: With more devices than seeds, whether several share each one's envs, replay
            and batches; by default, if those are large.
        workers: How many processes step gymnasium envs beside this one; by default as many as pay.
        quick_start: Whether a small run on a CPU begins on code that compiles quickly.
    """

    tensorboard: pathlib.Path | None = None
    wandb: str | None = None
    compile_cache: pathlib.Path | None = None
    keep_compiled: bool = True
    distributed: bool = False
    split_batch: bool | None = None
    workers: int | None = None
    quick_start: bool = True


def set_up(options: dict[str, Any], members: int) -> None:
    """Turns those flags into `train`'s arguments. It must come before JAX computes anything."""
    cache = options.pop("compile_cache")
    if options.pop("keep_compiled"):
        compile_cache.use(cache)
    elif cache is not None:
        raise ValueError("give --compile-cache or --no-keep-compiled, and not both")
    else:
        jax.config.update("jax_enable_compilation_cache", False)
    # Each step of a gymnasium env waits for its action, so another thread could only delay it.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if options.pop("distributed"):
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise ValueError(f"--distributed found no job to join: {error}") from None
    elif not _are_cpu_devices_chosen():
        # A small model keeps one core busy, and a core is a device only if JAX is told so.
        with contextlib.suppress(RuntimeError):  # JAX has started: this is a call from Python.
            jax.config.update("jax_num_cpu_devices", max(min(members, usable_cores()), 1))

    folder, project = options.pop("tensorboard"), options.pop("wandb")
    options["loggers"] = [] if folder is None else [loggers.TensorBoard(folder)]
    options["loggers"] += [] if project is None else [loggers.WandB(project=project)]


def _are_cpu_devices_chosen() -> bool:
    is_flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return is_flagged or "JAX_NUM_CPU_DEVICES" in os.environ
