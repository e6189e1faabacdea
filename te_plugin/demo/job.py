"""What the demo's commands share: the checked config, the stock model and its loss."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PyTree
from omegaconf import DictConfig, OmegaConf

import te_plugin as te
from te_plugin.demo.loss import Batch, Packed, next_token_loss
from te_plugin.demo.model import VOCABULARY, Attention, Decoder
from te_plugin.demo.tokenizer import Tokenizer
from te_plugin.errors import UsageError

# Its earlier name.
next_byte_loss = next_token_loss

# A table that grows does so in steps of this many rows, which suits GEMM kernels.
_ROWS = 128
_MOST = 2**31 - 1
# The lowest and highest value of each.
_WHOLE_NUMBERS = {
    "model.layers": (1, 1024),
    "model.width": (1, _MOST),
    "model.mlp_width": (1, _MOST),
    "model.heads": (1, _MOST),
    "model.vocabulary": (1, _MOST),
    "model.experts": (0, _MOST),
    "model.experts_per_token": (1, _MOST),
    "model.context": (1, _MOST),
    "train.steps": (1, _MOST),
    "train.batch_size": (1, _MOST),
    "train.seed": (0, 2**32 - 1),
    "train.checkpoint_every": (0, _MOST),
    "train.monitor_every": (0, _MOST),
}


def _check(cfg: DictConfig) -> None:
    def require(key: str, valid: Callable[[Any], bool], expected: str) -> None:
        if not valid(value := OmegaConf.select(cfg, key)):
            raise UsageError(f"{key} is {value!r}. Give {expected}.")

    def whole(low: int, high: int) -> Callable[[object], bool]:
        return lambda value: type(value) is int and low <= value <= high

    def real(value: object) -> bool:
        return (type(value) is int or type(value) is float) and math.isfinite(value)

    for key, (low, high) in _WHOLE_NUMBERS.items():
        require(key, whole(low, high), f"a whole number from {low} to {high:,}")
    require("train.learning_rate", lambda rate: real(rate) and rate > 0, "a number above 0")
    for key in ("train.warmup_share", "data.held_out"):
        require(key, lambda share: real(share) and 0 <= share < 1, "0 or more, below 1")
    for key in ("train.resume", "data.packed", "data.repeat", "data.raw"):
        require(key, lambda value: type(value) is bool, "true or false")
    require("data.text_field", lambda name: type(name) is str, "the name of a JSON field")
    require("train.schedule", lambda name: name in ("cosine", "wsd"), "cosine or wsd")
    require(
        "data.tokenizer",
        lambda name: name is None or (type(name) is str and name != ""),
        "the path of a tokenizer.json, or leave the key out to train on bytes",
    )
    heads = cfg.model.heads
    require(
        "model.kv_heads",
        lambda n: n is None or (whole(1, heads)(n) and heads % n == 0),
        f"a divisor of model.heads, {heads}, or null for as many",
    )
    pairs, experts = 2 * heads, cfg.model.experts
    require("model.width", lambda n: n % pairs == 0, f"a multiple of twice model.heads, {pairs}")
    if experts:
        require("model.experts_per_token", whole(1, experts), f"at most model.experts, {experts}")


def best_attention(head_width: int, tokens: int) -> Attention:
    """cuDNN's flash attention, where it runs."""
    cudnn = te.capabilities().cudnn_version or ()
    fits = head_width % 8 == 0 and head_width <= 128 and tokens % 2 == 0
    return "cudnn" if te.is_bf16_supported() and cudnn >= (9,) and fits else "xla"


@dataclasses.dataclass(frozen=True)
class Job:
    cfg: DictConfig

    def __post_init__(self) -> None:
        _check(self.cfg)
        if self.vocabulary > _MOST:
            raise UsageError(
                f"data.tokenizer {self.cfg.data.tokenizer!r} has ids that do not fit 32-bit "
                "integers. Name a tokenizer whose ids count up from 0."
            )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        name = self.cfg.data.tokenizer
        return None if name is None else Tokenizer(name)

    @property
    def vocabulary(self) -> int:
        """The rows of the embedding: `model.vocabulary`, or more if the ids need them."""
        given, needed = (
            self.cfg.model.vocabulary,
            self.tokenizer.size if self.tokenizer else VOCABULARY,
        )
        return given if given >= needed else -(-needed // _ROWS) * _ROWS

    @property
    def kv_heads(self) -> int:
        return self.cfg.model.kv_heads or self.cfg.model.heads

    @property
    def packed(self) -> bool:
        return self.cfg.data.packed

    @property
    def stock_model(self) -> Decoder:
        size = self.cfg.model
        attention = best_attention(size.width // size.heads, size.context)
        experts = size.experts, size.experts_per_token
        sizes = size.layers, size.width, size.mlp_width, size.heads, attention, *experts
        return Decoder(*sizes, kv_heads=self.kv_heads, vocabulary=self.vocabulary)

    def swapped_loss(
        self, stock: Decoder, config: DictConfig
    ) -> Callable[[PyTree[Array], Batch], jax.Array]:
        """The loss of `(params, batch)` under a `te` config. Both ways name the layers alike."""
        if self.vocabulary == VOCABULARY and not self.packed:
            return functools.partial(next_token_loss, te.swap(stock, config))
        # A large head's logits are costly, and the pass can fuse only a loss that it sees.
        return te.swap_function(functools.partial(next_token_loss, stock), config)

    @property
    def window(self) -> int:
        """A sample has one more token than the context, for the last target."""
        return self.cfg.model.context + 1

    @property
    def tokens_per_step(self) -> int:
        return self.cfg.train.batch_size * self.cfg.model.context

    @property
    def batch_shape(self) -> PyTree[jax.ShapeDtypeStruct]:
        rows: PyTree = jax.ShapeDtypeStruct((self.cfg.train.batch_size, self.window), jnp.int32)
        return Packed(rows, rows) if self.packed else rows

    def init(self, model: nn.Module) -> PyTree[Array]:
        tokens = jax.ShapeDtypeStruct((1, self.cfg.model.context), jnp.int32)
        key = jax.random.key(self.cfg.train.seed)
        return model.lazy_init(key, tokens, mutable="params")["params"]
