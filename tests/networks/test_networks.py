import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from jaxrl.networks import MLP, Categorical, from_state_dict, to_state_dict
from tests.helpers import assert_identical

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)


@pytest.fixture
def params():
    return MLP([4, 5], 3).init(KEY, INPUTS)["params"]


def test_layers_start_uniform_within_one_over_root_fan_in():
    params = MLP((400,), 900).init(KEY, jnp.zeros((1, 25)))["params"]
    for layer, bound in [("0", 1 / 5), ("2", 1 / 20)]:
        for values in params[layer].values():
            assert 0.97 * bound < np.abs(values).max() <= bound
            np.testing.assert_allclose(values.std(), bound / np.sqrt(3), rtol=0.08)


def test_categorical_draws_follow_the_probabilities():
    distribution = Categorical(jnp.array([0, 0.1, 0, 0.6, 0.3, 0]), start=-2)
    actions = jax.vmap(distribution.sample)(jax.random.split(KEY, 40_000))
    values, counts = np.unique(actions, return_counts=True)
    assert values.tolist() == [-1, 1, 2]
    np.testing.assert_allclose(counts / 40_000, [0.1, 0.6, 0.3], atol=0.008)
    np.testing.assert_allclose(distribution.log_prob(jnp.int32(1)), np.log(0.6), rtol=1e-6)


@pytest.mark.parametrize(("uniform", "action"), [(0.0, 1), (1 - 2**-24, 2)])
def test_categorical_never_draws_an_impossible_action_at_the_extremes(monkeypatch, uniform, action):
    monkeypatch.setattr("jaxrl._helpers.draws.uniform", lambda key, shape: jnp.full(shape, uniform))
    assert Categorical(jnp.array([0, 0.3, 0.6999, 0])).sample(KEY) == action


class TestWeightExchange:
    def test_a_round_trip_is_exact_and_gives_contiguous_copies(self, params):
        state_dict = to_state_dict(params)
        assert state_dict["2.weight"].shape == (5, 4)
        assert all(v.flags.c_contiguous and v.flags.writeable for v in state_dict.values())
        assert_identical(from_state_dict(state_dict, params), params)

    def test_an_mlp_gives_pytorchs_outputs_in_both_directions(self, params):
        torch = pytest.importorskip("torch")
        from tests.reference.dqn import mlp

        def check(params, model):
            ours = MLP((4, 5), 3).apply({"params": params}, INPUTS)
            np.testing.assert_allclose(ours, model(torch.tensor(INPUTS)).detach(), atol=1e-6)

        model = mlp(4, 4, 5, 3)
        check(from_state_dict(dict(model.named_parameters()), params), model)
        model.load_state_dict({k: torch.from_numpy(v) for k, v in to_state_dict(params).items()})
        check(params, model)
        halved = from_state_dict(model.bfloat16().state_dict(), params)
        check(halved, model.float())

    def test_convolutions_norms_and_embeddings_under_other_names(self):
        torch = pytest.importorskip("torch")

        class Ours(nn.Module):
            @nn.compact
            def __call__(self, cells):
                x = nn.Conv(5, (2, 3), padding="VALID")(nn.Embed(6, 4, name="embed")(cells))
                return nn.LayerNorm(epsilon=1e-5)(x)

        layers = {
            "embed": torch.nn.Embedding(6, 4),
            "conv": torch.nn.Conv2d(4, 5, (2, 3)),
            "norm": torch.nn.LayerNorm(5),
        }
        torch.nn.init.normal_(layers["norm"].weight)
        cells = np.random.default_rng(0).integers(0, 6, (2, 4, 4))
        x = layers["conv"](layers["embed"](torch.tensor(cells)).permute(0, 3, 1, 2))
        expected = layers["norm"](x.permute(0, 2, 3, 1)).detach()

        state_dict = torch.nn.ModuleDict(layers).state_dict()
        names = {"Conv_0": "conv", "LayerNorm_0": "norm"}
        params = from_state_dict(state_dict, Ours().init(KEY, cells)["params"], names=names)
        np.testing.assert_allclose(Ours().apply({"params": params}, cells), expected, atol=1e-4)
        assert_identical(
            to_state_dict(params, names=names), {k: v.numpy() for k, v in state_dict.items()}
        )

    def test_a_mismatch_names_the_entry(self, params):
        state_dict = to_state_dict(params)
        with pytest.raises(ValueError, match=r"'2.weight'\] has shape \(4, 5\), expected \(5, 4\)"):
            from_state_dict(state_dict | {"2.weight": state_dict["2.weight"].T}, params)
        with pytest.raises(ValueError, match=r"lacks \['fc.bias', 'fc.weight'\].*'4.bias'"):
            from_state_dict(state_dict, params, names={"4": "fc"})
        with pytest.raises(ValueError, match=r"names has \['1'\], but the layers are"):
            to_state_dict(params, names={"1": "fc"})
        with pytest.raises(ValueError, match="two parameters the name '2"):
            to_state_dict(params, names={"0": "2"})
