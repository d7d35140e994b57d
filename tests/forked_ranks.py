"""Ranks on loopback, forked from a process that has imported PyTorch, since that takes seconds."""

import faulthandler
import gc
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 600  # seconds, after which a rank that hangs says where, and ends


def start(size, function, *arguments):
    """Call the function on that many new ranks, and return their process ids."""
    descriptor, store = tempfile.mkstemp(dir=Path.cwd(), prefix="store")
    os.close(descriptor)
    sys.stdout.flush()
    gc.freeze()  # or each rank's collector would copy all of this process's memory
    return [os.fork() or _rank(rank, size, store, function, arguments) for rank in range(size)]


def _rank(rank, size, store, function, arguments):
    status = 1
    try:
        faulthandler.dump_traceback_later(int(os.environ.get("PATIENCE", PATIENCE)), exit=True)
        torch.set_num_threads(1)
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
        function(*arguments)
        dist.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def finish(pids):
    """Whether all ended well. As a launcher does, it kills the others when one fails."""
    left, well = set(pids), True
    while left:
        pid, status = os.wait()
        left.discard(pid)
        if status and well:
            well = False
            for other in left:
                os.kill(other, signal.SIGKILL)
    return well
