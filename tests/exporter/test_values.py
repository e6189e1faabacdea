"""An export holds the values that the forward GEMMs of a training step read."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.exporter.tracks import Track, replayed
from te_plugin.runtime.contexts import observer

from eight_devices import mesh_of, needs_eight, placed
from exports import loaded, stored
from helpers import CURRENT, PER_TOKEN, each_slow, error, nnx_or_skip, normal

ROWWISE, BLOCK, MXFP8 = "Float8RowwiseScaling", "Float8BlockScaling", "MXFP8BlockScaling"


def spread(seed, *shape, dtype=jnp.float32):
    """Of many magnitudes, so that any other scale would round some of them differently."""
    powers = np.random.default_rng(seed).integers(-16, 1, shape)
    return jnp.asarray((np.asarray(normal(seed, *shape)) * 0.2 * 2.0**powers).astype(dtype))


def in_training(fn, params, *inputs, scales=None):
    """By path and layer, each kernel that a step casts: as [out, in], or [experts, out, in]."""
    seen = {}

    def observe(record):
        def keep(layer, values):
            values = np.asarray(values)
            seen.setdefault((record.weight.path, int(layer)), []).append(
                values if record.transposed else values.swapaxes(-1, -2)
            )

        if record.operand == "kernel":
            forward = record.tensors[0 if record.transposed else -1]
            jax.debug.callback(keep, record.layer, forward.dequantize(jnp.float32))

    def step(params, *inputs):
        with observer(observe):
            return jax.grad(lambda p: fn(p, *inputs).astype(jnp.float32).sum())(params)

    jax.block_until_ready(jax.jit(te.with_scales(step))(scales or {}, params, *inputs))
    jax.effects_barrier()
    return seen


def scanned(params, x):
    def layer(x, p):
        hidden = jax.nn.silu((x * p["norm"]["scale"].astype(x.dtype)) @ p["up"].astype(x.dtype))
        return x + hidden @ p["down"]["weight"].T.astype(x.dtype), None

    return jax.lax.scan(jax.checkpoint(layer), x, params["layers"])[0] * params["gain"]


def scanned_params(width=160, hidden=288):
    growth = jnp.array([1.0, 37.0])[:, None, None]
    layers = {
        "norm": {"scale": normal(0, 2, width)},
        "up": spread(1, 2, width, hidden) * growth,
        "down": {"weight": spread(2, 2, width, hidden) / growth},
    }
    return {"layers": layers, "gain": normal(3, width, dtype=jnp.bfloat16)}


def assert_scanned_as_trained(path, params, seen):
    tensors = loaded(path)
    for i, name in itertools.product(range(2), ("up", "down")):
        own = tensors.pop(f"layers.{i}.{name}.weight")
        trained = seen[f"layers/{name}", i][0]
        np.testing.assert_array_equal(own, trained[: len(own), : own.shape[1]])
    norms = [tensors.pop(f"layers.{i}.norm.weight") for i in range(2)]
    np.testing.assert_array_equal(norms, params["layers"]["norm"]["scale"])
    np.testing.assert_array_equal(tensors.pop("gain"), params["gain"], strict=True)
    assert not tensors


@pytest.mark.parametrize(
    "recipe",
    [
        PER_TOKEN,
        *each_slow(
            BLOCK, CURRENT, ROWWISE, MXFP8, te.recipe.Float8BlockScaling(use_f32_scales=True)
        ),
    ],
    ids=str,
)
def test_a_scanned_stack(recipe, backend, tmp_path):
    fn = te.swap_function(scanned, {"recipe": recipe, "backend": backend})
    params, x = scanned_params(), normal(4, 32, 160, dtype=jnp.bfloat16)
    te.export(tmp_path, fn, params, jax.ShapeDtypeStruct(x.shape, x.dtype))
    assert_scanned_as_trained(tmp_path, params, in_training(fn, params, x))


@pytest.mark.slow
def test_a_hidden_width_that_the_kernels_pad(tmp_path):
    fn, params, x = te.swap_function(scanned, PER_TOKEN), scanned_params(32, 50), normal(4, 32, 32)
    with te.preview("h100"):
        te.export(tmp_path, fn, params, x)
        seen = in_training(fn, params, x)
    assert seen["layers/up", 0][0].shape == (64, 32)
    assert_scanned_as_trained(tmp_path, params, seen)


def test_delayed_scaling_uses_each_layers_stored_scale(tmp_path):
    fn = te.swap_function(scanned, te.recipe.DelayedScaling(amax_history_len=2))
    params, x = scanned_params(32, 48), normal(4, 16, 32)
    scales = te.init_scales(jax.grad(lambda p: fn(p, x).sum()), params)
    for name in ("up", "down"):
        amaxes = abs(jax.tree.leaves(params["layers"][name])[0]).max((1, 2))
        scales["default"][f"layers/{name}"]["kernel"]["scale"] = jnp.array([100, 311]) / amaxes
    te.export(tmp_path / "stored", fn, params, x, scales=scales)
    assert_scanned_as_trained(
        tmp_path / "stored", params, in_training(fn, params, x, scales=scales)
    )

    # With no state it is what a forward-only call computes.
    te.export(tmp_path / "none", fn, params, x)
    te.export(tmp_path / "current", te.swap_function(scanned, CURRENT), params, x)
    up = [loaded(tmp_path / each)["layers.1.up.weight"] for each in ("none", "current", "stored")]
    assert (up[0] == up[1]).all() and (up[0] != up[2]).any()

    with pytest.raises(ValueError, match="no entry for 'layers/"):
        te.export(tmp_path, fn, params, x, scales={"default": {}})
    with pytest.raises(ValueError, match="scales="):
        te.export(tmp_path, lambda p, x: te.with_scales(fn)(scales, p, x), params, x)


@needs_eight
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (AxisType.Auto, PER_TOKEN),
        pytest.param(AxisType.Explicit, PER_TOKEN, marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, BLOCK, marks=pytest.mark.slow),
    ],
    ids=["auto", "explicit", "blocks"],
)
def test_sharded_weights_get_the_scale_that_the_mesh_agreed_on(kind, recipe, tmp_path):
    mesh, whole = mesh_of(kind), scanned_params(256, 256)
    split = jax.P(None, "fsdp")
    specs = {"norm": {"scale": jax.P()}, "up": split, "down": {"weight": split}}
    if kind == AxisType.Explicit:
        specs["down"]["weight"] = jax.P()
    params = placed(mesh, {"layers": specs, "gain": jax.P()}, whole)
    fn, x = te.swap_function(scanned, recipe), placed(mesh, jax.P("dp"), normal(4, 256, 256))
    with jax.set_mesh(mesh):
        te.export(tmp_path / "mesh", fn, params, x)
        assert_scanned_as_trained(tmp_path / "mesh", whole, in_training(fn, params, x))
    if recipe is PER_TOKEN:
        te.export(tmp_path / "one", fn, whole, np.asarray(x))
        up = [loaded(tmp_path / each)["layers.0.up.weight"] for each in ("mesh", "one")]
        assert (up[0] != up[1]).any()


def experts(params, x, sizes, cut):
    own = params["experts"]
    gate, up = cut(jax.lax.ragged_dot(x, own["gate_up"], sizes))
    return jax.lax.ragged_dot(jax.nn.silu(gate) * up, own["down"], sizes) * params["gain"]


CUTS = {"halves": lambda y: jnp.split(y, 2, -1), "strided": lambda y: (y[..., ::2], y[..., 1::2])}


@pytest.mark.parametrize(
    ("recipe", "cut"),
    [
        pytest.param(PER_TOKEN, "strided", marks=pytest.mark.slow),
        (BLOCK, "halves"),
        pytest.param(ROWWISE, "strided", marks=pytest.mark.slow),
        pytest.param(MXFP8, "halves", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_experts_whose_gate_and_up_are_cast_apart(recipe, cut, tmp_path):
    own = {"gate_up": spread(0, 3, 160, 256), "down": spread(1, 3, 128, 160)}
    params, x, sizes = (
        {"experts": own, "gain": normal(2)},
        normal(3, 32, 160),
        jnp.array([9, 0, 23]),
    )
    fn = te.swap_function(lambda *args: experts(*args, CUTS[cut]), recipe)
    te.export(tmp_path, fn, params, x, sizes)
    tensors, seen = loaded(tmp_path), in_training(fn, params, x, sizes)
    down, joined = (
        np.stack([tensors[f"experts.{e}.{n}.weight"] for e in range(3)]) for n in sorted(own)
    )
    np.testing.assert_array_equal(down, seen["experts/down", 0][0])
    trained = [each[..., :160] for each in seen["experts/gate_up", 0]]
    for part in CUTS[cut](joined.swapaxes(1, 2)):
        assert any(np.array_equal(part.swapaxes(1, 2), each) for each in trained)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [PER_TOKEN, BLOCK], ids=str)
def test_a_padded_head_inside_its_fused_loss(recipe, flash, tmp_path):
    def loss(p, x, labels):
        logits = x @ p["head"]
        return (jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(x)), labels]).mean()

    fn, params = te.swap_function(loss, recipe), {"head": spread(0, 32, 301)}
    inputs = normal(1, 128, 32), jnp.arange(128)
    te.export(tmp_path, fn, params, *inputs)
    trained = in_training(fn, params, *inputs)["head", 0][0]
    assert trained.shape == (384, 32)
    np.testing.assert_array_equal(loaded(tmp_path)["head.weight"], trained[:301])


@needs_eight
def test_a_shard_map_is_followed_unless_it_splits_the_weight(tmp_path):
    def mapped(weight, result):
        specs = {"in_specs": (weight, jax.P("dp")), "out_specs": result}
        return swapped(jax.shard_map(first, mesh=mesh_of(AxisType.Auto), **specs), ROWWISE)

    fn, params = mapped(jax.P(), jax.P("dp")), {"w": spread(0, 32, 32)}
    te.export(tmp_path, fn, params, jnp.eye(32))
    np.testing.assert_array_equal(loaded(tmp_path)["weight"].T, jax.jit(fn)(params, jnp.eye(32)))
    with pytest.raises(ValueError, match="without the shard_map"):
        te.export(tmp_path, mapped(jax.P(None, "tp"), jax.P("dp", "tp")), params, jnp.eye(32))


def unrolled(p, x):
    return jnp.concatenate([x @ p["w"][i] for i in range(3)], 1)


def in_a_loop(p, x):
    def body(i, y):
        return y.at[:, i].set(x @ p["w"][i])

    return jax.lax.fori_loop(0, 3, body, jnp.zeros((len(x), 3, 16))).reshape(len(x), -1)


def scanned_on_axis_one(p, x):
    y = jax.lax.map(lambda w: x @ w, jnp.moveaxis(p["w"], 1, 0))
    return jnp.moveaxis(y, 0, 1).reshape(len(x), -1)


def batched(p, x):
    return jnp.einsum("etk,ekn->ten", jnp.stack([x] * 3), p["w"]).reshape(len(x), -1)


def by_slices(p, x):
    return jnp.concatenate([x @ w for w in jnp.split(p["w"], [16], 1)], 1)


def in_a_branch(p, x):
    return jax.lax.cond(x[0, 0] > 0, lambda: x @ p["w"], lambda: jax.jit(jnp.dot)(x, p["w"]))


# Each multiplies [tokens, 32] by a weight, which is exported as that many matrices.
SPELLINGS = {
    "heads out": (
        lambda p, x: jnp.einsum("tk,hkd->thd", x, p["w"]).reshape(32, -1),
        (3, 32, 16),
        1,
    ),
    "heads in": (
        lambda p, x: jnp.einsum("thd,hnd->tn", x.reshape(32, 2, 16), p["w"]),
        (2, 48, 16),
        1,
    ),
    "weight first": (lambda p, x: (p["w"] @ x.T).T, (48, 32), 1),
    "a factor": (lambda p, x: x @ (p["w"] * 0.25) * 4, (32, 48), 1),
    "slices": (by_slices, (32, 48), 1),
    "branches": (in_a_branch, (32, 48), 1),
    "unrolled": (unrolled, (3, 32, 16), 3),
    "a loop": (in_a_loop, (3, 32, 16), 3),
    "axis one": (scanned_on_axis_one, (32, 3, 16), 3),
    "batched": (batched, (3, 32, 16), 3),
}


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", [ROWWISE, *each_slow(PER_TOKEN, BLOCK)], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_identity_reads_out_what_was_exported(spelling, recipe, tmp_path):
    """A one-hot input is cast exactly, so the model's result is its quantized weight."""
    model, shape, count = SPELLINGS[spelling]
    fn, params, x = te.swap_function(model, recipe), {"w": spread(0, *shape)}, jnp.eye(32)
    if (spelling, recipe) == ("slices", BLOCK):
        with pytest.raises(ValueError, match="do not line up"):
            te.export(tmp_path, fn, params, x)
        return
    te.export(tmp_path, fn, params, x)
    tensors = loaded(tmp_path)
    assert len(tensors) == count
    exported = np.concatenate([tensors[name] for name in sorted(tensors)]).T
    np.testing.assert_array_equal(exported, jax.jit(fn)(params, x))
    assert error(exported, model(params, x)) > 1e-3


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(30))
def test_a_track_knows_where_each_element_came_from(seed):
    random = np.random.default_rng(seed)
    shape = tuple(map(int, random.choice([1, 2, 3, 4, 6], 4)))
    track = Track.whole(0, shape)
    for _ in range(6):
        dim = int(random.integers(len(track.shape)))
        start = int(random.integers(track.shape[dim]))
        merged = (*track.shape[:dim], int(np.prod(track.shape[dim:])))
        options = [
            track.transposed(list(map(int, random.permutation(len(track.shape))))),
            track.reshaped(tuple(map(int, random.permutation(track.shape)))),
            track.reshaped(merged),
            track.sliced(dim, start, track.shape[dim], int(random.integers(1, 3))),
            track.picked(dim),
        ]
        track = options[random.choice(5, p=[0.3, 0.3, 0.1, 0.2, 0.1])] or track
    picks = [pick.indices[-1] for pick in track.picks]
    expected = track.start_at(picks) + sum(np.ix_(*track.dims))
    offsets = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    found = jax.jit(lambda x: replayed(x, track.moves, picks))(offsets)
    np.testing.assert_array_equal(found, expected)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        heads = nn.DenseGeneral((2, 16), bias_init=nn.initializers.normal(), name="q")
        y = nn.DenseGeneral(32, (-2, -1), use_bias=False, name="o")(jnp.tanh(heads(x)))
        return nn.RMSNorm(name="norm")(x + y), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(48, 32, name="embed")
        stack = nn.scan(Block, {"params": 1}, split_rngs={"params": True}, length=2)
        return table.attend(stack(name="layers")(table(tokens), None)[0])


