"""Reading the program that JAX makes for a GPU. No GPU is needed for that."""

from collections.abc import Callable, Iterator
from typing import Any

import jax


class LoweredProgram:
    """A function of some arguments, lowered to StableHLO: by default for CUDA."""

    def __init__(self, function: Callable[..., Any], *args: Any, platform: str = "cuda") -> None:
        lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
        self._module: Any = lowered.compiler_ir("stablehlo")
        self._functions = {op.sym_name.value: op.operation for op in self._module.body}

    def operations(self, within: Any = None) -> Iterator[Any]:
        """All that run within an operation, or in the whole program, through any calls."""
        for region in (self._functions["main"] if within is None else within).regions:
            for op in (view.operation for block in region for view in block):
                yield op
                is_call = op.name == "func.call"
                inner = self._functions[op.attributes["callee"].value] if is_call else op
                yield from self.operations(inner)

    def stops(self, within: Any = None) -> list[str]:
        """What makes a GPU wait for the host: each branch, and each loop of unknown length."""
        found = []
        for op in self.operations(within):
            is_branch = op.name in ("stablehlo.case", "stablehlo.if") and len(op.regions) > 1
            if is_branch and _name(op.operands[0].owner) != "stablehlo.constant":
                found.append("cond")
            elif op.name == "stablehlo.while" and trips(op) is None:
                found.append("while_loop")
        return found


def trips(loop: Any) -> int | None:
    """The length of a loop that counts by ones from a constant to a constant, as a scan does."""
    condition, body = (region.blocks[0] for region in loop.regions)
    comparison = list(condition)[-1].operands[0].owner
    if _name(comparison) != "stablehlo.compare":
        return None
    (counter, end), arguments = comparison.operands, list(condition.arguments)
    if counter not in arguments:
        return None
    place = arguments.index(counter)
    step = list(body)[-1].operands[place].owner
    if _name(step) != "stablehlo.add" or step.operands[0] != body.arguments[place]:
        return None
    first, last = _constant(loop.operands[place]), _constant(end)
    if first is None or last is None or _constant(step.operands[1]) != 1:
        return None
    return last - first


def _name(owner: Any) -> str | None:
    """A value's owner is an operation, or the block whose argument it is."""
    return owner.operation.name if hasattr(owner, "operation") else None


def _constant(value: Any) -> int | None:
    if _name(value.owner) != "stablehlo.constant":
        return None
    return int(value.owner.attributes["value"].get_splat_value().value)
