"""Plans chains: which projections share a cast, and which norms and activations go into it."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp

from te_plugin import resolver
from te_plugin.config import Settings
from te_plugin.recipe import auto
from te_plugin.registry import REFERENCE
from te_plugin.surgery.graph import Node, Origin, Value, only_feeds
from te_plugin.surgery.patterns.activation import ActivationMatch, match_activation
from te_plugin.surgery.patterns.matmul import IN_PLACE, Matmul, upstream
from te_plugin.surgery.patterns.norm import NormMatch, match_norm
from te_plugin.surgery.policy import Verdict
from te_plugin.surgery.weights import Weights


@dataclasses.dataclass(eq=False)
class Group:
    """Projections of one input under one verdict. `note` says why a prologue was not fused."""

    matmuls: list[Matmul]
    verdict: Verdict
    prologue: NormMatch | ActivationMatch | None = None
    note: str = ""

    @property
    def first(self) -> Matmul:
        return self.matmuls[0]

    @property
    def dots(self) -> set[Node]:
        return {matmul.node for matmul in self.matmuls}

    @property
    def root(self) -> Value:
        """The input, before the casts and reshapes that lead to each projection."""
        return upstream(self.first.x)[-1]

    @property
    def input_views(self) -> list[Node]:
        """The nodes from `root` to the projections, each once."""
        trails = (upstream(matmul.x)[-2::-1] for matmul in self.matmuls)
        return list(dict.fromkeys(v.producer for trail in trails for v in trail if v.producer))


def group_by_input(verdicts: Mapping[Matmul, Verdict]) -> list[Group]:
    members = collections.defaultdict(list)
    for matmul, verdict in verdicts.items():
        trail = upstream(matmul.x)
        casts = frozenset(value.dtype for value in trail), matmul.x.dtype
        # A weight that is picked by data may be picked by a sibling's result.
        shares = matmul.view.input_is_matrix and matmul.kernel.origin != Origin.DATA
        varying = matmul.node.outputs[0].aval.manual_axis_type
        shared = (trail[-1], casts, matmul.view.k, varying) if shares else matmul
        members[shared, verdict].append(matmul)
    return [Group(matmuls, verdict) for (_, verdict), matmuls in members.items()]


def _can_take_prologue(group: Group) -> bool:
    """A prologue rounds once, to the matmul's dtype, so no other rounding may lie between."""
    x = group.first.x
    casts = {value.dtype for value in upstream(x)[:-1]}
    return group.first.view.input_is_matrix and casts <= {x.dtype, jnp.dtype(jnp.float32)}


def attach_activations(groups: Sequence[Group]) -> None:
    outputs = {matmul.epilogue.output for group in groups for matmul in group.matmuls}
    for group in filter(_can_take_prologue, groups):
        match = match_activation(group.root, outputs)
        if match is None:
            continue
        inner = [node.outputs[0] for node in match.nodes if node.outputs[0] is not group.root]
        if only_feeds(group.root, group.dots, IN_PLACE) and all(
            only_feeds(value, match.nodes) for value in inner
        ):
            group.prologue = match
        else:
            group.note = f"the {match.label} before it is not fused, as it has another consumer"


def norm_path(match: NormMatch, weights: Weights) -> str | None:
    """The path of its scale, even if the norm multiplies by 1 + scale, or else of its bias."""
    pending = [vector for vector in (match.beta, match.gamma) if vector]
    while pending:
        value = pending.pop()
        if weight := weights.get(value):
            return weight.path
        pending += value.producer.inputs if value.producer else []
    return None


def attach_norm(group: Group, settings: Settings, weights: Weights) -> tuple[NormMatch, str] | None:
    """Gives the group the norm before it. Returns a norm that cannot be fused, with the reason."""
    match = match_norm(group.root) if not group.prologue and _can_take_prologue(group) else None
    if match is None:
        return None
    path, refusal = norm_path(match, weights), None
    rule = None if path is None else settings.rule_for(path)
    if rule and rule.recipe.casts is None and not isinstance(rule.recipe, auto):
        refusal = f"the rule {rule.match!r} exempts it"
    elif match.x.shape[-1] != group.first.view.k:
        refusal = "its rows are not those of the projection after it"
    elif group.verdict.backend != REFERENCE:
        refusal = resolver.resolve("norm_forward", "auto", match.x.aval).refusal
    if refusal:
        group.note = f"the {match.kind} before it is not fused, as {refusal}"
        return match, refusal
    group.prologue = match
    return None


def _continues(before: Group, after: Group) -> bool:
    """Whether `after` activates outputs of `before` that nothing else reads."""
    match = after.prologue
    outputs = {m.epilogue.output: m for m in before.matmuls if m.epilogue.in_order}
    return isinstance(match, ActivationMatch) and all(
        value in outputs
        and outputs[value].view.n == after.first.view.k
        and value.dtype == match.inputs[0].dtype
        and value.dtype in (after.first.x.dtype, jnp.float32)
        and only_feeds(value, match.nodes)
        for value in match.inputs
    )


def chains(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Strings the groups together, and yields each string in the order of its first group."""
    readers = {
        group.prologue.inputs[0]: group
        for group in groups
        if isinstance(group.prologue, ActivationMatch)
    }
    taken: set[Group] = set()
    for group in groups:
        chain = [] if group in taken else [group]
        while chain:
            candidates = (readers.get(matmul.epilogue.output) for matmul in chain[-1].matmuls)
            following = next((g for g in candidates if g and _continues(chain[-1], g)), None)
            if following is None:
                taken.update(chain)
                yield chain
                break
            chain.append(following)