def forward_in_numpy(w, tokens):
    x = w["embed.weight"][tokens]
    for own in ("layers.0", "layers.1"):
        x = x + np.tanh(x @ w[f"{own}.q.weight"].T + w[f"{own}.q.bias"]) @ w[f"{own}.o.weight"].T
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{own}.norm.weight"]
    return x @ w.get("lm_head.weight", w["embed.weight"]).T


@pytest.mark.sampled
@pytest.mark.parametrize(
    "rules", [[], [{"match": "embed", "recipe": CURRENT}], [{"match": "q", "recipe": "BF16"}]]
)
def test_another_reader_gets_our_forward_pass(rules, tmp_path):
    tokens, model = np.arange(48), te.swap(Model(), {"recipe": CURRENT, "rules": rules})
    variables = jax.jit(Model().init)(jax.random.key(0), tokens)
    te.export(tmp_path, model, variables, tokens)
    tensors, ours = loaded(tmp_path), jax.jit(model.apply)(variables, tokens)
    # E4M3 moves an input by 2.7% on average, and five projections do that.
    assert error(forward_in_numpy(tensors, tokens), ours) < 0.027 * 5**0.5
    np.testing.assert_array_equal(
        tensors["embed.weight"], variables["params"]["embed"]["embedding"]
    )
    config, matches = (
        json.loads((tmp_path / "config.json").read_text()),
        [r["match"] for r in rules],
    )
    assert (
        ("lm_head.weight" in tensors) == ("tie_word_embeddings" in config) == ("embed" in matches)
    )
    assert config["quantization_config"]["ignore"] == ["layers.0.q", "layers.1.q"] * (
        "q" in matches
    )


