"""Compiling programs cheaply and in the background, and keeping room for more."""

import concurrent.futures
import functools
import gc
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax

# Each about halves the time that XLA takes to compile for a CPU.
_UNOPTIMIZED: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,simplify-while-loops",
    "xla_cpu_use_fusion_emitters": False,
}
# YNNPACK's kernels are compiled already, so what they take over loses nothing at level 0.
_LIBRARY_KERNELS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": ",".join(
        f"LIBRARY_FUSION_TYPE_{kind}" for kind in ("INDIVIDUAL_DOT", "ELTWISE", "REDUCE")
    )
}
# By its jaxpr, whether a cheap build runs.
_USABLE: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Program:
    """A function with the options of `jax.jit`, in three builds, which round differently.

    Attributes:
        optimized: The one that `jax.jit` makes.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._jit = functools.partial(jax.jit, function, **options)
        self.optimized: Any = self._jit()

    @functools.cached_property
    def cheap(self) -> Any:
        """For a CPU: it compiles in a fifth of the time, and runs 2 to 7 times slower."""
        return self._jit(compiler_options=_known(_UNOPTIMIZED | _LIBRARY_KERNELS))

    @functools.cached_property
    def unoptimized(self) -> Any:
        """For what has little to compute. It is slower than `cheap`, but YNNPACK cannot fail it."""
        is_cpu = jax.default_backend() == "cpu"
        return self._jit(compiler_options=_known(_UNOPTIMIZED)) if is_cpu else self.optimized


def program(**options: Any) -> Callable[[Callable[..., Any]], Program]:
    """A decorator that makes a Program."""
    return functools.partial(Program, **options)


class Builds:
    """A Program for arguments of one type: cheap before a position in a run, and then optimised.

    XLA lets go of Python's lock, so a thread is enough to compile in the background.
    """

    def __init__(self, program: Program, switch: int) -> None:
        self._program, self._switch = program, switch
        self._tasks: dict[bool, concurrent.futures.Future[Any]] = {}
        self._ready: dict[bool, Any] = {}

    def start(self, position: int, *args: Any) -> None:
        """Takes what the call will, or its shapes. It traces here, where JAX's settings hold."""
        # Without `jit`, scans would be unrolled, and never used.
        is_cheap = position < self._switch
        if is_cheap in self._tasks or jax.config.values["jax_disable_jit"]:
            return
        jitted = self._program.cheap if is_cheap else self._program.optimized
        traced, pool = jitted.trace(*args), concurrent.futures.ThreadPoolExecutor(1)
        lowered = traced.lower()

        def build() -> Any:
            if not is_cheap:
                lowered.compile()
                return jitted
            if traced.jaxpr not in _USABLE:
                _USABLE[traced.jaxpr] = _is_usable(lowered)
            return jitted if _USABLE[traced.jaxpr] else self._program.optimized

        self._tasks[is_cheap] = pool.submit(build)
        pool.shutdown(wait=False)

    def at(self, position: int) -> Any:
        """The jitted function, once what `start` began is compiled."""
        task = self._tasks.get(position < self._switch)
        return task.result() if task else self._program.optimized

    def __call__(self, position: int, *args: Any) -> Any:
        if (is_cheap := position < self._switch) not in self._ready:
            self.start(position, *args)
            self._ready[is_cheap] = self.at(position)
        return self._ready[is_cheap](*args)


def _is_usable(lowered: Any) -> bool:
    """Compiles a cheap build, and says whether it will run.

    XLA may give YNNPACK an array that it does not take: one with over 8 axes, or not in row-major
    order, as from `jnp.linalg`. That fails only as the kernel runs, with the arguments consumed.
    """
    try:
        text = lowered.compile().as_text()
    except jax.errors.JaxRuntimeError:
        return False
    kernels = set(re.findall(r"kind=kCustom, calls=(\S+?),", text))
    for body in text.split("\n\n"):
        if body.lstrip().partition(" ")[0] in kernels:
            for layout in set(re.findall(r"\]\{([\d,]+)\}", body)):
                axes = list(map(int, layout.split(",")))
                if len(axes) > 8 or axes != sorted(axes, reverse=True):
                    return False
    return True


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """Those that this version of XLA has."""
    pairs = tuple(options.items())
    return options if _are_known(*pairs) else dict(pair for pair in pairs if _are_known(pair))


@functools.cache
def _are_known(*options: tuple[str, Any]) -> bool:
    try:
        jax.jit(_nothing).lower().compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _nothing() -> None:
    pass


def make_room() -> None:
    """Has JAX forget its compiled programs, once they hold half of the memory maps allowed.

    A run's programs take hundreds of maps, and XLA crashes at Linux's limit, by default 65,530.
    """
    used, allowed = memory_maps()
    if 2 * used > allowed:
        jax.clear_caches()
        gc.collect()


def memory_maps() -> tuple[int, int]:
    """How many this process has, and may have. Both are 0 on a system that does not tell."""
    try:
        with open("/proc/self/maps", "rb") as maps, open("/proc/sys/vm/max_map_count") as limit:
            return maps.read().count(b"\n"), int(limit.read())
    except OSError:
        return 0, 0
