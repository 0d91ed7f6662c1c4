"""Another place to import the step marker and the model tracers from."""

from traceml.recorder.api import trace_step
from traceml.recorder.deep import trace_model, trace_model_instance

__all__ = ["trace_model", "trace_model_instance", "trace_step"]
