"""A quantized `dot_general` for layers that make their own weights."""

import functools
from typing import Any

import jax
from flax import linen as nn
from jax import lax

from te_plugin.config import Config, parse
from te_plugin.flax import metas
from te_plugin.flax.context import audit_in_force, swap_in_force
from te_plugin.frontends import linen
from te_plugin.frontends.calls import run_swapped
from te_plugin.passes.audit import RuleAudit
from te_plugin.passes.driver import Swap
from te_plugin.runtime import private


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
            rules = RuleAudit(swap.settings) if own else audit_in_force.get()
            if swap.settings.rules and rules:
                # Any module with a parameter may have such a wrapper.
                modules = {
                    keys[:-1] for keys in linen.parameter_paths(private.outermost_linen_variables())
                }
                rules.know([path, *("/".join((*keys, self.path[-1])) for keys in modules)])
            swapped = functools.partial(
                run_swapped, product, [kernel], [path], swap, type(self).__name__, rules
            )
            return metas.run(swap.settings, states, swapped)

    return TEWrapper_dot_general
