"""Find out why PyTorch training is slow.

The names in `__all__`, `traceml.decorators` and `traceml.integrations` are public. Every other
module is private. Each name is imported when it is first used, so that a training job does not
load the analyzer and the analyzer does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from traceml.analyzer.compare import diff as diff
    from traceml.analyzer.run import load as load
    from traceml.errors import TraceMLError as TraceMLError
    from traceml.notebook import live as live
    from traceml.recorder.api import finish as finish
    from traceml.recorder.api import init as init
    from traceml.recorder.api import log as log
    from traceml.recorder.api import phase as phase
    from traceml.recorder.api import trace_input as trace_input
    from traceml.recorder.api import trace_model as trace_model
    from traceml.recorder.api import trace_model_instance as trace_model_instance
    from traceml.recorder.api import trace_step as trace_step
    from traceml.summary import final_summary as final_summary
    from traceml.summary import flat_summary as flat_summary

__version__ = "0.1.0"

_HOMES = {
    "TraceMLError": "errors",
    "diff": "analyzer.compare",
    "final_summary": "summary",
    "finish": "recorder.api",
    "flat_summary": "summary",
    "init": "recorder.api",
    "live": "notebook",
    "load": "analyzer.run",
    "log": "recorder.api",
    "phase": "recorder.api",
    "trace_input": "recorder.api",
    "trace_model": "recorder.api",
    "trace_model_instance": "recorder.api",
    "trace_step": "recorder.api",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'traceml' has no attribute {name!r}")
        try:
            home = import_module(f"traceml.{_HOMES[name]}")
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise import_module("traceml.errors").missing_extra("torch", "torch") from None
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return __all__
