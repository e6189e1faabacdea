"""A Llama with a tied head and optional LoRA adapters, in plain JAX, and its checkpoints."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.flax import load_file, save_file

Tree = dict[str, Any]

PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"]
PROJECTIONS += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
NORMS = ["input_layernorm", "post_attention_layernorm"]


def load(folder: Path) -> tuple[Tree, Tree]:
    """The config and the weights, which keep the checkpoint's names. Layers are stacked."""
    config = json.loads((folder / "config.json").read_text())
    stored, depth = load_file(folder / "model.safetensors"), config["num_hidden_layers"]
    model: Tree = {"layers": {}}
    for name in ("embed_tokens", "norm"):
        model[name] = {"weight": stored[f"model.{name}.weight"]}
    for name in PROJECTIONS + NORMS:
        weights = [stored[f"model.layers.{i}.{name}.weight"] for i in range(depth)]
        model["layers"][name] = {"weight": jnp.stack(weights)}
    return config, {"model": model}


def copy_settings(source: Path, folder: Path) -> None:
    """The config and the tokenizer's files."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)


def save(folder: Path, params: Tree) -> None:
    model = params["model"]
    stored = {f"model.{name}.weight": model[name]["weight"] for name in ("embed_tokens", "norm")}
    for name, stack in model["layers"].items():
        stored |= {f"model.layers.{i}.{name}.weight": w for i, w in enumerate(stack["weight"])}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def new_adapters(key: jax.Array, params: Tree, rank: int) -> Tree:
    adapters = {}
    for name, own in zip(PROJECTIONS, jax.random.split(key, len(PROJECTIONS)), strict=True):
        depth, outputs, inputs = params["model"]["layers"][name]["weight"].shape
        a = jax.random.normal(own, (depth, inputs, rank)) * inputs**-0.5
        adapters[name] = {"lora_a": a, "lora_b": jnp.zeros((depth, rank, outputs))}
    return adapters


def merge(params: Tree, adapters: Tree) -> Tree:
    layers = dict(params["model"]["layers"])
    for name, own in adapters.items():
        weight = layers[name]["weight"]
        merged = weight + (own["lora_a"] @ own["lora_b"]).mT
        layers[name] = {"weight": merged.astype(weight.dtype)}
    return {"model": params["model"] | {"layers": layers}}


def logits(config: Tree, params: Tree, adapters: Tree, tokens: jax.Array) -> jax.Array:
    model, size = params["model"], config["hidden_size"] // config["num_attention_heads"]
    speeds = config["rope_theta"] ** -(jnp.arange(0, size, 2) / size)
    angles = jnp.arange(tokens.shape[1])[:, None, None] * speeds

    def norm(own: Tree, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return (y * own["weight"]).astype(x.dtype)

    def rotate(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def layer(x: jax.Array, own: tuple[Tree, Tree]) -> tuple[jax.Array, None]:
        base, lora = own

        def project(name: str, h: jax.Array) -> jax.Array:
            y = h @ base[name]["weight"].T
            if name in lora:
                y += h @ lora[name]["lora_a"].astype(h.dtype) @ lora[name]["lora_b"].astype(h.dtype)
            return y

        h = norm(base["input_layernorm"], x)
        q, k, v = (project(name, h).reshape(*tokens.shape, -1, size) for name in PROJECTIONS[:3])
        heads = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += project("self_attn.o_proj", heads.reshape(x.shape))
        h = norm(base["post_attention_layernorm"], x)
        h = jax.nn.silu(project("mlp.gate_proj", h)) * project("mlp.up_proj", h)
        return x + project("mlp.down_proj", h), None

    table = model["embed_tokens"]["weight"]
    x, _ = jax.lax.scan(jax.checkpoint(layer), table[tokens], (model["layers"], adapters))
    return jnp.matmul(norm(model["norm"], x), table.T, preferred_element_type=jnp.float32)
