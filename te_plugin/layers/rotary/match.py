"""Rotary positions, and an RMSNorm over each head before them."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from te_plugin.config import Rule as ConfigRule
from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Graph, Node, Steps, Value
from te_plugin.ir.layouts import Layout, NoLayoutError, arranged, relaid, size_of
from te_plugin.ir.matches import (
    Context,
    Decision,
    Match,
    Outcome,
    Replacement,
    Rule,
    Survey,
    leave,
    scope_path,
    type_obstacle,
)
from te_plugin.ir.views import View
from te_plugin.layers.rotary.columns import COLUMN, Columns, columns_of
from te_plugin.layers.rotary.rotations import Rotation, rotation_of
from te_plugin.ops.rotary.cuda import call_of
from te_plugin.ops.rotary.op import ROTARY_FORWARD
from te_plugin.ops.rotary.reference import RotarySpec
from te_plugin.ops.rotary.rotate import rotate
from te_plugin.passes import policy
from te_plugin.quant.sources import FLOATS
from te_plugin.recipe import BF16
from te_plugin.runtime import private
from te_plugin.symbolic.formulas import ZERO
from te_plugin.symbolic.prologues import Norm

ROTARY = "rotary"
# Wider rows are no heads, and following each of their columns would slow the pass.
_MAX_WIDTH = 512
_MAX_DEPTH = 32
_FUSED = "in one kernel with the rotary positions"
_CUTS = frozenset({"slice", "split", "unstack"})


class HeadNorm(NamedTuple):
    """A norm before a rotation. Its views are in terms of the rotation's rows and columns.

    `trail` leads from the rotation's input back to the norm's output.
    """

    norm: Norm
    x: View
    vectors: Sequence[View]
    trail: Sequence[View]

    @property
    def nodes(self) -> set[Node]:
        return {*self.norm.nodes, *views.nodes_of(self.trail)}

    @property
    def annotations(self) -> list[View]:
        made = (view for view in reversed(self.trail) if view.value.producer)
        return [view for view in made if view.value.producer.name in views.ANNOTATIONS]  # type: ignore[union-attr]


@dataclasses.dataclass(eq=False, kw_only=True)
class Rotary(Match):
    """`x` is the input of the norm, if there is one. `rows` has the axes of each row dimension.

    With no norm, `why_alone` says why not.
    """

    path: str
    x: View
    output: View
    rows: Sequence[Layout]
    rotation: Rotation
    before: HeadNorm | None
    why_alone: str

    @property
    def _spec(self) -> RotarySpec:
        epsilon = self.before.norm.epsilon if self.before else None
        return RotarySpec(self.rotation.interleaved, self.rotation.start, epsilon)

    @property
    def _width(self) -> int:
        return size_of(columns_of(self.x.layout))

    def _no_gain_alone(self) -> str | None:
        """With no norm, the kernel gains only on interleaved pairs, or on a part of a head."""
        if not self.rotation.interleaved and 2 * self.rotation.pairs == self._width:
            return "XLA turns the halves of a whole head about as fast as the kernel"
        if (maker := self.x.source.value.producer) and maker.name in _CUTS:
            return "XLA fuses it with the split before it"
        return None

    def _obstacle(self, context: Context) -> str | None:
        inner = [v for node in self.nodes for v in node.outputs if v is not self.output.value]
        # Trainers return every intermediate beside the loss, and XLA drops those that go unread.
        outside = {user.name for v in inner for user in v.users if user not in self.nodes}
        if outside - ({"outputs"} if context.is_loss else set()):
            return "a value inside it has another consumer"
        dtype, result = self.x.value.dtype, self.output.value.dtype
        if dtype != result:
            return f"it turns {dtype} into {result}; cast its result to {dtype}"
        if other := {v.dtype for v in inner if v.dtype in FLOATS} - {dtype, jnp.dtype("float32")}:
            return f"it rounds to {other.pop()} on the way"
        tables = [table.layout for table in self.rotation.tables]
        if not layouts.without(layouts.joined(*self.rows), *tables):
            return "no two heads share a row of its tables, which would cost more than they save"
        return type_obstacle(self.nodes)

    def decide(self, context: Context) -> Decision:
        if exempt := policy.switched_off(self.path, context):
            return exempt
        rule = context.settings.rule_for(self.path)
        if rule and self.before and self.before.norm.obeys(rule, context):
            return leave(f"the rule {rule.match!r} exempts it", as_asked=True)
        if not self.before and (no_gain := self._no_gain_alone()):
            return leave(f"{self.why_alone}, and {no_gain}")
        obstacle = self._obstacle(context)
        if not obstacle:
            aval = self.x.value.aval
            head = aval.update(shape=(self._width,), sharding=aval.sharding.update(spec=jax.P()))
            choice = ROTARY_FORWARD.choose("auto", call_of(head, self.rotation.pairs, self._spec))
            if not (obstacle := choice.refusal):
                alone = f"on the rotary kernel; {self.why_alone}"
                return Decision(BF16(), choice.backend, _FUSED if self.before else alone)
        left = "not fused with the rotary positions" if self.before else "left to XLA"
        return leave(f"{left}, as {obstacle}")

    def replacement(self, decision: Decision, context: Context) -> Replacement | None:
        if not (backend := decision.backend):
            return None
        before, result, columns = self.before, self.output, columns_of(self.x.layout)
        small = [*self.rotation.tables, *(before.vectors if before else ())]
        values = list(dict.fromkeys(view.value for view in small))

        def annotated(given: tuple[Array, Sequence[Array]]) -> tuple[Array, Sequence[Array]]:
            """The norm's output is never stored, so its names and sharding go to its input."""
            x, arrays = given
            for view in before.annotations if before else ():
                (x,) = private.bind(view.value.producer.eqn, [x])  # type: ignore[union-attr]
            return x, arrays

        def compute(given: tuple[Array, Sequence[Array]], _: Steps) -> list[Array]:
            arrays, dims = dict(zip(values, given[1], strict=True)), [*self.rows, columns]
            x, gain = arranged(given[0], self.x.layout, dims), None
            if before:
                vectors = {
                    atom: relaid(arrays[view.value], view.layout, columns, x.shape[-1:])
                    for atom, view in zip(before.norm.vectors, before.vectors, strict=True)
                }
                gain, _beta = before.norm.gamma_and_beta(vectors, x.shape[-1])
            cos, sin = self.rotation.read(arrays, self.rows)
            y = rotate(backend, self._spec, x, cos, sin, gain)
            return [relaid(y, layouts.joined(*dims), result.layout, result.value.shape)]

        return Replacement((self.x.value, values), [result.value], compute, annotated)

    def finish(self, graph: Graph, outcomes: dict[Match, Outcome], context: Context) -> None:
        if self.before and outcomes[self].decision.backend:
            outcomes[self] = outcomes[self]._replace(fused_with=(ROTARY,))

    def obeys(self, rule: ConfigRule, context: Context) -> bool:
        exempts = self.before is not None and self.before.norm.obeys(rule, context)
        return exempts or policy.is_switched_by(rule, context.settings)


