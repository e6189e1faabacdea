"""A chain: stages strung together by activations, with a norm or an activation in front.

It runs the stages' own halves in order. What passes between them is a source, so an activation
and its gradient are computed inside the next cast and never stored.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from te_plugin.fused import adapters, branch_ends, joints
from te_plugin.fused.dense_gemms import CastRows
from te_plugin.fused.grouped_gemms import Grouping, Lookup
from te_plugin.fused.operands import (
    Operands,
    Outputs,
    Routing,
    needs_of,
    total_of,
    with_aligned_hidden,
    with_aligned_rows,
    with_flat_tokens,
)
from te_plugin.fused.pending import PendingProduct, computed
from te_plugin.fused.per_device.dense import DenseOnMesh
from te_plugin.fused.per_device.experts import ExpertsOnMesh
from te_plugin.fused.prologues import ActivationPrologue, NormPrologue, Prologue, normalized
from te_plugin.fused.stage import GradsNeeded, Residuals, Stage, Weights, WgradOperands
from te_plugin.ops.activation.op import ACTIVATE
from te_plugin.ops.cast.op import ends_with_a_block
from te_plugin.ops.dispatch import SCOPE
from te_plugin.ops.gradients import Differentiable
from te_plugin.ops.grouped_matmul.types import Groups
from te_plugin.ops.norm.op import NORM_BACKWARD
from te_plugin.quant.sources import Activated, Normalized, Plain, Source
from te_plugin.runtime.markers import mapped_with
from te_plugin.runtime.resolver import PLAIN_JAX
from te_plugin.sharding.meshes import spans_devices

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Chain:
    """One prologue for each stage. `skips` lists the (stage, projection) whose residual is x.

    `tokens` is the number of tokens that experts' rows are summed into, if they are.
    """

    prologues: tuple[Prologue | None, ...]
    stages: tuple[Stage, ...]
    skips: frozenset[tuple[int, int]] = frozenset()
    tokens: int = 0

    @jax.named_scope(SCOPE)
    def __call__(self, operands: Operands[Array]) -> Outputs:
        tokens = operands.inputs[0].shape[:-1]
        rules = [rule for stage in self.stages for rule in stage.quantizer.recipe.casts or ()]
        if not ends_with_a_block(tokens, rules):
            outputs = self(with_flat_tokens(operands))
            return jax.tree.map(lambda y: y.reshape(*tokens, y.shape[-1]), outputs)
        for s, prologue in enumerate(self.prologues[1:], 1):
            # A clamp may turn the zeros of a padding into something else.
            plain = isinstance(prologue, ActivationPrologue) and not prologue.clamps
            if wider := plain and with_aligned_hidden(self.stages, s, self.reads(s - 1), operands):
                return dataclasses.replace(self, stages=wider[0])(wider[1])
        if length := _alignment(self, operands):
            operands = with_aligned_rows(operands, length)

        def wide(vector: Array | None) -> Array | None:
            return None if vector is None else vector.astype(jnp.float32)

        weights = tuple(
            tuple(w._replace(bias=wide(w.bias), cast=lax.stop_gradient(w.cast)) for w in ws)
            for ws in operands.weights
        )
        if summands := operands.summands:
            summands = dataclasses.replace(summands, x=mapped_with(summands.x, operands))
        operands = operands._replace(
            inputs=mapped_with(operands.inputs, operands),
            summands=lax.stop_gradient(summands),
            weights=weights,
            gamma=wide(operands.gamma),
            beta=wide(operands.beta),
        )
        if (experts := ExpertsOnMesh(self.prologues, self.stages)).takes(operands):
            return experts(operands)
        outputs = self._passes(operands)(operands)
        return outputs._replace(branches=lax.stop_gradient(outputs.branches))

    def _passes(self, operands: Operands[Array]) -> Differentiable:
        if (on_mesh := DenseOnMesh(self.prologues, self.stages, self.skips)).takes(operands):
            return Differentiable(on_mesh.forward, on_mesh.backward, on_mesh.spare)
        placed = self._placed(operands)
        forward = functools.partial(_forward, placed)
        return Differentiable(forward, functools.partial(_backward, placed), _spare)

    def _placed(self, operands: Operands[Array]) -> "Chain":
        """Tells each stage how an enclosing shard_map splits its operands."""
        stages, upstream = [], jax.tree.leaves(operands._replace(weights=()))
        for stage, weights in zip(self.stages, operands.weights, strict=True):
            upstream += [w.kernel for w in weights]
            quantizer = stage.quantizer.splitting(*upstream)
            stages.append(dataclasses.replace(stage, quantizer=quantizer))
        return dataclasses.replace(self, stages=tuple(stages))

    def reads(self, stage: int) -> tuple[int, ...]:
        """The outputs of `stage` that the next stage swallows."""
        following = self.prologues[stage + 1] if stage + 1 < len(self.stages) else None
        return following.reads if isinstance(following, ActivationPrologue) else ()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Facts:
    needs: tuple[GradsNeeded, ...]
    input_dtype: DTypeLike


class _Kept(NamedTuple):
    """A stage's `source` is kept if the backward pass recomputes from it."""

    source: Plain | Normalized | Activated | None
    residuals: Residuals
    ends: list[branch_ends.Kept | None]
    adapted: adapters.Kept


