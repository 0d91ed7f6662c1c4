"""Ranks the layers of a model by time and by memory, with repeated blocks folded together."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import polars as pl

from traceml.analyzer import thresholds as limits
from traceml.analyzer.result import Layer, Layers

# Enough to show where the cost is; the `layers` view has the rest.
TOP_LAYERS = 10

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_TIMES = ("forward_ms", "backward_ms")
_SIZES = (
    "parameter_bytes",
    "activation_bytes",
    "activation_peak_bytes",
    "gradient_bytes",
    "gradient_peak_bytes",
    "optimizer_bytes",
)


def summarize_layers(frame: pl.DataFrame) -> Layers | None:
    """`frame` is `Aggregates.layers`. None where no layer was sampled."""
    if frame.is_empty():
        return None
    layers = [
        Layer(
            layer=row["layer"],
            kind=row["kind"],
            count=1,
            **{name: row[name] for name in _TIMES},
            **{name: round(row[name] or 0) for name in _SIZES},
        )
        for row in frame.iter_rows(named=True)
    ]
    total = _add_up("total", None, layers)
    return Layers(total, _costliest(layers, _time_ms), _costliest(layers, _memory_bytes))


def _time_ms(layer: Layer) -> float:
    return (layer.forward_ms or 0.0) + (layer.backward_ms or 0.0)


def _memory_bytes(layer: Layer) -> float:
    return (
        layer.parameter_bytes
        + layer.activation_peak_bytes
        + layer.gradient_peak_bytes
        + layer.optimizer_bytes
    )


def _costliest(layers: Sequence[Layer], cost: Callable[[Layer], float]) -> tuple[Layer, ...]:
    groups: dict[tuple[str, str | None], list[Layer]] = defaultdict(list)
    for layer in layers:
        groups[_pattern(layer.layer), layer.kind].append(layer)
    floor = limits.NOTABLE_SHARE * sum(map(cost, layers))
    folded = []
    for (pattern, kind), members in groups.items():
        usual = sorted(map(cost, members))[(len(members) - 1) // 2]
        limit = max(limits.OUTLIER_RATIO * usual, floor)
        folded += [member for member in members if cost(member) > limit]
        alike = [member for member in members if cost(member) <= limit]
        folded.append(_add_up(pattern, kind, alike) if len(alike) > 1 else alike[0])
    ranked = sorted(folded, key=lambda layer: (-cost(layer), layer.layer))
    return tuple(layer for layer in ranked[:TOP_LAYERS] if cost(layer) > 0)


def _pattern(name: str) -> str:
    """`blocks.3.mlp.0` gives `blocks.*.mlp.0`: the outermost index counts the repeats."""
    return name if name.isdigit() else _INDEX.sub("*", name, count=1)


def _add_up(name: str, kind: str | None, layers: Sequence[Layer]) -> Layer:
    sums = {field: _sum(getattr(layer, field) for layer in layers) for field in _TIMES + _SIZES}
    return replace(layers[0], layer=name, kind=kind, count=len(layers), **sums)  # type: ignore[arg-type]


def _sum(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None
