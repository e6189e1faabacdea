"""A 1x1 or patch convolution is a projection, and any other stays as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.errors import FallbackWarning
from te_plugin.runtime.probes import posing_as

from eight_devices import needs_eight
from helpers import (
    CURRENT,
    assert_close,
    assert_identical,
    cuda_calls,
    error,
    init,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100

IMAGES = "NHWC", "HWIO", "NHWC"


def conv(strides, padding="VALID", dims=IMAGES, **options):
    def model(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=dims, **options)

    return model


def signs(seed, *shape):
    """Every recipe casts these exactly, so that no rounding can hide a misplaced element."""
    return jnp.sign(normal(seed, *shape))


def exactly(fn, *args):
    def run(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(signs(9, *y.shape))

    return jax.jit(run)(*args)


def random_conv(seed):
    """Any rank and dimension numbers, with strides, crops and a rest that no window reads."""
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    sizes, numbers = rng.integers(1, 4, (2, rank))
    strides = np.where((sizes == 1) | (numbers == 1), rng.integers(1, 4, rank), sizes)
    crops, rests = rng.integers(0, 2, rank) * (seed % 2), rng.integers(0, strides) * (seed % 2)
    x = [2, 5, *(crops + (numbers - 1) * strides + sizes + rests)]
    dims = lax.ConvDimensionNumbers(*(tuple(rng.permutation(rank + 2).tolist()) for _ in "xwy"))
    model = conv(strides.tolist(), [(-crop, 0) for crop in crops.tolist()], dims)
    shapes = np.take([7, 5, *sizes], np.argsort(dims[1])), np.take(x, np.argsort(dims[0]))
    return model, signs(0, *shapes[0]), signs(1, *shapes[1])


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(20))
def test_random_ones_give_stock_values_and_gradients(backend, seed):
    model, *args = random_conv(seed)
    swapped = te.swap_function(model, {"recipe": CURRENT, "backend": backend})
    (layer,) = te.explain(swapped, *args).layers
    assert (layer.kind, layer.recipe, layer.backend) == ("dense", CURRENT, backend)
    assert_close(exactly(swapped, *args), exactly(model, *args), 1e-5)


class Stem(nn.Module):
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(32, (4, 4), 4, dtype=self.dtype, name="embedding")(x)
        h = nn.LayerNorm(dtype=self.dtype, name="norm")(x)
        h = nn.gelu(nn.Conv(64, (1, 1), dtype=self.dtype, name="up")(h))
        x += nn.Conv(32, (1, 1), dtype=self.dtype, name="down")(h)
        return nn.Conv(16, (1, 1), 2, dtype=self.dtype, name="shortcut")(x)


X = normal(0, 2, 16, 16, 3)


def test_a_flax_model_is_fused_as_its_matmuls_would_be(backend):
    params, swapped = init(Stem(), X), te.swap(Stem(), {"recipe": CURRENT, "backend": backend})
    layers = layers_of(swapped.apply, params, X)
    assert {(layer.recipe, layer.backend) for layer in layers.values()} == {(CURRENT, backend)}
    assert layers["down"].fused_with == ("norm", "up", "gelu")
    assert "bias and residual in the GEMM" in layers["down"].reason
    assert "bias in the GEMM" in layers["shortcut"].reason
    ours, stock = (with_gradients(model.apply, params, X) for model in (swapped, Stem()))
    assert_close(ours, stock, 0.2)
    assert error(ours[0], stock[0]) > 0.01


def test_no_convolution_is_left_on_a_gpu():
    params = jax.eval_shape(Stem().init, jax.random.key(0), X)
    with posing_as(H100):
        step = pulled_back(te.swap(Stem(jnp.bfloat16), CURRENT).apply)
        assert any("gemm" in name for name in cuda_calls(step, params, X))
        assert "conv_general" not in str(jax.make_jaxpr(step)(params, X))


def test_auto_takes_the_large_ones():
    def model(p, x):
        x = conv((16, 16))(p["patches"], x)
        return conv((1, 1))(p["head"], jnp.tanh(conv((2, 2))(p["narrow"], x)))

    shapes = {"patches": (16, 16, 8, 2048), "narrow": (1, 1, 2048, 64), "head": (1, 1, 64, 8)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((32, 256, 256, 8), jnp.bfloat16)
    with te.preview("h100"):
        layers = te.explain(te.swap_function(model, "auto"), params, x).layers
    assert [layer.backend for layer in layers] == ["cuda", "stock", "stock"]


@pytest.mark.parametrize(
    "config", ["none", "auto", {"recipe": "none", "rules": [{"match": "^up", "recipe": CURRENT}]}]
)
def test_one_that_is_left_alone_runs_its_own_convolution(config):
    params = jax.eval_shape(Stem().init, jax.random.key(0), X)
    with te.preview("h100"):
        ours = str(jax.make_jaxpr(te.swap(Stem(), config).apply)(params, X))
    assert ours.count("conv_general_dilated") == (4 if isinstance(config, str) else 3)
    assert "strides=(1, 2, 2, 1)" not in ours


LEFT = {
    "windows that overlap": (conv((1, 2)), (2, 2, 4, 6)),
    "gaps between": (conv((3, 3)), (2, 2, 4, 6)),
    "is padded": (conv((3, 3), "SAME"), (3, 3, 4, 6)),
    "it is padded": (conv((1, 1), ((1, 0), (0, 0))), (1, 1, 4, 6)),
    "is dilated": (conv((2, 2), rhs_dilation=(2, 1)), (2, 2, 4, 6)),
    "has groups": (conv((1, 1), feature_group_count=2), (1, 1, 2, 6)),
    "it has groups": (conv((1, 1), batch_group_count=2), (1, 1, 4, 6)),
    "is transposed": (lambda w, x: lax.conv_transpose(x, w, (2, 2), "VALID"), (2, 2, 4, 6)),
    "precision=HIGHEST": (conv((2, 2), precision="highest"), (1, 1, 4, 6)),
    "depends on data": (lambda w, x: conv((1, 1))(w * x.mean(), x), (1, 1, 4, 6)),
    "its kernel is no parameter": (lambda w, x: conv((1, 1))(x[:1, :1], w), (1, 3, 3, 8)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_others_stay_as_they_are(reason):
    model, shape = LEFT[reason]
    swapped, args = te.swap_function(model, CURRENT), (normal(0, *shape), normal(1, 2, 8, 8, 4))
    (layer,) = te.explain(swapped, *args).layers
    assert layer.backend == "stock" and reason in layer.reason
    assert_identical(*(with_gradients(fn, *args) for fn in (swapped, model)))


def test_a_nan_reaches_only_its_own_window(backend):
    model, w = conv((2, 2)), signs(0, 1, 1, 16, 16)
    swapped = te.swap_function(model, {"recipe": CURRENT, "backend": backend})
    skipped = signs(1, 2, 4, 4, 16).at[0, 1, 0, 0].set(jnp.nan)
    assert_close(exactly(swapped, w, skipped)[0], model(w, skipped), 1e-5)
    assert jnp.isnan(jax.jit(swapped)(w, skipped.at[0, 2, 0, 0].set(jnp.nan))[0, 1, 0]).all()


def test_a_state_that_lacks_a_convolution_still_serves(registries):
    def model(p, x):
        return jnp.sin(conv((2, 2))(p["patches"], x) @ p["dense"]).sum()

    params = {"patches": normal(0, 2, 2, 3, 16), "dense": normal(1, 16, 16)}
    step = jax.grad(te.swap_function(model, "DelayedScaling"))
    whole = te.init_scales(step, params, X)
    assert whole["default"].keys() == params.keys()
    older = {"default": {"dense": whole["default"]["dense"]}}
    with pytest.warns(FallbackWarning, match="no entry for the layer 'patches'"):
        _, after = jax.eval_shape(te.with_scales(step), older, params, X)
    assert jax.tree.structure(after) == jax.tree.structure(older)


def test_in_a_scan_under_remat_and_vmap():
    def model(w, x):
        def layer(x, w):
            y = jax.vmap(lambda x: conv((2, 2))(w, x[None])[0])(x)
            return x, y

        return lax.scan(jax.checkpoint(layer), x, w)[1]

    args = signs(0, 3, 1, 1, 4, 6), signs(1, 2, 5, 4, 4)
    swapped = te.swap_function(model, CURRENT)
    assert te.explain(swapped, *args).quantized_flops_share == 1
    assert_close(exactly(swapped, *args), exactly(model, *args), 1e-5)


@needs_eight
@pytest.mark.sampled
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("kind", ["shard_map", "Auto", "Explicit"])
def test_on_a_mesh(kind, window):
    mesh = jax.make_mesh((2,), ("data",), (getattr(AxisType, kind, AxisType.Auto),))
    model, specs = conv((2, 2)), (jax.P(), jax.P("data"))
    if kind == "shard_map":
        model = jax.shard_map(model, mesh=mesh, in_specs=specs, out_specs=specs[1])
    swapped = te.swap_function(model, CURRENT)
    with jax.set_mesh(mesh):
        args = jax.device_put((signs(0, window, window, 4, 6), signs(1, 4, 5, 4, 4)), specs)
        assert te.explain(swapped, *args).quantized_flops_share == 1
        ours, stock = (
            jax.jit(jax.value_and_grad(lambda *a, f=f: (f(*a) * signs(2, 2, 6)).sum(), (0, 1)))(
                *args
            )
            for f in (swapped, model)
        )
    assert_close(ours, stock, 1e-5)
