"""Asks git about the script's repository, without waiting: a large one takes seconds."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from traceml.recorder import children

# The launcher's answer, by the `key` of the repository.
VARIABLE = "_TRACEML_GIT"


class GitStatus:
    def __init__(self, script: Path | None) -> None:
        folders = [*([script.absolute().parent] if script else []), Path.cwd()]
        roots = (root for folder in folders for root in (folder, *folder.parents))
        root = next((root for root in roots if os.path.exists(root / ".git")), None)
        # A checkout or a commit changes the folder, as between the runs of one shell script.
        self.key = f"{root} {root and (root / '.git').stat().st_mtime_ns}"
        self._known: dict[str, object] = json.loads(os.environ.get(VARIABLE, "{}")).get(self.key)
        self._child: children.Child | None = None
        if self._known is not None or root is None or (git := shutil.which("git")) is None:
            return
        status = ["--no-optional-locks", "status", "--porcelain=v2", "-b", "-uno"]
        with tempfile.NamedTemporaryFile(prefix="traceml-git-", delete=False) as output:
            self._output = Path(output.name)
            self._child = children.start([git, "-C", str(root), *status], output)

    def read(self, *, last_chance_s: float | None = None) -> dict[str, object]:
        """The answer once it has come, and nothing before."""
        child = self._child
        if child is not None and (last_chance_s is not None or child.poll() is not None):
            self._child = None
            if last_chance_s is not None:
                children.wait(child, last_chance_s)
            children.stop(child)
            lines = self._output.read_text(errors="replace").splitlines() or [""]
            self._output.unlink()
            if (
                not child.returncode
                and lines[0].startswith("# branch.oid ")
                and "(" not in lines[0]
            ):
                self._known = {"git.commit": lines[0].split()[2], "git.dirty": lines[-1][0] != "#"}
        return self._known or {}
