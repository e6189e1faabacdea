"""Chooses who runs every op. No op makes that choice, or falls back, by itself."""

import dataclasses
import warnings
from collections.abc import Hashable, Sequence

import jax

from te_plugin.errors import FallbackWarning, UsageError, check_choice
from te_plugin.runtime import probes, registry
from te_plugin.runtime.probes import Capabilities
from te_plugin.runtime.registry import REFERENCE, Call, Implementation


@dataclasses.dataclass(frozen=True)
class Backend:
    """A back end, and the machine that it was chosen for.

    The backward pass may be traced long after the choice, outside `te.preview`, so it carries that.
    """

    name: str
    machine: Capabilities

    @property
    def is_plain_jax(self) -> bool:
        return self.name == REFERENCE or self.machine.previewed is not None


PLAIN_JAX = Backend(REFERENCE, Capabilities())


@dataclasses.dataclass(frozen=True)
class Choice:
    """`refusal` says why the call does not run natively, unless the reference was asked for."""

    backend: Backend
    refusal: str | None = None

    @property
    def is_reference(self) -> bool:
        return self.backend.name == REFERENCE

    @property
    def cause(self) -> str | None:
        """The refusal without its repair, which follows a semicolon."""
        return self.refusal and self.refusal.partition(";")[0]


def machine() -> Capabilities:
    """The capabilities that count here: `jax.default_device` can hide the GPUs."""
    found = probes.capabilities()
    device = jax.config.values["jax_default_device"]
    if getattr(device, "platform", device) == "cpu" and not found.previewed:
        return dataclasses.replace(found, compute_capabilities=())
    return found


class Implementations:
    """An op's implementations, best first. Users' come before these, and the reference is last."""

    def __init__(self, op: str, built_in: Sequence[Implementation]) -> None:
        assert built_in[-1].backend == REFERENCE
        self.op, self.built_in = op, tuple(built_in)

    def _candidates(self, backend: str) -> list[Implementation]:
        """Those of one back end, or all if it has none for this op."""
        known = [*registry.implementations.get(self.op, ()), *self.built_in]
        return [each for each in known if each.backend == backend] or known

    def choose(self, wanted: str, call: Call = Call()) -> Choice:  # noqa: B008
        """The back end of the first implementation that accepts such a call, or else an error."""
        registry.load_plugins()
        check_choice("back end", wanted, registry.backend_names())
        here, refusal = machine(), None
        for each in self._candidates(wanted):
            if each.backend == REFERENCE:
                return Choice(PLAIN_JAX, refusal)
            if not (refusal := each.refusal(call, here)):
                return Choice(Backend(each.backend, here), each.emulates(call, here))
        raise UsageError(
            f"The back end {wanted!r} cannot run {self.op} here: {refusal}. "
            "A named back end never falls back; backend=auto would use plain JAX."
        )

    def pick(self, backend: Backend, call: Call) -> Implementation:
        """Who runs one call, on a back end that was chosen for its layer.

        A back end's last implementation is its most general, and takes what the others decline.
        """
        *preferred, general = self._candidates(backend.name)
        accepting = (each for each in preferred if not each.refusal(call, backend.machine))
        picked = next(accepting, general)
        if not backend.machine.previewed:
            return picked
        stand_in = picked.preview or self.built_in[-1].run
        return dataclasses.replace(self.built_in[-1], name=picked.name, run=stand_in)


_said: set[Hashable] = set()


def warn_once(message: str, topic: Hashable = None) -> None:
    """Once for each `topic`, which is by default the message."""
    if (topic or message) not in _said:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _said.add(topic or message)


def report_emulation(recipe: str, choice: Choice, fallback: str) -> None:
    """Applies the `fallback` setting to a named recipe that cannot run natively."""
    if choice.refusal is None:
        return
    problem = f"{recipe} cannot run natively: {choice.refusal}."
    how = "in plain JAX" if choice.is_reference else "on bfloat16 GEMMs"
    if fallback == "error":
        raise UsageError(f"{problem} With fallback=warn it would be emulated {how}.")
    warn_once(f"{problem} It is emulated {how}, with the same numerics and no speed-up.")
