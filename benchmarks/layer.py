"""Times te.flax.TransformerLayer, beside NVIDIA's where that library is installed.

usage: python -m benchmarks.layer [SIZE ...]
"""

import argparse
import importlib
import importlib.util
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.workloads import SIZES, Size
from te_plugin.demo.timing import CompiledStep, interleaved_ms, relative_error

# FP8 gradients are about 0.1 from BF16's. A wrong one is far more.
MAX_ERROR = 0.2


def layer_of(library: ModuleType, size: Size) -> nn.Module:
    return library.flax.TransformerLayer(
        hidden_size=size.width,
        mlp_hidden_size=size.mlp_width,
        num_attention_heads=size.heads,
        num_gqa_groups=size.kv_heads,
        layernorm_type="rmsnorm" if size.llama else "layernorm",
        mlp_activations=("silu", "linear") if size.llama else ("gelu",),
        use_bias=not size.llama,
        enable_rotary_pos_emb=size.llama,
        enable_relative_embedding=False,
        self_attn_mask_type="causal",
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )


class Step:
    """Forward and backward under autocast. Each call takes the `fp8_metas` of the one before."""

    def __init__(self, library: ModuleType, size: Size, recipe: PyTree, *args: PyTree) -> None:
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


def swapped_step(size: Size, recipe: PyTree, *args: PyTree) -> CompiledStep:
    layer = te.swap(layer_of(te, size), recipe)

    def step(params: PyTree, x: jax.Array, dy: jax.Array) -> PyTree:
        y, pull_back = jax.vjp(lambda params, x: layer.apply({"params": params}, x), params, x)
        return y, *pull_back(dy)

    return CompiledStep(step, *args)


def compare(name: str) -> None:
    size, rng = SIZES[name], np.random.default_rng(0)
    draws = rng.standard_normal((2, size.batch, size.tokens, size.width), np.float32)
    x, dy = (jnp.asarray(draw).astype(jnp.bfloat16) for draw in draws)
    args = jax.jit(layer_of(te, size).init)(jax.random.key(0), x)["params"], x, dy
    # NVIDIA's JAX package accumulates fast in all three GEMMs.
    delayed = te.recipe.DelayedScaling(accumulation="fast")
    steps: dict[str, PyTree] = {
        "te.flax, BF16": Step(te, size, None, *args),
        "te.flax, delayed": Step(te, size, delayed, *args),
        "te.flax, delayed, swapped": swapped_step(size, delayed, *args),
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
    times, exact = interleaved_ms(steps, rounds=7), steps["te.flax, BF16"]()
    print(f"\n{name + ', ' + jax.devices()[0].device_kind:30}{'ms':>8}{'error':>8}{'temp MiB':>10}")
    for title, step in steps.items():
        error = max(float(relative_error(*pair)) for pair in zip(step(), exact, strict=True))
        memory = step.compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"  {title:28}{times[title]:8.3f}{error:8.3f}{memory:10.0f}", flush=True)
        if not error < MAX_ERROR:
            raise SystemExit(f"{title} does not compute what the BF16 layer does.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["gpt", "llama"], help=", ".join(SIZES))
    for name in parser.parse_args().sizes:
        compare(name)
