import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.errors import FallbackWarning, UsageError

from helpers import assert_close, normal, random_like

X, KEY = normal(0, 4, 8, 16), jax.random.key(0)


def mesh_of(kind):
    if jax.device_count() < 4:
        pytest.skip("it needs four devices")
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)


@pytest.mark.parametrize(
    ("kind", "resource", "stream"),
    [
        (AxisType.Auto, te.MeshResource(fsdp_resource="data", tpsp_resource="model"), "model"),
        (AxisType.Explicit, te.MeshResource("data", "model"), None),
    ],
)
def test_a_sharded_layer_gives_what_one_device_does(kind, resource, stream):
    mesh, options = mesh_of(kind), {"hidden_dropout": 0, "attention_dropout": 0}
    layer = te.flax.TransformerLayer(16, 32, 4, enable_sequence_parallel=True, **options)
    variables = random_like(1, jax.eval_shape(layer.init, KEY, X), 0.3)
    dy = np.asarray(normal(2, *X.shape))

    def step(variables, x):
        y, pull_back = jax.vjp(layer.apply, variables, x)
        return y, pull_back(y * dy)

    expected = jax.jit(step)(variables, X)
    with jax.set_mesh(mesh), te.autocast(mesh_resource=resource):
        rules = te.flax.extend_logical_axis_rules([("heads", None)])
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(variables), mesh, rules)
        with pytest.raises(AssertionError, match="attention/qkv/kernel"):
            te.testing.assert_params_sufficiently_sharded(variables, mesh)
        variables = jax.device_put(variables, shardings)
        te.testing.assert_params_sufficiently_sharded(variables, mesh)
        actual = jax.jit(step)(variables, np.asarray(X))
    assert_close(actual, expected, 1e-5)
    assert actual[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("data", stream)), 3)
    kernel = actual[1][0]["params"]["mlp"]["wi_kernel"].value
    assert kernel.sharding.shard_shape(kernel.shape) == (8 if stream else 16, 1, 16)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_scale_state_is_of_the_whole_tensor(kind):
    mesh, x = mesh_of(kind), np.array(X)
    x[3, 7, 15] = 448
    layer = te.flax.DenseGeneral(16, use_bias=False, input_axes=("nvte_batch", None, "nvte_head"))
    with jax.set_mesh(mesh), te.autocast(True, None, te.MeshResource("data", "model")):
        shapes = jax.eval_shape(layer.init, KEY, x)
        variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        grads = jax.jit(jax.grad(lambda v: layer.apply(v, x).sum()))(variables)
    history = grads["fp8_metas"]["x_amax_history"]
    assert history.is_fully_replicated and np.asarray(history)[-1] == 448


def test_the_rules():
    def extended(rules=(), **axes):
        with te.autocast(mesh_resource=te.MeshResource(**axes)):
            return te.flax.extend_logical_axis_rules(rules)

    rules = extended([("embed", "model")], dp_resource="data", fsdp_resource="model")
    assert rules[0] == ("embed", "model") and dict(rules)["nvte_batch"] == ("data", "model")
    with pytest.raises(UsageError, match="disagrees"):
        extended([("nvte_w_tp", "data")], tp_resource="model")
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        with pytest.raises(UsageError, match="Did you mean 'model'"):
            extended(tp_resource="modle")
        with pytest.raises(UsageError, match="Keep one"):
            extended(tp_resource="data", tpsp_resource="model")
        with pytest.raises(UsageError, match="te.MeshResource"):
            te.flax.extend_logical_axis_rules(())


def test_a_resource_without_a_mesh_is_not_passed_over(registries):
    layer = te.flax.DenseGeneral(4, input_axes=("nvte_batch", None, None))
    resource = te.MeshResource("data")
    with te.autocast(mesh_resource=resource), pytest.warns(FallbackWarning, match="jax.set_mesh"):
        jax.eval_shape(layer.init, KEY, X)
