"""Run every benchmark, or those named, each in a process of its own, and print their tables."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

if __name__ == "__main__":
    scripts = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.py"))}
    names = sys.argv[1:] or [name for name in scripts if name not in ("all", "harness")]
    names = [name for name in names if not name.startswith("_")]
    if unknown := set(names) - set(scripts):
        sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(scripts)}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "jax"))
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}, {versions}\n")
    failed = []
    for name in names:
        print(f"## {name}\n", flush=True)
        if subprocess.run([sys.executable, scripts[name]]).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
