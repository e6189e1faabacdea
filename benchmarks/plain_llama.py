"""Trains `llama1b` with the step of whole_steps.py, as a script that knows nothing of the plugin.

te-plugin run --config benchmarks/ours_head.yaml -m benchmarks.plain_llama

Compare its time with that of `ours_head` in whole_steps.py. Left stock, its attention does not fit
a GPU.
"""

import argparse
import functools
import os
import statistics
import time

import jax
import optax
from flax import linen as nn
from jaxtyping import Array, PyTree

from benchmarks.whole_models import SIZES, batch_of, loss_of, model_of, random_params, shrunk

_ROUNDS, _STEPS = 5, 4


def _optimizer(rate: float | Array) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(model: nn.Module, state: PyTree, batch: dict[str, Array], rate: Array) -> PyTree:
    def loss(params: PyTree[Array]) -> Array:
        return loss_of(model.apply(params, batch), batch)  # type: ignore[arg-type]

    params, moments = state
    value, grads = jax.value_and_grad(loss)(params)
    updates, moments = _optimizer(rate).update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), value, optax.tree.norm(grads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="a toy size, for a CPU")
    sizes = shrunk(SIZES["llama1b"]) if parser.parse_args().rehearse else SIZES["llama1b"]
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", ".93")
    model, batch = model_of(sizes, "xla"), jax.device_put(batch_of(sizes))
    params = random_params(jax.eval_shape(model.init, jax.random.key(0), batch))
    state, times = (params, _optimizer(0.0).init(params)), []
    # The first round compiles, and gives the later ones their scales.
    for _ in range(1 + _ROUNDS):
        state = jax.block_until_ready(_step(model, state, batch, 0.0))[0]
        start = time.perf_counter()
        for _ in range(_STEPS):
            state, loss, norm = _step(model, state, batch, 0.0)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / _STEPS * 1e3)
    ms = statistics.median(times[1:])
    print(f"{jax.devices()[0].device_kind}: {ms:.1f} ms, loss {loss:.4f}, gradient norm {norm:.3f}")


if __name__ == "__main__":
    main()
