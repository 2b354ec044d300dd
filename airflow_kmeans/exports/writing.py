"""Writes an export so that a reader never sees a part of it."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_kmeans.errors import KMeansError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> Path:
    """
    Replace the file `path` with `content`, and return its path. An existing file's permissions are kept.

    :raises KMeansError: If it cannot be written.
    """
    path = Path(path).expanduser()
    target = path.resolve()  # a symbolic link keeps pointing to the file
    try:
        if target.exists() and not target.is_file():
            raise KMeansError(f"{path} is a directory or a device. Give a file's name.")
        with TemporaryDirectory(prefix=".kmeans-", dir=target.parent) as directory:
            staging_path = Path(directory, target.name)
            with staging_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # otherwise a power failure can leave an empty file under the new name
            if target.exists():
                shutil.copymode(target, staging_path)
            staging_path.replace(target)
    except OSError as error:
        raise KMeansError(f"{path} cannot be written: {error.strerror}.") from None
    return path
