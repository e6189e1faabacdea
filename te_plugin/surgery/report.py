"""The report. The pass marks its choices in the traced program, and `explain` reads them back."""

import dataclasses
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
from te_plugin.surgery import control_flow
from te_plugin.surgery.tracing import trace_abstractly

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


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`quantized_flops_share` is the share of the projections' FLOPs that is quantized."""

    layers: tuple[Layer, ...]
    quantized_flops_share: float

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
        return Group(table, Text(share))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=200, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Traces `fn(*args, **kwargs)`, running nothing, and reports on the swapped models it calls."""
    calls = dict.fromkeys(_calls(trace_abstractly(fn, *args, **kwargs)))
    entries = [(call.name, entry) for call in calls for entry in call.entries]
    distinct = dict.fromkeys((name, entry.layer) for name, entry in entries)
    total = sum(entry.flops for _, entry in entries)
    quantized = sum(entry.flops for _, entry in entries if entry.layer.backend != STOCK)
    return Report(tuple(layer for _, layer in distinct), quantized / total if total else 0.0)