def test_nnx_models_and_their_states(tmp_path):
    nnx = nnx_or_skip()

    class Stack(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 2)
            )
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x):
            scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return self.dropout(scan(x, self.layers))

    stock, x = Stack(nnx.Rngs(0)), normal(0, 16, 32)
    model, kernel = te.swap(stock, ROWWISE), stock.layers.kernel[...]
    doubled = jax.tree.map(lambda w: 2 * w, nnx.state(model, nnx.Param))
    function = te.swap_function(lambda module, x: module(x), ROWWISE)
    for factor, *given in (1, model, None), (2, model, doubled), (1, function, stock):
        te.export(tmp_path, *given, x)
        tensors = loaded(tmp_path)
        assert set(tensors) == {f"layers.{i}.{n}" for i in (0, 1) for n in ("weight", "bias")}
        expected = te.ops.quantize(factor * kernel[1].T, ROWWISE, operand="kernel").dequantize()
        np.testing.assert_array_equal(tensors["layers.1.weight"], expected)
    np.testing.assert_array_equal(model.layers.kernel[...], kernel)


def test_auto_exports_what_it_would_quantize_on_that_gpu(tmp_path):
    def model(p, x):
        return jax.nn.relu(x @ p["up"]) @ p["down"] @ p["thin"]

    shapes = {"up": (1280, 1280), "down": (1280, 1280), "thin": (1280, 8)}
    params = {name: normal(0, *shape, dtype=jnp.bfloat16) for name, shape in shapes.items()}
    fn, x = te.swap_function(model, "auto"), jax.ShapeDtypeStruct((2**15, 1280), jnp.bfloat16)
    with te.preview("h100"):
        quantized = {
            each.path for each in te.explain(fn, params, x).layers if each.recipe == CURRENT
        }
        te.export(tmp_path, fn, params, x)
    tensors, config = stored(tmp_path)
    assert set(config["config_groups"]["group_0"]["targets"]) == quantized == {"up", "down"}
    np.testing.assert_array_equal(tensors["thin.weight"], params["thin"].T, strict=True)
    expected = te.ops.quantize(params["up"], PER_TOKEN, operand="kernel").dequantize(jnp.float32)
    np.testing.assert_array_equal(loaded(tmp_path)["up.weight"], expected.T)


