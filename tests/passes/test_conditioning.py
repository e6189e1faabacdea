"""Modulated norms, gated residuals, and norms between a projection and its residual sum."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.runtime.probes import posing_as

from differential.comparison import TOLERANCE, Identity, exact_h100
from eight_devices import collectives, needs_eight, partitioned
from helpers import (
    BLOCKED,
    CURRENT,
    assert_close,
    cuda_equations,
    layers_of,
    normal,
    pulled_back,
    with_gradients,
)
from machines import H100

WIDTH = 32


def arguments(batch=2, tokens=16, width=WIDTH, dtype=jnp.float32):
    """The parameters, the stream, and six vectors for each example."""
    names = "a", "b", "up", "down"
    params = {name: normal(i, width, width, scale=width**-0.5) for i, name in enumerate(names)}
    params |= {name: normal(len(name), width, scale=0.3) + 1 for name in ("bias", "gain", "gain2")}
    x = normal(9, batch, tokens, width, dtype=dtype)
    return params, x, normal(10, batch, 6, width, dtype=dtype, scale=0.5)


def layernorm(x):
    wide = jnp.float32(x)
    wide -= wide.mean(-1, keepdims=True)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-3)).astype(x.dtype)


def rms(x, gain):
    wide = jnp.float32(x)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-3) * gain).astype(x.dtype)


def dense(p, name, x):
    return x @ p[name].astype(x.dtype) + p["bias"].astype(x.dtype)


def dit(p, x, c):
    m = jnp.split(c, 6, -2)
    x = x + m[2] * dense(p, "b", jnp.sin(dense(p, "a", layernorm(x) * (1 + m[1]) + m[0])))
    h = jax.nn.gelu(dense(p, "up", layernorm(x) * (1 + m[4]) + m[3]))
    return x + m[5] * dense(p, "down", h)


def sandwich(p, x, c):
    x = x + rms(dense(p, "b", jnp.sin(dense(p, "a", x))), p["gain"])
    h = jax.nn.gelu(dense(p, "up", layernorm(x)))
    return x + jnp.tanh(c[..., :1, :]) * rms(dense(p, "down", h), p["gain2"])


def used(tree):
    """The leaves of stock's results that are not zero, as a function of any such results."""
    wanted = [bool(leaf.any()) for leaf in jax.tree.leaves(tree)]

    def pick(other):
        pairs = list(zip(jax.tree.leaves(other), wanted, strict=True))
        assert not any(leaf.any() for leaf, is_used in pairs if not is_used)
        return [leaf for leaf, is_used in pairs if is_used]

    return pick


def check_exactly(model, args=None, around=lambda fn: fn, config=None):
    """With casts that round nothing, any mistake of the pass shows. It returns the report."""
    args = args or arguments()
    expected = with_gradients(around(model), *args)
    with exact_h100():
        swapped = around(te.swap_function(model, {"recipe": Identity(), **(config or {})}))
        pick = used(expected)
        assert_close(pick(with_gradients(swapped, *args)), pick(expected), TOLERANCE)
        return layers_of(swapped, *args)


def test_a_diffusion_block_is_fused():
    layers = check_exactly(dit)
    assert layers["a"].fused_with == ("layernorm", "modulation")
    assert layers["b"].fused_with == ("gate",)
    assert layers["up"].fused_with == ("layernorm", "modulation", "gelu", "down", "gate")
    assert "its norm adds up the gated residual" in layers["up"].reason


def test_norms_after_projections_are_fused():
    layers = check_exactly(sandwich)
    assert layers["b"].fused_with == ("gain",)
    assert layers["gain"].reason == "computed with the residual sum"
    assert layers["down"].fused_with == ("layernorm", "up", "gelu", "gain2", "modulation")


def flat(x):
    return x.reshape(-1, x.shape[-1])


def by_frame(x):
    return x.reshape(len(x), 2, -1, x.shape[-1])


