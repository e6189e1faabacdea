"""A head and a loss that a custom_vjp computes in tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import te_plugin as te
from te_plugin.errors import FallbackWarning
from te_plugin.ops.cross_entropy import chunks
from te_plugin.runtime.probes import posing_as

from eight_devices import mesh_of, needs_eight, placed
from helpers import CURRENT, assert_close, cuda_calls, each_slow, layers_of, normal, random_like
from machines import H100
from tiled_losses import FLAWED, FUSED, by_tokens, by_words, chunked, plain, ruled

TOKENS, WIDTH, WORDS = 50, 32, 83
PARAMS = {"head": normal(0, WIDTH, WORDS, scale=0.3), "bias": normal(1, WORDS)}
X, WEIGHTS = normal(2, TOKENS, WIDTH), jnp.abs(normal(3, TOKENS))
LABELS = np.random.default_rng(0).integers(0, WORDS, TOKENS, np.int32)
LABELS[:3] = 0, 7, WORDS - 1
ARGS = PARAMS, X, LABELS, WEIGHTS
# Ignored, counted from the end, in a tile's padding, beyond it, and where an int32 wraps round.
STRAYS = [-100, -1, -WORDS, -WORDS - 1, WORDS, 95, 96, 2**31 - 1, -(2**31)]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "FEW_LOGITS", 1)


def model(loss, dtype=jnp.float32):
    def run(params, x, labels, weights):
        return loss(x.astype(dtype), params["head"].astype(dtype), labels, params["bias"], weights)

    return run


def results(fn, params, x, labels, weights):
    y, pull_back = jax.vjp(lambda p, x, weights: fn(p, x, labels, weights), params, x, weights)
    return jax.tree.leaves((y, pull_back(random_like(5, y))))


def assert_like_stock(stock, *cases):
    ours, theirs = (jax.jit(functools.partial(results, f)) for f in (swapped(stock), stock))
    for args in cases:
        with jax.default_matmul_precision("highest"):
            pairs = zip(ours(*args), theirs(*args), strict=True)
        for a, b in pairs:
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            # A masked logit must not widen the tolerance of the others.
            largest = np.abs(np.where(np.abs(b) < 1e20, b, 0)).max()
            np.testing.assert_allclose(a, b, 1e-4, 2e-5 * largest)


def swapped(fn, config="BF16"):
    return te.swap_function(fn, config)


def entry_of(fn, *args, config="BF16"):
    return layers_of(swapped(fn, config), *(args or ARGS))["head/loss"]


def with_labels(*labels):
    return PARAMS, X, np.array([*LABELS[: -len(labels)], *labels], np.int32), WEIGHTS


@pytest.mark.parametrize("name", FUSED)
def test_each_spelling_is_fused(name):
    entry = entry_of(model(FUSED[name]))
    assert (entry.kind, entry.fused_with) == ("cross_entropy", ("head",)), entry.reason


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.sampled
def test_each_gives_what_stock_gives_for_any_label(name):
    assert_like_stock(model(FUSED[name]), ARGS, *map(with_labels, STRAYS))


@pytest.mark.parametrize("flaw", FLAWED)
def test_a_flaw_keeps_the_stock_code(flaw):
    entry = entry_of(model(FLAWED[flaw]))
    assert entry.backend == "stock" and "its custom_vjp keeps its rule, as" in entry.reason


def test_a_rule_that_failed_its_proof_still_runs():
    assert_like_stock(model(FLAWED["dw is decayed"]), ARGS)


def test_a_result_whose_cotangent_is_dropped_gets_no_gradient():
    stock = model(by_words("lse's cotangent is dropped"))
    assert entry_of(stock).backend != "stock"
    assert_like_stock(stock, ARGS)


@pytest.mark.parametrize("dtype", [np.uint32, *each_slow(np.uint8, np.int16)])
def test_labels_of_other_types(dtype):
    stock = model(lambda x, w, labels, *rest: widening()(x, w, labels.astype(dtype), *rest))
    assert entry_of(stock).backend != "stock"
    assert_like_stock(stock, with_labels(*STRAYS))


def widening():
    """Its labels become int32 inside the custom_vjp."""
    inner = by_words()

    def call(x, w, labels, *rest):
        return inner(x, w, labels.astype(jnp.int32), *rest)

    def backward(x, w, labels, bias, weights, _, cotangents):
        _, pull_back = jax.vjp(lambda x, w: call(x, w, labels, bias, weights), x, w)
        return dict(zip("xw", pull_back(cotangents), strict=True))

    return ruled(lambda *args: (call(*args), None), backward)


def test_the_forward_rule_must_agree_with_the_function():
    call = jax.custom_vjp(by_words())
    call.defvjp(lambda *args: jax.vjp(by_words(cap=3.0), *args), lambda back, g: back(g))
    assert "its forward rule does not return what the function does" in entry_of(model(call)).reason


def test_a_square_head_and_as_many_tokens_are_told_apart():
    params = {"head": normal(0, WIDTH, WIDTH, scale=0.3), "bias": normal(1, WIDTH)}
    args = params, X[:WIDTH], LABELS[:WIDTH] % WIDTH, WEIGHTS[:WIDTH]
    for stock in map(model, (FUSED["unrolled"], FUSED["by tokens"])):
        assert entry_of(stock, *args).backend != "stock"
        assert_like_stock(stock, args)


def test_in_bfloat16():
    stock = model(by_words(cap=3.0), jnp.bfloat16)
    assert entry_of(stock).backend != "stock"
    ours, theirs = (jax.jit(functools.partial(results, f))(*ARGS) for f in (swapped(stock), stock))
    used = [i for i, y in enumerate(theirs) if y.any()]
    assert_close([ours[i] for i in used], [theirs[i] for i in used], 1e-2)


@pytest.mark.parametrize("name", ["by words", "by tokens", "early gradients"])
def test_the_logits_of_a_mean_loss_are_computed_once(name):
    def mean(*args):
        return jax.tree.leaves(model(FUSED[name])(*args))[0].mean()

    with posing_as(H100):
        calls = cuda_calls(jax.value_and_grad(swapped(mean, CURRENT)), *ARGS)
    assert calls.count("te_logit_statistics") == 1


def altered(x, w, *rest):
    return by_words()(x, jnp.tanh(w), *rest)


@pytest.mark.parametrize(
    ("loss", "config", "reason"),
    [
        (by_words(), {"recipe": "BF16", "rules": [{"match": "head", "recipe": "none"}]}, "is none"),
        (altered, "BF16", "its weight goes through tanh"),
    ],
)
@pytest.mark.filterwarnings("error:The rule")
def test_a_proved_loss_that_is_not_fused_keeps_its_tiles(loss, config, reason):
    def both(params, x, *rest):
        other = {"head": params["other"], "bias": params["bias"]}
        return model(loss)(params, x, *rest), model(by_words())(other, x, *rest)

    params = PARAMS | {"other": normal(4, WIDTH, WORDS - 3)}
    layers = layers_of(fn := swapped(both, config), params, *ARGS[1:])
    assert layers["head/loss"].backend == "stock" and reason in layers["head/loss"].reason
    assert layers["other/loss"].backend != "stock"
    assert f"[{TOKENS},{WORDS}]" not in str(jax.make_jaxpr(fn)(params, *ARGS[1:]))
    assert_close(jax.jit(fn)(params, *ARGS[1:]), jax.jit(both)(params, *ARGS[1:]), 1e-5)


def test_too_many_tiles_are_refused():
    params = {"head": jax.ShapeDtypeStruct((WIDTH, 2**20), jnp.float32), "bias": PARAMS["bias"]}
    assert "use larger tiles" in entry_of(model(by_words()), params, *ARGS[1:]).reason


def test_a_side_effect_is_kept():
    def forward(*args):
        jax.debug.callback(lambda: None)
        return jax.vjp(by_words(), *args)

    call = jax.custom_vjp(by_words())
    call.defvjp(forward, lambda back, g: back(g))
    assert "side effects" in entry_of(model(call)).reason


def test_symbolic_zeros_are_refused():
    inner = by_words()

    def forward(*primals):
        return jax.vjp(inner, *(each.value for each in primals))

    call = jax.custom_vjp(inner)
    call.defvjp(forward, lambda back, g: back(g), symbolic_zeros=True)
    assert "symbolic_zeros" in entry_of(model(call)).reason


@pytest.mark.parametrize(("platform", "fused"), [("tpu", True), ("cuda", False)])
def test_a_branch_for_another_platform_counts_if_it_could_run(platform, fused):
    def loss(z, labels, _):
        return plain(
            jax.lax.platform_dependent(z, default=lambda z: z, **{platform: jnp.sin}), labels
        )

    assert (entry_of(model(chunked(loss))).backend != "stock") == fused


def test_in_a_scan_under_remat():
    def stock(params, *arrays):
        one = jax.checkpoint(lambda chunk: model(by_words())(params, *chunk))
        return jax.lax.map(one, [a.reshape(2, -1, *a.shape[1:]) for a in arrays])

    assert entry_of(stock).backend != "stock"
    assert_like_stock(stock, with_labels(*STRAYS))


def test_scales_that_were_stored_without_the_head_still_load(registries):
    fn = swapped(model(by_tokens()), "DelayedScaling")
    step = jax.grad(lambda params: fn(params, *ARGS[1:]).mean())
    ((name, entries),) = te.init_scales(step, PARAMS).items()
    assert set(entries) == {"head"}
    with pytest.warns(FallbackWarning, match="no entry for the layer 'head'"):
        grads, _ = jax.jit(te.with_scales(step))({name: {}}, PARAMS)
    assert_close(grads, jax.grad(lambda p: model(by_tokens())(p, *ARGS[1:]).mean())(PARAMS), 0.1)


def explicitly_sharded(*args):
    def halves(w):
        return enumerate([w[:, :40], w[:, 40:]])

    def hot(labels, i, columns):
        return labels[:, None] == 40 * i + jnp.arange(columns.shape[1])

    def forward(x, w, labels, *_):
        lse = jnp.logaddexp(*(jax.nn.logsumexp(x @ own, 1) for _, own in halves(w)))
        return lse - sum((hot(labels, i, own) * (x @ own)).sum(1) for i, own in halves(w)), lse

    def backward(x, w, labels, bias, weights, lse, g):
        parts = [jnp.exp(x @ own - lse[:, None]) - hot(labels, i, own) for i, own in halves(w)]
        d = jnp.concatenate(parts, 1) * g[:, None]
        return {"x": d @ w.T, "w": jnp.dot(x.T, d, out_sharding=jax.P())}

    return ruled(forward, backward)(*args)


@needs_eight
@pytest.mark.parametrize("how", ["auto", "explicit", "manual", "manual and typed"])
def test_on_a_mesh(how):
    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    rows, typed = jax.P(("dp", "fsdp")), "typed" in how
    specs = jax.P(), rows, rows, rows
    stock = inner = model(by_words(cap=3.0))
    if how == "explicit":
        stock = model(explicitly_sharded)

    def shard(params, *rest):
        return inner(jax.lax.pcast(params, rows[0], to="varying") if typed else params, *rest)

    if "manual" in how:
        stock = jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=typed)
    params, *arrays = with_labels(*STRAYS)
    with jax.set_mesh(mesh):
        args = placed(mesh, specs, (params, *(a[2:] for a in arrays)))
        entry = entry_of(stock, *args)
        assert entry.backend != "stock", entry.reason
        assert_like_stock(stock, args)
