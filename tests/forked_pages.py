"""Run scripts as `python page.py` would, but import each framework only once: that takes seconds.

This program reads a script's path from each line of its input, and answers with its exit status.
Each script runs in a forked process of its own, so none sees what another did.
"""

import atexit
import gc
import importlib
import os
import re
import runpy
import sys
from pathlib import Path

# Importing these starts no thread and no device, so it is safe to fork afterwards.
SLOW = {
    "torch": ["torch", "torch._dynamo"],  # which the first optimizer imports
    "jax": ["jax", "optax"],
    "lightning": ["lightning.pytorch"],
    "sklearn": ["sklearn.datasets"],
    "numpy": ["numpy"],
}


def serve():
    """Returns only in a forked process, with the script that it is to run."""
    while line := sys.stdin.readline():
        script = Path(line.strip())
        imports = "\n".join(re.findall(r"(?m)^(?:import|from) .*", script.read_text("utf-8")))
        for module in (m for word, modules in SLOW.items() if word in imports for m in modules):
            importlib.import_module(module)
        gc.freeze()  # or each child's collector would copy all of this process's memory
        if not (child := os.fork()):
            return script
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def leave():
    """The last exit handler to run. It skips unloading the frameworks, which is slow too."""
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    status = 1
    atexit.register(leave)
    script = serve()
    os.chdir(script.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv[:], sys.path[0] = [script.name], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    status = 0
