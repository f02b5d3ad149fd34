import jax
import numpy as np
import pytest

from jaxrl import Box, Discrete, Spec
from jaxrl.algorithms import dqn
from jaxrl.networks import CNN, Encoder, from_state_dict, to_state_dict
from tests.helpers import TINY, assert_close

KEY = jax.random.key(0)
SMALL = CNN([(4, 3, 2), (5, 2, 1)], 6)


def images(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("cnn", "shape"), [(CNN(), (2, 4, 84, 84)), (CNN([(4, 3, 2), (5, 2, 3)], 6), (3, 2, 14, 19))]
)
def test_outputs_and_gradients_are_pytorchs(cnn, shape):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers, x = [], images(*shape)
    for channels, kernel, stride in cnn.layers:
        layers += [torch.nn.LazyConv2d(channels, kernel, stride), torch.nn.ReLU()]
    model = torch.nn.Sequential(
        *layers, torch.nn.Flatten(), torch.nn.LazyLinear(cnn.outputs), torch.nn.ReLU()
    )
    expected = model(torch.tensor(x) / 255)
    expected.square().sum().backward()

    params = from_state_dict(model.state_dict(), jax.eval_shape(cnn.init, KEY, x)["params"])

    def loss(params):
        outputs = cnn.apply({"params": params}, x)
        return (outputs**2).sum(), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(outputs, expected.detach().numpy())
    for name, gradient in to_state_dict(gradients).items():
        np.testing.assert_allclose(gradient, model.get_parameter(name).grad, rtol=1e-4, atol=1e-6)


def test_the_accelerators_form_equals_the_cpus(monkeypatch):
    x = images(3, 9, 12, 2)
    on_cpu, variables = jax.jit(SMALL.init_with_output)(KEY, x)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    assert_close(jax.jit(lambda: SMALL.apply(variables, x))(), on_cpu)
    assert on_cpu.any()


def test_channels_may_come_first_or_last_and_frames_may_be_stacked():
    x = images(2, 9, 12, 2, 3)
    expected, variables = jax.jit(SMALL.init_with_output)(KEY, x.reshape(2, 9, 12, 6))
    for form in (x.transpose(0, 3, 4, 1, 2).reshape(2, 6, 9, 12), x.transpose(0, 3, 1, 2, 4)):
        assert_close(jax.jit(SMALL.apply)(variables, form), expected)


def test_the_encoder_sends_images_through_a_cnn_and_flattens_the_rest():
    inputs = {"speed": np.float32([[1, 2]]), "camera": images(1, 9, 9), "dots": images(1, 2, 2)}
    features, variables = jax.jit(Encoder(SMALL).init_with_output)(KEY, inputs)
    seen = jax.jit(SMALL.apply)({"params": variables["params"]["image_0"]}, inputs["camera"] / 255)
    assert_close(features, np.concatenate([seen, inputs["dots"].reshape(1, 4) / 255, [[1, 2]]], 1))


@pytest.mark.parametrize(("side", "has_cnn"), [(35, False), (36, True)])
def test_dqn_uses_the_nature_cnn_for_images_that_are_large_enough(side, has_cnn):
    spec = Spec(Box(0, 255, (4, side, side), np.uint8), Discrete(3))
    params = jax.eval_shape(dqn.init, KEY, spec, TINY).params
    assert ((8, 8, 4, 32) in [leaf.shape for leaf in jax.tree.leaves(params)]) == has_cnn


def test_an_image_that_is_too_small_is_refused():
    with pytest.raises(
        ValueError, match=r"at least 36 × 36, but each input has shape \(10, 10, 4\)"
    ):
        CNN().init(KEY, images(1, 10, 10, 4))
