"""A training job and its step. Nothing in this folder knows of the plugin."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

# At 0.02, 32 random layers are chaotic, and any rounding doubles the gradient.
_FROZEN_DEVIATION = 0.005
_INT8_DEVIATION = 74


def adamw(rate: float | Array) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))


@dataclasses.dataclass(frozen=True)
class Job:
    """`params` and `frozen` are shapes, and the loss takes `(params, frozen, batch, tuned)`.

    Not `tuned`, it is the program as people write it, which is what the plugin gets. `tuned` is the
    baseline, tuned by hand as far as JAX alone allows: with cuDNN's attention, for example.
    """

    params: PyTree
    batch: dict[str, np.ndarray]  # with a leading axis of microbatches, if there are several
    loss: Callable[[PyTree, PyTree, PyTree, bool], Array]
    frozen: PyTree = dataclasses.field(default_factory=dict)
    microbatches: int = 1
    optimizer: Callable[[float | Array], optax.GradientTransformation] = adamw
    # Tuned experts are one batched matmul over equal groups, which has the model's FLOPs but not
    # its values. JAX's own `ragged_dot` takes 60 times as long.
    has_experts: bool = False

    def gradient(self, tuned: bool, params: PyTree, frozen: PyTree, batch: PyTree) -> PyTree:
        """The loss and its gradient, as means over the microbatches."""

        def of(batch: PyTree) -> PyTree:
            return jax.value_and_grad(self.loss)(params, frozen, batch, tuned)

        if self.microbatches == 1:
            return of(batch)
        zeros = 0.0, optax.tree.zeros_like(params)
        total, _ = jax.lax.scan(lambda total, b: (optax.tree.add(total, of(b)), None), zeros, batch)
        return optax.tree.scale(1 / self.microbatches, total)

    def step(
        self, tuned: bool, state: PyTree, frozen: PyTree, batch: PyTree, rate: Array
    ) -> tuple[PyTree, Array, Array]:
        """The new parameters and moments, the loss, and the gradient's norm."""
        params, moments = state
        value, grads = self.gradient(tuned, params, frozen, batch)
        with jax.named_scope("optimizer"):
            updates, moments = self.optimizer(rate).update(grads, moments, params)
            return (optax.apply_updates(params, updates), moments), value, optax.tree.norm(grads)

    def arrays(self, seed: int = 0) -> tuple[PyTree, PyTree, PyTree]:
        """The parameters, the frozen weights and the batch, on the device."""
        frozen = drawn(self.frozen, _FROZEN_DEVIATION, seed)
        return drawn(self.params, seed=seed), frozen, jax.device_put(self.batch)

    def with_rows(self, rows: int) -> "Job":
        axis = int(self.microbatches > 1)
        batch = {k: x.take(range(rows), axis, mode="wrap") for k, x in self.batch.items()}
        return dataclasses.replace(self, batch=batch)


def drawn(shapes: PyTree, deviation: float = 0.02, seed: int = 0) -> PyTree:
    """Draws each array alone, since compiling a deep model's `init` would take a minute."""
    keys = map(jax.random.key, itertools.count(seed << 16))

    def draw(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> Array:
        name = path[-1].key
        if like.dtype == jnp.int8:
            return jax.random.bits(next(keys), like.shape, jnp.uint8).view(jnp.int8)
        if name.endswith("_step"):
            return jnp.full(like.shape, deviation / _INT8_DEVIATION, like.dtype)
        if like.ndim < 2 or name.endswith(("scale", "gain", "bias")):
            return jnp.full(like.shape, float(name.endswith(("scale", "gain"))), like.dtype)
        return jax.random.normal(next(keys), like.shape, like.dtype) * deviation

    return jax.tree.map_with_path(draw, shapes)


def text(random: np.random.Generator, vocab: int, *shape: int) -> dict[str, np.ndarray]:
    """Tokens follow Zipf's law, as text does."""
    frequency = 1 / np.arange(1, vocab + 1)
    ids = random.choice(vocab, (*shape[:-1], shape[-1] + 1), p=frequency / frequency.sum())
    tokens, targets = ids[..., :-1].astype(np.int32), ids[..., 1:].astype(np.int32)
    return {"tokens": tokens, "targets": targets, "weights": np.ones(shape, np.float32)}
