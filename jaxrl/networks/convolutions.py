"""A CNN's layers in forms that are quick on XLA's CPU, inside a loop too.

There, the gradient of a plain convolution is over ten times as slow as any of these. Other devices
get the plain forms.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_IS_PLAIN = contextvars.ContextVar("is_plain", default=False)
# With fewer output channels, as in MinAtar, a product with the image's patches is the quicker.
_LEAST_WIDE = 32
# Eigen copies this many input channels at a time.
_PACKET = 8
# Up to so many rows, repacking weights of at least that size takes longer than the product.
_FEW_ROWS, _LARGE_WEIGHTS = 64, 2**19


@contextlib.contextmanager
def plain_convolutions() -> Iterator[None]:
    """A block in which a CNN is traced without its shortcuts for CPUs, for another runtime."""
    token = _IS_PLAIN.set(True)
    try:
        yield
    finally:
        _IS_PLAIN.reset(token)


def convolve(x: jax.Array, kernel: jax.Array, strides: Any, *args: Any, **kwargs: Any) -> Any:
    """`lax.conv_general_dilated`, for unpadded square windows with channels last."""
    is_wide = kernel.shape[-1] >= _LEAST_WIDE and x.dtype == jnp.float32
    return _on_cpu_or_plainly(
        functools.partial(by_eigen if is_wide else by_patches, x, kernel, strides[0]),
        functools.partial(lax.conv_general_dilated, x, kernel, strides, *args, **kwargs),
    )


def multiply(x: jax.Array, weights: jax.Array, *args: Any, **kwargs: Any) -> Any:
    """`lax.dot_general`, for the product of two matrices."""
    plainly = functools.partial(lax.dot_general, x, weights, *args, **kwargs)
    if not 1 < len(x) <= _FEW_ROWS or weights.size < _LARGE_WEIGHTS or x.dtype != jnp.float32:
        return plainly()
    return _on_cpu_or_plainly(functools.partial(without_repacking, x, weights), plainly)


def _on_cpu_or_plainly(on_cpu: Callable[[], Any], plainly: Callable[[], Any]) -> Any:
    return plainly() if _IS_PLAIN.get() else lax.platform_dependent(cpu=on_cpu, default=plainly)


def by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution as one product of the kernel with all of the image's patches."""
    height, width = _output_sides(x, kernel, stride)
    x, kernel = _with_stride_one(x, kernel, stride)
    x = jnp.concatenate([x[:, :, j : j + width] for j in range(len(kernel))], axis=3)
    x = jnp.concatenate([x[:, i : i + height] for i in range(len(kernel))], axis=3)
    products = lax.collapse(x, 0, 3) @ lax.collapse(kernel, 0, 3)
    return products.reshape(len(x), height, width, kernel.shape[-1])


def by_eigen(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution whose value and whose kernel's gradient are both Eigen's forward one."""
    if stride > 1 and (x.shape[3] % _PACKET or len(kernel) % stride):
        (x, kernel), stride = _with_stride_one(x, kernel, stride), 1
    height, width = ((side - 1) * stride + len(kernel) for side in _output_sides(x, kernel, stride))
    forms = _eigen, _gradient_of_images, _gradient_of_kernel
    product = _bilinear(*(functools.partial(form, stride=stride) for form in forms))
    return product(x[:, :height, :width], kernel)


def without_repacking(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights`, in products that YNNPACK declines. It would copy the weights at each call."""
    apart = lax.optimization_barrier
    product = _bilinear(
        lambda x, weights: lax.dot_general(apart(x.T), weights, (((0,), (0,)), ((), ()))),
        lambda slopes, weights: apart(weights @ apart(slopes.T)).T,
        lambda slopes, x: x.T @ slopes,
    )
    return product(x, weights)


def _bilinear(
    value: Callable[..., Any], of_left: Callable[..., Any], of_right: Callable[..., Any]
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`value(left, right)`, with the gradients `of_left(slopes, right)`, `of_right(slopes, left)`.

    A `custom_vjp` would have no forward mode. So the tangent is these two transposed, and reverse
    mode transposes them back.
    """
    product = jax.custom_jvp(lambda left, right: value(left, right))

    def tangent(gradient: Callable[..., Any], change: Any, result: Any, other: Any) -> Any:
        return jax.linear_transpose(lambda slopes: gradient(slopes, other), result)(change)[0]

    product.defjvps(
        lambda change, result, left, right: tangent(of_left, change, result, right),
        lambda change, result, left, right: tangent(of_right, change, result, left),
    )
    return product


def _eigen(x: jax.Array, kernel: jax.Array, stride: int, dilation: int = 1) -> jax.Array:
    """Doubling the rows' spacing, stride and dilation changes nothing, but YNNPACK declines it."""
    strides, dilations = (2 * stride, stride), (2 * dilation, dilation)
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, strides, [(0, 0)] * 2, (2, 1), dilations, axes)


def _gradient_of_kernel(slopes: jax.Array, x: jax.Array, stride: int) -> jax.Array:
    """It is a convolution too, in which the batch and the channels change places."""
    swapped = _eigen(x.transpose(3, 1, 2, 0), slopes.transpose(1, 2, 0, 3), 1, dilation=stride)
    return swapped.transpose(1, 2, 0, 3)


def _gradient_of_images(slopes: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A sum of products, one for each block of stride × stride in the kernel."""
    span, (rows, height, width, outputs) = len(kernel) // stride, slopes.shape
    blocks = kernel.reshape(span, stride, span, stride, -1, outputs)

    def from_block(i: int, j: int) -> jax.Array:
        part = slopes.reshape(-1, outputs) @ blocks[i, :, j].reshape(-1, outputs).T
        margins = (0, 0), (i, span - 1 - i), (j, span - 1 - j), (0, 0)
        return jnp.pad(part.reshape(rows, height, width, -1), margins)

    parts = itertools.starmap(from_block, itertools.product(range(span), repeat=2))
    # Fused with the transpose, the sum would not be vectorised.
    total = lax.optimization_barrier(functools.reduce(jnp.add, parts))
    _, height, width, _ = total.shape
    unfolded = total.reshape(rows, height, width, stride, -1).swapaxes(2, 3)
    return jnp.asarray(unfolded.reshape(rows, height * stride, width * stride, -1))


def _output_sides(x: jax.Array, kernel: jax.Array, stride: int) -> list[int]:
    return [(side - len(kernel)) // stride + 1 for side in x.shape[1:3]]


def _with_stride_one(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, jax.Array]:
    """The images and the kernel, with each block of stride × stride pixels as one pixel."""
    span = -(-len(kernel) // stride)
    x = _folded(x, [side + span - 1 for side in _output_sides(x, kernel, stride)], stride)
    return x, jnp.moveaxis(_folded(jnp.moveaxis(kernel, 3, 0), [span, span], stride), 0, 3)


def _folded(x: jax.Array, sides: list[int], block: int) -> jax.Array:
    """Cuts or pads images to so many blocks on each side, and folds each block into channels."""
    margins = [(0, side * block - had, 0) for side, had in zip(sides, x.shape[1:3], strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    x = x.reshape(len(x), sides[0], block, sides[1], block, x.shape[3])
    return lax.collapse(x.transpose(0, 1, 3, 5, 2, 4), 3)
