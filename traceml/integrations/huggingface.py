"""Records the Hugging Face Trainer. A step is one of its optimizer steps."""

from typing import Any

from traceml.errors import missing_extra

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise missing_extra(error.name or "transformers", "huggingface") from error

from traceml.recorder import process
from traceml.recorder.hooks import frameworks

__all__ = ["TraceMLCallback", "TraceMLTrainer"]


class TraceMLCallback(TrainerCallback):  # type: ignore[misc]
    """Starts recording when training begins: `Trainer(..., callbacks=[TraceMLCallback()])`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (recording := process.follow_framework()) and recording.adopt_thread():
            frameworks.take_steps()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (recording := process.current()) and recording.adopt_thread():
            frameworks.release_steps()


class TraceMLTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` with the callback in it. With `traceml_enabled=False` it is the plain one."""

    def __init__(self, *args: Any, traceml_enabled: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        callbacks = self.callback_handler.callbacks
        if traceml_enabled and not any(isinstance(each, TraceMLCallback) for each in callbacks):
            self.add_callback(TraceMLCallback())
