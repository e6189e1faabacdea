"""What the demo's commands share: the checked config, the stock model and its loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from omegaconf import DictConfig

import te_plugin as te
from te_plugin.demo.model import Attention, Decoder
from te_plugin.errors import UsageError

_COUNTS = {
    "model": ("layers", "width", "mlp_width", "heads", "context"),
    "train": ("steps", "batch_size"),
}
_BALANCE_WEIGHT = 0.01


def _experts(model: DictConfig) -> tuple[int, int]:
    """A model file of the user's own need not mention experts."""
    return model.get("experts", 0), model.get("experts_per_token", 2)


def _check(cfg: DictConfig) -> None:
    def require(key: str, value: Any, valid: bool, expected: str) -> None:
        if not valid:
            raise UsageError(f"{key} is {value!r}. Give {expected}.")

    for section, keys in _COUNTS.items():
        for key in keys:
            value = cfg[section][key]
            require(
                f"{section}.{key}",
                value,
                type(value) is int and value > 0,
                "a whole number above 0",
            )
    seed, rate, share = cfg.train.seed, cfg.train.learning_rate, cfg.train.warmup_share
    require("train.seed", seed, type(seed) is int and 0 <= seed < 2**32, "a whole number from 0")
    require(
        "train.learning_rate", rate, type(rate) in (int, float) and rate > 0, "a number above 0"
    )
    require(
        "train.warmup_share",
        share,
        type(share) in (int, float) and 0 <= share < 1,
        "0 or more, below 1",
    )
    width, pairs = cfg.model.width, 2 * cfg.model.heads
    require("model.width", width, width % pairs == 0, f"a multiple of twice model.heads, {pairs}")
    experts, per_token = _experts(cfg.model)
    require("model.experts", experts, type(experts) is int and experts >= 0, "0 or more")
    require(
        "model.experts_per_token",
        per_token,
        not experts or (type(per_token) is int and 0 < per_token <= experts),
        f"a whole number from 1 to model.experts, {experts}",
    )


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
        return Decoder(
            size.layers, size.width, size.mlp_width, size.heads, attention, *_experts(size)
        )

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

    def init(self, model: nn.Module) -> Any:
        tokens = jnp.zeros((1, self.cfg.model.context), jnp.int32)
        return model.init(jax.random.key(self.cfg.train.seed), tokens)["params"]


def next_byte_loss(model: nn.Module, params: Any, batch: jax.Array) -> jax.Array:
    """The mean cross-entropy. The experts' balance adds to its gradient, and not to its value."""
    logits, sown = model.apply({"params": params}, batch[:, :-1], mutable="balance")
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
    for term in jax.tree.leaves(sown):
        loss += _BALANCE_WEIGHT * (term - jax.lax.stop_gradient(term))
    return loss
