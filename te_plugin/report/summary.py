"""A report that is short enough for a training log: like layers share a line."""

import collections
import re
from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from te_plugin.passes.entries import Entry, Layer, flop_counts
from te_plugin.report.explain import as_text

_MAX_LINES = 40


def _pattern(text: str) -> str:
    return re.sub(r"\d+", "*", text)


def _note(layer: Layer) -> str:
    fused = dict.fromkeys(name.rpartition("/")[2] for name in layer.fused_with)
    return f"with {', '.join(fused)}" if fused else layer.reason


def _shared(texts: Iterable[str]) -> str:
    """The one text that all are, or else the one that they are apart from their numbers."""
    first, *others = dict.fromkeys(texts)
    return _pattern(first) if others else first


def summary(title: str, entries: Sequence[Entry]) -> str:
    groups: dict[tuple[str, ...], list[Layer]] = collections.defaultdict(list)
    for layer, _ in dict.fromkeys((entry.layer, entry.ordinal) for entry in entries):
        key = layer.kind, layer.recipe, layer.backend, _pattern(layer.path), _pattern(_note(layer))
        groups[key].append(layer)
    table = Table("count", "path", "kind", "recipe", "back end", "note", box=None, pad_edge=False)
    for shared, layers in list(groups.items())[:_MAX_LINES]:
        path, note = _shared(layer.path or "." for layer in layers), _shared(map(_note, layers))
        table.add_row(*map(Text, (str(len(layers)), path, *shared[:3], note)))
    quantized, total = flop_counts(entries)
    share = quantized / total if total else 0.0
    lines = [
        f"te_plugin: in {title}, {share:.1%} of the matmul FLOPs are quantized.",
        as_text(table),
    ]
    if len(groups) > _MAX_LINES:
        lines.append(f"... and {len(groups) - _MAX_LINES} more. te.explain lists them all.")
    return "\n".join(lines)
