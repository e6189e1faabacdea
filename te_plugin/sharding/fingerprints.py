"""A digest of a program and its settings, which is the same in every process that builds them."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Set
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.tree_util import PyTreeDef

from te_plugin.runtime import control_flow

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@functools.cache
def code_version() -> str:
    """It covers te_plugin's source, as a release's number does not change with an edit."""
    digest = hashlib.sha256(jax.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _program(program: control_flow.Program) -> list[object]:
    """Not its printed form, which leaves out constants and some parameters."""
    jaxpr, consts = control_flow.parts(program)
    numbers: dict[Var, int] = {}

    def atom(x: Var | Literal) -> object:
        value = x.val if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        return str(x.aval), value

    inputs = list(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    equations = [
        (eqn.primitive.name, eqn.params, [*map(atom, eqn.invars)], [*map(atom, eqn.outvars)])
        for eqn in jaxpr.eqns
    ]
    return [consts, inputs, equations, list(map(atom, jaxpr.outvars))]


def _parts(thing: object) -> list[object] | None:
    """What a compound thing is made of."""
    if isinstance(thing, Jaxpr | ClosedJaxpr):
        return _program(thing)
    if isinstance(thing, PyTreeDef):
        return [thing.node_data(), thing.children()]
    if isinstance(thing, tuple | list):
        return list(thing)
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, Set):
        return [*sorted(map(fingerprint, thing))]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type | enum.Enum):
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return None


def _words(thing: object) -> Iterator[str]:
    if (parts := _parts(thing)) is not None:
        yield f"{type(thing).__qualname__} of {len(parts)}"
        for part in parts:
            yield from _words(part)
    elif inspect.isroutine(thing):
        yield f"{thing.__module__}.{thing.__qualname__}"
    elif hasattr(thing, "__array__") and not isinstance(thing, type):
        array = np.asarray(thing)
        yield f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    else:
        yield _ADDRESS.sub("", repr(thing))


def fingerprint(thing: object) -> str:
    """A function counts by its name alone. What it computes shows in the program that it traced."""
    return hashlib.sha256("\0".join(_words(thing)).encode()).hexdigest()[:32]
