"""Replaces the nodes of experts' planned chains by nodes that run them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.fused.chain import ActivationPrologue, Chain, Operands, Routing
from te_plugin.fused.quantizer import Quantizer
from te_plugin.fused.stage import Annotate, Projection, Stage, Weights, unannotated
from te_plugin.ir.graph import Graph, Steps, Value
from te_plugin.ir.layouts import arranged, relaid, renamed, size_of, whole
from te_plugin.ir.linear import BATCH, DEPTH, FEATURES
from te_plugin.ir.lookups import RowGather
from te_plugin.ir.matches import Context, Decision, Match, Outcome, Replacement
from te_plugin.layers.experts.branches import Branch, Columns
from te_plugin.layers.experts.match import Experts
from te_plugin.layers.experts.plan import Mlp, Plan
from te_plugin.layers.experts.rows import Arrays
from te_plugin.passes.splice import annotations, scales_take_a_factor

Kernels = Mapping[Experts, Array]


def _input(experts: Experts, arrays: Arrays) -> Array:
    shape = size_of(experts.rows), experts.contraction.k
    return relaid(arrays[experts.x.value], experts.x.layout, experts.frame(DEPTH), shape)


def _output(experts: Experts, y: Array) -> Array:
    return relaid(y, experts.frame(FEATURES), experts.output.layout, experts.output.value.shape)


def _sizes(experts: Experts, arrays: Arrays) -> Array:
    if experts.group_sizes:
        return arrays[experts.group_sizes]
    return jnp.full(experts.count, experts.contraction.m, jnp.int32)


def _bias_inputs(branch: Branch) -> list[Value]:
    if isinstance(branch.bias, RowGather):
        return branch.bias.node.inputs
    return [branch.bias.value] if branch.bias else []


def _with_bias(weights: Weights[Array], branch: Branch, arrays: Arrays) -> Weights[Array]:
    bias, experts = branch.bias, branch.experts
    if bias is None:
        return weights
    if isinstance(bias, RowGather):
        table, index = bias.as_one_index(arrays[bias.table], arrays[bias.indices])
    else:
        width = experts.contraction.n if branch.joined_bias else weights.kernel.shape[-1]
        table = arranged(
            arrays[bias.value], bias.layout, [experts.axis(BATCH), whole(FEATURES, width)]
        )
        table = jnp.broadcast_to(table, (experts.contraction.batch_size, width))
        index = jnp.arange(size_of(experts.rows), dtype=jnp.int32) // experts.contraction.m
    table = branch.columns.of(table) if branch.columns and branch.joined_bias else table
    return weights._replace(bias=table, bias_index=index)


def _kept(mlp: Mlp, arrays: Arrays) -> Array | None:
    """The rows whose activation the model does not set to zero."""
    masks = [each.kept(arrays, mlp.down.rows) for each in mlp.weights if each.masks]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def _routing(mlp: Mlp, arrays: Arrays, combined: Routing[Array]) -> Routing[Array]:
    rows, routing, wanted = mlp.down.rows, combined, _kept(mlp, arrays)
    lookups = [b.bias for b in mlp.branches if isinstance(b.bias, RowGather)]
    spoiled = [lookup.picks(arrays[lookup.indices]).spoiled for lookup in lookups]
    if mlp.dispatch and mlp.masked:
        picks, kept = mlp.dispatch.picks(arrays), mlp.masked.kept(arrays, rows)
        kept = kept if wanted is None else kept & wanted
        read, returned = (jnp.where(kept, index, -1) for index in picks[:2])
        routing = routing._replace(read=read, returned=returned)
        spoiled.append(None if picks.spoiled is None else picks.spoiled & kept)
    factors = [combined.factor, *(w.factor(arrays, rows) for w in mlp.weights if w.is_weighted)]
    present = [each for each in factors if each is not None]
    factor = functools.reduce(jnp.multiply, present) if present else None
    # A row that the model would have filled with NaN gives NaN, unless it is masked or in no group.
    # So that is selected: a product would give the other factors a gradient of NaN all the same.
    for each in (each for each in spoiled if each is not None):
        factor = jnp.where(each, jnp.nan, jnp.float32(1) if factor is None else factor)
    if wanted is not None:
        factor = jnp.where(wanted, jnp.float32(1) if factor is None else factor, 0)
    return routing._replace(factor=factor)


@dataclasses.dataclass
class _Splicer:
    graph: Graph
    decisions: Mapping[Match, Decision]
    context: Context

    def _projection(
        self, experts: Experts, kernel: Array, annotate: Annotate = unannotated
    ) -> Projection:
        in_scales = scales_take_a_factor(self.decisions[experts])
        return Projection(
            experts.weight.scale_path(self.context.settings.name, self.context.owner),
            experts.output.value.dtype,
            kernel.dtype,
            annotate=annotate,
            factor=experts.kernel.factor if in_scales else 1.0,
        )

    def _stage(self, first: Experts, projections: Sequence[Projection]) -> Stage:
        decision, strict = self.decisions[first], self.context.settings.fallback == "error"
        assert decision.backend is not None
        quantizer = Quantizer(decision.recipe, decision.backend, strict)
        return Stage((*projections,), quantizer, first.x.value.dtype, first.contraction.k)

    def _weights(
        self, experts: Experts, kernels: Kernels, steps: Steps, columns: Columns | None = None
    ) -> Weights[Array]:
        kernel = arranged(kernels[experts], experts.kernel.layout, experts.stack)
        if experts.kernel.factor != 1 and not scales_take_a_factor(self.decisions[experts]):
            kernel *= experts.kernel.factor
        if columns:
            # They are copied, so they are first rounded as the model rounds them.
            kernel = columns.of(kernel.astype(experts.kernel_operand.value.dtype))
        return Weights(kernel, layer=experts.weight.layer(steps))

    def _install(
        self,
        members: Sequence[Experts],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        compute: Callable[[Arrays, Kernels, Steps], Sequence[Array]],
    ) -> None:
        inputs = [*inputs, *filter(None, [members[0].group_sizes])]

        def read(given: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            return given[0], [m.kernel.read(k) for m, k in zip(members, given[1], strict=True)]

        def run(given: tuple[list[Array], list[Array]], steps: Steps) -> Sequence[Array]:
            arrays = dict(zip(inputs, given[0], strict=True))
            return compute(arrays, dict(zip(members, given[1], strict=True)), steps)

        operands = inputs, [m.kernel.value for m in members]
        Replacement(operands, outputs, run, read).install(self.graph, members[0].anchor)

    def install_siblings(self, members: Sequence[Experts]) -> None:
        first = members[0]

        def compute(arrays: Arrays, kernels: Kernels, steps: Steps) -> list[Array]:
            weights = [self._weights(m, kernels, steps) for m in members]
            projections = [
                self._projection(m, w.kernel) for m, w in zip(members, weights, strict=True)
            ]
            operands = Operands(
                (_input(first, arrays),), ((*weights,),), group_sizes=_sizes(first, arrays)
            )
            (results,) = Chain((None,), (self._stage(first, projections),))(operands).projected
            return [_output(m, y) for m, y in zip(members, results, strict=True) if y is not None]

        self._install(members, [first.x.value], [m.output.value for m in members], compute)

    def _run_mlp(self, mlp: Mlp, arrays: Arrays, kernels: Kernels, steps: Steps) -> Array:
        first, down, combine = mlp.branches[0].experts, mlp.down, mlp.combine
        inner = [
            _with_bias(self._weights(b.experts, kernels, steps, b.columns), b, arrays)
            for b in mlp.branches
        ]
        last = self._weights(down, kernels, steps)
        frame = renamed(down.frame(DEPTH), DEPTH, FEATURES)
        projections = [
            self._projection(b.experts, w.kernel, annotations(b.trail[::-1], frame))
            for b, w in zip(mlp.branches, inner, strict=True)
        ]
        chain = Chain(
            (None, ActivationPrologue(mlp.activation.name, (*range(len(inner)),), mlp.clamps)),
            (
                self._stage(first, projections),
                self._stage(down, [self._projection(down, last.kernel)]),
            ),
            tokens=size_of(combine.after.tokens) if combine else 0,
        )
        x = mlp.dispatch.matrix(arrays) if mlp.dispatch else _input(first, arrays)
        if not mlp.dispatch and (wanted := _kept(mlp, arrays)) is not None:
            # A factor of zero would not hide a row of NaN.
            x = jnp.where(wanted[:, None], x, 0)
        combined = combine.routing(arrays) if combine else Routing[Array]()
        operands = Operands(
            (x.astype(first.x.value.dtype),),
            ((*inner,), (last,)),
            group_sizes=_sizes(first, arrays),
            routing=_routing(mlp, arrays, combined),
        )
        y = chain(operands).projected[-1][0]
        assert y is not None
        return combine.finished(y, combined, arrays) if combine else _output(down, y)

    def install_mlp(self, mlp: Mlp) -> None:
        scaled = [*mlp.weights, *filter(None, [mlp.masked])]
        inputs = [
            *(mlp.dispatch.inputs if mlp.dispatch else [mlp.branches[0].experts.x.value]),
            *(mlp.combine.inputs if mlp.combine else ()),
            *(view.value for each in scaled for view in each.vectors),
            *(value for branch in mlp.branches for value in _bias_inputs(branch)),
        ]
        output = mlp.combine.output if mlp.combine else mlp.down.output.value
        self._install(mlp.members, inputs, [output], lambda *given: [self._run_mlp(mlp, *given)])


def install_experts(
    graph: Graph, plan: Plan, decisions: Mapping[Match, Decision], context: Context
) -> Iterator[tuple[Match, Outcome]]:
    """Gives the outcome of each member of each chain."""
    splicer, chains = _Splicer(graph, decisions, context), list[dict[Match, str]]()
    for members in plan.siblings:
        splicer.install_siblings(members)
        chains.append({m: m.path for m in members})
    for mlp in plan.mlps:
        splicer.install_mlp(mlp)
        labels = [
            (mlp.dispatch, "dispatch"),
            *((branch.experts, branch.experts.path) for branch in mlp.branches),
            (mlp.activation, mlp.activation.label),
            (mlp.down, mlp.down.path),
            (mlp.combine, "combine"),
        ]
        chains.append({member: label for member, label in labels if member})
    for chain in chains:
        for member in chain:
            others = tuple(label for other, label in chain.items() if other is not member)
            yield member, Outcome(decisions[member], others)
