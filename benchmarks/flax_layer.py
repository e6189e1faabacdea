"""te.flax.TransformerLayer, beside NVIDIA's where that library is installed."""

import argparse
import importlib
import importlib.util
from types import ModuleType

import jax
from flax import linen as nn
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.blocks import BLOCKS
from benchmarks.jobs.flax_models import Sizes, shrunk
from benchmarks.timing import compare, random_pair, step_of


def layer_of(library: ModuleType, size: Sizes) -> nn.Module:
    return library.flax.TransformerLayer(
        hidden_size=size.width,
        mlp_hidden_size=size.mlp,
        num_attention_heads=size.heads,
        num_gqa_groups=size.kv_heads,
        layernorm_type="layernorm" if size.gpt else "rmsnorm",
        mlp_activations=("gelu",) if size.gpt else ("silu", "linear"),
        use_bias=size.gpt,
        enable_rotary_pos_emb=not size.gpt,
        enable_relative_embedding=False,
        self_attn_mask_type="causal",
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )


class Step:
    """Forward and backward under autocast. Each call takes the `fp8_metas` of the one before."""

    def __init__(self, library: ModuleType, size: Sizes, recipe: PyTree, *args: PyTree) -> None:
        layer, self._args = layer_of(library, size), args

        def step(state: PyTree, params: PyTree, x: jax.Array, dy: jax.Array) -> PyTree:
            y, pull_back = jax.vjp(layer.apply, {"params": params, **state}, x)
            grads, dx = pull_back(dy)
            return (y, grads.pop("params"), dx), grads

        def state(x: jax.Array) -> PyTree:
            return {k: v for k, v in layer.init(jax.random.key(0), x).items() if k != "params"}

        with library.autocast(recipe is not None, recipe, library.MeshResource()):
            self._state = jax.jit(state)(args[1])
            self.compiled = jax.jit(step, donate_argnums=0).lower(self._state, *args).compile()

    def __call__(self) -> PyTree:
        result, self._state = self.compiled(self._state, *self._args)
        return result


def _steps(size: Sizes) -> dict[str, PyTree]:
    x, dy = random_pair(size.batch, size.seq, size.width)
    args = jax.jit(layer_of(te, size).init)(jax.random.key(0), x)["params"], x, dy
    # NVIDIA's JAX package accumulates fast in all three GEMMs.
    delayed = te.recipe.DelayedScaling(accumulation="fast")
    swapped = te.swap(layer_of(te, size), delayed)
    steps: dict[str, PyTree] = {
        "te.flax, BF16": Step(te, size, None, *args),
        "te.flax, delayed": Step(te, size, delayed, *args),
        "te.flax, delayed, swapped": step_of(lambda p, x: swapped.apply({"params": p}, x), *args),
        "te.flax, current": Step(
            te, size, te.recipe.Float8CurrentScaling(accumulation="fast"), *args
        ),
    }
    if importlib.util.find_spec("transformer_engine"):
        nvidia = importlib.import_module("transformer_engine.jax")
        recipes = importlib.import_module("transformer_engine.common.recipe")
        steps |= {
            "NVIDIA, BF16": Step(nvidia, size, None, *args),
            "NVIDIA, delayed": Step(nvidia, size, recipes.DelayedScaling(), *args),
            "NVIDIA, current": Step(nvidia, size, recipes.Float8CurrentScaling(), *args),
        }
    return steps


def layer(args: argparse.Namespace) -> None:
    """te.flax.TransformerLayer, beside NVIDIA's where that library is installed."""
    for name in args.sizes:
        compare(name, _steps(shrunk(BLOCKS[name]) if args.shrunk else BLOCKS[name]))
