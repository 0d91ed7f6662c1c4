"""Runs first in every Python process of a job, because `traceml run` puts it on PYTHONPATH.

It imports nothing that Python has not loaded already, and waits for the process to import torch.
The interpreter may be older than ours, or belong to an environment without TraceML.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# traceml/launcher/attach.py says what happens once each of these is imported.
AWAITED = (
    "torch",
    "accelerate.accelerator",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


class ImportWatcher:
    """A finder that lets the others find each module, and acts once the module has run."""

    def __init__(self) -> None:
        self.imported = [name for name in AWAITED if name in sys.modules]
        self.running = 0
        self.finding = ""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Our own modules are followed too: the recorder cannot start while it is half imported.
        if name == self.finding or not (name in AWAITED or name.startswith("traceml.")):
            return None
        from importlib.util import find_spec

        self.finding = name
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self.finding = ""
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = WatchedLoader(spec.loader, self)
        return spec

    def announce(self) -> None:
        while self.imported and not self.running:
            name = self.imported.pop(0)
            try:
                from importlib.util import find_spec

                # Other projects install a `traceml` too, and importing theirs has side effects.
                package = find_spec("traceml")
                if not os.path.isfile(
                    os.path.join(os.path.dirname((package and package.origin) or ""), MARKER)
                ):
                    raise ImportError("TraceML is not installed for this interpreter")
                from traceml.launcher.attach import on_import

                on_import(name)
            except Exception as error:  # noqa: BLE001 - this is inside the job's import statement
                self.imported.clear()
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                print(f"traceml: not recording {sys.executable}: {error}.", file=sys.stderr)


class WatchedLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, loader: "Any", watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.running += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.running -= 1
        if name in AWAITED:
            self._watcher.imported.append(name)
        self._watcher.announce()


def run_shadowed_sitecustomize() -> None:
    """Leave `sys.path` as it would be without us, and run the file that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


MARKER = os.path.join("launcher", "attach.py")

if __name__ == "sitecustomize":
    try:
        run_shadowed_sitecustomize()
    finally:
        watcher = ImportWatcher()
        sys.meta_path.insert(0, watcher)
        watcher.announce()