MODULATIONS = {
    "only a scale": lambda p, x, c: rms(x, 1.0) * c[:, :1],
    "only a shift": lambda p, x, c: rms(x, p["gain"]) + c[:, :1],
    "after a gain and a bias": lambda p, x, c: (layernorm(x) * p["gain"] + p["gain2"]) * c[:, :1],
    "distributed": lambda p, x, c: (h := layernorm(x)) + h * c[:, :1] + c[:, 1:2],
    "einsum": lambda p, x, c: jnp.einsum("btk,bk->btk", layernorm(x), c[:, 0]),
    "one number each": lambda p, x, c: layernorm(x) * c[:, :1, :1],
    "flattened after": lambda p, x, c: flat(layernorm(x) * c[:, :1]),
    "repeated": lambda p, x, c: layernorm(flat(x)) * jnp.repeat(c[:, 0], x.shape[1], 0),
    "by frame": lambda p, x, c: layernorm(by_frame(x)) * c[:, :2, None],
    "by frame, merged": lambda p, x, c: (layernorm(by_frame(x)) * c[:, :2, None]).reshape(x.shape),
    "by frame alone": lambda p, x, c: layernorm(by_frame(x)) * c[0, :2, None],
    "from x itself": lambda p, x, c: layernorm(x) * jnp.tanh(x.mean(1, keepdims=True)),
}


@pytest.mark.parametrize("name", MODULATIONS)
def test_spellings_of_modulation(name):
    layers = check_exactly(lambda p, x, c: dense(p, "a", MODULATIONS[name](p, x, c)))
    assert layers["a"].fused_with[1:] == ("modulation",)


def test_a_modulated_norm_serves_its_other_readers():
    def model(p, x, c):
        h = layernorm(x) * c[:, :1] + c[:, 1:2]
        return dense(p, "a", h), jnp.sin(h)

    assert "modulation" in check_exactly(model)["a"].fused_with


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x, c: dense(p, "a", layernorm(x) + x[0]),
        lambda p, x, c: dense(p, "a", (layernorm(x) * c[:, :1]).swapaxes(0, 1)),
    ],
    ids=["by position", "examples innermost"],
)
def test_a_scale_that_changes_with_each_token_is_refused(model):
    layer = check_exactly(model)["a"]
    assert layer.fused_with == ()
    assert "scale or shift is not the same for 8 tokens in a row" in layer.reason


GATES = {
    "gate last": lambda p, x, y, g: y * g + x,
    "layer scale": lambda p, x, y, g: x + p["gain"] * y,
    "one learned number": lambda p, x, y, g: x + p["gain"][0] * y,
    "dropped path": lambda p, x, y, g: x + y / 0.8 * jnp.float32([1, 0])[:, None, None],
    "halved": lambda p, x, y, g: x + 0.5 * (g * y),
    "einsum": lambda p, x, y, g: x + jnp.einsum("btk,bk->btk", y, g[:, 0]),
    "transposed": lambda p, x, y, g: x + (y.swapaxes(1, 2) * g.swapaxes(1, 2)).swapaxes(1, 2),
    "flat": lambda p, x, y, g: (flat(x) + flat(g * checkpoint_name(y, "y"))).reshape(x.shape),
    "frozen": lambda p, x, y, g: x + lax.stop_gradient(g) * y,
}


def around_a_gate(join):
    def model(p, x, c):
        x = join(p, x, dense(p, "a", x), c[:, :1])
        return x + dense(p, "b", layernorm(x))

    return model


@pytest.mark.parametrize("name", GATES)
def test_spellings_of_a_gate(name):
    assert check_exactly(around_a_gate(GATES[name]))["a"].fused_with == ("gate",)


NOT_GATES = {
    "for each token": (lambda p, x, y, g: x + x[..., :1] * y, "not the same for 8 tokens"),
    "for each element": (lambda p, x, y, g: x + jnp.tanh(x) * y, ""),
    "from the branch": (lambda p, x, y, g: x + y.mean(1, keepdims=True) * y, ""),
    "product read twice": (lambda p, x, y, g: x + (h := g * y) + jnp.sin(h), ""),
    "from a sibling": (
        lambda p, x, y, g: x + dense(p, "up", x).mean(1, keepdims=True) * y,
        "another fused layer computes or needs a part of its sum",
    ),
    "no residual": (lambda p, x, y, g: g + g * y, ""),
    "norm's input read twice": (
        lambda p, x, y, g: x + layernorm(y) + jnp.sin(y),
        "another consumer",
    ),
    "norm along the tokens": (
        lambda p, x, y, g: x + y * lax.rsqrt((y * y).mean(1, keepdims=True) + 1),
        "its rows are not those",
    ),
}


@pytest.mark.parametrize("name", NOT_GATES)
def test_look_alike_ends_are_left_alone(name):
    join, reason = NOT_GATES[name]
    layer = check_exactly(around_a_gate(join))["a"]
    assert not {"gate", "layernorm", "rmsnorm"} & {*layer.fused_with}
    assert reason in layer.reason


