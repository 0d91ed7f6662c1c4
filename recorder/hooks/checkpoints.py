"""Logs the saving of checkpoints."""

import functools
from types import ModuleType

from traceml.recorder.events import SAVE
from traceml.recorder.hooks.imports import when_imported
from traceml.recorder.hooks.wrapping import around, replace_everywhere

_SAVES = {
    "torch.serialization": ("save",),
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save"),
    "safetensors.torch": ("save_file", "save_model"),
}


def _hook_saves_in(names: tuple[str, ...], module: ModuleType) -> None:
    for name in names:
        save = getattr(module, name)
        replace_everywhere(save, around(save, "checkpoint", SAVE))


@functools.cache
def hook_saves() -> None:
    for module, names in _SAVES.items():
        when_imported(module, functools.partial(_hook_saves_in, names))
