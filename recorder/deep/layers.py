"""The layers of the watched models: their names, and the bytes that they hold."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# Attributes under which torch's wrappers keep a module. Users do not think of them as layers.
_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
# Outputs nest a few levels at most; the limit also ends a container that holds itself.
_MAX_NESTING = 6


@dataclass(eq=False)
class Layer:
    """A module, together with the wrappers around it."""

    name: str
    kind: str
    modules: list[weakref.ref[Any]]

    def own_parameters(self) -> Iterator[Any]:
        for reference in self.modules:
            if (module := reference()) is not None:
                yield from (p for p in module._parameters.values() if p is not None)


def unwrap(model: Any) -> Any:
    """The model inside DDP, whose own time is communication and no layer's."""
    while isinstance(model, _PARALLEL):
        model = model.module
    return model


def named_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Like the method, with the names that the user gave. A wrapper comes before what it wraps."""
    renamed: dict[str, str] = {}
    parallel = set()
    for path, module in model.named_modules():
        parent, _, last = path.rpartition(".")
        name = renamed.get(parent, "")
        if last not in _WRAPPER_NAMES and parent not in parallel:
            name = f"{name}.{last}" if name else last
        renamed[path] = name
        if isinstance(module, _PARALLEL):
            parallel.add(path)
        yield name, module


def outermost(models: list[Any]) -> list[Any]:
    """Without those that are part of another."""
    parts = {id(part) for model in models for part in model.modules() if part is not model}
    return [model for model in models if id(model) not in parts]


def name_layers(models: Iterable[Any]) -> dict[int, Layer]:
    """Layers by the id of each module. Those of a second model start with that model's class."""
    layers: dict[int, Layer] = {}
    titles: Counter[str] = Counter()
    bare_names_taken = False
    for model in models:
        members: dict[str, list[Any]] = {}
        for name, module in named_modules(model):
            if id(module) not in layers:
                members.setdefault(name, []).append(module)
        if "" not in members:
            continue
        title = type(members[""][-1]).__name__
        titles[title] += 1
        if titles[title] > 1:
            title += f"#{titles[title]}"
        prefix = f"{title}." if bare_names_taken else ""
        bare_names_taken |= len(members) > 1
        for name, modules in members.items():
            references = [weakref.ref(module) for module in modules]
            layer = Layer(prefix + name if name else title, type(modules[-1]).__name__, references)
            layers.update(dict.fromkeys(map(id, modules), layer))
    return layers


def owned_parameters(layers: Iterable[Layer]) -> Iterator[tuple[Layer, Any]]:
    """Each parameter once: a shared weight belongs to the first layer that has it."""
    seen = set()
    for layer in layers:
        for parameter in layer.own_parameters():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield layer, parameter


def tensors_in(value: Any, depth: int = _MAX_NESTING) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    if isinstance(value, (tuple, list)):
        parts: Iterable[Any] = value
    elif isinstance(value, Mapping):
        parts = value.values()
    elif dataclasses.is_dataclass(value):
        parts = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    else:
        return
    if depth:
        for part in parts:
            yield from tensors_in(part, depth - 1)


def size_bytes(tensor: Any) -> int:
    """What a tensor takes on this rank."""
    if type(tensor) is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            return 0
        tensor = getattr(tensor, "_local_tensor", tensor)  # the shard of a DTensor
    if tensor.is_sparse:
        return size_bytes(tensor._indices()) + size_bytes(tensor._values())
    return int(tensor.numel() * tensor.element_size())
