"""The lock that shows a run to be alive in its folder."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from treadle._errors import ConfigError

NAME = ".treadle.lock"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_open: WeakSet[io.FileIO] = WeakSet()


@contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Lock a run's folder during a `with` block, so that no run can start there.

    If a run is using the folder, `ConfigError` is raised at once. The lock is released when the
    block or the process ends, even if the process is killed.

    Args:
        folder: A run's `out`. It is created if it is missing.

    Example:
        >>> with locked("result"):
        ...     Path("result/curves.png").unlink(missing_ok=True)
    """
    with ExitStack() as held:
        try:
            with suppress(FileExistsError):  # a file in its place fails on the next line
                Path(folder).mkdir(parents=True)
            _open.add(file := held.enter_context(io.FileIO(Path(folder, NAME), "a")))
            _take(file, held)
        except (BlockingIOError, FileExistsError) as error:
            raise ConfigError(
                f"another run is using {folder}: wait for it, stop it, or give this one another "
                f"out{''.join(getattr(error, '__notes__', ()))}"
            ) from None
        except OSError as error:
            raise ConfigError(
                f"cannot write to {folder}: {error.strerror}. Choose another out."
            ) from None
        yield


if sys.platform == "win32":
    import msvcrt

    def _take(file: io.FileIO, held: ExitStack) -> None:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None

else:
    import fcntl

    def _take(file: io.FileIO, held: ExitStack) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            held.callback(_mark(Path(f"{file.name}.owner")).unlink, missing_ok=True)
        else:  # a child that was forked a moment ago may not have closed its copy yet
            held.callback(lambda: None if file.closed else fcntl.flock(file, fcntl.LOCK_UN))

    def _mark(link: Path) -> Path:
        """Some cluster file systems have no flock. There, a link names the process in charge."""
        here = os.uname().nodename
        with suppress(OSError, ValueError):
            pid, _, host = os.readlink(link).partition("@")
            try:
                if host == here:
                    os.kill(int(pid), 0)
            except ProcessLookupError:
                link.unlink()
        try:
            link.symlink_to(f"{os.getpid()}@{here}")
        except FileExistsError as error:
            error.add_note(f". If it was killed on another machine, delete {link}.")
            raise
        return link

    def _let_go() -> None:
        """A loader's worker can outlive a killed run, and must not keep its lock."""
        for file in _open:
            file.close()

    os.register_at_fork(after_in_child=_let_go)
