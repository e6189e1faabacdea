"""Under the launcher, all calls of a layer get one recipe, whatever their numbers of tokens."""

import collections
import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Collection
from typing import NamedTuple

import jax

from te_plugin.ir.graph import Node
from te_plugin.ir.linear import Linear
from te_plugin.runtime.contexts import holding


@dataclasses.dataclass
class _Verdict:
    """It `is_final` once a call with no gradient has followed it, whose results may be kept."""

    gains: bool
    is_final: bool


def _ends_alike(a: str, b: str) -> bool:
    return a.endswith(f"/{b}") or b.endswith(f"/{a}")


class Verdicts:
    """Whether each layer has tokens enough for `auto`. The first call that meets it decides.

    A gradient goes by its own tokens. Any other call says yes, since a sampler's few tokens tell
    nothing of the training to come. A layer is known by its shape and path. As trainers pack their
    weights in many ways, the shape alone must do where the path is unknown.
    """

    def __init__(self) -> None:
        self._known = collections.defaultdict[tuple[int, int], dict[str, _Verdict]](dict)
        self._lock = threading.Lock()

    def gains(self, linear: Linear, by_itself: bool, trains: bool) -> bool:
        with self._lock:
            alike, path = self._known[linear.contraction.k, linear.contraction.n], linear.path
            same = [alike[path]] if path in alike else []
            same = same or [each for other, each in alike.items() if _ends_alike(path, other)]
            same = same or [each for each in alike.values() if each.is_final or not trains]
            first = _Verdict(by_itself or not trains, False)
            verdict = alike[path] = max(same, key=lambda each: each.gains, default=first)
            verdict.is_final |= not trains
            if by_itself and not (verdict.gains or verdict.is_final):
                # A short first batch must not hold back all of training. Its step is traced again.
                verdict.gains = True
                jax.clear_caches()
            return verdict.gains


class Call(NamedTuple):
    """`heads` are matmuls that give a sampler's logits, and so are no routers."""

    verdicts: Verdicts
    trains: bool
    heads: Collection[Node] = ()


_call = contextvars.ContextVar[Call | None]("call", default=None)


def during(call: Call) -> contextlib.AbstractContextManager[None]:
    return holding(_call, call)


def has_tokens_enough(linear: Linear, by_itself: bool) -> bool:
    """`by_itself` is the answer for this call alone."""
    call = _call.get()
    return call.verdicts.gains(linear, by_itself, call.trains) if call else by_itself


def is_a_head(dot: Node) -> bool:
    call = _call.get()
    return call is not None and dot in call.heads
