"""Times steps against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

import te_plugin as te


class CompiledStep:
    """A compiled `step(*args)`. Each call carries its delayed-scaling state to the next."""

    def __init__(self, step: Callable[..., PyTree[Array]], *args: PyTree[Array]) -> None:
        self._args, self._scales = args, te.init_scales(step, *args)
        start = time.perf_counter()
        scaled = (
            te.with_scales(step) if self._scales else lambda scales, *args: (step(*args), scales)
        )
        self.compiled = jax.jit(scaled, donate_argnums=0).lower(self._scales, *args).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> PyTree[Array]:
        result, self._scales = self.compiled(self._scales, *self._args)
        return result

    @property
    def temporary_mib(self) -> float:
        memory = self.compiled.memory_analysis()
        assert memory is not None
        return memory.temp_size_in_bytes / 2**20


def sustained_ms(run: Callable[[], object], steps: int) -> float:
    """The mean time of back-to-back calls, with the device idle at the start and waited for."""
    jax.block_until_ready(run())
    start = time.perf_counter()
    for _ in range(steps):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / steps * 1e3


def interleaved_ms(
    runs: Mapping[str, Callable[[], object]], rounds: int = 5, steps: int = 15
) -> dict[str, float]:
    """Each run's median over rounds in which they take turns, so that drift hits all alike.

    The order changes, because a card at its power limit is slowed by whatever ran before.
    """
    orders = (random.Random(seed).sample(list(runs), len(runs)) for seed in range(rounds))
    samples = [{name: sustained_ms(runs[name], steps) for name in order} for order in orders]
    return {name: statistics.median(sample[name] for sample in samples) for name in runs}


@jax.jit
def relative_error(actual: PyTree[Array], desired: PyTree[Array]) -> jax.Array:
    """The norm of the difference of two pytrees, over the norm of the second."""

    def squares(tree: PyTree[Array]) -> jax.Array | int:
        return sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(tree))

    return jnp.sqrt(squares(jax.tree.map(jnp.subtract, actual, desired)) / squares(desired))
