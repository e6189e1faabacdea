"""Chooses the back end of every op. No op makes that choice, or falls back, by itself."""

import dataclasses
import warnings
from typing import Any

import jax

from te_plugin import probes, registry
from te_plugin.errors import UsageError, check_choice
from te_plugin.registry import REFERENCE, Backend


class FallbackWarning(UserWarning):
    """Something runs more slowly than was asked for, with the same numerics."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """`refusal` says why the call does not run natively, unless the reference was asked for."""

    backend: str
    refusal: str | None = None

    @property
    def cause(self) -> str | None:
        """The refusal without its repair, which follows a semicolon."""
        return self.refusal and self.refusal.partition(";")[0]


def machine() -> probes.Capabilities:
    """The capabilities that count here: `jax.default_device` can hide the GPUs."""
    found = probes.capabilities()
    device = jax.config.values["jax_default_device"]
    if getattr(device, "platform", device) == "cpu":
        return dataclasses.replace(found, compute_capabilities=())
    return found


def resolve(op: str, wanted: str, *operands: Any, **facts: Any) -> Choice:
    """The best back end for `op` on these operands, or the `wanted` one, or an error."""
    registry.load_plugins()
    check_choice("back end", wanted, registry.backend_names())
    known = registry.backends[op]
    named = [backend for backend in known if backend.name == wanted]
    refusal = None
    for backend in named or known:
        if backend.name == REFERENCE:
            break
        refusal = backend.requires.unmet(machine()) or backend.declines(*operands, **facts)
        if not refusal:
            return Choice(backend.name, backend.emulates(*operands, **facts))
        if named:
            raise UsageError(
                f"The back end {wanted!r} cannot run {op} here: {refusal}. "
                "A named back end never falls back; backend=auto would use plain JAX."
            )
    return Choice(REFERENCE, refusal or None)


def implementation(op: str, backend: str) -> Backend:
    """`op` on a back end that was resolved for a related op. One that lacks it borrows the best."""
    known = {candidate.name: candidate for candidate in registry.backends[op]}
    return known.get(backend) or known[resolve(op, "auto").backend]


_said: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _said:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _said.add(message)


def report_emulation(recipe: str, choice: Choice, fallback: str) -> None:
    """Applies the `fallback` setting to a named recipe that cannot run natively."""
    if choice.refusal is None:
        return
    problem = f"{recipe} cannot run natively: {choice.refusal}."
    how = "in plain JAX" if choice.backend == REFERENCE else "on bfloat16 GEMMs"
    if fallback == "error":
        raise UsageError(f"{problem} With fallback=warn it would be emulated {how}.")
    warn_once(f"{problem} It is emulated {how}, with the same numerics and no speed-up.")
