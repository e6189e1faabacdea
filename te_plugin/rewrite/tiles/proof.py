"""Proves what a tiled loss returns, and what its backward rule does, for every label.

The backward rule must multiply one gradient of the logits by the weight and by the input. That
gradient is first guessed from the input's. Both products are then computed from the guess, and
must be the formulas that the rule gave.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, NoFormulaError, atom
from te_plugin.rewrite.graph import Graph, Node
from te_plugin.rewrite.reader import TOLERANCE
from te_plugin.rewrite.tiles import algebra, moves, pieces
from te_plugin.rewrite.tiles.algebra import TOKEN, WIDTH, WORD, Word, atoms_of, symbol, times
from te_plugin.rewrite.tiles.elements import as_formula
from te_plugin.rewrite.tiles.interpreter import Interpreter
from te_plugin.rewrite.tiles.operands import KERNEL, Roles, X, differentiated
from te_plugin.rewrite.tiles.pieces import LABELS, Element, Tiled, Unknown, UnprovedError, along
from te_plugin.rewrite.tiles.reductions import dot, reduced
from te_plugin.rewrite.tiles.statistics import NO_LOSS, STATISTICS, Logits, is_plain

_NO_GRADIENT = "its backward rule could not be shown to be the loss's gradient"
# One for each of the statistics.
Slopes = tuple[Formula, ...]


class Result(NamedTuple):
    """One token's part in a result. `slopes` are the rule's, unless it gives the true ones."""

    value: Formula
    slopes: Slopes | None


class Case(NamedTuple):
    """What happens to a token with one of these labels. `word` is the one that it picks."""

    labels: range
    word: Word
    results: tuple[Result, ...]


class Loss(NamedTuple):
    """A scalar result is the sum of its tokens' parts, and of its entry in `rests`."""

    logits: Logits
    cases: list[Case]
    rests: list[Formula]


def _check_known(arrays: Sequence[Tiled]) -> None:
    for each in (each for array in arrays for each in array.pieces):
        if isinstance(each.value, Unknown):
            raise UnprovedError(f"the proof cannot follow its use of {each.value.cause}")


def _without_lone_sums(formula: Formula) -> Formula:
    """A scatter gives a sum over one word where a gather gives that word's element."""

    def change(each: algebra.Atom) -> Formula:
        if each.kind != "sum" or each.args[1] != WORD or each.args[2].bit_count() > 1:
            return atom(each)
        return algebra.at_word(each.args[0], Word(0, each.args[2].bit_length() - 1))

    return algebra.replaced(formula, change)


def _is_close(a: Element, b: Element) -> bool:
    if isinstance(a, Formula) and isinstance(b, Formula):
        return _without_lone_sums(a).is_close(_without_lone_sums(b), TOLERANCE)
    return isinstance(a, float) and (a,) == (b,)


def _same(a: Tiled, b: Tiled) -> bool:
    try:
        for box, (ours, theirs) in pieces.overlaps(a, moves.reshaped(b, a.shape)):
            for axis in TOKEN, WORD, WIDTH:
                pieces.shared(box, [ours.axes, theirs.axes], axis)
            if not _is_close(ours.value, theirs.value):
                return False
    except NoFormulaError:
        return False
    return True


def _by_token(array: Tiled, label: int) -> Formula:
    """The one formula that each token with this label has, in its own row of the operands."""
    found = [each for each in array.pieces if label in each.box[-1]]
    for box, axes, value in found:
        own = (token := axes[TOKEN]) is None or token.equals(along(0, len(box)), box)
        if not own or not _is_close(value, found[0].value):
            raise UnprovedError("it does not treat all tokens alike")
    return as_formula(found[0].value)


def _parts(total: Formula, tokens: int) -> tuple[Formula, Formula]:
    """A scalar as the sum over all tokens of a formula, and a rest that needs no logits."""
    if algebra.axes_of(total):
        raise UnprovedError(NO_LOSS)
    summands, rest = [], ZERO
    for term, number in total.terms:
        factors = algebra.factors_of(term)
        own = [(each, power) for each, power in factors if not is_plain(each, tokens)]
        if not own:
            rest += algebra.monomial(factors, number)
            continue
        (each, power), *others = own
        if others or power != 1 or each.kind != "sum" or each.args[1:] != (TOKEN, tokens):
            raise UnprovedError(NO_LOSS)
        summands.append(times(algebra.monomial(set(factors) - {*own}, number), each.args[0]))
    return algebra.plus(*summands), rest


