"""Finds the arrays that are worth reading, and the nodes that a reading stands for."""

from collections.abc import Collection, Iterator

from te_plugin.ir import constants, views
from te_plugin.ir.graph import Node, Value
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


def between(
    starts: Collection[Value], ends: Collection[Value], short_of: Collection[Node] = ()
) -> frozenset[Node]:
    """The nodes on the paths from one to the other that go through none of `short_of`."""
    last = max((value.position for value in ends), default=-1)
    pending, later = list(starts), set[Node]()
    for value in pending:
        for user in value.users:
            if user.position <= last and user not in later and user not in short_of:
                later.add(user)
                pending += user.outputs
    needed, found = set(ends), set[Node]()
    for node in sorted(later, key=lambda node: -node.position):
        if not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(node.inputs)
    return frozenset(found)
