"""Records a Lightning Trainer, from `lightning` or from `pytorch_lightning`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from traceml.errors import missing_extra

__all__ = ["TraceMLCallback"]

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _callback_classes() -> tuple[type, ...]:
    """From the packages that the job has imported or, as each takes seconds, the first installed.

    Either package's Trainer takes the other's callbacks: it only calls their methods.
    """
    imported = [name for name in _PACKAGES if sys.modules.get(name)]
    names = imported or [name for name in _PACKAGES if find_spec(name)][:1]
    if not names:
        raise missing_extra("lightning", "lightning")
    return tuple(import_module(_PACKAGES[name]).Callback for name in names)


class TraceMLCallback(*_callback_classes()):  # type: ignore[misc]
    """Starts recording when the Trainer does: `Trainer(callbacks=[TraceMLCallback()])`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from traceml.recorder.process import follow_framework

        follow_framework()
