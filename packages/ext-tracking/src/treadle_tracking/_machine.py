"""The hardware and the installed packages."""

import functools
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any


def output_of(*command: str, folder: Path | None = None, fine: tuple[int, ...] = (0,)) -> bytes:
    """Raises OSError if the program is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} took more than a minute") from None
    if done.returncode not in fine:
        raise OSError(done.stderr.decode(errors="replace").partition("\n")[0])
    return done.stdout


def hardware() -> dict[str, Any]:
    cpu, cores, memory, accelerators = platform.machine(), os.cpu_count(), None, []
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    with suppress(AttributeError, ValueError):  # not on every system
        memory = round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1)
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError):
        query = "--query-gpu=name,memory.total,driver_version"
        accelerators = output_of("nvidia-smi", query, "--format=csv,noheader").decode().splitlines()
    return {
        "system": platform.platform(),
        "cpu": cpu,
        "cores": cores,
        "memory_gib": memory,
        "accelerators": accelerators,
    }


def packages() -> dict[str, str]:
    return _packages(tuple(sys.path))


@functools.cache  # it reads hundreds of files
def _packages(path: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions(path=list(path)):
        with suppress(OSError, ValueError, KeyError):  # a half-removed package
            facts = distribution.metadata
            found.setdefault(str(facts["Name"]).lower().replace("_", "-"), str(facts["Version"]))
    return dict(sorted(found.items()))