_Saved = tuple[_Facts, list[_Kept]]


def _adapters(weights: Sequence[Weights[T]]) -> dict[int, adapters.Adapter[T]]:
    return {p: w.adapter for p, w in enumerate(weights) if w.adapter}


def _alignment(chain: Chain, operands: Operands[Array]) -> int | None:
    """Rows that exist only inside the chain can be laid out for the recipe's blocks at no cost."""
    lengths = {stage.quantizer.block_length for stage in chain.stages}
    inside = operands.routing.read is not None and operands.routing.summed is not None
    return max(lengths) if inside and len(lengths) == 1 and lengths != {1} else None


def _groupings(chain: Chain, operands: Operands[Array]) -> list[Grouping | None]:
    """One for each stage. A row past the last group has no token and no bias."""
    if operands.group_sizes is None:
        return [None] * len(chain.stages)
    count, (read, returned, summed, *_) = len(operands.inputs[0]), operands.routing
    rows = count if read is None else len(read)
    groups = Groups.of(operands.group_sizes, rows)

    def lookup(index: Array | None, count: int) -> Lookup | None:
        return None if index is None else Lookup(jnp.where(groups.holds(rows), index, -1), count)

    def biases(w: Weights[Array]) -> Lookup | None:
        return None if w.bias is None else lookup(w.bias_index, len(w.bias))

    last, aligned = len(chain.stages) - 1, bool(_alignment(chain, operands))
    return [
        Grouping(
            groups,
            lookup(None if s else read, count),
            lookup(None if s else returned, count),
            lookup(summed if s == last else None, chain.tokens),
            tuple(map(biases, weights)),
            aligned,
        )
        for s, weights in enumerate(operands.weights)
    ]


def _forward(
    chain: Chain, operands: Operands[Array], _: None, perturbed: Operands[bool] | None
) -> tuple[Outputs, _Saved]:
    perturbed = perturbed or jax.tree.map(lambda _: False, operands)
    facts = _Facts(needs_of(perturbed), operands.inputs[0].dtype)
    projected, branches, kept, exported, passed = [], [], [], None, None
    inputs: PyTree = operands.inputs
    groupings = _groupings(chain, operands)
    for s, (prologue, stage) in enumerate(zip(chain.prologues, chain.stages, strict=True)):
        source: Plain | Normalized | Activated = Plain(inputs[0])
        rows = None
        if isinstance(prologue, NormPrologue):
            source, exported = normalized(prologue, stage, operands)
            passed = source.x
        elif isinstance(prologue, ActivationPrologue):
            if not (prologue.clamps or groupings[s]):
                own = operands.weights[s], facts.needs[s]
                inputs, rows = joints.forward(inputs, prologue.name, stage, *own)
            inputs = computed(inputs)
            factor = operands.routing.factor if s == len(chain.stages) - 1 else None
            if factor is not None and (grouping := groupings[s]):
                factor = jnp.where(grouping.groups.holds(len(factor)), factor, 0)
            source = prologue.source(inputs, stage.dtype, factor)
        skip = operands.inputs[0] if passed is None else passed
        weights = [
            w._replace(residual=skip) if (s, p) in chain.skips else w
            for p, w in enumerate(operands.weights[s])
        ]
        bare = source
        if isinstance(source, Normalized):
            bare = dataclasses.replace(source, data=None, scale_inv=None)
        adapted = adapters.forward(stage.quantizer.backend, bare, _adapters(weights))
        for p in adapted.adapters:
            weights[p] = weights[p]._replace(bias=adapted.low_rank(p, weights[p].bias))  # type: ignore[arg-type]
        outputs, saved = stage.forward(source, weights, groupings[s], facts.needs[s], rows)
        inputs = tuple(outputs[p] for p in chain.reads(s))
        others = {p: y for p, y in enumerate(outputs) if p not in chain.reads(s)}
        done = dict(zip(others, computed([*others.values()]), strict=True))
        ended = stage.ended(list(map(done.get, range(len(outputs)))), weights, facts.needs[s])
        projected.append(tuple(each.total for each in ended))
        branches.append(tuple(each.branch for each in ended))
        recomputed = bare if prologue and facts.needs[s].input else None
        kept.append(_Kept(recomputed, saved, [each.kept for each in ended], adapted))
    return Outputs(tuple(projected), exported, passed, tuple(branches)), (facts, kept)