def _for_label(formula: Formula, label: int) -> Formula:
    def change(each: algebra.Atom) -> Formula:
        return atom(each) if each.kind != "below" else ONE * (label < each.args[0])

    return algebra.replaced(formula, change)


def _logits(roles: Roles, values: Sequence[Formula]) -> Logits:
    found = {e.args[0] for value in values for e in atoms_of(value) if e.kind == "logsumexp"}
    if len(found) != 1:
        raise UnprovedError(NO_LOSS)
    return Logits.behind(roles, found.pop())


def _guessed_slopes(logits: Logits, dx: Formula, word: Word) -> Slopes:
    """Each statistic leaves a term of its own in the input's gradient."""

    def factor(summand: Formula, index: int) -> Formula:
        """That which this word's summand has, among the sums over words."""
        sums = (e for e in atoms_of(dx) if e.kind == "sum" and e.args[:2] == (summand, WORD))
        return sum((dx.split(each)[0] for each in sums if each.args[2] >> index & 1), ZERO)

    by_softmax = factor(times(KERNEL, algebra.exp(logits.formula)), 0)
    by_sum = factor(KERNEL, logits.roles.sizes[WORD] // 2)
    by_picked = dx.split(*algebra.at_word(KERNEL, word).atoms)[0]  # type: ignore[arg-type]
    if logits.scale is not None:
        by_picked = by_picked.split(logits.picked(word), 2)[1]
    if not word.slope:
        by_picked += factor(KERNEL, word.offset) - by_sum
    slopes = times(by_softmax, algebra.exp(logits.logsumexp)), by_picked, by_sum
    return tuple(each * (1 / logits.steepest) for each in slopes)


def _word(logits: Logits, values: Sequence[Formula], dx: Formula) -> Word:
    """A label picks its own word, or one counted from the end, or is clipped to either end."""
    size = logits.roles.sizes[WORD]
    words = Word(1, 0), Word(1, size), Word(0, 0), Word(0, size - 1)
    in_values = (w for w in words if any(logits.picked(w) in value.atoms for value in values))
    in_gradient = (w for w in words if _guessed_slopes(logits, dx, w)[1] != ZERO)
    return next(itertools.chain(in_values, in_gradient), words[0])


def _gradient(logits: Logits, labels: range, word: Word, slopes: Slopes) -> Iterator[pieces.Piece]:
    """That of the products, for all tokens and words."""
    softmax = algebra.exp(logits.formula - logits.logsumexp)
    off = times(algebra.plus(times(slopes[0], softmax), slopes[2]), logits.slope)
    on = algebra.plus(off, times(slopes[1], logits.slope))
    tokens, words, _ = map(range, logits.roles.sizes)
    box, axes = (tokens, words, labels), (along(0, 3), along(1, 3), None, None)
    if word.slope:
        yield pieces.piece(box, axes, pieces.hot(on, off, word.offset))
    else:
        column = tokens, words[word.offset :][:1], labels
        yield pieces.piece(column, axes, on)
        yield from (pieces.piece(rest, axes, off) for rest in pieces.outside(box, column))


def _results(
    logits: Logits, word: Word, values: Sequence[Formula], slopes: Slopes, node: Node
) -> Iterator[Result]:
    for i, (value, output) in enumerate(zip(values, node.outputs, strict=True)):
        (cotangent,) = symbol("cotangent", i, axes=[TOKEN] * (output.size > 1)).atoms
        own, slopes = zip(*(each.split(cotangent) for each in slopes), strict=True)
        value, *given = (logits.in_statistics(each, word) for each in (value, *own))
        if "exp" in algebra.kinds_of(value):
            raise UnprovedError(NO_LOSS)
        true = (value.derivative(*statistic.atoms) for statistic in STATISTICS)  # type: ignore[arg-type]
        yield Result(value, None if all(map(_is_close, given, true)) else tuple(given))
    if any(each != ZERO for each in slopes):
        raise UnprovedError(_NO_GRADIENT)


def _check_true(cases: Sequence[Case], words: int) -> None:
    """For a label that is a word. A result may have no gradient, as one that is only logged."""
    for labels, _, results in cases:
        ours = [each.slopes for each in results if each.slopes and set(each.slopes) != {ZERO}]
        if ours and labels.start < words and labels.stop > 0:
            raise UnprovedError(_NO_GRADIENT)


@dataclasses.dataclass(frozen=True)
class Prover:
    """`passes` gives the forward rule's results, and then the gradient of each float operand."""

    node: Node
    passes: Graph
    interpreter: Interpreter

    def _run(self, roles: Roles) -> tuple[list[Tiled], dict[int, Tiled]]:
        node, tokens = self.node, roles.sizes[TOKEN]
        operands = [roles.operand(i, value) for i, value in enumerate(node.inputs)]
        cotangents = [roles.by_token("cotangent", i, value) for i, value in enumerate(node.outputs)]
        _check_known(results := self.interpreter.run(node.bodies[0], operands))
        _check_known(both := self.interpreter.run(self.passes, [*operands, *cotangents]))
        if not all(map(_same, results, both)):
            raise UnprovedError("its forward rule does not return what the function does")
        shapes = [(tokens,) * (value.size > 1) for value in node.outputs]
        gradients = dict(zip(differentiated(node), both[len(results) :], strict=True))
        return list(map(moves.reshaped, results, shapes)), gradients

    def prove(self, roles: Roles) -> Loss:
        results, gradients = self._run(roles)
        tokens, words, width = roles.sizes
        dx = moves.reshaped(gradients[roles.x], (tokens, width))
        totals = {
            i: _parts(as_formula(each.pieces[0].value), (1 << tokens) - 1)
            for i, each in enumerate(results)
            if not each.shape
        }
        if any(len(results[i].pieces) > 1 for i in totals):
            raise UnprovedError(NO_LOSS)
        cuts = {each.box[-1].start for array in (*results, dx) for each in array.pieces}
        cuts |= {e.args[0] for f, _ in totals.values() for e in atoms_of(f) if e.kind == "below"}
        values = {
            cut: [
                _for_label(totals[i][0], cut) if i in totals else _by_token(each, cut)
                for i, each in enumerate(results)
            ]
            for cut in cuts
        }
        logits = _logits(roles, [value for each in values.values() for value in each])

        cases, parts = list[Case](), list[pieces.Piece]()
        for start, stop in itertools.pairwise([*sorted(cuts), LABELS.stop]):
            row = as_formula(next(each.value for each in dx.pieces if start in each.box[-1]))
            word = _word(logits, values[start], row)
            slopes = _guessed_slopes(logits, row, word)
            parts += _gradient(logits, range(start, stop), word, slopes)
            found = tuple(_results(logits, word, values[start], slopes, self.node))
            if cases and cases[-1][1:] == (word, found):
                start = cases.pop().labels.start
            cases.append(Case(range(start, stop), word, found))
        _check_true(cases, words)
        _check_gradients(logits.roles, pieces.tiled((tokens, words), parts), gradients)
        return Loss(logits, cases, [totals.get(i, (ZERO, ZERO))[1] for i in range(len(results))])


def _check_gradients(roles: Roles, of_products: Tiled, gradients: dict[int, Tiled]) -> None:
    """Any other operand, such as the tokens' weights, must get none."""
    x, kernel = roles.array(X, TOKEN, WIDTH), roles.array(KERNEL, WIDTH, WORD)
    sides = (of_products, x) if roles.transposed else (x, of_products)
    expected = {
        roles.x: dot(of_products, kernel, [[1], [1]]),
        roles.kernel: dot(*sides, [[0], [0]]),
        roles.bias: reduced("add", of_products, [0]),
    }
    for index, given in gradients.items():
        if not _same(expected.get(index) or pieces.filled(given.shape, ZERO), given):
            raise UnprovedError(_NO_GRADIENT)
