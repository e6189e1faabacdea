"""Follows a head's logits forward, and finds the values that are left when they are gone."""

import contextlib
import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from te_plugin.ir import layouts, views
from te_plugin.ir.graph import Node, Value
from te_plugin.ir.layouts import NoLayoutError, joined
from te_plugin.ir.views import View
from te_plugin.layers.loss import custom_rules
from te_plugin.layers.loss.atoms import HOT, Picked, all_atoms, in_vocabulary, uses
from te_plugin.layers.loss.frames import Frame, has_words
from te_plugin.layers.loss.labels import gather_of
from te_plugin.layers.loss.reader import LossReader, at_label, product
from te_plugin.symbolic.formulas import Formula, NoFormulaError


class Result(NamedTuple):
    """The view holds the formula's value for each token of the frame, or sums of those."""

    view: View
    frame: Frame
    formula: Formula


class Region:
    """`results` are what the rest of the graph reads. `strangers` read logits in some other way."""

    def __init__(self, reader: LossReader) -> None:
        self.reader, self.strangers = reader, list[Node]()
        root = reader.products
        self._found = {root.value: Result(root, reader.tokens, reader.read(root))}
        pending = [(user.position, id(user), user) for user in dict.fromkeys(root.value.users)]
        heapq.heapify(pending)
        seen = {user for *_, user in pending}
        while pending:
            for result in self._visit(heapq.heappop(pending)[2]):
                self._found[result.view.value] = result
                if layouts.without(result.frame.layout, result.view.layout):
                    continue
                for user in set(result.view.value.users) - seen:
                    seen.add(user)
                    heapq.heappush(pending, (user.position, id(user), user))
        self.nodes = reader.nodes - set(self.strangers)
        self.results = [
            each
            for value, each in self._found.items()
            if not has_words(each.view.layout) and self._is_read(value)
        ]

    def _is_read(self, value: Value) -> bool:
        """By what stays in the graph. A node that was only looked through stays if it is read."""
        pending, seen = [value], {value}
        for each in pending:
            if not self.nodes.issuperset(each.users):
                return True
            later = {v for user in each.users for v in user.outputs if v not in self._found} - seen
            seen |= later
            pending += later
        return False

    def _visit(self, node: Node) -> list[Result]:
        given = [self._found[value] for value in node.inputs if value in self._found]
        largest = max(given, key=lambda each: each.view.value.size)
        wide = has_words(largest.view.layout)
        whole = all(not layouts.without(each.frame.layout, each.view.layout) for each in given)
        # Where a token's statistics meet other arrays, the stock code takes over.
        alone = all(value in self._found or value.number is not None for value in node.inputs)
        with contextlib.suppress(NoFormulaError, NoLayoutError):
            if node.outputs and whole and (wide or alone or node.name == "select_n"):
                results = list(self._results(node, largest.view, largest.frame, wide))
                self.reader.given.update((each.view, each.formula) for each in results)
                self.reader.nodes.add(node)
                return results
        self.strangers += [node] * wide
        return []

    def _results(self, node: Node, operand: View, frame: Frame, wide: bool) -> Iterator[Result]:
        reader, words = self.reader, self.reader.words
        if wide and node.name == "slice":
            view, formula = frame.sliced(operand, node), reader.read(operand)
            if any(each == HOT or isinstance(each, View | Picked) for each in all_atoms(formula)):
                raise NoFormulaError
            yield Result(view, reader.tokens.of(view.layout), formula)
        elif wide and node.name == "gather" and node.inputs[0] is operand.value:
            gather = gather_of(operand, node, words)
            formula = at_label(reader.read(operand), gather.outside)
            reader.use_labels(gather.labels, frame, clipped=isinstance(gather.outside, str))
            yield Result(gather.result, frame, formula)
        elif wide and node.name == "custom_vjp_call":
            tokens = layouts.without(operand.layout, words)
            if any(value.size != layouts.size_of(tokens) for value in node.outputs):
                raise NoLayoutError
            results = [View(value, tokens) for value in node.outputs]
            formulas = custom_rules.results_of(reader, node, operand, results)
            yield from (Result(v, frame, f) for v, f in zip(results, formulas, strict=True))
        elif wide and (
            node.name in ("argmax", "reduce_max", "reduce_sum") or views.contracts(node)
        ):
            yield self._reduced(node, operand, frame)
        elif len(node.outputs) == 1:
            layout = (operand.ahead(node) or operand.result_of(node)).layout
            yield Result(view := View(node.outputs[0], layout), frame, reader.read(view))
        else:
            raise NoFormulaError

    def _reduced(self, node: Node, operand: View, frame: Frame) -> Result:
        """A sum may run over tokens as well as over the words."""
        reader, dims = self.reader, operand.dims
        if node.name == "dot_general":
            axes = node.params["dimension_numbers"][0][node.inputs.index(operand.value)]
            view = operand.result_of(node)
        else:
            axes = sorted(node.params["axes"])
            view = View(node.outputs[0], joined(*(d for i, d in enumerate(dims) if i not in axes)))
        summed = joined(*(dims[d] for d in axes))
        if summed == reader.words:
            return Result(view, frame, reader.read(view))
        if has_words(view.layout) or node.name not in ("dot_general", "reduce_sum"):
            raise NoFormulaError
        terms = list(map(reader.read, view.operands(summed)))
        summand = product(*terms) if len(terms) > 1 else terms[0]
        return Result(view, frame, reader.summed(summand))

    def differentiates_the_peak(self) -> bool:
        """A maximum that is taken out of a softmax cancels. The sweep has no gradient for others.

        A gather that fills with NaN hides one until it is subtracted, outside the gather. A token
        that it fills has no label, and so can pick the largest logit for that gradient.
        """

        def has_peak(formula: Formula) -> bool:
            return uses(formula, "peak", stopped=False)

        def is_lost_outside(formula: Formula) -> bool:
            picks = (each for each in formula.atoms if isinstance(each, Picked))
            return all(each.outside is math.nan for each in picks)

        return any(
            has_peak(f) and (has_peak(in_vocabulary(f)) or not is_lost_outside(f))
            for f in (result.formula for result in self.results)
        )
