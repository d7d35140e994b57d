"""Network namespaces, which stand for machines. Making one needs root."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def machine():
    """The name of a new namespace with only a loopback. What is left running in it is killed."""
    name = f"treadle-{os.urandom(4).hex()}"
    ip("netns", "add", name)
    try:
        ip("-n", name, "link", "set", "lo", "up")
        # With 127.0.0.1 alone, glibc takes the machine to have no IPv4, and resolves nothing.
        ip("-n", name, "address", "add", "127.0.0.2/8", "dev", "lo")
        yield name
    finally:
        for pid in ip("netns", "pids", name).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip("netns", "delete", name)


def on(name, *command):
    return ["ip", "netns", "exec", name, *map(str, command)]


@contextmanager
def two_machines():
    """Two namespaces, joined by a link named `cable`, and each one's address."""
    with machine() as first, machine() as second:
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        addresses = {first: "192.0.2.1", second: "192.0.2.2"}
        for name, address in addresses.items():
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
        yield addresses
