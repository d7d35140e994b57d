"""The store behind a URL, and its errors in words that are safe to show."""

import glob
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import obstore.store

from treadle import ConfigError, printable

_PART, _MAX_PARTS, _PARTS_AT_ONCE = 8 << 20, 9000, 3  # S3 takes 10,000 parts
_MAX_COPY = 5 * 10**9  # S3 copies nothing larger in one request
_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|SECRET|TOKEN|BASE64)", re.IGNORECASE)


def check_url(url: str) -> None:
    """No message repeats the URL, which may hold a secret."""
    scheme, _, rest = url.partition("://")
    if scheme not in ("s3", "gs", "az", "file") or not rest.strip("/"):
        raise ConfigError(
            "url must be s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or file:///PATH"
        )
    if "?" in rest or (scheme != "file" and re.search("^[^/]*:|^[^/]*@", rest)):
        raise ConfigError(
            "url cannot hold credentials or options, since checkpoints store the config: put them "
            "in environment variables, such as AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    if scheme == "file" and not rest.startswith("/"):
        raise ConfigError("url must be an absolute path, with three slashes: file:///PATH")
    if "${" in rest or "#" in rest:
        raise ConfigError(
            "url cannot hold # or ${VARIABLE}: to use a variable, pass the url with --set"
        )


def folder_of(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def explain(error: BaseException) -> str:
    """A server's reply can quote the request, keys and all, so only its error code is kept."""
    text, _, reply = str(error).partition("\n\nDebug source")[0].partition("<")
    text = re.sub(r"\?\S*|(?<=://)\S*@", "", text) + "".join(re.findall(r"Code>(\w+)<", reply))
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET.fullmatch(name):
            text = text.replace(value, f"${name}")
    return printable(text.strip() or type(error).__name__)


class Store:
    """Every write is whole or absent. Reading a missing name raises FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self.url, self._folder = url, folder_of(url)
        if self._folder:
            self._folder.mkdir(exist_ok=True)  # no parents: their disk may not be mounted
        # A server that hangs must show soon, while a part of a file may be slow.
        self._quick, self._bulk = self._client("15s"), self._client("5min")

    def _client(self, timeout: str) -> obstore.store.ObjectStore:
        if self._folder:
            return obstore.store.LocalStore(self._folder)
        return obstore.store.from_url(
            self.url,
            client_options={"timeout": timeout, "allow_http": True},  # if the endpoint says so
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )

    def names(self, folder: str | None = None) -> list[str]:
        return [each["path"] for each in self._quick.list_with_delimiter(folder)["objects"]]

    def read(self, name: str) -> bytes:
        return bytes(self._quick.get(name).bytes())

    def create(self, name: str, content: bytes) -> None:
        """Of all who create one name, one succeeds. The rest get AlreadyExistsError."""
        self._quick.put(name, content, mode="create")
        self._sync(name)

    def upload(self, name: str, file: IO[bytes], last_check: Callable[[], object]) -> int:
        """Send what the file holds now, and return its CRC-32. `last_check` can raise to cancel."""
        size, crc = os.fstat(file.fileno()).st_size, 0

        def parts() -> Iterator[bytes]:
            nonlocal crc
            for start in range(0, size, _PART):
                block = file.read(min(_PART, size - start))
                crc = zlib.crc32(block, crc)
                yield block
            last_check()

        self._put(name, parts(), size)
        self._sync(name)
        return crc

    def download(self, name: str, file: IO[bytes]) -> int:
        """Return the CRC-32 of what was written."""
        crc = 0
        for block in self._parts(name):
            crc = zlib.crc32(block, crc)
            file.write(block)
        return crc

    def move(self, name: str, to: str) -> None:
        with suppress(FileNotFoundError):  # an earlier attempt got this far
            size = self._quick.head(name)["size"]
            if self._folder or size <= _MAX_COPY:
                self._bulk.rename(name, to)
            else:
                self._put(to, self._parts(name), size)
                self.delete(name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._quick.delete(name)
        if self._folder:  # obstore neither lists nor clears what a killed upload left
            for path in self._folder.glob(f"{glob.escape(name)}#[0-9]*"):
                path.unlink()

    def _put(self, name: str, parts: Iterator[Any], size: int) -> None:
        if size <= _PART:
            self._bulk.put(name, b"".join(parts), use_multipart=False)
        else:
            relayed = iter(lambda: _next_in_a_thread(parts), None)
            part = max(_PART, size // _MAX_PARTS)
            self._bulk.put(name, relayed, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def _parts(self, name: str) -> Iterator[memoryview]:
        size = self._quick.head(name)["size"]
        for start in range(0, size, 4 * _PART):  # in ranges, as the timeout is for a whole request
            yield memoryview(
                self._bulk.get_range(name, start=start, end=min(start + 4 * _PART, size))
            )

    def _sync(self, name: str) -> None:
        if self._folder:  # obstore doesn't, and a power cut would empty files that are on record
            with (self._folder / name).open("r+b") as file:
                os.fsync(file.fileno())


def _next_in_a_thread(parts: Iterator[Any]) -> Any:
    """`parts` may call obstore, which panics if that happens in the thread of a `put`."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(next(parts, None))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor's would hold up the exit
    return future.result()
