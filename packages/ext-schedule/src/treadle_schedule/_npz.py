"""Named arrays as an .npz file."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from treadle import TreadleError, arrays


def write_npz(path: Path, values: Mapping[str, Any]) -> None:
    """The file is whole, or as it was before. One array at a time is on the host."""
    staged = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("wb") as file:
            # np.savez takes names as keywords, so that a parameter named "file" would break it.
            with zipfile.ZipFile(file, "w") as archive:
                for name, value in values.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, arrays.to_host(value), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        raise TreadleError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            staged.unlink()
