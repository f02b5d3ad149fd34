"""Compiling for an NVIDIA H100 that is only described, and reading the program. Nothing runs.

It needs JAX's CUDA plugin and ptxas, and no driver. `make test-gpu-compile` shows how to get them.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.experimental import topologies

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "H100"
"""
# These launch nothing.
_FREE = {"get-tuple-element", "tuple", "parameter", "constant", "bitcast", "opt-barrier", "while"}


def devices(count: int = 1) -> list[Any]:
    """So many H100s in one host."""
    described = topologies.get_topology_desc(
        "", "cuda", target_config=_H100, topology=f"1x1x{count}"
    )
    return list(described.devices)


class Instruction(NamedTuple):
    """One line of a compiled program."""

    operation: str
    result: str
    text: str

    @property
    def size(self) -> int:
        """The entries of its largest result."""
        shapes = re.findall(r"\[([\d,]*)\]", self.result)
        return max((math.prod(map(int, filter(None, x.split(",")))) for x in shapes), default=0)

    @property
    def trips(self) -> int | None:
        """A loop's, if XLA knows them. If not, the GPU waits for the host at each."""
        found = re.search(r'known_trip_count":\{"n":"(\d+)', self.text)
        return int(found[1]) if found else None


class Program:
    """What the compiler has made of a lowered function.

    Attributes:
        temporaries: The bytes of memory that it needs besides its arguments and results.
        has_collectives: Whether its devices exchange anything.
    """

    def __init__(self, lowered: Any) -> None:
        compiled = lowered.compile()
        text, self.temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
        self._bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text))
        self.has_collectives = bool(re.search("all-reduce|all-gather|collective-permute", text))
        self._entry = re.findall(r"(?m)^ENTRY %(\S+)", text)[0]

    def body(self, loop: Instruction | None = None) -> list[Instruction]:
        """A loop's own instructions, or the program's."""
        return self._read(re.findall(r"body=%([^\s,]+)", loop.text)[0] if loop else self._entry)

    def within(self, loop: Instruction | None = None) -> Iterator[Instruction]:
        """Those, and all in the loops among them."""
        for instruction in self.body(loop):
            yield instruction
            if instruction.operation == "while":
                yield from self.within(instruction)

    def loops(self) -> list[Instruction]:
        """All, at any depth."""
        return [x for x in self.within() if x.operation == "while"]

    def steady_loops(self, loop: Instruction | None = None) -> list[Instruction]:
        """The outermost loops that are steady."""
        inner = (x for x in self.body(loop) if x.operation == "while")
        return [y for x in inner for y in ([x] if self.is_steady(x) else self.steady_loops(x))]

    def is_steady(self, loop: Instruction) -> bool:
        """Whether a GPU takes all of a loop's trips without waiting for the host."""
        every = [loop, *self.within(loop)]
        return all(
            x.operation != "conditional" and (x.operation != "while" or x.trips) for x in every
        )

    def kernels(self, loop: Instruction) -> int:
        """How many one trip of a steady loop launches."""
        return sum(
            (x.trips or 0) * self.kernels(x) if x.operation == "while" else x.operation not in _FREE
            for x in self.body(loop)
        )

    def writes_in_place(self, instruction: Instruction) -> bool:
        """Whether it changes a part of an array, and leaves the rest where it is."""
        called = re.search(r"calls=%([^\s,]+)", instruction.text)
        inner = self._read(called[1]) if called else [instruction]
        return any(x.operation in ("dynamic-update-slice", "scatter") for x in inner)

    def copies(self, size: int) -> list[Instruction]:
        """The kernels in loops that write so many entries or more, and not in place."""
        loops = (x for x in self.body() if x.operation == "while")
        large = (x for loop in loops for x in self.within(loop) if x.size >= size)
        return [x for x in large if x.operation not in _FREE and not self.writes_in_place(x)]

    def _read(self, name: str) -> list[Instruction]:
        lines = self._bodies[name].splitlines()
        parts = (re.findall(r"= (.*?[\]})]) ([a-z][a-z-]*)\(", line)[0] for line in lines)
        return [Instruction(op, result, x) for (result, op), x in zip(parts, lines, strict=True)]