def test_a_gated_term_of_attentions_bias_keeps_its_gradient():
    """Attention reads the product, and so the projection must not give only a detached branch."""

    def model(p, x, c):
        scores = jnp.einsum("btk,bsk->bts", x, jnp.sin(x)) / 8 + c[:, :1] * dense(p, "a", x)
        return jax.nn.softmax(scores) @ jnp.cos(x)

    check_exactly(model, arguments(tokens=WIDTH))


def test_a_norm_adds_up_the_gate_of_a_projection_that_is_left_alone():
    layers = check_exactly(dit, config={"rules": [{"match": "^b$", "recipe": "none"}]})
    assert layers["b"].backend == "stock"
    assert "its norm adds up the gated residual" in layers["up"].reason


def test_a_rule_exempts_a_norm_after_a_projection():
    layers = check_exactly(sandwich, config={"rules": [{"match": "^gain$", "recipe": "none"}]})
    assert layers["gain"].backend == "stock"
    assert "the rmsnorm after it is not fused, as the rule" in layers["b"].reason


def scanned(block):
    def model(p, x, c):
        return lax.scan(lambda x, c: (block(p, x, c), None), x, jnp.stack([c, -c]))[0]

    return model


def mapped(argument):
    """Over one argument alone, so that some of a chain's operands are not mapped."""

    def around(fn):
        def run(*args):
            def one(own):
                return fn(*args[:argument], own, *args[argument + 1 :])

            return jax.vmap(one)(jax.tree.map(lambda x: jnp.stack([x, x / 2]), args[argument]))

        return run

    return around


def only_by(name):
    def around(fn):
        def run(p, x, c):
            frozen = lax.stop_gradient((p, x, c))
            return (
                fn(*frozen[:2], c) if name == "c" else fn(frozen[0] | {name: p[name]}, *frozen[1:])
            )

        return run

    return around


def last_kernel_mapped(fn):
    def run(p, x, c):
        return jax.vmap(lambda w: fn(p | {"up": w}, x, c))(jnp.stack([p["up"], -p["up"]]))

    return run


TRANSFORMS = {
    "remat": jax.checkpoint,
    "saved dots": lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable),
    "scan": scanned,
    "vmap of x": mapped(1),
    "vmap of the vectors": mapped(2),
    "only the vectors learn": only_by("c"),
    "only one kernel learns": only_by("b"),
}


@pytest.mark.parametrize("model", [dit, sandwich])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transformations(name, model):
    check_exactly(model, around=TRANSFORMS[name])


def test_a_gate_learns_where_nothing_else_does():
    def model(p, x, c):
        return x + c[:, :1] * dense(p, "a", x)

    assert check_exactly(model, around=only_by("c"))["a"].fused_with == ("gate",)


def test_one_trace_is_differentiated_without_its_gate_and_then_with_it():
    def model(p, x, c):
        return x + c[:, :1] * dense(p, "a", x)

    def twice(fn):
        jitted = jax.jit(fn)
        return lambda p, x, c: jitted(p, x, lax.stop_gradient(c)) * jitted(p, x, c)

    check_exactly(model, around=twice)


def test_a_sum_that_is_not_mapped_gets_each_gradient_once():
    def model(p, x, c):
        x = x + c[:, :1] * dense(p, "a", x)
        return x + jnp.sin(dense(p, "up", layernorm(x)))

    assert "adds up" in check_exactly(model, around=last_kernel_mapped)["up"].reason


def test_a_model_of_one_example_under_vmap():
    layers = check_exactly(lambda p, x, c: jax.vmap(dit, (None, 0, 0))(p, x, c))
    assert {"modulation", "gate"} <= {*layers["up"].fused_with}


def on_a_wide_stream(p, x, c):
    h = (layernorm(jnp.float32(x)) * (1 + c[:, :1])).astype(x.dtype)
    return jnp.float32(x) / 3 + jnp.float32(c[:, 1:2]) * dense(p, "a", h)


