"""The CPU's forms of a convolution and of a wide product, against the plain ones."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

from jaxrl._helpers.programs import LoweredProgram
from jaxrl.networks import CNN, convolutions

# The images' height, width and channels; the kernel's size; and the stride.
SHAPES = [
    ((9, 12, 8), 4, 2),
    ((11, 13, 3), 5, 3),
    ((7, 6, 2), 3, 1),
    ((10, 9, 8), 2, 3),
    ((5, 5, 1), 5, 2),
    ((13, 10, 16), 3, 3),
]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def plain(x, kernel, stride):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", None, None, axes)


def assert_same_derivatives(function, reference, *arguments):
    """The value, both modes of the first derivative, and a second one under `vmap`."""
    changes = tuple(normal(i + 2, *x.shape) for i, x in enumerate(arguments))

    def everything(function):
        gradient = jax.grad(lambda *x: jax.numpy.sin(function(*x) / 10).sum(), (0, 1))
        several = jax.tree.map(lambda *x: jax.numpy.stack(x), arguments, changes)
        curvature = jax.grad(lambda *x: sum((g**2).sum() for g in gradient(*x)), (0, 1))
        return (
            jax.jvp(function, arguments, changes),
            gradient(*arguments),
            jax.vmap(curvature)(*several),
        )

    found, expected = (jax.jit(functools.partial(everything, f))() for f in (function, reference))
    for own, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5 * np.abs(other).max())


@pytest.mark.tiers(quick=2)
@pytest.mark.parametrize(
    ("form", "shape", "size", "stride"),
    [(convolutions.by_eigen, *x) for x in SHAPES] + [(convolutions.by_patches, *SHAPES[1])],
)
def test_a_convolution_is_the_plain_one(form, shape, size, stride):
    x, kernel = normal(0, 2, *shape), normal(1, size, size, shape[-1], 5)
    forms = (functools.partial(own, stride=stride) for own in (form, plain))
    assert_same_derivatives(*forms, x, kernel)


def test_a_wide_product_is_the_plain_one():
    arguments = normal(0, 3, 7), normal(1, 7, 5)
    assert_same_derivatives(convolutions.without_repacking, jax.numpy.matmul, *arguments)


@pytest.mark.parametrize(
    ("channels", "platform", "plain_ones", "dilated_ones"),
    [(32, "cpu", 0, 2), (8, "cpu", 0, 0), (32, "cuda", 2, 0)],
)
def test_which_form_a_layer_gets(channels, platform, plain_ones, dilated_ones):
    cnn, x = CNN([(channels, 3, 1)], 4), normal(0, 2, 6, 6, 3)
    params = jax.eval_shape(cnn.init, jax.random.key(0), x)
    gradient = jax.grad(lambda params: cnn.apply(params, x).sum())
    program = LoweredProgram(gradient, params, platform=platform)
    found = [str(op) for op in program.operations() if op.name == "stablehlo.convolution"]
    dilated = sum("lhs_dilate = [2, 1]" in text for text in found)
    assert (len(found) - dilated, dilated) == (plain_ones, dilated_ones)
