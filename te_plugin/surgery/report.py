"""The report. The pass marks its choices in the traced program, and `explain` reads them back."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from te_plugin.ops.markers import marker
from te_plugin.surgery import control_flow, placements
from te_plugin.surgery.tracing import on_arrays

STOCK = "stock"


@dataclasses.dataclass(frozen=True)
class Layer:
    """What became of one layer. One that was left alone has the back end "stock"."""

    path: str
    kind: str
    recipe: str
    backend: str
    fused_with: tuple[str, ...]
    reason: str


@dataclasses.dataclass(frozen=True)
class Entry:
    layer: Layer
    flops: int = 0
    quantized: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    name: str | None
    entries: Sequence[Entry] = dataclasses.field(repr=False)


_report_p = marker("te_report")


def mark(outputs: Sequence[Any], name: str | None, entries: Sequence[Entry]) -> list[Any]:
    """Attaches a swapped call's entries to each of its outputs: any may be the one that is used."""
    call = _Call(name, entries)
    return [_report_p.bind(x, call=call) if isinstance(x, jax.core.Tracer) else x for x in outputs]


def _calls(jaxpr: Any) -> Iterator[_Call]:
    for eqn in control_flow.parts(jaxpr)[0].eqns:
        if eqn.primitive is _report_p:
            yield eqn.params["call"]
        for inner in jaxprs_in_params(eqn.params):
            yield from _calls(inner)


def as_text(renderable: Any) -> str:
    text = io.StringIO()
    Console(file=text, width=200, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def _specs_table(specs: placements.Specs) -> Table:
    table = Table("path", "operand", "spec", "scale", "amax", box=box.SIMPLE_HEAD, pad_edge=False)
    for path, roles in specs.items():
        for operand in (role for role in roles if " " not in role):
            own = (str(roles[operand + part]) for part in ("", " scale", " amax"))
            table.add_row(*map(Text, (path or ".", operand, *own)))
    return table


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`quantized_flops_share` is the share of the projections' FLOPs that is quantized."""

    layers: tuple[Layer, ...]
    quantized_flops_share: float
    _find_specs: Callable[[], placements.Specs] = dataclasses.field(default=dict, compare=False)

    @functools.cached_property
    def shardings(self) -> placements.Specs:
        """On a mesh, each quantized layer's specs by role. Finding them compiles the call."""
        return self._find_specs()

    def __rich__(self) -> Any:
        if not self.layers:
            return Text("No swapped layer ran. Does the function call what te.swap returned?")
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in ("path", "kind", "recipe", "back end", "fused with", "reason"):
            table.add_column(
                title, overflow="fold", no_wrap=title in ("kind", "recipe", "back end")
            )
        for layer in self.layers:
            cells = (layer.path or ".", layer.kind, layer.recipe, layer.backend)
            table.add_row(*map(Text, (*cells, ", ".join(layer.fused_with), layer.reason)))
        share = f"{self.quantized_flops_share:.1%} of the projections' FLOPs are quantized."
        try:
            specs: list[Any] = [_specs_table(self.shardings)] if self.shardings else []
        except Exception as error:  # A call that can be traced may still not compile.
            specs = [Text(f"No shardings, as the call does not compile: {error}")]
        return Group(table, Text(share), *specs)

    def __repr__(self) -> str:
        return as_text(self)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)`, running nothing, and reports on the swapped models it calls."""
    run, arrays = on_arrays(fn, args, kwargs)
    calls = dict.fromkeys(_calls(jax.make_jaxpr(run)(*arrays)))
    entries = [(call.name, entry) for call in calls for entry in call.entries]
    distinct = dict.fromkeys((name, entry.layer) for name, entry in entries)
    total = sum(entry.flops for _, entry in entries)
    quantized = sum(entry.flops for _, entry in entries if entry.quantized)
    layers, share = tuple(layer for _, layer in distinct), quantized / total if total else 0.0
    return Report(layers, share, placements.finder(run, arrays) if quantized else dict)
