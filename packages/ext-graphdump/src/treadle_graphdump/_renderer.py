"""Graphviz's `dot` program, under one deadline."""

import shutil
import subprocess
import time

from treadle import printable


class RenderError(Exception):
    """No picture could be drawn. The DOT file is not affected."""


def installed() -> bool:
    return shutil.which("dot") is not None


class Renderer:
    """The graphviz package has no timeout, so the program is run directly."""

    def __init__(self, timeout: float) -> None:
        self._timeout = self._left = timeout
        #: What dot complained of in the last picture that it drew all the same.
        self.complaints: list[str] = []

    def render(self, source: str, format: str) -> bytes:
        command = ["dot", f"-T{format}", *(["-Gdpi=144"] if format == "png" else [])]
        began = time.monotonic()
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=max(self._left, 0.01)
            )
        except subprocess.TimeoutExpired:
            raise RenderError(
                f"dot timed out after {self._timeout:g} seconds; raise timeout, or lower size"
            ) from None
        except OSError as error:
            raise RenderError(f"Graphviz's dot could not be run: {error}") from None
        self._left -= time.monotonic() - began
        if done.returncode or not done.stdout:
            said = printable(done.stderr.decode(errors="replace").strip()[:300])
            raise RenderError(f"dot failed with exit code {done.returncode}: {said}")
        self.complaints = list(dict.fromkeys(done.stderr.decode(errors="replace").splitlines()))
        return done.stdout

    def measure(self, source: str) -> tuple[float, float]:
        """The picture's width and height in pixels."""
        try:
            width, height = self.render(source, "plain").split(maxsplit=4)[2:4]
            return float(width) * 96, float(height) * 96
        except ValueError:
            raise RenderError("the program named dot did not answer as Graphviz does") from None
