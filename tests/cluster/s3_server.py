"""A real S3 server (SeaweedFS) on loopback, and a relay that acts in the middle of an upload."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import obstore.store
from obstore.exceptions import BaseError

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
HOST = "127.0.0.1"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def environment(port, secret=SECRET):
    """With keys and an endpoint, a client looks nowhere else."""
    ours = {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
    }
    kept = (name for name in os.environ if not name.upper().startswith("AWS_"))
    return {name: os.environ[name] for name in kept if "PROXY" not in name.upper()} | ours


class Server:
    """It has one bucket, `runs`, and keeps its data when it is killed and started again."""

    def __init__(self, folder):
        assert shutil.which("weed"), "SeaweedFS's `weed` is not on the PATH: .ci/run installs it"
        parts = ("s3", "filer", "master", "volume")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self.folder, self.ports = folder, dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Read", "Write", "List"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [user]}))
        self.bucket = obstore.store.S3Store(
            "runs",
            endpoint=f"http://{HOST}:{self.port}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self):
        options = self.ports | {
            "dir": self.folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 30,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": "keys.json",
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment(self.port), stdout=log, stderr=log
            )
        deadline = time.monotonic() + 240
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, BaseError):
                # The first write makes the bucket. One that follows soon after can stall for 20 s.
                for pause in (0, 1, 1):
                    time.sleep(pause)
                    self.bucket.put("ready", bytes(5000))
                return
            time.sleep(0.3)
        self.kill()
        raise AssertionError((self.folder / "server.log").read_text()[-3000:])

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():  # no option moves these
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def files(self, prefix):
        paths = [each["path"] for each in self.bucket.list(prefix).collect()]
        return {p.removeprefix(f"{prefix}/"): bytes(self.bucket.get(p).bytes()) for p in paths}


class Relay:
    """Passes connections on to `target`. After `limit` bytes have gone there, it calls `action`."""

    def __init__(self, target, limit, action):
        self._target, self._left, self._action = target, limit, action
        self._lock, self.acted = threading.Lock(), threading.Event()
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self._target)) as server:
            replies = threading.Thread(target=self._pass, args=[server, client, False], daemon=True)
            replies.start()
            self._pass(client, server, True)
            replies.join()

    def _pass(self, source, sink, counts):
        with suppress(OSError):
            while block := source.recv(1 << 18):
                with self._lock:
                    self._left -= len(block) * counts
                    if self._left < 0 and not self.acted.is_set():
                        self._action()
                        self.acted.set()
                sink.sendall(block)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
