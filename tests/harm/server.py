"""Runs scripts in processes forked from one that has imported torch, which takes seconds.

Each child gets what `traceml run` or `deep` would give it, and then ends as any Python does.
"""

import gc
import json
import os
import runpy
import sys

import torch._dynamo.compiled_autograd  # noqa: F401


def serve():
    """Returns only in a child, with its order."""
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


script, name, folder, bootstrap, variables = serve()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for number, stream in enumerate(("stdout", "stderr"), 1):
    os.dup2(os.open(f"{folder}.{stream}", os.O_WRONLY | os.O_CREAT), number)
os.closerange(3, 64)
os.chdir(folder)
os.environ.update(variables)
if bootstrap:
    sys.modules["sitecustomize"] = sys.modules.get("sitecustomize", sys)
    runpy.run_path(bootstrap, run_name="sitecustomize")
sys.argv = [script, name]
runpy.run_path(script, run_name="__main__")