def _norms_behind(value: Value, weights: Survey) -> Iterator[Norm]:
    """Those whose root is among the nearest nodes that it is computed from, element by element."""
    pending = [value]
    for each in pending:
        if not (node := each.producer) or not views.is_pointwise(node):
            continue
        if found := weights.find(node, Norm):
            yield found
        elif len(pending) < _MAX_DEPTH:
            pending += [v for v in dict.fromkeys(node.inputs) if v not in pending]


def _head_norm(x: View, readers: Collection[Node], weights: Survey) -> HeadNorm | str:
    """The norm that the kernel can compute before it turns x, or why there is none."""
    trail = list(x.copies())
    places = {view.value: place for place, view in enumerate(trail)}
    norm = next((n for n in _norms_behind(x.value, weights) if n.output in places), None)
    if norm is None:
        return "no norm comes just before it"
    trail, columns = trail[: places[norm.output] + 1], columns_of(x.layout)

    def placed(view: View) -> View:
        return View(view.value, layouts.translated(view.layout, trail[-1].layout))

    found = HeadNorm(norm, placed(norm.x), list(map(placed, norm.vectors.values())), trail)
    over_a_head = layouts.same_axes(layouts.translated(norm.columns, trail[-1].layout), columns)
    by_column = not any(layouts.without(vector.layout, columns) for vector in found.vectors)
    if norm.centered or norm.beta != ZERO or not over_a_head or not by_column:
        return "the norm before it is no RMSNorm over each head"
    # A projection that reads the norm may want it for its cast.
    users = (user for view in trail for user in view.value.users if user not in readers)
    if any(user not in found.nodes and user.name != "outputs" for user in users):
        return "the norm before it has another consumer"
    stored = found.x.value.shape, found.x.layout
    if any((view.value.shape, view.layout) != stored for view in found.annotations):
        return "the norm before it is rearranged, and then named or sharded"
    return found


