"""What a random model is built with: its choices, parameters, mesh and views."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

# The mesh has two devices along each axis: "d" splits the batch, and "m" a hidden layer.
BATCH, TOKENS, WIDTH, DEVICES = 4, 8, 16, 2


@dataclasses.dataclass
class Builder:
    """One run of a model. The same seed makes the same choices, whatever the mesh.

    With no `params` it runs on no mesh, and notes each parameter's shape and spec in `declared`.
    """

    seed: int
    mesh: str
    params: dict | None = None
    dtype: type = jnp.float32

    def __post_init__(self):
        self.rng, self.declared, self.features = random.Random(self.seed), {}, set()
        self.stack, self.own = (), {}

    def pick(self, *options):
        return self.rng.choice(options)

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def one_of(self, table):
        """Picks a function by its name, which the faults' tests search for."""
        self.features.add(name := self.rng.choice(sorted(table)))
        return table[name]

    def on(self, mesh):
        return self.params is not None and self.mesh == mesh

    def param(self, *shape, split=None, size=None, offset=0.0):
        """`shape` is that in a shard_map. The dimension `split` is split along "m"."""
        name = f"p{len(self.declared):03}"
        if split is not None and self.mesh != "shard_map":
            shape = tuple(n * (DEVICES if d == split else 1) for d, n in enumerate(shape))
        size = shape[0] ** -0.5 if size is None else size
        self.declared[name] = shape, self.stack, split, size, offset
        if self.params is None:
            return jnp.zeros(shape, self.dtype)
        return self.own.get(name, self.params[name]).astype(self.dtype)

    def branch(self, fn):
        """`fn` makes the same choices however often JAX traces it, and leaves ours as they are."""
        seed, before = self.rng.random(), dict(self.declared)

        def run(*args):
            outer, known = self.rng, self.declared
            self.rng, self.declared = random.Random(seed), dict(before)
            try:
                return fn(*args)
            finally:
                self.rng, self.declared = outer, known | self.declared

        return run

    def annotated(self, x, hidden=False):
        spec = P("d", *[None] * (x.ndim - 2), "m" if hidden else None)
        kind = self.pick("name", "sharding", "sharding")
        if kind == "name":
            return checkpoint_name(x, "kept")
        if self.on("explicit"):
            return jax.sharding.reshard(x, spec)
        return lax.with_sharding_constraint(x, spec) if self.on("auto") else x

    def viewed(self, x, hidden=False, chance=0.3):
        """x of [batch, tokens, width], perhaps after moves that end where they began."""
        while self.maybe(chance):
            x = self.pick(
                lambda x: x.reshape(-1, x.shape[-1]).reshape(x.shape),
                lambda x: x.swapaxes(1, 2).swapaxes(1, 2),
                lambda x: (
                    x.reshape(*x.shape[:2], 2, -1)
                    .transpose(1, 0, 3, 2)
                    .transpose(1, 0, 3, 2)
                    .reshape(x.shape)
                ),
                lambda x: x[:, None].squeeze(1),
                lambda x: x * 1.0,
                lambda x: x * 2.0 / 2.0,
                lambda x: x.astype(jnp.float32).astype(x.dtype),
                lambda x: self.annotated(x, hidden),
            )(x)
        return x

    def shuffled(self, x):
        """x in another order, with the same shape, which no rule may take for x."""
        batch, tokens, width = x.shape
        return self.pick(
            lambda: x.reshape(batch, 2, -1, width).swapaxes(1, 2).reshape(x.shape),
            lambda: x.reshape(batch, tokens, 2, -1).swapaxes(2, 3).reshape(x.shape),
            lambda: x.swapaxes(1, 2).reshape(batch, -1).reshape(x.shape),
        )()

    def arrays(self):
        """Values for what was declared, as whole arrays, and their specs."""
        rng, params, specs = np.random.default_rng(self.seed), {}, {}
        for name, (shape, stack, split, size, offset) in self.declared.items():
            whole = [
                n * (DEVICES if d == split and self.mesh == "shard_map" else 1)
                for d, n in enumerate(shape)
            ]
            params[name] = np.float32(rng.standard_normal((*stack, *whole)) * size + offset)
            specs[name] = P(
                *[None] * len(stack), *("m" if d == split else None for d in range(len(shape)))
            )
        return params, specs
