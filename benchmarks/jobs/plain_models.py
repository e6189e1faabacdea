"""Five jobs at published widths, in plain JAX. `small` gives the same idioms at a CPU's size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from benchmarks.jobs import plain_layers
from benchmarks.jobs.job import Job, text
from benchmarks.jobs.plain_layers import (
    BF16,
    F32,
    attention,
    cross_entropy,
    heads,
    layers,
    linear,
    merged,
    rms,
    rope,
    swiglu,
)

Shapes = dict[str, tuple[int, ...]]


def _arrays(shapes: Shapes, *stack: int, dtype: PyTree = F32) -> dict[str, PyTree]:
    return {name: jax.ShapeDtypeStruct((*stack, *shape), dtype) for name, shape in shapes.items()}


def _gains(width: int, *names: str) -> Shapes:
    return {f"{name}_gain": (width,) for name in names}


def _mlp(d: int, f: int, *stack: int, prefix: str = "") -> Shapes:
    return {prefix + name: (*stack, d, f) for name in ("gate", "up")} | {
        prefix + "down": (*stack, f, d)
    }


def _ends(vocab: int, d: int) -> Shapes:
    return {"embed": (vocab, d), "lm_head": (d, vocab)}


def lora(small: bool, int8: bool = False) -> Job:
    """All of Llama 3.1 8B, frozen, with adapters of rank 16 on every projection. Rows are padded.

    The base is in bfloat16, or in int8 with a step for each column.
    """
    full = 4, 2048, 32, 4096, 14336, 128, 1024, 128256
    rows, seq, depth, d, f, head, kv, vocab = (2, 32, 2, 64, 128, 16, 32, 96) if small else full
    sizes = {"q": (d, d), "k": (d, kv), "v": (d, kv), "o": (d, d)} | _mlp(d, f)
    steps = {f"{name}_step": size[1:] for name, size in sizes.items() if int8}
    base = _arrays(sizes, depth, dtype=jnp.int8 if int8 else BF16)
    base |= _arrays(steps | _gains(d, "first", "second"), depth, dtype=BF16)
    frozen = {"layers": base, **_arrays(_ends(vocab, d) | _gains(d, "last"), dtype=BF16)}
    params = {name: _arrays({"a": (k, 16), "b": (16, n)}, depth) for name, (k, n) in sizes.items()}
    batch, place = text(np.random.default_rng(0), vocab, rows, seq), np.arange(seq)
    batch["valid"] = place < np.linspace(0.6 * seq, seq, rows)[:, None]
    batch["weights"] = (batch["valid"] & (place >= seq // 4)).astype(np.float32)

    def loss(params: PyTree, frozen: PyTree, batch: PyTree, tuned: bool) -> Array:
        def layer(x: Array, both: PyTree) -> Array:
            base, adapters = both

            def project(name: str, h: Array) -> Array:
                weight = base[name] * base[f"{name}_step"] if int8 else base[name]
                adapter = adapters[name]
                return linear(h, weight) + 2.0 * linear(linear(h, adapter["a"]), adapter["b"])

            h = rms(x, base["first_gain"])
            q, k, v = (heads(project(name, h), head) for name in "qkv")
            x = x + project("o", merged(attention(rope(q), rope(k), v, tuned, mask=batch["valid"])))
            h = rms(x, base["second_gain"])
            return x + project("down", jax.nn.silu(project("gate", h)) * project("up", h))

        x = layers(layer, frozen["embed"][batch["tokens"]], (frozen["layers"], params))
        return cross_entropy(linear(rms(x, frozen["last_gain"]), frozen["lm_head"]), batch)

    return Job(params, batch, loss, frozen)


def speedrun(small: bool) -> Job:
    """A narrow GPT with squared ReLU, norms with no gain, Muon, and four microbatches to a step."""
    full = 4, 8, 2048, 20, 1280, 128, 65536
    micro, rows, seq, depth, d, head, vocab = (2, 2, 32, 2, 64, 16, 96) if small else full
    sizes: Shapes = {**dict.fromkeys("qkvo", (d, d)), "up": (d, 4 * d), "down": (4 * d, d)}
    params = {"layers": [_arrays(sizes)] * depth, **_arrays(_ends(vocab, d))}

    def loss(params: PyTree, _: PyTree, batch: PyTree, tuned: bool) -> Array:
        x = rms(params["embed"][batch["tokens"]].astype(BF16))
        for p in params["layers"]:
            h = rms(x)
            q, k, v = (heads(linear(h, p[name]), head) for name in "qkv")
            x = x + linear(merged(attention(rms(rope(q)), rms(rope(k)), v, tuned)), p["o"])
            x = x + linear(jnp.square(jax.nn.relu(linear(rms(x), p["up"]))), p["down"])
        logits = linear(rms(x), params["lm_head"]).astype(F32)
        return cross_entropy(15 * jnp.tanh(logits / 15), batch)

    batch = text(np.random.default_rng(0), vocab, micro, rows, seq)
    return Job(params, batch, loss, microbatches=micro, optimizer=plain_layers.muon)


def hybrid(small: bool) -> Job:
    """Half of Qwen3.5 2B's layers: three of gated delta rule to each one of gated attention."""
    full = 2, 8192, 3, 2048, 6144, 16, 128, 256, 248320, 64
    toy = 2, 32, 2, 64, 128, 4, 16, 32, 96, 16
    rows, seq, periods, d, f, n, head, wide, vocab, chunk = toy if small else full
    mlp, inner = _mlp(d, f) | _gains(d, "first", "second"), n * head
    recurrent = mlp | {"qkv": (d, 3 * inner), "z": (d, inner), "a": (d, n), "b": (d, n)}
    recurrent |= {"conv": (4, 1, 3 * inner), "a_log_bias": (n,), "dt_bias": (n,)}
    recurrent |= {"out_gain": (head,), "o": (inner, d)}
    gated = mlp | {"q": (d, 2 * d), "k": (d, 2 * wide), "v": (d, 2 * wide), "o": (d, d)}
    params = {
        "recurrent": _arrays(recurrent, periods, 3),
        "full": _arrays(gated | _gains(wide, "q", "k"), periods),
        **_arrays({"embed": (vocab, d), "last_gain": (d,)}),
    }

    def loss(params: PyTree, _: PyTree, batch: PyTree, tuned: bool) -> Array:
        def with_mlp(x: Array, p: PyTree) -> Array:
            return x + swiglu(rms(x, p["second_gain"]), p["gate"], p["up"], p["down"])

        def recurrent_layer(x: Array, p: PyTree) -> Array:
            h = rms(x, p["first_gain"])
            mixed, z = linear(h, p["qkv"]), heads(linear(h, p["z"]), head)
            rate = -jnp.exp(p["a_log_bias"] - 3)
            log_decay = rate * jax.nn.softplus(linear(h, p["a"]).astype(F32) + p["dt_bias"])
            beta = jax.nn.sigmoid(linear(h, p["b"]))
            with jax.named_scope("recurrence"):
                mixed = plain_layers.short_convolution(mixed, p["conv"].astype(BF16), tuned)
                q, k, v = jnp.split(heads(jax.nn.silu(mixed), head), 3, 2)
                q, k = (
                    a * lax.rsqrt((a.astype(F32) ** 2).sum(-1, keepdims=True) + 1e-6)
                    for a in (q, k)
                )
                y = plain_layers.delta_rule(q, k, v, log_decay, beta, chunk)
                y = rms(y, p["out_gain"]) * jax.nn.silu(z)
            return with_mlp(x + linear(merged(y), p["o"]), p)

        def full_layer(x: Array, p: PyTree) -> Array:
            h = rms(x, p["first_gain"])
            q, gate = jnp.split(heads(linear(h, p["q"]), 2 * wide), 2, -1)
            k, v = (heads(linear(h, p[name]), wide) for name in "kv")
            q, k = (
                jnp.concatenate([rope(a[..., : wide // 4]), a[..., wide // 4 :]], -1)
                for a in (rms(q, p["q_gain"]), rms(k, p["k_gain"]))
            )
            y = attention(q, k, v, tuned) * jax.nn.sigmoid(gate)
            return with_mlp(x + linear(merged(y), p["o"]), p)

        def period(x: Array, p: PyTree) -> tuple[Array, None]:
            x = layers(recurrent_layer, x, p[0])
            return jax.checkpoint(full_layer, prevent_cse=False)(x, p[1]), None

        x = params["embed"][batch["tokens"]].astype(BF16)
        x = lax.scan(period, x, (params["recurrent"], params["full"]))[0]
        return cross_entropy(linear(rms(x, params["last_gain"]), params["embed"].T), batch)

    return Job(params, text(np.random.default_rng(0), vocab, rows, seq), loss)


def deepseek(small: bool) -> Job:
    """Three layers of DeepSeek-V2-Lite: latent attention, 6 of 64 experts, and 2 shared ones."""
    full = 4, 4096, 3, 2048, 16, 128, 64, 512, 64, 6, 1408, 102400
    toy = 2, 32, 2, 64, 4, 16, 16, 32, 4, 2, 32, 96
    rows, seq, depth, d, n, head, rotary, latent, experts, picks, f, vocab = toy if small else full
    sizes = _gains(d, "first", "second") | _gains(latent, "latent") | {"router": (d, experts)}
    sizes |= {"q": (d, n * (head + rotary)), "o": (n * head, d)}
    sizes |= {"kv_down": (d, latent + rotary), "kv_up": (latent, 2 * n * head)}
    sizes |= _mlp(d, f, experts) | _mlp(d, 2 * f, prefix="shared_")
    params = {"layers": [_arrays(sizes)] * depth, **_arrays(_ends(vocab, d) | _gains(d, "last"))}

    def loss(params: PyTree, _: PyTree, batch: PyTree, tuned: bool) -> Array:
        def routed(h: Array, p: PyTree) -> Array:
            weights, chosen = lax.top_k(jax.nn.softmax(h.astype(F32) @ p["router"]), picks)
            order = jnp.argsort(chosen.ravel())
            counts = jnp.bincount(chosen.ravel(), length=experts)

            def project(h: Array, w: Array) -> Array:
                if tuned:
                    return linear(h.reshape(experts, -1, h.shape[-1]), w).reshape(-1, w.shape[-1])
                return lax.ragged_dot(h, w.astype(BF16), counts)

            h = h[order // picks]
            h = project(jax.nn.silu(project(h, p["gate"])) * project(h, p["up"]), p["down"])
            h = h[jnp.argsort(order)].reshape(-1, picks, d)
            return (h * weights[..., None]).sum(1).astype(BF16)

        x = params["embed"][batch["tokens"]].astype(BF16)
        for p in params["layers"]:
            h = rms(x, p["first_gain"])
            q, q_rotary = jnp.split(heads(linear(h, p["q"]), head + rotary), [head], -1)
            compressed, k_rotary = jnp.split(linear(h, p["kv_down"]), [latent], -1)
            kv = linear(rms(compressed, p["latent_gain"]), p["kv_up"])
            k, v = jnp.split(heads(kv, 2 * head), 2, -1)
            k_rotary = jnp.broadcast_to(rope(k_rotary[:, :, None]), q_rotary.shape)
            k, q = jnp.concatenate([k, k_rotary], -1), jnp.concatenate([q, rope(q_rotary)], -1)
            x = x + linear(merged(attention(q, k, v, tuned)), p["o"])
            h = rms(x, p["second_gain"])
            with jax.named_scope("experts"):
                x = x + routed(h.reshape(-1, d), p).reshape(x.shape)
                x = x + swiglu(h, p["shared_gate"], p["shared_up"], p["shared_down"])
        return cross_entropy(linear(rms(x, params["last_gain"]), params["lm_head"]), batch)

    return Job(params, text(np.random.default_rng(0), vocab, rows, seq), loss, has_experts=True)


def video(small: bool) -> Job:
    """Six layers of Wan 2.1 1.3B on one clip: no mask, cross attention, and complex rotations."""
    full = 32760, 512, 6, 1536, 8960, 128
    seq, words, depth, d, f, head = (40, 16, 2, 64, 128, 16) if small else full
    sizes: Shapes = {f"{kind}_{name}": (d, d) for kind in ("self", "cross") for name in "qkvo"}
    sizes |= {"up": (d, f), "down": (f, d)}
    sizes |= {f"{name}_bias": size[1:] for name, size in sizes.items()}
    sizes |= _gains(d, "self_q", "self_k", "cross_q", "cross_k", "cross") | {"table": (6, d)}
    ends: Shapes = {"patches": (64, d), "words": (256, d), "time": (256, 6 * d), "out": (d, 64)}
    params = {"layers": _arrays(sizes, depth), **_arrays(ends)}
    inputs: Shapes = {"noisy": (seq, 64), "noise": (seq, 64), "words": (words, 256), "time": (256,)}
    random = np.random.default_rng(0)
    batch = {name: random.standard_normal((1, *size), np.float32) for name, size in inputs.items()}

    def loss(params: PyTree, _: PyTree, batch: PyTree, tuned: bool) -> Array:
        x = linear(batch["noisy"].astype(BF16), params["patches"])
        context, time = (linear(batch[a].astype(BF16), params[a]) for a in ("words", "time"))
        half = head // 2
        turn = jnp.exp(1j * jnp.arange(seq)[:, None, None] * 1e4 ** (-jnp.arange(half) / half))

        def rotated(a: Array) -> Array:
            z = lax.complex(a[..., ::2].astype(F32), a[..., 1::2].astype(F32)) * turn
            return jnp.stack([z.real, z.imag], -1).reshape(a.shape).astype(BF16)

        def normed(x: Array) -> Array:
            return jax.nn.standardize(x.astype(F32), epsilon=1e-6)

        def layer(x: Array, p: PyTree) -> Array:
            def project(name: str, h: Array) -> Array:
                return linear(h, p[name]) + p[f"{name}_bias"].astype(BF16)

            def attend(kind: str, h: Array, source: Array, place: Callable[..., Array]) -> Array:
                q, k = (
                    place(heads(rms(project(name, a), p[f"{name}_gain"]), head))
                    for name, a in ((f"{kind}_q", h), (f"{kind}_k", source))
                )
                v = heads(project(f"{kind}_v", source), head)
                return project(f"{kind}_o", merged(attention(q, k, v, tuned, causal=False)))

            m = jnp.split(p["table"] + time.reshape(-1, 6, d), 6, 1)
            h = (normed(x) * (1 + m[0]) + m[1]).astype(BF16)
            x = (x + attend("self", h, h, rotated) * m[2]).astype(BF16)
            h = (normed(x) * p["cross_gain"]).astype(BF16)
            x = x + attend("cross", h, context, lambda a: a)
            h = (normed(x) * (1 + m[3]) + m[4]).astype(BF16)
            return (x + project("down", jax.nn.gelu(project("up", h))) * m[5]).astype(BF16)

        out = linear(rms(layers(layer, x, params["layers"])), params["out"])
        return jnp.square(out.astype(F32) - batch["noise"]).mean()

    return Job(params, batch, loss)
