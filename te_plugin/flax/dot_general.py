"""A quantized `dot_general` for layers that make their own weights."""

from typing import Any

import jax
from flax import linen as nn
from jax import lax

from te_plugin.config import Config, parse
from te_plugin.flax import metas
from te_plugin.flax.context import swap_in_force
from te_plugin.surgery import linen
from te_plugin.surgery.rewrite import Swap, run_swapped


def make_dot_general_cls(quantization_recipe: Config | None) -> type[nn.Module]:
    """A module class for `nn.Dense(dot_general_cls=...)`, whose second operand is the weight.

    With None for a recipe it follows `te.autocast`. Delayed-scaling state is kept in the
    collection `_overwrite_with_gradient`.
    """
    own = None if quantization_recipe is None else Swap(parse(quantization_recipe))

    # Flax names the collection's entries after the class.
    class TEWrapper_dot_general(nn.Module):  # noqa: N801
        @nn.compact
        def __call__(self, x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
            def product(kernel: jax.Array) -> jax.Array:
                return lax.dot_general(x, kernel.astype(x.dtype), *args, **kwargs)

            swap, path = own or swap_in_force.value, "/".join(self.path)
            if swap is None or linen.is_taken_over():
                return product(kernel)
            if self.is_initializing():
                metas.declare(self, metas.OVERWRITTEN, swap.settings, path, "kernel")
                return product(kernel)
            stored = self.variables.get(metas.OVERWRITTEN)
            states = {path: metas.state_of(stored, swap.settings, path, "kernel")} if stored else {}
            return metas.run(
                swap.settings, states, lambda: run_swapped(product, [kernel], [path], swap)
            )

    return TEWrapper_dot_general
