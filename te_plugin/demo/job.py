"""What the demo's commands share: the checked config, the stock model and its loss."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array, PyTree
from omegaconf import DictConfig, OmegaConf

import te_plugin as te
from te_plugin.demo.model import Attention, Decoder
from te_plugin.errors import UsageError

_BALANCE_WEIGHT = 0.01
_MOST = 2**31 - 1
# The lowest and highest value of each.
_WHOLE_NUMBERS = {
    "model.layers": (1, 1024),
    "model.width": (1, _MOST),
    "model.mlp_width": (1, _MOST),
    "model.heads": (1, _MOST),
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
    require("train.resume", lambda value: type(value) is bool, "true or false")
    pairs, experts = 2 * cfg.model.heads, cfg.model.experts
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

    @property
    def stock_model(self) -> Decoder:
        size = self.cfg.model
        attention = best_attention(size.width // size.heads, size.context)
        experts = size.experts, size.experts_per_token
        return Decoder(size.layers, size.width, size.mlp_width, size.heads, attention, *experts)

    @property
    def window(self) -> int:
        """A sample has one more byte than the context, for the last target."""
        return self.cfg.model.context + 1

    @property
    def tokens_per_step(self) -> int:
        return self.cfg.train.batch_size * self.cfg.model.context

    @property
    def batch_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.cfg.train.batch_size, self.window), jnp.int32)

    def init(self, model: nn.Module) -> PyTree[Array]:
        tokens = jax.ShapeDtypeStruct((1, self.cfg.model.context), jnp.int32)
        key = jax.random.key(self.cfg.train.seed)
        return model.lazy_init(key, tokens, mutable="params")["params"]


def next_byte_loss(model: nn.Module, params: PyTree[Array], batch: jax.Array) -> jax.Array:
    """The mean cross-entropy. The experts' balance adds to its gradient, and not to its value."""
    logits, sown = model.apply({"params": params}, batch[:, :-1], mutable="balance")
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
    for term in jax.tree.leaves(sown):
        loss += _BALANCE_WEIGHT * (term - jax.lax.stop_gradient(term))
    return loss