def _backward(chain: Chain, residuals: _Saved, cts: Outputs) -> Operands[Array | None]:
    facts, kept = residuals
    skipped = total_of([cts.passed, *(cts.projected[s][p] for s, p in sorted(chain.skips))])

    wgrads: list[WgradOperands] = []
    pending: Activated | list[CastRows] | None = None
    adapting: list[adapters.Backward] = []
    dfactor, dends = None, dict[tuple[int, int], PyTree]()
    for s in reversed(range(len(chain.stages))):
        (source, saved, ends, adapted), needs = kept[s], facts.needs[s]
        backend = chain.stages[s].quantizer.backend
        halves = {
            p: branch_ends.backward(backend, ends[p], ct)
            for p, ct in enumerate(cts.projected[s])
            if ct is not None
        }
        outgoing: list[tuple[Source | list[CastRows], tuple[int, ...]]] = [
            (dbranch, (p,)) for p, (dbranch, _) in halves.items()
        ]
        if pending is not None:
            outgoing.append((pending, chain.reads(s)))
        own = adapters.Backward(backend, adapted, _adapters(needs.weights), needs.input)
        for cotangent, members in outgoing:
            if not isinstance(cotangent, list):
                own.read(cotangent, members, adapting[0] if adapting else None)
        adapting.insert(0, own)
        addend = None
        if s == 0 and needs.input:
            addend = cts.normalized if chain.prologues[0] else skipped
        dtype = facts.input_dtype if source is None else source.x.dtype
        low_rank, addend = own.onto_input(addend, dtype)
        dx, operands, found = chain.stages[s].backward(
            saved, needs, outgoing, addend, dtype, low_rank
        )
        if isinstance(pending, Activated) and pending.has_factor_gradient:
            # Where only the router learns, there is no cast to find it in.
            dfactor = pending.factor_gradient() if found is None else found
        # Adapters need the activation's gradients uncast, and a GEMM that also stored them is slow.
        joined = s and not (adapted.adapters or kept[s - 1].adapted.adapters)
        if joined and isinstance(source, Activated) and isinstance(dx, PendingProduct):
            stages = chain.stages[s - 1], chain.stages[s]
            wanted = stages[0].grad_requests(
                kept[s - 1].residuals, facts.needs[s - 1], chain.reads(s - 1)
            )
            pending, operands = joints.backward(source, dx, stages, wanted, operands)
        else:
            dx = None if dx is None else computed([dx])[0]
            activated = isinstance(source, Activated) and dx is not None
            pending = source.backward(dx) if activated else None  # type: ignore[union-attr, arg-type]
        wgrads.insert(0, operands)
        dends |= {
            (s, p): branch_ends.gradients(*half, operands.gates[p])
            for p, half in halves.items()
            if ends[p]
        }

    assert not isinstance(dx, PendingProduct) and not isinstance(pending, list)
    dinputs: PyTree = None if dx is None else (dx,)
    dgamma = dbeta = None
    if isinstance(source, Normalized):
        dinputs = (skipped,)
        if dx is not None:
            dx, dgamma, dbeta = NORM_BACKWARD.on(chain.stages[0].quantizer.backend)(
                source, dx, skipped
            )
            dinputs = (dx,)
    elif pending is not None:
        # No cast of ours follows, and XLA can fuse plain JAX with whatever does.
        dinputs = ACTIVATE.on(PLAIN_JAX)(pending)[0]
    dadapters = [each.gradients() for each in adapting]
    (dinputs, dadapters), grads = _weight_gradients(chain, (dinputs, dadapters), wgrads)
    dweights = tuple(
        tuple(
            grad._replace(
                residual=cts.projected[s][p] if need.residual else None,
                end=dends.get((s, p)),
                adapter=dadapters[s].get(p),
            )
            for p, (grad, need) in enumerate(zip(grads[s], needs.weights, strict=True))
        )
        for s, needs in enumerate(facts.needs)
    )
    return Operands(dinputs, dweights, dgamma, dbeta, None, Routing(factor=dfactor))


def _weight_gradients(
    chain: Chain, dinputs: PyTree, wgrads: list[WgradOperands]
) -> tuple[PyTree, list[list[Weights[Array | None]]]]:
    """Runs them after the chain's other work, when its 16-bit tensors are dead, and no later.

    XLA would put them off to the end of the step, and keep their operands until then. On a
    mesh it is left to, since a barrier would make it gather those operands a second time.
    """
    free = spans_devices(wgrads) or all(
        stage.quantizer.backend.is_plain_jax for stage in chain.stages
    )
    in_order: PyTree = (lambda arrays: arrays) if free else lax.optimization_barrier
    dinputs, wgrads = in_order((dinputs, wgrads))
    dinputs, grads = in_order((dinputs, list(map(Stage.weight_gradients, chain.stages, wgrads))))
    # Past the barrier, XLA fuses a widening with the optimizer.
    return dinputs, list(map(Stage.in_kernel_dtypes, chain.stages, grads))


def _spare(saved: _Saved) -> int:
    """A quantized tensor is up to three arrays, and a source up to six. A gate may keep one."""
    return sum(
        6 * (not any(w.kernel for w in needs.weights))
        + (6 + 3 * len(needs.weights)) * (not needs.input)
        + sum(w.end is not None and w.end.gate is False for w in needs.weights)
        for needs in saved[0].needs
    )
