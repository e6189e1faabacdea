"""Replaces the nodes of a planned chain by one node that runs it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_plugin.config import Settings
from te_plugin.ops import chain as ops
from te_plugin.ops.caster import Caster
from te_plugin.ops.stage import Projection, Stage, Weights
from te_plugin.sharding.meshes import with_auto_axes
from te_plugin.surgery.fusion import Group
from te_plugin.surgery.graph import Graph, Node, Steps, Value, only_feeds
from te_plugin.surgery.patterns.activation import ActivationMatch
from te_plugin.surgery.patterns.matmul import IN_PLACE, Matmul, other_operand, pin_of, upstream
from te_plugin.surgery.patterns.norm import NormMatch


def typed_like(
    outputs: Sequence[Value], run: Callable[..., list[Any]], args: Sequence[Any]
) -> list[Any]:
    """`run(*args)`, with the shardings that an Explicit mesh gave the outputs it stands for."""
    return with_auto_axes(run, args, lambda: [value.aval.sharding.spec for value in outputs])


class Splice:
    """One chain's place in its graph. `residuals` has the projections that absorbed one."""

    def __init__(
        self, graph: Graph, groups: list[Group], settings: Settings, owner: Hashable
    ) -> None:
        self._graph, self.groups, self._settings, self._owner = graph, groups, settings, owner
        head = groups[0]
        self._norm = head.prologue if isinstance(head.prologue, NormMatch) else None
        self._inputs: tuple[Value, ...] = (head.first.x,)
        if head.prologue:
            self._inputs = (self._norm.x,) if self._norm else head.prologue.inputs  # type: ignore[union-attr]
        dtypes = {value.dtype for value in self._inputs}
        self._dtype = head.first.x.dtype if dtypes == {head.first.x.dtype} else jnp.dtype("float32")
        self._matmuls = [matmul for group in groups for matmul in group.matmuls]
        self._swallowed = {value for group in groups[1:] for value in group.prologue.inputs}  # type: ignore[union-attr]
        self._exported = self._find_exported()
        passes = self._norm and dtypes == {self._dtype} and self._varies_alike(self._norm.x)
        self._passed = Value(self._inputs[0].aval) if passes else None
        self._members = self._find_members()
        self.residuals = self._find_residuals()

    def _varies_alike(self, value: Value) -> bool:
        """In a shard_map, all that a chain gives varies along the axes that its products do."""
        product = self._matmuls[0].node.outputs[0]
        return value.aval.manual_axis_type == product.aval.manual_axis_type

    def _find_exported(self) -> Value | None:
        """The norm's output, if others read it. In another dtype the stock code serves them."""
        head = self.groups[0]
        for value in reversed(upstream(head.first.x)) if self._norm else ():
            if value.dtype == self._dtype and self._varies_alike(value):
                return None if only_feeds(value, head.dots, IN_PLACE) else value
        return None

    def _find_members(self) -> set[Node]:
        members = {node for m in self._matmuls for node in (m.node, *m.epilogue.nodes)}
        for group in self.groups[1:]:
            members.update(group.prologue.nodes, group.input_views)  # type: ignore[union-attr]
        if self._exported and self._exported.producer:
            members.add(self._exported.producer)
        return members

    def _find_residuals(self) -> dict[Matmul, Node]:
        """A residual that is computed from this chain's own outputs cannot be one of its inputs."""
        outer = (m for m in self._matmuls if m.epilogue.output not in self._swallowed)
        adds = {matmul: add for matmul in outer if (add := matmul.residual_add())}
        last = max((add.position for add in adds.values()), default=0)
        later = self._graph.dependents(self._members, last)
        return {
            matmul: add
            for matmul, add in adds.items()
            if other_operand(add, matmul.epilogue.output).producer not in later
        }

    def _residual(self, matmul: Matmul) -> Value | None:
        add = self.residuals.get(matmul)
        return other_operand(add, matmul.epilogue.output) if add else None

    def _skips(self, matmul: Matmul) -> bool:
        """Whether the residual is the chain's own input, in the same layout."""
        x = self._inputs[0]
        return (
            self._residual(matmul) is x
            and not isinstance(self.groups[0].prologue, ActivationMatch)
            and (x.dtype, self.groups[0].first.view.k) == (self._dtype, matmul.view.n)
        )

    def _stage(self, group: Group) -> Stage:
        def projection(matmul: Matmul) -> Projection:
            return Projection(
                matmul.weight.place(self._settings.name, self._owner),
                matmul.epilogue.output.dtype,
                matmul.stored_kernel.dtype,
                matmul.view.transposed,
                pin_of(matmul.epilogue.nodes),
            )

        views = [v.producer for v in upstream(group.first.x)[-2::-1] if v.producer]
        return Stage(
            tuple(map(projection, group.matmuls)),
            Caster(group.verdict.recipe, group.verdict.backend, self._settings.fallback == "error"),
            group.first.x.dtype,
            pin_of(views if group.prologue else []),
        )

    def _prologue(self, number: int) -> ops.Norm | ops.Activation | None:
        match = self.groups[number].prologue
        if isinstance(match, NormMatch):
            return ops.Norm(match.centered, match.epsilon, self._exported is not None)
        if match is None or number == 0:
            return ops.Activation(match.name) if match else None
        before = [matmul.epilogue.output for matmul in self.groups[number - 1].matmuls]
        return ops.Activation(match.name, tuple(map(before.index, match.inputs)))

    def apply(self) -> Node:
        numbered = {m: (s, p) for s, g in enumerate(self.groups) for p, m in enumerate(g.matmuls)}
        skipping = set(filter(self._skips, self._matmuls))
        chain = ops.Chain(
            tuple(map(self._prologue, range(len(self.groups)))),
            tuple(map(self._stage, self.groups)),
            frozenset(numbered[matmul] for matmul in skipping),
        )

        def weights(m: Matmul) -> Weights:
            return Weights(
                m.stored_kernel, m.epilogue.bias, None if m in skipping else self._residual(m)
            )

        # The operands, with graph values where the arrays will be.
        inputs, structure = jax.tree.flatten(
            ops.Operands(
                self._inputs,
                tuple(tuple(map(weights, group.matmuls)) for group in self.groups),
                self._norm and self._norm.gamma,
                self._norm and self._norm.beta,
            )
        )
        results = {
            m: self.residuals[m].outputs[0] if m in self.residuals else m.epilogue.output
            for m in self._matmuls
            if m.epilogue.output not in self._swallowed
        }
        outputs = [*results.values(), *filter(None, (self._exported, self._passed))]

        def compute(steps: Steps, operands: ops.Operands) -> list[Any]:
            out = self._call(chain, operands, steps)
            arrays = [
                m.as_output(out.projected[numbered[m][0]][numbered[m][1]], v)
                for m, v in results.items()
            ]
            extras = ((out.normalized, self._exported), (out.passed, self._passed))
            return arrays + [array.reshape(value.shape) for array, value in extras if value]

        def run(args: Sequence[Any], steps: Steps) -> Sequence[Any]:
            operands = self._with_kernels_read(jax.tree.unflatten(structure, args))
            return typed_like(outputs, lambda given: compute(steps, given), [operands])

        dot = self._matmuls[0].node
        node = Node("te_chain", dot.eqn, inputs, outputs, dot.callers, replacement=run)
        self._graph.merge(self._members | set(self.residuals.values()), node)
        return node

    def _with_kernels_read(self, given: ops.Operands) -> ops.Operands:
        """The stock code's views of a kernel must be redone on the mesh they were traced on."""
        weights = tuple(
            tuple(
                w._replace(kernel=matmul.read_kernel(w.kernel))
                for matmul, w in zip(group.matmuls, arrays, strict=True)
            )
            for group, arrays in zip(self.groups, given.weights, strict=True)
        )
        return given._replace(weights=weights)

    def _call(self, chain: ops.Chain, given: ops.Operands, steps: Steps) -> ops.Outputs:
        head = self.groups[0].first
        view = head.view

        def weights(matmul: Matmul, given: Weights) -> Weights:
            return Weights(
                matmul.view.kernel_matrix(given.kernel),
                None if given.bias is None else given.bias.ravel(),
                None
                if given.residual is None
                else given.residual.reshape(*view.tokens, matmul.view.n),
                matmul.weight.layer(steps),
            )

        operands = ops.Operands(
            tuple(
                view.input_matrix(x.astype(self._dtype).reshape(head.x.shape)) for x in given.inputs
            ),
            tuple(
                tuple(map(weights, group.matmuls, arrays))
                for group, arrays in zip(self.groups, given.weights, strict=True)
            ),
            *jax.tree.map(jnp.ravel, (given.gamma, given.beta)),
        )
        call: Any = chain
        for _ in view.batch:
            # Each batch element is cast apart, as a loop would.
            call = jax.vmap(call, (ops.Operands((0,), ((Weights(0),),)),))
        return call(operands)

    def reroute_residual_stream(self) -> None:
        """Makes the later consumers of a norm's input read it through the chain."""
        node = self._passed and self._passed.producer
        if not self._passed or not node:
            return
        x = node.inputs[0]
        for user in [user for user in x.users if user.position > node.position and user.outputs]:
            user.inputs[user.inputs.index(x)] = self._passed
            x.users.remove(user)
            self._passed.users.append(user)
