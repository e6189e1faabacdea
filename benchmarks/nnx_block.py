"""The block in NNX. It stands apart because NNX does not import beside every jax."""

import jax
from flax import nnx
from jaxtyping import PyTree

import te_plugin as te
from benchmarks.steps import BlockSteps, step_of
from benchmarks.workloads import BF16, NORMS, Size, block
from te_plugin.config import Config
from te_plugin.demo.timing import CompiledStep


class NnxBlock(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.size = size
        for name in NORMS:
            norm = nnx.RMSNorm if size.llama else nnx.LayerNorm
            setattr(self, name, norm(size.width, dtype=BF16, rngs=rngs))
        for name, shape in size.projections.items():
            setattr(self, name, nnx.Linear(*shape, use_bias=not size.llama, dtype=BF16, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        return block(self.size, lambda name, x: getattr(self, name)(x), x)


def nnx_step(steps: BlockSteps, config: Config) -> CompiledStep:
    abstract = nnx.eval_shape(lambda: NnxBlock(steps.size, nnx.Rngs(0)))
    graph, state = nnx.split(te.swap(abstract, config))

    def apply(params: PyTree, x: jax.Array) -> jax.Array:
        arrays = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(params))
        return nnx.merge(graph, arrays)(x)

    return step_of(apply, steps.params, steps.x, steps.dy)
