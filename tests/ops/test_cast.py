import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_plugin as te
from te_plugin.ops.cast.op import cast
from te_plugin.ops.cast.types import CastRequest, ScaleInputs
from te_plugin.ops.norm.op import NORM_FORWARD
from te_plugin.quant.formats import Cast
from te_plugin.quant.sources import ACTIVATIONS, Activated, Plain

import oracle
from helpers import DTYPES, assert_close, assert_identical, normal, on

EVERYTHING = CastRequest(True, True, True)
E4M3 = Cast("float8_e4m3fn")


def check_against_oracle(x, backend, operand="input", power_of_two=False):
    dtype = oracle.E5M2 if operand == "grad" else oracle.E4M3
    recipe = te.recipe.Float8CurrentScaling(use_power_2_scales=power_of_two)
    rows, columns = jax.jit(
        lambda x: te.ops.quantize(x, recipe, operand=operand, layout="both", backend=backend)
    )(x)
    scale = oracle.scale_of(x, dtype, power_of_two)
    assert_identical(rows.data, oracle.cast(x, scale, dtype))
    assert_identical(columns.data, oracle.cast(x, scale, dtype).T)
    assert_identical((rows.scale_inv, columns.scale_inv), (np.float32(1) / scale,) * 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (50, 712), (256, 128), (131, 1001), (0, 16)])
def test_bytes_and_scales_match_the_oracle(backend, shape, dtype):
    check_against_oracle(normal(0, *shape, dtype=dtype, scale=3), backend)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("operand", ["kernel", "grad"])
def test_each_operand_gets_its_format(backend, operand, power_of_two):
    spread = normal(0, 300, 264) * np.exp(3 * np.asarray(normal(1, 300, 264)))
    check_against_oracle(spread, backend, operand, power_of_two)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("operand", ["input", "grad"])
def test_a_non_finite_element_becomes_nan(backend, operand, bad):
    x = normal(0, 20, 24, dtype=jnp.bfloat16).at[3, 5].set(bad)
    check_against_oracle(x, backend, operand)


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-30, 1e38])
def test_extreme_tensors_give_no_nan(backend, size):
    x = jnp.asarray(np.float32(size) * np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8))
    tensor = te.ops.quantize(x, backend=backend)
    assert np.isfinite(tensor.dequantize()).all()
    assert_identical(tensor, te.ops.quantize(x, backend="reference"))
    if size > 1e-35:
        assert_close(tensor.dequantize(), x, 0.04)


@pytest.mark.parametrize("flatten_axis", [0, 1, 2, -1, 4])
def test_any_split_of_axes(backend, flatten_axis):
    x = normal(0, 2, 3, 5, 8)
    rows, columns = te.ops.quantize(x, flatten_axis=flatten_axis, layout="both", backend=backend)
    assert rows.shape == columns.shape == x.shape
    assert columns.data.shape == x.shape[flatten_axis:] + x.shape[:flatten_axis]
    assert_identical(columns.dequantize(), rows.dequantize())
    assert_close(rows.dequantize(), oracle.fake_quantized(x, oracle.E4M3), 1e-6)
    alone = te.ops.quantize(x, flatten_axis=flatten_axis, layout="columnwise", backend=backend)
    assert_identical(alone, columns)


@pytest.mark.parametrize(("stored", "used"), [(0.0, None), (1000.0, 1000.0)])
def test_a_stored_scale_is_used_unless_it_is_zero(backend, stored, used):
    x = normal(0, 700, 520, dtype=jnp.bfloat16)
    (done,) = cast(
        on(backend), Plain(x), (ScaleInputs(jnp.float32(stored)),), rule=E4M3, wanted=(EVERYTHING,)
    )
    expected = oracle.cast(x, used or oracle.scale_of(x, oracle.E4M3), oracle.E4M3)
    assert_identical(done.rowwise.data, expected)
    assert np.isfinite(expected.astype(np.float32)).all()
    assert done.amax == np.abs(np.float32(x)).max()
    assert_close(done.column_sum, np.float64(x).sum(0), 1e-5)


def check_fused(backend, source, count=1):
    """Against the plain definition: a last-place difference may flip a few roundings."""
    scales = (ScaleInputs(jnp.float32(0)),) * count
    results = cast(on(backend), source, scales, rule=E4M3, wanted=(EVERYTHING,) * count)
    for done, values in zip(results, jax.jit(type(source).values)(source), strict=True):
        values = np.asarray(values).astype(np.float32)
        assert_close(done.amax, np.abs(values).max(), 2**-7)
        expected = oracle.cast(values, oracle.scale_of(done.amax, oracle.E4M3), oracle.E4M3)
        assert_close(done.rowwise.data, expected, 3e-3)
        assert np.abs(np.float32(done.rowwise.data)).max() == 448
        assert_identical(done.columnwise.data, np.moveaxis(np.asarray(done.rowwise.data), -1, 0))
        assert_close(done.column_sum, values.sum((0, 1)), 1e-3)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "rounded_to"),
    [
        *((name, jnp.bfloat16, jnp.bfloat16) for name in ACTIVATIONS),
        ("gelu", jnp.float16, jnp.float16),
        ("silu", jnp.float32, jnp.bfloat16),
    ],
)
def test_activation_prologues(backend, name, dtype, rounded_to, gated, gradient):
    x, linear, dy = (normal(seed, 3, 50, 204, dtype=dtype, scale=2) for seed in range(3))
    source = Activated(x.at[0].set(0), linear if gated else None, None, name, rounded_to)
    check_fused(backend, source.backward(dy) if gradient else source, 1 + (gated and gradient))


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rounded_to"),
    [(jnp.bfloat16, jnp.bfloat16), (jnp.float32, jnp.float16), (jnp.float32, jnp.float32)],
)
def test_norm_prologue(backend, dtype, rounded_to, centered, measure):
    arrays = normal(0, 3, 50, 1096, dtype=dtype) + 1, normal(1, 1096), normal(2, 1096)
    options = {"centered": centered, "epsilon": 1e-5, "write": False, "measure": measure}
    check_fused(backend, NORM_FORWARD.on(on(backend))(*arrays, dtype=rounded_to, **options)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["Float8CurrentScaling", "Float8BlockScaling"])
def test_more_than_two_billion_elements(recipe):
    rows, cols = 2**17 + 16, 2**14

    @jax.jit
    def corners(block):
        x = jnp.zeros((rows, cols), jnp.bfloat16).at[-16:, -16:].set(block)
        by_row, by_column = te.ops.quantize(x, recipe, layout="both", backend="cuda")
        return by_row.data[-16:, -16:], by_column.data[-16:, -16:].T

    block = normal(0, 16, 16, dtype=jnp.bfloat16)
    small = te.ops.quantize(block, recipe, layout="both", backend="reference")
    assert_identical(corners(block), (small[0].data, small[1].data.T))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "colwise"}, "Did you mean 'columnwise'"),
        ({"operand": "gradient"}, "Did you mean 'grad'"),
        ({"flatten_axis": 3}, "from -2 to 2"),
        ({"recipe": "BF16"}, "names no format"),
        ({"recipe": "DelayedScaling"}, "keeps its scales by layer"),
        ({"x": np.ones((2, 2), np.int32)}, "dtype int32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        te.ops.quantize(**{"x": jnp.ones((2, 2)), **arguments})


def test_differentiating_a_cast_raises_instead_of_giving_zero():
    with pytest.raises(TypeError, match="te.ops.dense"):
        jax.grad(lambda x: te.ops.quantize(x).dequantize().sum())(jnp.ones((2, 2)))