def test_names_come_from_the_tree_that_is_given(tmp_path):
    fn = te.swap_function(lambda p, x: x @ p["wq"], CURRENT)
    name = "model.layers.0.self_attn.q_proj.weight"
    given = {name: np.asarray(normal(0, 48, 32)), "step": np.arange(3, dtype=np.int32)}
    te.export(tmp_path, lambda p, x: fn({"wq": p[name].T}, x), given, jnp.eye(32))
    tensors = loaded(tmp_path)
    assert set(tensors) == set(given)
    assert 0.01 < error(tensors[name], given[name]) < 0.04


def first(p, x):
    return x @ p["w"]


def patches(p, x):
    return jax.lax.conv(x[:, :, None, None], p["w"][:, :, None, None], (1, 1), "VALID")


def swapped(fn, recipe=CURRENT):
    return te.swap_function(fn, recipe)


REFUSED = {
    "quantizes no weight": first,
    "takes a gradient": jax.grad(lambda p, x: swapped(first)(p, x).sum()),
    "loaders take E4M3": swapped(first, "NVFP4BlockScaling"),
    "w_block_scaling_dim=2": swapped(first, te.recipe.Float8BlockScaling(w_block_scaling_dim=1)),
    "Compute it first": lambda p, x: swapped(first)({"w": p["w"] + p["w"] ** 2}, x),
    "closed over": lambda p, x: swapped(first)({"w": jnp.ones((32, 32))}, x),
    "do not agree": swapped(lambda p, x: x @ p["w"] @ p["w"].T),
    "in two ways": lambda p, x: swapped(first)(p, x) + swapped(first, ROWWISE)(p, x),
    "only some of its rows": swapped(lambda p, x: x @ p["w"][:, :16]),
    "whole rows": swapped(lambda p, x: x[:, :16] @ p["w"][:16]),
    "Multiply the stored": swapped(lambda p, x: x @ (p["w"] * 0.3), MXFP8),
    "no multiple of 32": swapped(lambda p, x: x[:, :16] @ p["w"][:16], MXFP8),
    "convolution": swapped(patches),
    "not a str": "model",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exported_is_refused_before_any_write(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        te.export(tmp_path / "out", REFUSED[message], {"w": normal(0, 32, 32)}, normal(1, 32, 32))
    assert not [*tmp_path.iterdir()]


def test_bad_parameters_are_refused(tmp_path):
    w = normal(0, 32, 32)
    with pytest.raises(ValueError, match="has no values"):
        te.export(tmp_path, swapped(first), {"w": jax.ShapeDtypeStruct(w.shape, w.dtype)}, w)
    with pytest.raises(ValueError, match="both be exported as 'weight_scale'"):
        te.export(tmp_path, swapped(first), {"w": w, "weight_scale": w[0]}, w)
    codes = {"w": w, "codes": w.astype(jnp.float8_e4m3fn)}
    with pytest.raises(ValueError, match="stored in FP8"):
        te.export(
            tmp_path, lambda p, x: swapped(first)(p, x @ p["codes"].astype(x.dtype)), codes, w
        )


def test_it_warns_of_what_vllm_cannot_join(tmp_path):
    params = {name: normal(0, 32, 32) for name in ("gate_proj", "up_proj")}
    config = {"recipe": CURRENT, "rules": [{"match": "up_proj", "recipe": "BF16"}]}
    fn = swapped(lambda p, x: (x @ p["gate_proj"]) * (x @ p["up_proj"]), config)
    with pytest.warns(UserWarning, match="vLLM will not load"):
        te.export(tmp_path, fn, params, normal(1, 32, 32))
