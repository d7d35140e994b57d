"""Run every benchmark, or those named, each in a process, and print its method and tables."""

import ast
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

SCRIPTS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if path.stem not in ("all", "harness")
}
NEED_THE_TREEBANK = {"examples", "loom"}
ALSO_ON_TWO_THREADS = {"numpy_engine"}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cpu = models[0] if models else platform.machine()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "jax"))
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} cores of {cpu}; {system}, {versions}"


def run(name: str) -> bool:
    method = ast.get_docstring(ast.parse(SCRIPTS[name].read_text("utf-8")))
    print(f"## {name}\n\n{method}\n", flush=True)
    changes = [{}, {"BENCH_THREADS": "2"}] if name in ALSO_ON_TWO_THREADS else [{}]
    runs = [subprocess.run([sys.executable, SCRIPTS[name]], env=os.environ | c) for c in changes]
    return not any(each.returncode for each in runs)


if __name__ == "__main__":
    names = sys.argv[1:] or list(SCRIPTS)
    if unknown := set(names) - set(SCRIPTS):
        sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(SCRIPTS)}")
    if NEED_THE_TREEBANK & set(names) and not os.path.isdir(os.environ.get("SST_DIR", "")):
        sys.exit("set SST_DIR to the treebank's folder: examples/sentiment says where to get it")
    print(f"{machine()}\n")
    failed = [name for name in names if not run(name)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