def _row_rank(cut: Node) -> int | None:
    """How many dimensions the rows have, if `cut` may be taking a head apart."""
    before, after = cut.inputs[0].shape, cut.outputs[0].shape
    if cut.name == "rev":
        rank = min(cut.params["dimensions"], default=0)
    elif cut.name == "unstack":
        rank = cut.params["axis"]
    else:
        rank = next((dim for dim, size in enumerate(before) if size != after[dim]), 0)
    # Interleaved pairs may have a dimension of their own.
    while rank and math.prod(before[rank:]) == 2:
        rank -= 1
    return rank if rank and math.prod(before[rank:]) <= _MAX_WIDTH else None


def _uncut(value: Value, rank: int) -> Value:
    """Before the casts that widen it, and the reshapes that leave its rows alone."""
    while (node := value.producer) and node.inputs and not node.bodies:
        earlier = node.inputs[0]
        widens = node.name == "convert_element_type" and value.dtype == jnp.float32
        reshapes = node.name in ("reshape", "pvary") and earlier.shape[:rank] == value.shape[:rank]
        if not (widens or reshapes) or earlier.dtype not in FLOATS:
            break
        value = earlier
    return value


def _in_stored_order(x: View) -> list[Layout]:
    """The rows' dimensions as x was first made, so that XLA can cancel the transposes since."""
    *_, first = x.copies()
    names = dict.fromkeys(axis.name for axis in first.layout if axis.name != COLUMN)
    sizes = {name: size_of(axis for axis in x.layout if axis.name == name) for name in names}
    return [layouts.whole(name, size) for name, size in sizes.items()]


def _rotary(anchor: Node, rank: int, weights: Survey) -> Rotary | None:
    x = _uncut(anchor.inputs[0], rank)
    columns = Columns(x, rank)
    whole = (value for value in columns.follow() if value.size == x.size)
    turned = {v: rotation for v in whole if (rotation := rotation_of(columns.sums(v)))}
    turned = {v: rotation for v, rotation in turned.items() if anchor in columns.nodes_before(v)}
    if not turned:
        return None
    found = _head_norm(columns.view(x), columns.nodes_before(next(iter(turned))), weights)
    before = found if isinstance(found, HeadNorm) else None
    source = before.x if before else columns.view(x)
    # The earliest, as attention takes a later factor into its own kernel.
    output = next((v for v in turned if v.dtype == source.value.dtype), next(iter(turned)))
    weight = weights.nearest([source.value])
    path = f"{weight.path.removesuffix('/bias')}/{ROTARY}" if weight else scope_path(anchor, ROTARY)
    return Rotary(
        anchor=anchor,
        nodes=columns.nodes_before(output) | (before.nodes if before else set()),
        kind=before.norm.kind if before else ROTARY,
        path=path if not before or before.norm.path is None else before.norm.path,
        x=source,
        output=columns.view(output),
        rows=_in_stored_order(source),
        rotation=turned[output],
        before=before,
        why_alone=found if isinstance(found, str) else "",
    )


def match(anchor: Node, weights: Survey) -> Rotary | None:
    x = anchor.inputs[0]
    if x.dtype not in FLOATS or not isinstance(x.size, int) or x.size == 0:
        return None
    try:
        return _rotary(anchor, rank, weights) if (rank := _row_rank(anchor)) else None
    except NoLayoutError:
        return None


RULE = Rule(_CUTS | {"rev"}, match)