@pytest.mark.parametrize(
    ("model", "recipe", "tokens"),
    [
        (dit, "DelayedScaling", 128),
        (dit, CURRENT, 50),
        (dit, "Float8RowwiseScaling", 128),
        (dit, "Float8BlockScaling", 48),
        (dit, "MXFP8BlockScaling", 128),
        (dit, "NVFP4BlockScaling", 128),
        (sandwich, "DelayedScaling", 50),
        (sandwich, "Float8BlockScaling", 48),
        (on_a_wide_stream, CURRENT, 128),
    ],
)
def test_recipes_agree_with_stock(backend, model, recipe, tokens):
    args = arguments(3, tokens, 136, jnp.bfloat16)
    swapped = te.swap_function(model, {"recipe": recipe, "backend": backend})
    step, expected = pulled_back(swapped), with_gradients(model, *args)
    actual, _ = jax.jit(te.with_scales(step))(te.init_scales(step, *args), *args)
    pick = used(expected)
    assert_close(pick(actual), pick(expected), 0.4 if "FP4" in recipe else 0.15)
    fused = {word for layer in layers_of(swapped, *args).values() for word in layer.fused_with}
    assert ({"gain", "modulation"} if model is sandwich else {"gate", "modulation"}) <= fused


def test_the_kernels_do_all_of_a_diffusion_blocks_sums():
    with posing_as(H100):
        swapped = te.swap_function(dit, CURRENT)
        calls = cuda_equations(pulled_back(swapped), *arguments(2, 128, dtype=jnp.bfloat16))
    buffers = [dict(eqn.params["attributes"]).get("buffers", "").split(",") for eqn in calls]
    counts = {
        name: sum(name in own for own in buffers) for name in ("gate_grad.0", "dgamma", "total")
    }
    assert counts == {"gate_grad.0": 2, "dgamma": 2, "total": 1}


def test_auto_counts_a_modulated_norm_as_fused():
    def model(w, x, c):
        return x + c * (jnp.sin((layernorm(x) * (1 + c)) @ w["qkv"])[..., :640] @ w["o"])

    def like(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    args = {"qkv": like(640, 1920), "o": like(640, 640)}, like(64, 256, 640), like(64, 1, 640)
    with te.preview("h100"):
        layers = layers_of(te.swap_function(model, "auto"), *args)
    assert (layers["qkv"].backend, layers["o"].backend) == ("cuda", "stock")


SPLITS = {"batch": P("d"), "tokens": P(None, "d"), "width": P(None, None, "d"), "both": P("d", "m")}


@needs_eight
@pytest.mark.parametrize("model", [dit, sandwich])
@pytest.mark.parametrize("split", SPLITS)
def test_on_a_mesh(split, model):
    params, x, c = arguments()
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2)):
        layers = check_exactly(model, (params, jax.device_put(x, SPLITS[split]), c))
    assert "modulation" in layers["down"].fused_with


@needs_eight
def test_on_an_explicit_mesh():
    params, x, c = arguments()
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        placed = jax.device_put((params, x, c), (P(), P("d"), P("d")))
        layers = check_exactly(dit, placed, lambda fn: lambda *args: jnp.sin(fn(*args)).sum(0))
    assert "its norm adds up the gated residual" in layers["up"].reason


def by_shard(specs):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    return lambda fn: jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("d"))


@needs_eight
@pytest.mark.parametrize("stream", [P("d"), P()], ids=["split", "shared"])
def test_in_a_shard_map(stream):
    """A stream that the shards share, such as learned queries, gets all of their gradients."""
    params, x, c = arguments(batch=4)
    args = params, x if stream == P("d") else x[:2], c
    layers = check_exactly(dit, args, by_shard((P(), stream, P("d"))))
    assert {"modulation", "gate"} <= {*layers["up"].fused_with}


@needs_eight
@pytest.mark.parametrize("end", [lambda y: y, layernorm], ids=["gate", "norm"])
def test_an_end_that_varies_more_than_its_projection_is_refused(end):
    def model(p, x, c):
        return x + c[:, :1] * end(dense(p, "a", x)) + dense(p, "b", x)

    params, x, c = arguments(batch=4)
    layer = check_exactly(model, (params, x[:2], c), by_shard((P(), P(), P("d"))))["a"]
    assert "its sum varies along more mesh axes" in layer.reason


@needs_eight
@pytest.mark.parametrize("recipe", [CURRENT, BLOCKED[1]])
def test_the_kernels_of_a_split_batch_gather_nothing(recipe, tmp_path):
    params, x, c = arguments(8, 64, 128, jnp.bfloat16)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))), posing_as(H100):
        swapped = te.swap_function(dit, {"recipe": recipe, "fallback": "error"})
        step = jax.jit(jax.grad(lambda *args: jnp.float32(swapped(*args)).sum(), (0, 1, 2)))
        _, program = partitioned(step, params, *jax.device_put((x, c), P("d")), folder=tmp_path)
    assert "gate_grad" in program
    assert {each.kind for each in collectives(program)} == {"all-reduce"}
