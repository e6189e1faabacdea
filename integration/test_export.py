"""Exports that Hugging Face Transformers loads, and one that two processes write."""

import json
import os
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.flax import load_file
from tokenizers import Tokenizer

import te_plugin as te

from exports import loaded
from helpers import CURRENT, PER_TOKEN, assert_identical, error, normal

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PINS = ["torch==2.13.0", "transformers==5.27.1", "compressed-tensors==0.21.0", "accelerate"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def in_transformers(cache_folder):
    folder = Path(os.environ.get("TE_PLUGIN_STACKS", cache_folder.parent), "transformers")
    python = folder / "bin" / "python"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            venv.create(folder, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q"]
            subprocess.run([*pip, *PINS], check=True)
            (folder / "done").touch()

    def run(export, tokens, dtype="float32"):
        np.save(export / "tokens.npy", tokens)
        script = HERE / "export_loaders" / "in_transformers.py"
        subprocess.run(
            [python, script, export, dtype, export / "tokens.npy", export / "out"], check=True
        )
        return np.load(export / "out.npz")

    return run


def llama(config, params, tokens):
    """A scan over Llama's layers, or over Qwen3-MoE's. Kernels are [in, out], as Flax has them."""
    size = config["hidden_size"] // config["num_attention_heads"]

    def norm(p, x):
        return (
            x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * p["scale"]
        )

    def rotated(x):
        speeds = config["rope_theta"] ** -(jnp.arange(0, size, 2) / size)
        angles, (a, b) = jnp.arange(x.shape[1])[:, None, None] * speeds, jnp.split(x, 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def mlp(p, x, dot=jnp.dot):
        gate, up = (dot(x, p[name]["kernel"]) for name in ("gate_proj", "up_proj"))
        return dot(jax.nn.silu(gate) * up, p["down_proj"]["kernel"])

    def every_expert(p, x):
        rows, count = x.reshape(-1, x.shape[-1]), config["num_experts"]
        sizes, weights = jnp.full(count, len(rows)), jax.nn.softmax(rows @ p["gate"]["kernel"])
        y = mlp(
            p["experts"], jnp.tile(rows, (count, 1)), lambda *xs: jax.lax.ragged_dot(*xs, sizes)
        )
        return (y.reshape(count, *rows.shape) * weights.T[..., None]).sum(0).reshape(x.shape)

    def layer(x, p):
        h, own = norm(p["input_layernorm"], x), p["self_attn"]
        q, k, v = ((h @ own[f"{n}_proj"]["kernel"]).reshape(*tokens.shape, -1, size) for n in "qkv")
        if "q_norm" in own:
            q, k = norm(own["q_norm"], q), norm(own["k_norm"], k)
        heads = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += heads.reshape(x.shape) @ own["o_proj"]["kernel"]
        h = norm(p["post_attention_layernorm"], x)
        return x + (every_expert if "experts" in p["mlp"] else mlp)(p["mlp"], h), None

    own = params["model"]
    table = own["embed_tokens"]["embedding"]
    return norm(own["norm"], jax.lax.scan(layer, table[tokens], own["layers"])[0]) @ table.T


def tree_of(config, vector, matrix):
    """`vector` and `matrix` make each stack from its name within a layer, and its layer's shape."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    shared, count = width // heads * config["num_key_value_heads"], config.get("num_experts")
    hidden, lead = config["intermediate_size"], [count] if count else []
    sizes = {"q_proj": width, "k_proj": shared, "v_proj": shared, "o_proj": width}
    attention = {n: {"kernel": matrix(f"self_attn.{n}", width, s)} for n, s in sizes.items()}
    shapes = {
        "gate_proj": (width, hidden),
        "up_proj": (width, hidden),
        "down_proj": (hidden, width),
    }
    mlp = {n: {"kernel": matrix(f"mlp.{n}", *lead, *shape)} for n, shape in shapes.items()}
    if count:
        mlp = {"experts": mlp, "gate": {"kernel": matrix("mlp.gate", width, count)}}
        attention |= {n: {"scale": vector(n, width // heads)} for n in ("q_norm", "k_norm")}
    norms = {
        n: {"scale": vector(n, width)} for n in ("input_layernorm", "post_attention_layernorm")
    }
    return {"self_attn": attention, "mlp": mlp, **norms}


def assert_loaded_exactly(found, export):
    expected, experts = loaded(export), "model.layers.1.mlp.experts"
    if f"{experts}.down_proj" in found:
        for joined, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            own = [[expected[f"{experts}.{e}.{n}_proj.weight"] for n in parts] for e in range(2)]
            expected[f"{experts}.{joined}"] = np.stack([np.concatenate(each) for each in own])
    names = [name for name in found if name in expected]
    assert len(names) >= 9
    for name in names:
        np.testing.assert_array_equal(found[name], expected[name].astype(np.float32), name)


def test_smollm2(in_transformers, tmp_path):
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    config = json.loads(Path(shutil.copy(download(SMOL, "config.json"), tmp_path)).read_text())
    stored = load_file(download(SMOL, "model.safetensors"))

    def stack(name, *_):
        layers = range(config["num_hidden_layers"])
        return jnp.stack([stored[f"model.layers.{i}.{name}.weight"].T for i in layers])

    own = {"embed_tokens": {"embedding": stored["model.embed_tokens.weight"]}}
    own |= {"layers": tree_of(config, stack, stack), "norm": {"scale": stored["model.norm.weight"]}}
    params, text = {"model": own}, (HERE.parent / "LICENSE").read_text()
    tokens = np.array(
        [Tokenizer.from_file(download(SMOL, "tokenizer.json")).encode(text).ids[:256]]
    )

    def model(params, tokens):
        return llama(config, jax.tree.map(lambda x: x.astype(jnp.float32), params), tokens)

    swapped = te.swap_function(model, PER_TOKEN)
    te.export(tmp_path, swapped, params, tokens)
    assert loaded(tmp_path).keys() == stored.keys()
    found = in_transformers(tmp_path, tokens)
    assert found["in_fp8"] == 7 * 30
    assert_loaded_exactly(found, tmp_path)

    # Each side differs by its own rounding from a run of those weights that rounds no activation.
    stored = loaded(tmp_path)
    unrounded = {"model": own | {"layers": tree_of(config, stack, stack)}}
    runs = jax.jit(model)(unrounded, tokens), jax.jit(swapped)(params, tokens), found["logits"]
    exact, ours, theirs = (jax.nn.log_softmax(logits) for logits in runs)
    print(f"rounding {error(ours, exact):.4f}, difference {error(theirs, ours):.4f}")
    assert error(theirs, ours) < 2 * error(ours, exact) < 0.1


TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2}
CASES = {
    "a tied head in FP8": ({}, CURRENT, [{"match": "embed", "recipe": CURRENT}]),
    "blocks and rows": (
        {"intermediate_size": 320},
        "Float8BlockScaling",
        [{"match": "attn", "recipe": "Float8RowwiseScaling"}],
    ),
    "MXFP8": ({}, "MXFP8BlockScaling", []),
    "experts": (
        EXPERTS | {"moe_intermediate_size": 384},
        PER_TOKEN,
        [{"match": "gate$", "recipe": "BF16"}],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_scheme(case, in_transformers, tmp_path):
    changes, recipe, rules = CASES[case]
    config, seeds = TINY | changes, iter(range(99))
    layers = tree_of(
        config,
        lambda _, size: 1 + normal(next(seeds), 2, size, dtype=jnp.bfloat16, scale=0.1),
        lambda _, *shape: normal(next(seeds), 2, *shape, scale=0.04),
    )
    table, norm = {"embedding": normal(100, 128, 256)}, {"scale": jnp.ones(256)}
    params = {"model": {"embed_tokens": table, "layers": layers, "norm": norm}}
    model = te.swap_function(lambda *xs: llama(config, *xs), {"recipe": recipe, "rules": rules})
    tokens = np.arange(128)[None]
    (tmp_path / "config.json").write_text(json.dumps(config))
    te.export(tmp_path, model, params, tokens)
    # Transformers decodes MXFP8 to bfloat16, whatever the model's dtype.
    found = in_transformers(tmp_path, tokens, "bfloat16" if case == "MXFP8" else "float32")
    assert_loaded_exactly(found, tmp_path)
    # Each side's E4M3 moves an input by 2.7% on average.
    assert error(found["logits"], jax.jit(model)(params, tokens)) < 0.027 * 2**0.5


TWO_PROCESSES = """
import sys, jax, numpy as np, te_plugin as te
address, count, number, folder = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2 // int(count))
if count == "2":
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
split = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
w = np.random.default_rng(0).standard_normal((64, 32), np.float32)
placed = jax.make_array_from_callback(w.shape, split, w.__getitem__)
model = te.swap_function(lambda p, x: x @ p["dense"], "Float8CurrentScaling")
te.export(folder, model, {"dense": placed, "other": placed}, w.T)
"""


def test_two_processes_write_what_one_does(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", TWO_PROCESSES, address, *own, tmp_path / own[0]], env=env
        )
        for own in ("10", "20", "21")
    ]
    try:
        assert [run.wait(120) for run in runs] == [0, 0, 0]
    finally:
        for run in runs:
            run.kill()
    assert_identical(loaded(tmp_path / "2"), loaded(tmp_path / "1"))
