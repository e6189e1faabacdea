"""An activation with a JVP rule of its own is proved inside the model's shard_map too."""

import jax
import pytest
from jax import P
from jax.sharding import AxisType

import te_plugin as te

from differential.comparison import TOLERANCE, Identity, exact_h100
from eight_devices import needs_eight
from helpers import assert_close, layers_of, normal, with_gradients

straight_through = jax.custom_jvp(jax.nn.relu)
straight_through.defjvp(lambda primals, tangents: (jax.nn.relu(*primals), *tangents))


@needs_eight
@pytest.mark.parametrize(
    ("activation", "fused_with"),
    [(jax.nn.relu, ("relu", "down")), (straight_through, ())],
    ids=["relu", "another rule"],
)
def test_an_activation_in_a_shard_map_is_fused_if_its_rule_is_the_derivative(
    activation, fused_with
):
    @jax.shard_map(in_specs=(P(), P("d")), out_specs=P("d"))
    def model(params, x):
        return activation(x @ params["up"]) @ params["down"]

    args = {"up": normal(0, 32, 32), "down": normal(1, 32, 32)}, normal(2, 16, 32)
    swapped = te.swap_function(model, Identity())
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Auto,))), exact_h100():
        assert layers_of(swapped, *args)["up"].fused_with == fused_with
        assert_close(with_gradients(swapped, *args), with_gradients(model, *args), TOLERANCE)
