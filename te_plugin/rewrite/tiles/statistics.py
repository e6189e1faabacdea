"""Rewrites a proved formula in the statistics of a row of logits, which the fused loss has."""

import dataclasses
import functools
from collections.abc import Collection

from te_plugin.rewrite.formulas import ONE, ZERO, Formula, atom
from te_plugin.rewrite.tiles import algebra
from te_plugin.rewrite.tiles.algebra import (
    FLAGS,
    TOKEN,
    WIDTH,
    WORD,
    Atom,
    Word,
    at_word,
    atoms_of,
    lone_atom,
    summed,
    symbol,
    times,
)
from te_plugin.rewrite.tiles.operands import BIAS, KERNEL, Roles, X
from te_plugin.rewrite.tiles.pieces import UnprovedError

# Of one token's logits: their log-sum-exp, the label's, and their sum.
STATISTICS = tuple(symbol("statistic", i, axes=[TOKEN]) for i in range(3))
# What can be computed from the other operands and the labels, with no logits.
_PLAIN = FLAGS | {"given", "max", "min", "pole", "reciprocal", "sum"}
NO_LOSS = "what it returns could not be shown to be a cross-entropy"


def is_plain(each: Atom, tokens: int, kinds: Collection[str] = ()) -> bool:
    """It may also hold these `kinds`. A sum must be over all `tokens`."""
    if not each.kinds <= {*_PLAIN, *kinds} or (
        each.kind == "sum" and each.args[1:] != (TOKEN, tokens)
    ):
        return False
    inner = (a for arg in each.args if isinstance(arg, Formula) for a in atoms_of(arg))
    return all(is_plain(a, tokens, kinds) for a in inner)


def _only_atom(formula: Formula) -> Atom:
    (each,) = atoms_of(formula)
    return each


@dataclasses.dataclass(frozen=True)
class Logits:
    """They are `factor * products`, or with a `scale`, `factor * tanh(scale * products)`."""

    roles: Roles
    factor: float = 1.0
    scale: float | None = None

    @classmethod
    def behind(cls, roles: Roles, formula: Formula) -> "Logits":
        if "bias" not in algebra.kinds_of(formula):
            roles = dataclasses.replace(roles, bias=None)
        products = cls(roles).formula
        capped, factor = lone_atom(formula)
        inner = capped.args[0] if capped and capped.kind == "tanh" else formula
        scale = inner.split(cls(roles)._leading)[0].number
        if not scale or inner != products * scale:
            raise UnprovedError(
                "its logits are more than a matmul, a bias, a factor and a soft cap"
            )
        return cls(roles, scale) if inner is formula else cls(roles, factor, scale)

    def every(self, axis: int) -> int:
        return (1 << self.roles.sizes[axis]) - 1

    @functools.cached_property
    def _leading(self) -> Atom:
        """The atom that the logits are a multiple of, but for a bias."""
        if self.scale is not None:
            return _only_atom(self.formula)
        return _only_atom(summed(times(X, KERNEL), WIDTH, self.every(WIDTH)))

    @functools.cached_property
    def formula(self) -> Formula:
        if self.scale is not None:
            return symbol("tanh", Logits(self.roles).formula * self.scale) * self.factor
        return (atom(self._leading) + (ZERO if self.roles.bias is None else BIAS)) * self.factor

    @functools.cached_property
    def logsumexp(self) -> Formula:
        return algebra.reduction("logsumexp", self.formula, WORD, self.every(WORD))

    @property
    def steepest(self) -> float:
        return self.factor * (self.scale or 1.0)

    @property
    def slope(self) -> Formula:
        """The derivative by the products."""
        bend = ZERO if self.scale is None else atom(self._leading, 2)
        return (ONE - bend) * self.steepest

    def picked(self, word: Word) -> Atom:
        return _only_atom(at_word(atom(self._leading), word))

    def in_statistics(self, formula: Formula, word: Word) -> Formula:
        """`word` is the one whose logit is picked."""
        leading, words = atom(self._leading), self.every(WORD)
        pairs = [
            (self.logsumexp, self.logsumexp),
            (at_word(leading, word), at_word(self.formula, word)),
            (summed(leading, WORD, words), summed(self.formula, WORD, words)),
        ]
        known = {
            _only_atom(own): own + (statistic - total) * (1 / dict(total.terms)[term])
            for statistic, (own, total) in zip(STATISTICS, pairs, strict=True)
            for term, _ in own.terms
        }
        # A rule that masks a row's log-sum-exp, and not its gradient, leaves this factor behind.
        known[_only_atom(algebra.exp(self.logsumexp))] = algebra.exp(STATISTICS[0])
        found = algebra.replaced(formula, lambda each: known.get(each, atom(each)))
        tokens, rest = (
            self.every(TOKEN),
            (e for e in atoms_of(found) if e.kinds - {"statistic", "exp"}),
        )
        if not all(is_plain(each, tokens, ("huge", "nonfinite")) for each in rest):
            raise UnprovedError(NO_LOSS)
        return found
