"""Finds the arrays that are worth reading, and the nodes that a reading stands for."""

from collections.abc import Collection, Iterable, Iterator

from te_plugin.ir import constants, views
from te_plugin.ir.graph import Node, Value, reachable
from te_plugin.ir.views import View


def ahead(view: View, ops: int = 0) -> Iterator[View]:
    """It and its copies, and the results of up to that many elementwise ops on those."""
    yield view
    for user in dict.fromkeys(view.value.users):
        if (later := view.ahead(user)) and later.factor == 1:
            yield from ahead(later, ops)
        elif ops and (result := result_of(view, user)):
            yield from ahead(result, ops - 1)


def result_of(view: View, user: Node) -> View | None:
    """If `user` is elementwise, and repeats no element of the view."""
    is_product = user.name == "dot_general" and not views.contracts(user)
    fits = (is_product or user.name in constants.OPS) and user.outputs[0].size == view.value.size
    return view.result_of(user) if fits else None


def is_made_pointwise(view: View, or_by: Collection[str] = ()) -> bool:
    node = view.value.producer
    return node is not None and (node.name in or_by or views.is_pointwise(node))


def between(
    starts: Collection[Value], ends: Collection[Value], short_of: Collection[Node] = ()
) -> frozenset[Node]:
    """The nodes on the paths from one to the other that go through none of `short_of`."""
    last = max((value.position for value in ends), default=-1)

    def readers(values: Iterable[Value]) -> list[Node]:
        return [n for v in values for n in v.users if n.position <= last and n not in short_of]

    def makers(values: Iterable[Value]) -> list[Node]:
        return [v.producer for v in values if v.producer and v.producer in later]

    later = set(reachable(readers(starts), lambda node: readers(node.outputs)))
    return frozenset(reachable(makers(ends), lambda node: makers(node.inputs)))
